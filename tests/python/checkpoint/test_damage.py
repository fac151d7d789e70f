"""A load that cannot succeed raises on every rank, and changes nothing."""

import codecs
import json
import os
import resource
import shutil
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardine
from checkpoints import (
    MANIFEST,
    assert_equal,
    assert_refused,
    flip_bit,
    new_state,
    on_first,
    rank,
    rewrite_manifest,
    snapshot,
    train,
)
from ranks import ON_CPU, on_ranks


@on_ranks(3, transports=ON_CPU)
def test_a_damaged_file_is_named():
    shardine.save("good", train(new_state(), 2))
    shardine.save("other", train(new_state(), 3))
    state = train(new_state(1), 1)
    good, other = (next(Path(each).glob("shard-00003-*")) for each in ("good", "other"))
    last, manifest = Path("ckpt", good.name), Path("ckpt", MANIFEST)

    def replace(old, new):
        return lambda: manifest.write_text(manifest.read_text().replace(old, new))

    for damage, *parts in [
        (lambda: flip_bit(last, -1), last.name, "the checksum of '"),
        (lambda: flip_bit(last, 100), last.name, "checksum of its header"),
        (lambda: flip_bit(last, 7), last.name, "limit"),
        (lambda: os.truncate(last, last.stat().st_size - 1), last.name, "cut short"),
        (lambda: last.write_bytes(last.read_bytes() + b" "), last.name),
        (last.unlink, last.name, "No such file"),
        (lambda: (last.unlink(), os.mkfifo(last)), last.name, "not a regular file"),
        (lambda: shutil.copy(other, last), last.name, "another checkpoint"),
        (manifest.unlink, MANIFEST, "is missing"),
        (lambda: os.truncate(manifest, 100), MANIFEST, "not valid JSON"),
        (replace('"lr":0.005', '"lr":0.004'), MANIFEST, "damaged"),
        (replace('"version":', '"version":9'), "format version 9", "Upgrade"),
        (lambda: shutil.rmtree("ckpt"), "ckpt does not exist"),
    ]:
        on_first(
            lambda d=damage: (shutil.rmtree("ckpt", True), shutil.copytree("good", "ckpt"), d())
        )
        assert_refused("ckpt", state, *parts, "Nothing was loaded")
    shardine.load("good", state)
    train(state, 1)


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    state = {"weight": torch.arange(3.0), "text": "a b"}
    shardine.save(tmp_path, state)
    for path in tmp_path.iterdir():
        size = path.stat().st_size
        for offset in range(0, size, 3 if size < 2000 else 29):
            flip_bit(path, offset)
            with pytest.raises(RuntimeError, match=path.name):
                shardine.load(tmp_path, state, random_state=True)
            flip_bit(path, offset)


@on_ranks(2, transports=("shared",))
def test_state_that_does_not_fit_is_named():
    shardine.save("ckpt", train(new_state(), 1))

    def with_model(edit):
        model = new_state(1, None)["model"]
        edit(model)
        return {"step": 9, "model": shardine.shard(model)}

    def tie(model):
        model.blocks[1].down.weight = model.blocks[0].down.weight

    def with_optimizer(make):
        state = new_state(1)
        return state | {"optimizer": make(list(state["model"].parameters()))}

    for state, *parts in [
        (with_model(lambda m: setattr(m, "head", nn.Linear(5, 3))), "'model.head.", "[2", "[3"),
        (with_model(lambda m: setattr(m, "more", nn.Linear(1, 1))), "lacks 'more.bias'"),
        (with_model(lambda m: delattr(m, "head")), "has no 'head.bias', 'head.weight'"),
        (with_model(lambda m: setattr(m.norm, "running_var", torch.ones(5).int())), "I32"),
        (with_model(tie), "blocks.0.down.weight", "tied here"),
        (with_optimizer(torch.optim.SGD), "optimizer 'AdamW'", "optimizer 'SGD'"),
        (with_optimizer(lambda p: torch.optim.AdamW(p[1:])), "groups have sizes"),
        ({"optimizer": torch.optim.AdamW(list(new_state()["model"].parameters())[::-1])}, "F32["),
        ({"optimizer": new_state()["model"]}, "is to fill the model"),
        ({"step": torch.ones(2)}, "no tensor for 'step'"),
        (new_state(1) | {"epoch": 0}, "holds no 'epoch'", "'step'"),
    ]:
        assert_refused("ckpt", state, *parts)

    state = with_model(lambda m: (delattr(m, "gain"), setattr(m, "more", nn.Linear(1, 1, False))))
    assert shardine.load("ckpt", state, strict=False) == (["more.weight"], ["gain"])
    assert state["step"] == 1


