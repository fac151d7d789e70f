"""A weights file that `load_state_dict` takes gives the same values through `load_pretrained`."""

import collections
import copy
import itertools
import json
import random
import struct
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import shardine
from checkpoints import assert_equal, barrier, on_first, snapshot
from ranks import on_ranks

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
DTYPES = [
    *FLOATS,
    *(torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.complex64, torch.bool),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
]


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def state_of(model):
    return snapshot({"model": model})


class Transposing(nn.Linear):
    """Its old files hold a transposed `kernel`. It keeps the sum of its bias, once it has one."""

    def __init__(self):
        super().__init__(3, 5)
        self.register_buffer("total", torch.zeros(()))

    def _load_from_state_dict(self, state, prefix, *arguments):
        if prefix + "kernel" in state:
            state[prefix + "weight"] = state.pop(prefix + "kernel").t()
        state.setdefault(prefix + "total", torch.tensor(-1.0))
        super()._load_from_state_dict(state, prefix, *arguments)
        self.total.mul_(2)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.counts = torch.zeros(1, device="cpu")

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, state):
        self.counts = state


def with_pre_hook():
    def split(_, state, prefix, *__):
        state.pop(prefix + "obsolete", None)
        if prefix + "both" in state:
            state[prefix + "0.weight"], state[prefix + "1.weight"] = state.pop(prefix + "both")

    module = nn.Sequential(nn.Linear(2, 4, bias=False), nn.Linear(2, 4, bias=False))
    module.register_load_state_dict_pre_hook(split)
    return module


def with_post_hook():
    def halve(module, keys):
        keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if "note" not in key]
        with torch.no_grad():
            module.weight.div_(2)

    module = nn.Linear(2, 7)
    module.register_load_state_dict_post_hook(halve)
    return module


def tied():
    module = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5))
    module[1].weight = module[0].weight
    return module


def scalar():
    module = nn.Module()
    module.gain = nn.Parameter(torch.randn(()))
    return module


def old_weight_norm(state, _):
    for old, new in (("weight_g", "original0"), ("weight_v", "original1")):
        state[old] = state.pop(f"parametrizations.weight.{new}")


def old_batch_norm(state, draw):
    count = draw.choice([None, torch.tensor(7.0).half(), torch.tensor([7]), torch.tensor(7)])
    state.update(num_batches_tracked=count) if count is not None else state.popitem()


#: How to build each, and how to turn its state into that of an older file.
PLAIN = [
    (lambda: nn.Linear(3, 4), lambda *_: None),
    (lambda: nn.BatchNorm1d(5), old_batch_norm),
    (scalar, lambda state, _: state.update(gain=state["gain"][None])),
    (tied, lambda *_: None),
    (lambda: nn.LSTM(2, 3), lambda *_: None),
    (lambda: checkpoint_wrapper(nn.Linear(2, 2)), lambda *_: None),
]
HOOKED = [
    (lambda: parametrizations.weight_norm(nn.Conv1d(2, 4, 3)), old_weight_norm),
    (Transposing, lambda s, _: (s.update(kernel=s.pop("weight").t()), s.pop("total"))),
    (Counting, lambda state, _: state.update(_extra_state=torch.arange(3.0))),
    (
        with_pre_hook,
        lambda s, _: s.update(
            both=torch.stack([s.pop("0.weight"), s.pop("1.weight")]), obsolete=torch.ones(1)
        ),
    ),
    (with_post_hook, lambda state, _: state.update(note=torch.ones(1))),
]


