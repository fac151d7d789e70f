"""Ranks use rank 0's buffers where DDP's would."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import shardine
from ranks import ON_CPU, on_ranks
from reference import batch, full_of


class Centred(nn.Module):
    """Its output depends on a running mean, as a quantizer's does on its codebook."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(7))

    def forward(self, x):
        if self.training:
            self.centre.data.lerp_(x.detach().mean(0), 0.5)
        return x - self.centre


def build(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), *(kind() for kind in middle), nn.Linear(7, 2))


def norm():
    return nn.BatchNorm1d(7)


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step, dist.get_rank())).square().mean().backward()
        optimizer.step()


def score(model):
    with torch.no_grad():
        return model.eval()(batch(9, 0))


@pytest.mark.parametrize("wrap", ["fully_shard", "shard"])
@on_ranks(2)
def test_evaluation_after_training_scores_rank_0s_model(wrap):
    model = getattr(shardine, wrap)(build(norm, Centred))
    train(model)
    states = [None, None]
    with torch.device("cpu"):
        own = {name: buffer.cpu().clone() for name, buffer in model.named_buffers()}
        dist.all_gather_object(states, own)
    assert not torch.equal(states[0]["2.centre"], states[1]["2.centre"])
    saved = build(norm, Centred)
    saved.load_state_dict({**{k: full_of(p) for k, p in model.named_parameters()}, **states[0]})
    assert_close(score(model), score(saved))


@pytest.mark.parametrize("broadcasts", [True, False])
@on_ranks(2, transports=ON_CPU)
def test_shard_trains_and_evaluates_as_ddp_does(broadcasts):
    def run(model):
        train(model)
        next(m for m in model.modules() if isinstance(m, nn.BatchNorm1d)).eval()
        train(model)
        return (
            score(model),
            [full_of(p.detach()) for p in model.parameters()],
            list(model.buffers()),
        )

    options = {"broadcast_buffers": broadcasts}
    assert_close(
        run(shardine.shard(build(norm, Centred), **options)),
        run(DistributedDataParallel(build(norm, Centred), **options)),
    )


@on_ranks(2, transports=ON_CPU)
def test_evaluation_right_after_a_load_of_each_ranks_statistics_uses_rank_0s():
    model = shardine.fully_shard(build(norm, Centred))
    fresh = copy.deepcopy(model)
    train(model)
    shardine.save("last", {"model": model})
    shardine.load("last", {"model": fresh})
    assert_close(score(fresh), score(model))


@on_ranks(2, transports=ON_CPU)
def test_caches_stay_each_ranks_own():
    rank = dist.get_rank()
    model = shardine.shard(build(Centred))
    model.register_buffer("scratch", torch.full((2,), rank), persistent=False)
    model.register_buffer("ragged", torch.full((1 + rank,), rank))
    train(model)
    score(model)
    model[1].centre.fill_(rank)
    score(model)
    assert {*model.scratch.tolist(), *model.ragged.tolist(), *model[1].centre.tolist()} == {rank}


@on_ranks(2)
def test_a_tied_buffer_stays_tied_on_a_rank_that_built_on_the_meta_device():
    with torch.device("meta" if dist.get_rank() else torch.get_default_device()):
        model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)))
        table = torch.arange(3.0)
    for layer in model:
        layer.register_buffer("table", table)
    shardine.fully_shard(model[0])
    shardine.fully_shard(model)
    model[0].table.add_(1)
    assert [layer.table.tolist() for layer in model] == [[1, 2, 3]] * 3


@on_ranks(2)
def test_ranks_may_register_their_buffers_in_different_orders():
    model, rank = shardine.shard(build()), dist.get_rank()
    for name in ("ab", "ba")[rank]:
        model.register_buffer(name, torch.full((3,), float(ord(name))))
    train(model)
    model.a.add_(rank)
    model.b.add_(rank)
    score(model)
    assert (model.a.tolist(), model.b.tolist()) == ([ord("a")] * 3, [ord("b")] * 3)
