"""Trains one model under several settings, to compare their bits."""

import os

import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardine
from reference import batch, blocks, full_of, sharded

STRATEGIES = ["ddp", "zero1", "zero2", "full"]


def trained(model, clips=True):
    """Its weights after three steps."""
    optimizer = shardine.optim.AdamW(
        model.parameters(), lr=0.01, max_grad_norm=0.05 if clips else None
    )
    for step in range(3):
        model(batch(step, dist.get_rank())).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not clips or optimizer.grad_norm > 0.05
    return [full_of(parameter.detach()) for parameter in model.parameters()]


def assert_same_bits(settings):
    """Under `native`, which promises no order of the sum, the same within rounding.

    The model is wide enough for replicas to split its largest gradients into pieces.
    """
    is_ordered = os.environ.setdefault("SHARDINE_COLLECTIVES", "ordered") == "ordered"
    first, *others = (
        trained(sharded(lambda: blocks(7001), lambda model, o=o: shardine.shard(model, **o)).model)
        for o in settings
    )
    for options, weights in zip(settings[1:], others, strict=True):
        if is_ordered:
            assert_close(weights, first, rtol=0, atol=0, msg=lambda m, o=options: f"{o}: {m}")
        else:  # Adam makes a full step of a gradient that is only rounding
            gaps = torch.cat([(a - b).abs().flatten() for a, b in zip(weights, first, strict=True)])
            assert gaps.mean() < 1e-4, (options, gaps.mean())
    return first
