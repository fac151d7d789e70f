"""What a pipeline schedule is about to run, which it has no hook for."""

import functools
from collections.abc import Callable
from typing import Any

from torch.distributed.pipelining import schedules


def before_schedule_steps(hook: Callable[[Any, list[Any]], None]) -> None:
    """Every schedule's `step` first calls `hook` with the schedule and this rank's stages."""

    def watch(cls: Any, stages_of: Callable[[Any], list[Any]]) -> None:
        original = cls.step

        @functools.wraps(original)
        def step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            hook(self, stages_of(self))
            return original(self, *args, **kwargs)

        cls.step = step

    watch(schedules.PipelineScheduleSingle, lambda schedule: [schedule._stage])
    watch(schedules.PipelineScheduleMulti, lambda schedule: list(schedule._stages))


def splits_backward(schedule: Any) -> bool:
    """Whether any rank computes the gradients of inputs and of weights apart."""
    order = getattr(schedule, "pipeline_order_with_comms", None) or getattr(
        schedule, "pipeline_order", None
    )
    return any(
        each.computation_type == schedules._ComputationType.BACKWARD_WEIGHT
        for actions in (order or {}).values()
        for action in filter(None, actions)
        for each in getattr(action, "sub_actions", None) or [action]
    )