def write_parts(folder, state, parts):
    folder.mkdir()
    state = {key: each.clone(memory_format=torch.contiguous_format) for key, each in state.items()}
    if parts == 1:
        return save_file(state, folder / "model.safetensors")
    files = {key: f"part-{index % parts}.safetensors" for index, key in enumerate(state)}
    for name in set(files.values()):
        save_file({key: state[key] for key in state if files[key] == name}, folder / name)
    return (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def check_draw(seed):
    draw = random.Random(seed)
    kinds = draw.choices(PLAIN + HOOKED * (seed % 2), k=draw.randint(1, 4))
    device, strict = draw.choice(["cpu", "meta"]), draw.random() < 0.6

    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(1, 2), *(make() for make, _ in kinds))

    state = {}
    for index, module in enumerate(build(1)):
        dtype = draw.choice(FLOATS[:2] + (FLOATS if seed % 3 else [torch.int32]))
        own = {key: (each * 4).to(dtype) for key, each in module.state_dict().items()}
        if index and draw.random() < 0.7:
            kinds[index - 1][1](own, draw)
        state |= {f"{index}.{key}": each for key, each in own.items()}
    fault = draw.choice([None] * 5 + ["missing", "unexpected", "shape"])
    if fault == "missing" and (strict or device == "cpu"):
        del state["0.bias"]
    elif fault in ("unexpected", "shape"):
        state["0.bias" if fault == "shape" else "0.more"] = torch.ones(3)
    folder, parts = Path(f"draw-{seed}"), draw.randint(1, 3)
    on_first(lambda: write_parts(folder, state, parts))

    reference = build(2)
    with torch.device(device):
        model = build(2)
    if strategy := draw.choice([None, "full", "full", "ddp"]):
        shardine.shard(model, strategy)
    try:
        expected = reference.load_state_dict(copy.deepcopy(state), strict=strict)
    except RuntimeError:
        before = state_of(model) if device == "cpu" else None
        with pytest.raises(RuntimeError, match="'(model.)?0.(bias|more)'.*Nothing was loaded"):
            shardine.load_pretrained(model, folder, strict=strict)
        if before:
            assert_equal(state_of(model), before)
        assert all(each.is_meta == (device == "meta") for each in model.parameters())
        return "refused"
    assert shardine.load_pretrained(model, folder, strict=strict) == tuple(expected)
    assert_equal(state_of(model), state_of(reference))
    return "loaded"


@on_ranks(1, 3, transports=("shared",))
def test_drawn_files_load_as_with_load_state_dict():
    outcomes = collections.Counter()
    for seed in range(60):
        try:
            outcomes[check_draw(seed)] += 1
        except BaseException as error:
            raise AssertionError(f"seed {seed}") from error
    assert outcomes["loaded"] > 30, outcomes
    assert outcomes["refused"] > 5, outcomes


@pytest.mark.parametrize("has_hook", [False, True])
def test_every_dtype_is_cast_to_every_other(tmp_path, has_hook):
    pairs = {f"t{i}": pair for i, pair in enumerate(itertools.product(DTYPES, DTYPES))}
    saved = {key: torch.tensor([1.0, 2.5, 64]).to(pair[0]) for key, pair in pairs.items()}
    save_file(saved, tmp_path / "model.safetensors")
    model = holding(**{key: torch.ones(3).to(pair[1]) for key, pair in pairs.items()})
    reference = copy.deepcopy(model)
    if has_hook:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Casting complex")
        reference.load_state_dict(saved)
        shardine.load_pretrained(model, tmp_path)
    for key, pair in pairs.items():
        assert torch.equal(*(getattr(m, key).view(torch.uint8) for m in (model, reference))), pair


@pytest.fixture(params=["plain", "hooked"])
def linear(request):
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    if request.param == "hooked":
        model.register_load_state_dict_pre_hook(lambda *_: None)
    return model


def assert_refused(model, path, message, **options):
    before = state_of(model)
    with pytest.raises(RuntimeError, match=message):
        shardine.load_pretrained(model, path, **options)
    assert_equal(state_of(model), before)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float8_e4m3fn, "0.weight_scale_inv"),
        (torch.float8_e4m3fn, "0.scale_weight"),
        (torch.int8, "0.weight.scale"),
        (torch.int8, "0.SCB"),
    ],
)
def test_quantized_weights_are_not_loaded_without_their_scales(tmp_path, linear, dtype, scale):
    save_file({"0.weight": torch.eye(2).to(dtype), scale: torch.tensor(3.0)}, tmp_path / "a")
    assert_refused(linear, tmp_path / "a", f"'0.weight' is quantized.*'{scale}'", strict=False)

    def dequantize(_, state, *__):
        state["0.weight"] = state["0.weight"].float() * state.pop(scale)

    linear.register_load_state_dict_pre_hook(dequantize)
    shardine.load_pretrained(linear, tmp_path / "a")
    assert torch.equal(linear[0].weight, 3 * torch.eye(2))