@on_ranks(2, transports=ON_CPU)
def test_a_bad_call_on_one_rank_raises_on_all():
    state = new_state()
    cycle = []
    cycle.append(cycle)
    for bad, message in [
        (state | {"step": object()}, "'step' holds a object"),
        (state | {"step": cycle}, "holds itself"),
        (state | {"step": torch.ones(1, device="meta")}, "'step' is on the meta device"),
        (state | {"step": torch.ones(2).to_sparse()}, "not a dense tensor"),
        (state | {"more": 1}, "passed different state.*'more'"),
        (state | {"$more": 1}, "starts with"),
        (state["model"], "expected a dict"),
        ({}, "the state is empty"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            shardine.save("ckpt", bad if rank() == 1 else state)
    with pytest.raises(RuntimeError, match="ranks disagree.*ckpt0.*ckpt1"):
        shardine.save(f"ckpt{rank()}", state)
    assert [path.name for path in Path().iterdir()] == ["store"]
    shardine.save("ckpt/" if rank() else Path("ckpt").absolute(), state)


def test_a_manifest_opens_however_it_was_saved_again(tmp_path):
    folder = tmp_path / "mon modèle 1"
    shardine.save(folder, first := train(new_state(0, None), 1))
    text = json.dumps(json.loads((folder / MANIFEST).read_text()), indent=2).replace("\n", "\r\n")
    (folder / MANIFEST).write_bytes(codecs.BOM_UTF8 + text.encode())
    shardine.load(str(folder), second := new_state(1, None))
    assert_equal(snapshot(second), snapshot(first))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda m: m["files"][0].update(name="../ckpt/" + m["files"][0]["name"]),
            "does not stay inside",
        ),
        (lambda m: m["files"][0].update(name="/dev/zero"), "does not stay inside"),
        (lambda m: m["tensors"]["x"].update(shape=[3, 2**62]), "too large"),
        (lambda m: m["tensors"]["x"].update(shape=[3, 2**40]), "wrong number of checksums"),
        (lambda m: m["tensors"]["x"].update(shape=[3, 1000]), "does not hold 'x'"),
        (lambda m: m["tensors"]["x"].update(pieces=[]), "hold 0 of its 3 rows"),
        (lambda m: m["items"]["x"].update(value={"$tensor": "y"}), "not listed"),
        (lambda m: m["items"]["x"].update(attachments={"../config.json": ""}), "does not stay"),
        (lambda m: m.update(deep=json.loads("[" * 300 + "]" * 300)), "limit of 256"),
    ],
)
def test_a_manifest_is_not_trusted_for_its_checksum(tmp_path, edit, message):
    shardine.save(tmp_path / "ckpt", {"x": torch.ones(3)})
    rewrite_manifest(tmp_path / "ckpt", lambda _: None)
    shardine.load(tmp_path / "ckpt", {"x": None})
    rewrite_manifest(tmp_path / "ckpt", edit)
    assert_refused(tmp_path / "ckpt", {"x": None}, message)


def header(entries, data=8):
    text = entries if isinstance(entries, bytes) else json.dumps(entries).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data)


def entry(begin, end, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


BAD_FILES = {
    "too short": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "limit of 100000000": struct.pack("<Q", 100_000_001),
    "header ends past the end": struct.pack("<Q", 9) + b"{}",
    "not a JSON object": header([]),
    "limit of 256": header(b"[" * 1_000_000),
    "overlap": header({"a": entry(0, 8, [2]), "b": entry(4, 8)}),
    "no tensor holds": header({"a": entry(4, 8)}),
    "holds the data": header({"a": entry(0, 4)}),
    "do not span": header({"a": entry(0, 8)}),
    "other than a count": header({"a": entry(0, 8, [-2])}),
    "it ends past the end": header({"a": entry(0, 2**42, [2**40])}),
    "limit of 64": header({"a": entry(0, 8, [2] + [1] * 64)}),
    "not a start and an end": header({"a": entry(8, 0, [16], "F4")}),
    "GGUF": b"GGUF\3\0\0\0",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_safetensors_file_is_refused(tmp_path, message):
    (tmp_path / "model.safetensors").write_bytes(BAD_FILES[message])
    with pytest.raises(RuntimeError, match=f"model.safetensors: .*{message}"):
        shardine.load_pretrained(nn.Linear(1, 1), tmp_path)


def test_an_index_names_files_in_its_folder_which_may_be_links(tmp_path):
    folder, model = tmp_path / "weights", nn.Linear(2, 2)
    folder.mkdir()
    for key, tensor in {"weight": torch.eye(2), "bias": torch.ones(2)}.items():
        save_file({key: tensor}, tmp_path / f"cached-{key}")
        (folder / key).symlink_to(tmp_path / f"cached-{key}")
    (folder / "model.safetensors.index.json").symlink_to("../index")

    def load(name):
        (tmp_path / "index").write_text(
            json.dumps({"weight_map": {"weight": name, "bias": "bias"}})
        )
        shardine.load_pretrained(model, folder)

    for name in ("../cached-weight", str(tmp_path / "cached-weight")):
        with pytest.raises(RuntimeError, match="inside the folder"):
            load(name)
    with pytest.raises(RuntimeError, match="absent.*No such file"):
        load("absent")
    load("weight")
    assert (model.weight.tolist(), model.bias.tolist()) == ([[1, 0], [0, 1]], [1, 1])


def empty_tensors(count):
    return b"{%s}" % b",".join(
        b'"%x":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}' % index for index in range(count)
    )


def index_of(count):
    return b'{"weight_map":{%s}}' % b",".join(b'"%x":"a"' % index for index in range(count))


@on_ranks(1, transports=("shared",))
def test_too_much_json_is_refused_in_little_memory():
    model, index = nn.Linear(1, 1), "model.safetensors.index.json"
    cases = [
        ("model.safetensors", header(empty_tensors(1_000_001), 0), "limit of 1000000"),
        ("model.safetensors", header(empty_tensors(1_000_000), 0), "cannot get that much memory"),
        (index, index_of(1_000_001), "limit of 1000000"),
        (index, b'{"metadata":[%s[]]}' % (b"[]," * 10_000_000), "cannot get that much memory"),
        (MANIFEST, b"[" + b"," * 50_000_000, "limit of 50000000"),
        (MANIFEST, b"[%s{}]" % (b"{}," * 10_000_000), "cannot get that much memory"),
    ]
    shardine.save("ckpt", state := {"model": model})
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 400_000_000, resource.RLIM_INFINITY))
    for name, text, message in cases:
        (path := Path("ckpt" if name == MANIFEST else ".", name)).write_bytes(text)
        with pytest.raises(RuntimeError, match=f"{name}: .*{message}"):
            shardine.load("ckpt", state) if name == MANIFEST else shardine.load_pretrained(
                model, "."
            )
        path.unlink()
