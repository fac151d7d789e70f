"""examples/lora: on a tiny model, or with SHARDINE_TEST_PRETRAINED=1 on SmolLM2."""

import csv
import random
import runpy
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers as hf

import published
from hugging_face import IS_PRETRAINED
from programs import BUILD, ROOT, run


def test_its_losses_are_pythons_and_peft_opens_its_adapter(tmp_path):
    name, text = "HuggingFaceTB/SmolLM2-135M", ROOT / "docs/architecture.md"
    if not IS_PRETRAINED:
        torch.manual_seed(0)
        published.tied().save_pretrained(name := str(tmp_path / "base"))
        published.tokenizer().save_pretrained(name)
        text = tmp_path / "text"
        text.write_text(" ".join(random.Random(0).choices(published.WORDS, k=3000)))
    with mock.patch("sys.argv", ["export.py", str(text), str(tmp_path), name]):
        model = runpy.run_path(str(ROOT / "examples/lora/export.py"))["model"]
    for steps in (4, 10):  # the second resumes
        status, out, err = run(BUILD / "examples/lora/lora", tmp_path, steps)
        assert status == 0, out + err

    windows = torch.from_numpy(np.load(tmp_path / "tokens.npy")).long().unfold(0, 65, 64)
    optimizer, expected = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for batch in windows[:40].split(4):
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    with (tmp_path / "run/metrics.csv").open() as table:
        losses = [float(row["value"]) for row in csv.DictReader(table) if row["name"] == "loss"]
    assert losses == pytest.approx(expected, abs=1e-4)

    size = sum(file.stat().st_size for file in (tmp_path / "run/checkpoints/step-10").iterdir())
    assert size < min(10e6, (tmp_path / "model.pt2").stat().st_size / 4)
    base = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    before = base(batch).logits
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(batch).logits
    trained = model(batch).logits
    assert (adapted - trained).abs().max() < (before - trained).abs().max() / 100
    print(losses, expected, size)
