"""The hooks of `step_in_backward`. See Note [Stepping in backward]."""

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardine import _C
from shardine._compat.dynamo import never_compiled
from shardine._compat.optim import check_before_clipping, post_accumulate_hooks
from shardine._former import current, follow_sharding

if TYPE_CHECKING:
    from shardine.optim._base import Optimizer


class _Hook:
    """A parameter has at most one, which serves the optimizer that has taken it last."""

    optimizer: "weakref.ref[Optimizer]"
    group: int
    index: int  # in the group
    position: int  # in the optimizer

    def living_optimizer(self) -> "Optimizer | None":
        optimizer = self.optimizer()
        is_on = optimizer and optimizer.param_groups[self.group].get("step_in_backward")
        return optimizer if is_on else None

    @never_compiled
    def __call__(self, parameter: Tensor) -> None:
        if (optimizer := self.living_optimizer()) is None:
            return
        known, steps = _known(parameter), optimizer._backward_steps
        if (
            known
            and not known.core.is_delivering
            and not (steps and steps.has_stepped(self.position))
        ):
            return  # a penalty has reached the shard, and the model's gradient is yet to come
        try:
            _check_is_reduced(parameter)
            if optimizer.param_groups[self.group]["params"][self.index] is not parameter:
                follow_sharding(optimizer)
            optimizer._step_in_backward(parameter, self.group, self.index, self.position)
        finally:
            _C.drop_gradients([parameter])


def _check_is_reduced(parameter: Tensor) -> None:
    if not hasattr(parameter, "placements") and dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError(
            "[shardine.optim] step_in_backward would step an unsharded parameter before the ranks "
            "have averaged its gradient. Shard it, if need be with strategy='ddp'."
        )


def _hook_of(parameter: Tensor) -> _Hook | None:
    for hook in post_accumulate_hooks(parameter):
        if isinstance(hook, _Hook):
            return hook
    return None


def steps_in_backward(parameter: Tensor) -> bool:
    hook = _hook_of(parameter) if _C.BackwardSteps.exist() else None
    return hook is not None and hook.living_optimizer() is not None


def any_steps_in_backward(parameters: Iterable[Tensor]) -> bool:
    return _C.BackwardSteps.exist() and any(map(steps_in_backward, map(current, parameters)))


def refuse_clipping(parameters: Iterable[Tensor]) -> None:
    if any_steps_in_backward(parameters):
        _C.refuse_clipping_in_backward()


def _known(parameter: Tensor) -> Any:
    """Optimizers do not import the sharding, which takes a second."""
    sharding = sys.modules.get("shardine._parameters")
    return sharding and sharding.ShardedParameter.find(parameter)


def _tell_engine(parameters: list[Tensor]) -> None:
    for parameter in map(current, parameters):
        if known := _known(parameter):
            known.core.options.steps_in_backward = steps_in_backward(parameter)


@functools.cache
def _watch_torch() -> None:
    """Its clipping would find no gradient, and its scaler would notice only after the update."""
    check_before_clipping(refuse_clipping)
    scale = torch.amp.GradScaler.scale

    @functools.wraps(scale)
    def noting(self: Any, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        if isinstance(scaled, Tensor) and scaled is not outputs:
            _C.BackwardSteps.note_scaled(scaled)
        return scaled

    torch.amp.GradScaler.scale = noting  # type: ignore[method-assign]


def hook_group(optimizer: "Optimizer", group: int) -> None:
    """Frozen parameters get their hooks once they have had a gradient."""
    _watch_torch()
    first = sum(len(each["params"]) for each in optimizer.param_groups[:group])
    taken = []
    for index, parameter in enumerate(map(current, optimizer.param_groups[group]["params"])):
        hook = _hook_of(parameter)
        if hook is None and not parameter.requires_grad:
            continue
        if hook is None:
            parameter.register_post_accumulate_grad_hook(hook := _Hook())
        elif hook.optimizer() is optimizer:
            continue
        hook.optimizer, hook.group = weakref.ref(optimizer), group
        hook.index, hook.position = index, first + index
        taken.append(parameter)
    if taken:
        _tell_engine(taken)
        weakref.finalize(optimizer, _tell_engine, taken).atexit = False
