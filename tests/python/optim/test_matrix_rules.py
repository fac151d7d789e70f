"""Muon and Adafactor, which need full matrices, and Lion, which torch lacks."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardine
from given_gradients import (
    MATRICES,
    SHAPES,
    assert_same_bits,
    drawn,
    on_shards,
    outcome,
    stepped,
    weights,
)
from ranks import on_ranks
from shardine.optim import Adafactor, Lion, Muon


def matrices(dtype=torch.float32):
    return weights(dtype, MATRICES)


def layouts(model):
    """Each way to shard a copy of it."""
    size, device = dist.get_world_size(), torch.get_default_device().type
    yield on_shards(copy.deepcopy(model))
    yield on_shards(copy.deepcopy(model), strategy="ddp")
    if size == 4:
        mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("replicas", "shards"))
        yield on_shards(copy.deepcopy(model), mesh=mesh)
    holder = torch.nn.Module()
    holder.weights = copy.deepcopy(model)
    by_columns = lambda each: Shard(1) if each.dim() > 1 and each.size(1) % 4 == 0 else None  # noqa: E731
    yield shardine.fully_shard(copy.deepcopy(holder), shard_placement_fn=by_columns)
    if device == "cpu":
        yield fully_shard(holder, mesh=init_device_mesh("cpu", (size,)))


@pytest.mark.parametrize("name", ["Muon", "Adafactor"])
def test_the_signature_is_torchs(name):
    ours, theirs = (inspect.signature(getattr(x.optim, name)).parameters for x in (shardine, torch))
    for own, each in zip(ours.values(), theirs.values(), strict=False):
        assert (own.name, own.default, own.kind) == (each.name, each.default, each.kind)


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "momentum": 0.5}],
)
def test_muon_follows_torch_and_shares_its_state_dicts(options):
    ours, theirs = (cls(matrices(), lr=0.02, **options) for cls in (Muon, torch.optim.Muon))
    for first, second in ((ours, theirs), (theirs, ours)):
        for each in (first, second):
            stepped(each, range(3))
        # It orthogonalizes in bf16, where the last bit of an input can change a rounding.
        assert_close(outcome(first)[0], outcome(second)[0], rtol=0, atol=2e-3)
        assert_close(outcome(first)[1], outcome(second)[1])
        second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert (outcome(ours)[0][3] - matrices()[3]).abs().max() > 2e-2


@on_ranks(1, 2, 4)
def test_muon_ends_on_the_bits_of_one_process():
    for dtype, options in [(torch.float32, {}), (torch.bfloat16, {"master_weights": True})]:
        alone = stepped(Muon(matrices(dtype), lr=0.02, **options), range(3))
        for model in layouts(matrices(dtype)):
            assert_same_bits(stepped(Muon(model.parameters(), lr=0.02, **options), range(3)), alone)
    small = {"state_dtype": torch.int8, "stochastic_rounding": True}
    runs = [matrices(torch.bfloat16), on_shards(matrices(torch.bfloat16))]
    assert_same_bits(*(stepped(Muon(each.parameters(), **small), range(3)) for each in runs))


@on_ranks(2, transports=("shared",))
def test_each_matrix_is_orthogonalized_by_one_rank():
    def products(model):
        optimizer = stepped(Muon(model.parameters()), [0])
        with torch.profiler.profile() as recording:
            optimizer.step()
        return sum(each.name in ("aten::mm", "aten::addmm") for each in recording.events())

    alone = products(matrices())
    for strategy in ("full", "ddp"):
        dist.all_reduce(
            count := torch.tensor(own := products(on_shards(matrices(), strategy=strategy)))
        )
        assert 0 < own < alone == count


@on_ranks(1, 3, 4)
def test_adafactor_gives_torchs_unsharded_result():
    shapes = [*SHAPES, (), (8, 8)]
    for options in ({}, {"weight_decay": 0.1, "d": 2.0, "eps": (1e-3, 2.0), "maximize": True}):
        theirs = torch.optim.Adafactor(weights(shapes=shapes), foreach=False, **options)
        expected = outcome(stepped(theirs, range(3)))
        assert_close(
            outcome(stepped(Adafactor(weights(shapes=shapes), **options), range(3))), expected
        )
    expected = outcome(stepped(torch.optim.Adafactor(weights(), foreach=False), range(3)))
    for model in layouts(weights()) if dist.get_world_size() != 3 else [on_shards(weights())]:
        assert_close(outcome(stepped(Adafactor(model.parameters()), range(3))), expected)


@on_ranks(2, transports=("shared",))
def test_they_resume_from_checkpoints_and_from_torchs_state():
    for cls, build in ((Muon, matrices), (Adafactor, weights)):
        plain = build()
        theirs = stepped(getattr(torch.optim, cls.__name__)(plain), range(2))
        model = on_shards(copy.deepcopy(plain))
        first = cls(model.parameters())
        first.load_state_dict(copy.deepcopy(theirs.state_dict()))
        shardine.save(cls.__name__, {"model": model, "optimizer": first})
        model = on_shards(build(), strategy="zero1")
        second = cls(model.parameters())
        shardine.load(cls.__name__, {"model": model, "optimizer": second})
        assert_same_bits(stepped(first, [2]), stepped(second, [2]))
        assert_close(outcome(first), outcome(stepped(theirs, [2])), rtol=1e-5, atol=1e-4)


def test_muon_refuses_what_is_no_matrix_and_keeps_its_groups():
    with pytest.raises(ValueError, match=r"parameter 3 has the shape \[300\].*Give it to AdamW"):
        Muon(weights())
    with pytest.raises(ValueError, match="adjust_lr_fn"):
        Muon(matrices(), adjust_lr_fn="other")
    optimizer = Muon(matrices())
    with pytest.raises(ValueError, match="only supports 2D"):
        optimizer.add_param_group({"params": torch.ones(3, requires_grad=True)})
    assert len(optimizer.param_groups) == 1


def test_lion_follows_its_equations():
    optimizer = stepped(Lion(weights(shapes=[(9, 40)]), 0.01, (0.9, 0.99), 0.5), range(4))
    weight, mean = drawn((9, 40), 0), 0
    for step in range(4):
        gradient = drawn((9, 40), 100 * (step + 1))
        weight = weight * (1 - 0.01 * 0.5) - 0.01 * (0.9 * mean + 0.1 * gradient).sign()
        mean = 0.99 * mean + 0.01 * gradient
    assert_close(outcome(optimizer), ([weight], {0: {"exp_avg": mean}}))
