"""Files that other programs read and write, and the `shardine` command."""

import json
import os
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import shardine
from checkpoints import (
    assert_equal,
    barrier,
    flip_bit,
    model_with_everything,
    new_state,
    on_first,
    rank,
    snapshot,
    train,
)
from hugging_face import batch_for, bert, gpt2, lora, t5
from programs import BUILD, run
from ranks import ON_CPU, on_ranks, run_ranks
from shardine._checkpoint.unsharded import full_tensors_for
from shardine._command import main


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 23, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=51, num_hidden_layers=2, **sizes))


def logits(model, build):
    with torch.no_grad():
        return model.eval()(**batch_for(build, 0, 0)).logits


@on_ranks(3, transports=ON_CPU)
def test_from_pretrained_opens_an_export_with_equal_logits():
    for build, most in [(t5, 3000), (gpt2, 10**9), (bert, 3000)]:
        model = build()
        cls = type(model)
        expected = logits(shardine.shard(model), build)
        shardine.export(model, "out", max_file_bytes=most)
        assert Path("out/model.safetensors").exists() == (most > 3000)
        assert Path("out/model.safetensors.index.json").exists() == (most == 3000)
        shardine.save("ckpt", {"model": model})
        on_first(lambda: main(["export", "ckpt", "by command"]))
        for folder in ("out", "by command"):
            opened, report = cls.from_pretrained(folder, output_loading_info=True)
            assert not any(report.values()), report
            assert opened.config.architectures == [cls.__name__]
            assert torch.equal(logits(opened, build), expected)
        barrier()


@on_ranks(2, transports=("shared",))
def test_a_peft_model_is_exported_as_its_adapter():
    torch.manual_seed(0)
    model = lora()
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    shardine.export(shardine.shard(model), "out")
    torch.manual_seed(0)
    opened = peft.PeftModel.from_pretrained(gpt2(), "out")
    assert torch.equal(logits(opened, lora), logits(model, lora))


@on_ranks(3, transports=("shared",))
def test_pretrained_weights_load_into_a_sharded_or_meta_model():
    for build, size in [(gpt2, "1GB"), (llama, "4KB"), (t5, "4KB")]:
        torch.manual_seed(0)
        source, folder = build(), build.__name__
        # A GPT-2 is published as its base model, whose keys have no prefix.
        saved = source.transformer if build is gpt2 else source
        on_first(lambda m=saved, f=folder, s=size: m.save_pretrained(f, max_shard_size=s))
        for device, wrap in [
            ("cpu", shardine.shard),
            ("meta", shardine.shard),
            ("meta", lambda m: m),
        ]:
            with torch.device(device):
                model = build()
            assert shardine.load_pretrained(wrap(model), folder) == ([], [])
            assert torch.equal(logits(model, build), logits(source, build)), (folder, device)


def test_what_safetensors_writes_is_read_cast_and_renamed(tmp_path):
    weights = {"w": torch.randn(3, 2).half(), "odd": torch.ones(3).byte(), "b": torch.randn(3)}
    save_file(weights | {"scalar": torch.tensor(2.0), "empty": torch.ones(0)}, tmp_path / "a.st")
    model = nn.Linear(2, 3)
    with pytest.raises(RuntimeError, match="lacks 'bias', 'weight'; .* no 'b', 'empty'"):
        shardine.load_pretrained(model, tmp_path / "a.st")
    shardine.load_pretrained(model, tmp_path / "a.st", rename={"w": "weight", "b": "bias"}.get)
    assert_close(list(model.parameters()), [weights["w"].float(), weights["b"]], rtol=0, atol=0)

    shardine.export(model, tmp_path)
    assert_equal(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))
    assert (tmp_path / "a.st").exists()
    with pytest.raises(RuntimeError, match="Use load_pretrained"):
        shardine.load(tmp_path, {"model": model})


