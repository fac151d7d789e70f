"""Steps sharded and unsharded weights with the same gradients, to compare their bits."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

import shardine
from shardine._dtensor import shard_like

#: Fewer rows than ranks, a row of several blocks with a tail, rows too short for codes, a vector.
SHAPES = [(1, 40), (7, 600), (33, 5), (300,), (6, 4, 3, 3)]
MATRICES = [(1, 40), (7, 600), (33, 5), (48, 64), (64, 48), (48, 64)]


def drawn(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device())


def weights(dtype=torch.float32, shapes=SHAPES):
    return nn.ParameterList(drawn(shape, seed).to(dtype) for seed, shape in enumerate(shapes))


def on_shards(model, **options):
    holder = nn.Module()
    holder.weights = model
    return shardine.shard(holder, **options)


def stepped(optimizer, steps):
    for step in steps:
        for index, each in enumerate(p for g in optimizer.param_groups for p in g["params"]):
            gradient = drawn(each.shape, 100 * (step + 1) + index).to(each.dtype)
            each.grad = shard_like(gradient, each) if isinstance(each, DTensor) else gradient
        optimizer.step()
    return optimizer


def full(value):
    if isinstance(value, dict):
        return {key: full(each) for key, each in value.items()}
    return (value.full_tensor() if isinstance(value, DTensor) else value).detach().cpu().clone()


def outcome(optimizer):
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    return list(map(full, parameters)), full(optimizer.state_dict()["state"])


def assert_same_bits(first, second):
    torch.testing.assert_close(outcome(first), outcome(second), rtol=0, atol=0)
