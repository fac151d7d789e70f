"""A small GPT, and the loop that trains it sharded or as one process would."""

import gc
import os

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor
from torch.nn import functional

import card
import shardine
from workloads import Workload, new_model

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
# Its vocabulary does not shard evenly.
SHAPE = Workload(width=64, layers=3, vocabulary=101, batch=2, context=16)
BFLOAT16 = {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
OFFLOAD = {"offload_policy": fsdp.CPUOffloadPolicy()}


def sharded(library=shardine, shape=SHAPE, **options):
    """Unless the options have a mesh, Shardine picks the device and starts the process group."""
    model = new_model(shape)
    if "mesh" not in options:
        model.to(card.DEVICE)
    for unit in [*model.blocks, model]:
        library.fully_shard(unit, **options)
    return model


def batch(number, rank, shape=SHAPE):
    generator = torch.Generator().manual_seed(1000 * number + rank)
    tokens = torch.randint(shape.vocabulary, (2, shape.batch, shape.context), generator=generator)
    return tokens.to(card.DEVICE)


def loss_of(model, tokens):
    return functional.cross_entropy(model(tokens[0]).flatten(0, 1).float(), tokens[1].flatten())


def weights_of(model):
    """Full tensors on the host."""
    weights = {}
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if isinstance(weight, DTensor):  # the same way for both libraries, with and without offload
            mesh = weight.device_mesh
            shards = [None] * dist.get_world_size()
            dist.all_gather_object(shards, weight.to_local().cpu())
            replica = shards[: mesh.shape[-1]]
            weight = torch.cat(replica) if weight.placements[-1].is_shard() else replica[0]
        weights[name] = weight.cpu()
    return weights


def trained(model, steps=3):
    """Its weights after steps of two micro-batches. Plain SGD shows a wrong scale."""
    is_sharded = isinstance(model, fsdp.FSDPModule)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    # First, since a copy from the host would wait for the device.
    batches = [
        [batch(number, rank) for rank in ([RANK] if is_sharded else range(RANKS))]
        for number in range(2 * steps)
    ]
    for number, tokens in enumerate(batches):
        if is_sharded:
            model.set_requires_gradient_sync(number % 4 != 2)
        (sum(loss_of(model, each) for each in tokens) / len(tokens)).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model)


def trained_alone():
    return trained(new_model(SHAPE).to(card.DEVICE))


def trained_by_fsdp2(**options):
    card.finish()
    weights = trained(sharded(fsdp, **options))
    gc.collect()
    card.forget_races()
    return weights


def gap(actual, expected):
    """The largest between two weights. NaN wins."""
    return (
        torch.stack([(actual[name] - expected[name]).abs().max() for name in expected]).max().item()
    )