def save_trained(folder):
    state = train(new_state(), 1)
    shardine.save(folder / "ckpt", state)
    expected = snapshot(state)
    if rank() == 0:
        torch.save(expected, folder / "expected")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run_ranks(save_trained, {"folder": folder}, 4)
    return folder / "ckpt", torch.load(folder / "expected", weights_only=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_safetensors_and_torchs_reader_open_a_checkpoint(saved):
    folder, expected = saved
    rows = []
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            rows.append(file.get_tensor("model.blocks.0.up.weight"))
            assert all(file.get_tensor(key).numel() for key in file.keys())  # noqa: SIM118
    assert torch.equal(torch.cat(rows), expected["model"]["blocks.0.up.weight"])

    left_out = ("nothing", "blocks.1.up.weight")  # no element, and the later name of a tie
    wanted = {f"model.{k}": v for k, v in expected["model"].items() if k not in left_out}
    read = {key: torch.zeros_like(tensor) for key, tensor in wanted.items()}
    dcp.load(read, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    assert_equal(read, wanted)


def test_cpp_and_python_resume_each_others_runs(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, betas=(0.8, 0.9), amsgrad=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        return {"model": model, "optimizer": optimizer, "scaler": scaler, "step": 0}

    def step(state):
        x = torch.arange(15.0).view(3, 5).add(state["step"]).sin()
        state["scaler"].scale(state["model"](x).sub(1).square().mean()).backward()
        state["model"][0].bias.grad = None  # it is pure rounding
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["optimizer"].zero_grad()
        state["step"] += 1
        return state

    shardine.save(tmp_path / "ckpt", expected := step(build()))
    status, out, err = run(
        BUILD / "tests/cpp/shardine_tests",
        2,
        "--gtest_also_run_disabled_tests",
        "--gtest_filter=*TakesOneStepFromPythonsCheckpoint",
        SHARDINE_TEST_CHECKPOINT=str(tmp_path / "ckpt"),
    )
    assert status == 0, out + err
    shardine.load(tmp_path / "ckpt", resumed := build())
    assert resumed["step"] == 2
    assert_close(snapshot(step(resumed)), snapshot(step(step(expected))))


def command(capsys, *arguments):
    status = main([str(each) for each in arguments])
    return status, *capsys.readouterr()


def test_the_command_inspects_and_verifies(saved, capsys, tmp_path):
    folder, _ = saved
    status, out, _ = command(capsys, "inspect", folder, "--tensors")
    assert status == 0
    assert all(word in out for word in ("world size 4", "AdamW", "model.head.weight"))
    report = json.loads(command(capsys, "inspect", folder, "--json")[1])
    assert report["items"]["step"]["value"] == 1
    assert report["tensors"]["model.head.weight"] == {"dtype": "F32", "shape": [2, 5]}
    assert command(capsys, "verify", folder)[0] == 0

    shardine.save(tmp_path / "two", {"a\033[2J": nn.Linear(2, 2), "b": model_with_everything()})
    assert "\033" not in command(capsys, "inspect", tmp_path / "two")[1]
    status, _, err = command(capsys, "export", tmp_path / "two", tmp_path / "out")
    assert (status, "name one of its models" in err) == (1, True)
    assert command(capsys, "export", tmp_path / "two", tmp_path / "out", "--model=b")[0] == 0
    assert shardine.load_pretrained(model_with_everything(), tmp_path / "out") == ([], [])

    flip_bit(damaged := next((tmp_path / "two").glob("shard-*")), -1)
    status, out, err = command(capsys, "verify", tmp_path / "two")
    assert (status, "is damaged" in out, damaged.name in err) == (1, True, True)
    status, out, _ = command(capsys, "--json", "verify", tmp_path / "none")
    assert (status, json.loads(out)["ok"]) == (1, False)
    with pytest.raises(SystemExit, match="2"):
        main(["verify"])


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(saved, capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    status, out, err = command(capsys, "verify", saved[0], "--json")
    assert (status, json.loads(out)["ok"]) == (0, True)
    assert "100%" in err if is_terminal else err == ""


def test_the_installed_command_examines_the_machine():
    status, out, err = run(Path(sys.executable).with_name("shardine"), "doctor", "--json")
    report = json.loads(out)
    assert (status, report["ok"]) == (0, True), err
    assert report["versions"]["torch"] == torch.__version__
    assert report["cpu"]["cores"] == len(os.sched_getaffinity(0))
    assert report["devices"]["cpu"] == "steps fused"


@on_ranks(2)
def test_a_gathered_state_dict_ties_equal_views_and_no_others():
    weight = shardine.fully_shard(nn.Linear(4, 4)).weight
    state = {"first": weight.detach(), "tied": weight.detach(), "turned": weight.detach().t()}
    fulls = full_tensors_for(state)
    assert fulls["tied"] is fulls["first"]
    assert torch.equal(fulls["turned"], weight.full_tensor().t().cpu())