@pytest.mark.parametrize(("dtype", "size"), [("F4", 2), ("F6_E2M3", 3), ("F3_NEXT_YEARS", 5)])
@pytest.mark.parametrize("metadata", [None, {}, {"format": "flax", "é": ""}])
def test_a_dtype_matters_only_if_its_tensor_is_wanted(tmp_path, linear, dtype, size, metadata):
    entries = {
        "__metadata__": metadata,
        "odd": {"dtype": dtype, "shape": [2, 2], "data_offsets": [0, size]},
        "0.weight": {"dtype": "F32", "shape": [2, 2], "data_offsets": [size, size + 16]},
    }
    text, path = json.dumps(entries).encode(), tmp_path / "a"
    data = bytes(size) + struct.pack("<4f", 1, 2, 3, 4)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    assert_refused(linear, path, "dtype.* not supported", rename={"odd": "0.weight"}.get)
    assert shardine.load_pretrained(linear, path, strict=False) == ([], ["odd"])
    assert linear[0].weight.tolist() == [[1, 2], [3, 4]]


def test_a_load_that_fills_nothing_is_an_error(tmp_path, linear):
    linear.append(nn.BatchNorm1d(2))
    save_file({"net.0.weight": torch.eye(2)}, tmp_path / "a")
    save_file({}, tmp_path / "empty")
    assert_refused(linear, tmp_path / "a", "fills nothing.*'0.weight'.*'net.0.w", strict=False)
    assert_refused(linear, tmp_path / "a", "fills nothing", strict=False, rename=lambda _: None)
    assert_refused(linear, tmp_path / "empty", "fills nothing", strict=False)
    shardine.save(tmp_path / "ckpt", {"model": nn.Linear(2, 2), "loss": nn.MSELoss()})
    with pytest.raises(RuntimeError, match="'model' does not fit: it fills nothing"):
        shardine.load(tmp_path / "ckpt", {"model": linear}, strict=False)
    assert shardine.load(tmp_path / "ckpt", {"loss": nn.MSELoss()}) == ([], [])


def test_a_tie_may_be_stored_under_either_name_or_both(tmp_path, linear):
    linear.append(nn.Linear(2, 2, bias=False))
    linear[1].weight = linear[0].weight
    for scale, dtypes in enumerate(
        [{0: torch.half}, {1: torch.half}, dict(enumerate(FLOATS[1:3]))]
    ):
        weight = scale * torch.eye(2)
        save_file({f"{i}.weight": weight.to(each) for i, each in dtypes.items()}, tmp_path / "a")
        assert shardine.load_pretrained(linear, tmp_path / "a") == ([], [])
        assert torch.equal(linear[0].weight, weight)
    save_file({"0.weight": torch.eye(2), "1.weight": torch.ones(2, 2)}, tmp_path / "a")
    assert_refused(linear, tmp_path / "a", "tied here")


