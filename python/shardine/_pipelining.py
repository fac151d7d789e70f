"""Pipeline stages: which schedules can run them, and which ranks have the other stages."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed.fsdp as torch_fsdp

from shardine._compat.distributed import default_group
from shardine._compat.pipelining import before_schedule_steps, splits_backward
from shardine._parameters import ShardedParameter

#: The parameters of the pipeline that ran last.
_latest: list["weakref.ref[ShardedParameter]"] = []


def _note_stages(schedule: Any, stages: list[Any]) -> None:
    sharded = [
        (known, stage)
        for stage in stages
        for known in filter(None, map(ShardedParameter.find, stage.submod.parameters()))
    ]
    if not sharded:
        return
    if not hasattr(torch_fsdp.FSDPModule, "finalize_backward"):
        raise NotImplementedError(
            f"[shardine.shard] the pipeline schedules of torch {torch.__version__} need the inner "
            "state of FSDP2. Upgrade to a torch that has FSDPModule.finalize_backward."
        )
    if splits_backward(schedule):
        raise NotImplementedError(
            f"[shardine.shard] {type(schedule).__name__} computes the gradients of inputs and of "
            "weights apart, as zero-bubble schedules do, which is not supported. Use "
            "ScheduleGPipe, Schedule1F1B or ScheduleInterleaved1F1B."
        )
    for known, stage in sharded:
        known.pipeline = stage.group or default_group()
    _latest[:] = [weakref.ref(known) for known, _ in sharded]


def stand_in_for_stage() -> list[torch.Tensor]:
    """A parameter without a gradient, with which a stage that clips nothing joins the others."""
    handles = (known.handle for reference in _latest if (known := reference()))
    idle: list[torch.Tensor] = [each for each in handles if each.grad is None]
    return idle[:1]


@functools.cache
def watch_schedules() -> None:
    before_schedule_steps(_note_stages)
