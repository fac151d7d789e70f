"""Pipeline stages: which schedules can run them, and which ranks have the other stages."""

import functools
from typing import Any

import torch
import torch.distributed.fsdp as torch_fsdp

from shardine._compat.distributed import default_group
from shardine._compat.pipelining import before_schedule_steps, splits_backward
from shardine._parameters import ShardedParameter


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


@functools.cache
def watch_schedules() -> None:
    before_schedule_steps(_note_stages)
