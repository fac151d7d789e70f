"""Libraries' models train through `shardine.shard` as they do unsharded.

By default a sample runs, on one route each. SHARDINE_TEST_LONG=1 runs all, on every CPU route.
"""

import os

import numpy as np
import pytest
import torch

import shardine
from architectures import ARCHITECTURES
from programs import ROOT
from ranks import ON_CPU, run_ranks
from reference import assert_reference

SAMPLE = {
    "shared": ["Mamba", "BART", "Mixtral", "CLIP", "DiT", "ConvNeXt"],
    "gloo": ["Switch Transformers", "LLaVA", "DenseNet"],
    "native": ["Llama", "Wav2Vec2"],
}
if os.environ.get("SHARDINE_TEST_LONG") == "1":
    CASES = [(transport, [name]) for name in ARCHITECTURES for transport in ON_CPU]
else:
    CASES = list(SAMPLE.items())


def check(name):
    architecture = ARCHITECTURES[name]

    def loss(model, step, rank):
        """The seeds give the reference each rank's batch, dropout and dropped layers."""
        torch.manual_seed(100 * step + rank)
        np.random.seed(100 * step + rank)
        return architecture.loss(model, rank)

    def loop(trainee):
        optimizer = torch.optim.SGD(trainee.model.train().parameters(), lr=0.01, momentum=0.9)
        for step in range(3):
            optimizer.zero_grad()
            trainee.mean(lambda rank, step=step: loss(trainee.model, step, rank)).backward()
            optimizer.step()
        assert all(each.isfinite().all() for each in trainee.model.parameters())

    model = assert_reference(architecture.build, loop, 1e-4, shardine.shard).model
    assert sum(isinstance(each, shardine.FSDPModule) for each in model.modules()) > 1


def check_each(names):
    for name in names:
        try:
            check(name)
        except Exception as error:
            raise AssertionError(name) from error


@pytest.mark.parametrize(("transport", "names"), CASES, ids=lambda each: "".join(each)[:30])
def test_three_steps_match_the_reference(transport, names):
    run_ranks(check_each, {"names": names}, 2, transport)


def test_the_manual_lists_them():
    page = (ROOT / "docs/models.md").read_text()
    for name, architecture in ARCHITECTURES.items():
        rows = [line for line in page.splitlines() if line.startswith(f"| {architecture.library} ")]
        assert name in [each.strip() for row in rows for each in row.split("|")[3].split(",")]
