"""`shardine.testing.compare`, and the grid that it must find equal to torch's DDP."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardine
from ranks import run_alone
from reference import Block, local


def build():
    return nn.Sequential(Block(), nn.Dropout(0.2), Block(), nn.Linear(5, 3))


def train(model, way="one optimizer", is_half=False):
    optimizers = [shardine.optim.AdamW(model.parameters(), lr=0.01)]
    if way == "two optimizers":
        optimizers.append(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    # The first scale overflows, so that a step is skipped.
    scaler = shardine.GradScaler("cpu", init_scale=2.0**20, backoff_factor=2**-8, enabled=is_half)
    start = local(next(model.parameters())).clone()

    def backward(x):
        with torch.autocast("cpu", torch.float16, enabled=is_half):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()

    for _ in range(4):
        x = torch.randn(3, 5)
        for optimizer in optimizers * (2 if way == "manual" else 1):
            backward(x := x.flip(1))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        yield
    assert scaler.get_scale() == (2**12 if is_half else 1)
    assert not torch.equal(local(next(model.parameters())), start)


def assert_parity(ranks, way, is_half):
    parity = shardine.testing.compare(
        build, functools.partial(train, way=way, is_half=is_half), ranks=ranks
    )
    assert (parity.equal, parity.first_step, parity.max_difference) == (True, None, 0), parity


@pytest.mark.parametrize("is_half", [False, True], ids=["fp32", "fp16"])
@pytest.mark.parametrize("way", ["one optimizer", "two optimizers", "manual"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_parity_with_ddp(ranks, way, is_half):
    run_alone(assert_parity, {"ranks": ranks, "way": way, "is_half": is_half})


def find_planted_difference():
    def planted(model):
        ballast = torch.ones(25_000_000 if isinstance(model, shardine.FSDPModule) else 1)
        for step, _ in enumerate(train(model), 1):
            if step == 3 and len(ballast) > 1 and dist.get_rank() == 1:
                local(model[2].up.bias).detach()[0] += 1e-6
            yield

    parity = shardine.testing.compare(build, planted)
    assert (bool(parity), parity.first_step, parity.first_parameter) == (False, 3, "2.up.bias")
    assert 5e-7 < parity.max_difference < 1e-4
    assert 150e6 < parity.sharded.peak_bytes - parity.ddp.peak_bytes < 250e6
    assert "first differ at step 3, in '2.up.bias'" in str(parity)

    for bad, message in [(lambda _: None, "must yield"), (lambda _: [], "took 0 and 0 steps")]:
        with pytest.raises(RuntimeError, match=message):
            shardine.testing.compare(build, bad)


def test_parity_catches_a_planted_difference():
    run_alone(find_planted_difference, {})