def test_an_index_only_says_which_files_count(tmp_path, linear):
    linear.append(nn.Linear(2, 2, bias=False))
    save_file({"0.weight": torch.ones(2, 2), "1.weight": 2 * torch.eye(2)}, tmp_path / "a")
    save_file({"0.weight": torch.eye(2)}, tmp_path / "b")
    index = {"weight_map": {"0.weight": "b", "gone": "a"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert shardine.load_pretrained(linear, tmp_path) == ([], [])
    assert [each.weight.trace() for each in linear] == [2, 4]
    assert linear[0].weight[0, 1] == 0


def test_a_folder_without_the_usual_name_says_what_it_has(tmp_path, linear):
    torch.save(linear.state_dict(), tmp_path / "pytorch_model.bin")
    save_file({"0.weight": torch.eye(2).half()}, tmp_path / "model.fp16.safetensors")
    shardine.load_pretrained(linear, tmp_path)
    assert torch.equal(linear[0].weight, torch.eye(2))
    save_file({"0.weight": torch.eye(2)}, tmp_path / "model.ema.safetensors")
    assert_refused(linear, tmp_path, "Pass the file.*'model.ema.safetensors', 'model.fp16.s")


@on_ranks(2, transports=("shared",))
def test_a_file_may_have_the_names_of_wrappers():
    def build(has_hook):
        inner = parametrizations.weight_norm(nn.Linear(2, 2)) if has_hook else nn.Linear(2, 2)
        return nn.parallel.DistributedDataParallel(nn.Sequential(torch.compile(inner)))

    for has_hook in (False, True):
        source, model = build(has_hook), build(has_hook)
        old = "weight_v"
        state = {
            key.replace("parametrizations.weight.original1", old).replace(
                "parametrizations.weight.original0", "weight_g"
            ): each
            for key, each in source.state_dict().items()
        }
        on_first(lambda state=state: save_file(state, "a"))
        assert shardine.load_pretrained(model, "a") == ([], [])
        assert_equal(state_of(model), state_of(source))


def test_modules_that_take_their_shapes_or_names_from_the_file(tmp_path):
    class Renaming(nn.Sequential):
        def load_state_dict(self, state, strict=True):
            super().load_state_dict({k.removeprefix("old."): v for k, v in state.items()}, strict)

    source = nn.Sequential(nn.Linear(3, 2), nn.utils.spectral_norm(nn.Linear(2, 2)))
    save_file({f"old.{k}": v for k, v in source.state_dict().items()}, tmp_path / "a")
    model = Renaming(nn.LazyLinear(2), nn.utils.spectral_norm(nn.Linear(2, 2)))
    assert shardine.load_pretrained(model, tmp_path / "a") == ([], [])
    assert_equal(state_of(model), state_of(source))
    assert_refused(model.append(nn.Linear(1, 1)), tmp_path / "a", "lacks '2.weight'")


@on_ranks(2, transports=("shared",))
def test_a_hook_that_fails_on_one_rank_leaves_all_as_they_were():
    def fail(*_):
        if torch.distributed.get_rank() == 1:
            raise RuntimeError("the hook's own error")

    def build():
        return nn.Sequential(Counting(), Transposing(), nn.Linear(1, 1))

    state = build().state_dict() | {"0._extra_state": torch.ones(4)}
    on_first(lambda: save_file(state, "a"))
    model = shardine.shard(build())
    model[2].register_load_state_dict_pre_hook(fail)
    assert_refused(model, "a", "the hook's own error")


def bytes_resident(name):
    blocks = Path("/proc/self/smaps").read_text().split(name)[1:]
    return sum(int(block.split("Rss:")[1].split()[0]) << 10 for block in blocks)


@on_ranks(4, transports=("shared",))
def test_with_hooks_a_rank_still_reads_only_its_rows():
    model = shardine.shard(parametrizations.weight_norm(nn.Linear(4096, 2048, bias=False)))
    state = {"weight_g": torch.ones(2048, 1), "weight_v": torch.ones(2048, 4096)}
    on_first(lambda: save_file(state, "mapped.safetensors"))
    resident = []
    model.register_load_state_dict_post_hook(
        lambda *_: resident.append(bytes_resident("mapped.safetensors"))
    )
    shardine.load_pretrained(model, "mapped.safetensors")
    assert 1 / 4 <= resident[0] / state["weight_v"].nbytes < 1 / 2
    assert bytes_resident("mapped.safetensors") == 0


@on_ranks(2, transports=("shared",))
def test_what_is_exported_or_saved_comes_back():
    def build(names, has_hook=False):
        module = nn.Module()
        for name in names:
            shape = () if name == "scalar" else (3, 2)
            module.register_parameter(name, nn.Parameter(torch.randn(shape, dtype=torch.cdouble)))
        if has_hook:
            module.register_load_state_dict_pre_hook(lambda *_: None)
        return shardine.shard(module)

    for names in (["$order"], ["$tensor"], ["$dict"], ["$order", "$tensor", "scalar", "weight"]):
        shardine.export(source := build(names), "out")
        shardine.save("ckpt", {"model": source})
        assert set(load_file("out/model.safetensors")) == set(names)
        for has_hook in (False, True):
            model = build(names, has_hook)
            assert shardine.load_pretrained(model, "out") == ([], [])
            assert_equal(state_of(model), state_of(source))
        model = build([*names, "more"])
        assert shardine.load("ckpt", {"model": model}, strict=False) == (["more"], [])
        loaded = state_of(model)
        del loaded["model"]["more"]
        assert_equal(loaded, state_of(source))
        barrier()
