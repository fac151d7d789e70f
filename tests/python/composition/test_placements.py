"""`shard_placement_fn` may name any dimension, and a parameter may have its own `grad_dtype`."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardine
from parallel import (
    Decoder,
    assert_same_weights,
    assert_trains_alike,
    cross_entropy,
    full_weights,
    is_in_shared_memory,
    layouts_of,
    named_mesh,
    shard_layers,
    tokens,
    train,
)
from ranks import ON_CPU, on_ranks


def last_dim(parameter):
    return Shard(parameter.dim() - 1)


@on_ranks(1, 3, 4)
def test_any_dimension_trains_as_one_process_does():
    size = dist.get_world_size()  # 6 columns over 4 ranks leave the last without any
    mesh = named_mesh(dp=size)
    for reshards in (True, False, *[2] * (size == 4)):
        options = {"shard_placement_fn": lambda _: Shard(-1), "reshard_after_forward": reshards}
        model = shard_layers(Decoder(), mesh=mesh, **options)
        assert_trains_alike(model, mesh)
    assert model.head.weight.placements == (Shard(1),)


@on_ranks(4, transports=ON_CPU)
def test_replicas_that_defer_their_all_reduce_and_offload():
    mesh, expected = named_mesh(replicate=2, shard=2), Decoder()
    offload = fsdp.CPUOffloadPolicy(pin_memory=False)
    model = shard_layers(Decoder(), mesh=mesh, shard_placement_fn=last_dim, offload_policy=offload)
    for step in range(2):
        model.set_requires_all_reduce(step == 1)
        for each, ranks in ((model, [dist.get_rank()]), (expected, range(4))):
            for inputs, targets in map(functools.partial(tokens, step), ranks):
                (cross_entropy(each(inputs), targets) / len(ranks)).backward()
    for own, full in zip(model.parameters(), expected.parameters(), strict=True):
        assert_close(own.grad.full_tensor(), full.grad)


@on_ranks(2, transports=("shared",))
def test_shards_are_those_of_fsdp2_and_the_dimension_changes_no_bit():
    ours, theirs = (
        shard_layers(Decoder(), each, mesh=named_mesh(dp=2), shard_placement_fn=last_dim)
        for each in (shardine.fully_shard, fsdp.fully_shard)
    )
    assert layouts_of(ours) == layouts_of(theirs)
    by_rows = shard_layers(Decoder())
    for model in (ours, by_rows):
        train(model, [dist.get_rank()], clip=lambda *_: torch.zeros(()))
    assert_close(full_weights(ours), full_weights(by_rows), rtol=0, atol=0)
    assert all(e.to_local().is_contiguous() and is_in_shared_memory(e) for e in ours.parameters())


class Normalizing(nn.Conv1d):
    """It needs a contiguous weight, and edits it in ways that autograd does and does not see."""

    def forward(self, x):
        with torch.no_grad():
            self.weight.view(-1)[::2] *= 0.5
        self.weight.data[:, 1] += 1
        return super().forward(x)


@on_ranks(2, 3)
def test_a_forward_sees_a_contiguous_weight_and_keeps_its_edits():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(Normalizing(4, 3, 5), nn.Tanh())

    model, expected = build(), build()
    shardine.fully_shard(model[0], shard_placement_fn=lambda each: Shard(each.dim() // 2))
    shardine.fully_shard(model)
    for each in (model, expected):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(2):
            each(torch.linspace(-0.2, 0.2, 28).view(1, 4, 7)).sum().backward()
            optimizer.step()
    assert_same_weights(model, expected)


@pytest.mark.parametrize("is_set_late", [False, True])
@on_ranks(2)
def test_gradients_are_summed_and_delivered_in_their_grad_dtype(is_set_late):
    model = nn.Linear(1, 4, dtype=torch.bfloat16)
    for is_late in (False, True):
        if is_late == is_set_late:
            model.weight.grad_dtype = torch.float32
        if not is_late:
            shardine.fully_shard(model)
    model = copy.deepcopy(model)
    # No partial sum of these is a bf16 number.
    for step, x in enumerate((1.0, 2.0**-10)):
        model.set_requires_gradient_sync(step == 1)
        model(torch.full((1, 1), x * 2 ** -dist.get_rank(), dtype=torch.bfloat16)).sum().backward()
    assert (model.weight.grad.dtype, model.bias.grad.dtype) == (torch.float32, torch.bfloat16)
    assert model.weight.grad.to_local().tolist() == [[0.75 * (1 + 2.0**-10)]] * 2
    before = model.weight.to_local().float()
    shardine.optim.SGD(model.parameters(), 1).step()
    assert_close(model.weight.to_local().cpu(), (before.cpu() - 0.75 * (1 + 2.0**-10)).bfloat16())
