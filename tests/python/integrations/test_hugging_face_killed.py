"""A whole job under torchrun. With SHARDINE_TEST_PRETRAINED=1 it fine-tunes distilgpt2."""

import json

import pytest
import torch
from safetensors.torch import load_file

from hugging_face import IS_PRETRAINED
from hugging_face_draws import assert_alike, files_in
from programs import ROOT, TORCHRUN, run


def losses(folder):
    state = json.loads((folder / "second/checkpoint-6/trainer_state.json").read_text())
    return [entry["loss"] for entry in state["log_history"]]


@pytest.mark.skipif(not IS_PRETRAINED, reason="it needs SHARDINE_TEST_PRETRAINED=1")
def test_two_adapters_with_label_smoothing_survive_a_kill_and_end_as_under_ddp(tmp_path):
    def job(*arguments):
        script = ROOT / "tests/support/hugging_face_killed.py"
        return run(*TORCHRUN, "--nproc-per-node=2", script, *arguments)

    ddp, ours = tmp_path / "ddp", tmp_path / "ours"
    status, _, err = job("ddp", ddp)
    assert status == 0, err
    status, _, err = job("shardine", ours, 3)
    assert status != 0
    assert "SIGKILL" in err, err
    assert [path.name for path in (ours / "second").iterdir()] == ["checkpoint-2"]
    status, out, err = job("shardine", ours)
    assert status == 0, err
    assert out.count("'loss'") == 4

    assert_alike(losses(ours), losses(ddp), 1e-5)
    assert_alike(torch.load(ours / "weights.pt"), torch.load(ddp / "weights.pt"), 1e-6)
    assert_alike(*(files_in(each / "tuned", ["training_args.bin"]) for each in (ours, ddp)), 1e-6)
    for folder in ("tuned", "tuned/second"):  # peft starts these at zero
        adapter = load_file(ours / folder / "adapter_model.safetensors")
        assert all(each.abs().max() > 1e-3 for key, each in adapter.items() if "lora_B" in key)
