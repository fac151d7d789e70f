"""What a step asks of its process groups, as torch's profiler sees it."""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed import fsdp

import shardine
from reference import Block, Net, shard_marked, unit

LIBRARIES = (shardine, fsdp)

_KINDS = {"gather": "all-gather", "scatter": "reduce-scatter", "allreduce": "all-reduce"}


class Collective(NamedTuple):
    kind: str
    #: Of the larger of its tensors.
    numel: int
    #: The profiler does not tell that of an all-reduce.
    dtype: str


def tower(depth=4):
    """Its units differ in size, so that a collective tells whose it is."""
    return Net(
        lambda net, x, _: net.head(net.blocks(net.stem(x))),
        stem=nn.Linear(5, 5),
        blocks=nn.Sequential(*(unit(Block(7 + 4 * index)) for index in range(depth))),
        head=nn.Linear(5, 2),
    )


def sharded_by(library, build=tower, **options):
    torch.manual_seed(0)
    return shard_marked(build(), library.fully_shard, **options)


def events_of(call):
    """In the order in which they began."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        call()
    return sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())


def gloo_calls(call):
    return sum(event.name().startswith("gloo:") for event in events_of(call))


def collectives_of(call, marks=()):
    """Between them stand the names of the events in `marks`, which tell what overlaps with what."""
    found = []
    for event in events_of(call):
        name = event.name()
        if name in marks:
            found.append(name)
        elif name.startswith("c10d::"):
            kind = next(
                (kind for word, kind in _KINDS.items() if word in name.replace("_", "")), name
            )
            shapes = event.shapes()[:2]
            # torch 2.11 does not tell the shapes in a list.
            if event.dtypes()[0] == "TensorList" and hasattr(event, "structured_input_shapes"):
                shapes = event.structured_input_shapes()[0]
            found.append(Collective(kind, max(map(math.prod, shapes)), event.dtypes()[0]))
    return found


def count(collectives, kind):
    return sum(getattr(each, "kind", None) == kind for each in collectives)
