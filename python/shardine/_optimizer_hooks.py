"""Hooks on every optimizer: they point it at the shards, and count its steps on each group."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from shardine import _C, _replaced
from shardine._former import follow_sharding
from shardine._parameters import ShardedParameter, counting_groups
from shardine._tensor import ShardedTensor
from shardine._unaveraged import new_among, refuse_unaveraged, watch_wrappers
from shardine.optim._base import Optimizer, parameters_of, with_closure


class _Parameters(NamedTuple):
    """An optimizer's parameters, sorted once for as long as they stay the same."""

    listed: list[Tensor]
    #: Those that are sharded over several ranks.
    by_group: dict[_C.Group, list[Tensor]]
    #: Those that a module shows only between `unshard()` and `reshard()`.
    unsharded: list[Tensor]
    latest_replacement: int
    #: See `new_among`.
    new: list[tuple[Tensor, str]]


_known = WeakIdKeyDictionary()


def _has_several_ranks(parameter: ShardedTensor) -> bool:
    return dist.is_initialized() and parameter.device_mesh.size() > 1


def _sorted_parameters(optimizer: torch.optim.Optimizer) -> _Parameters:
    listed = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    known: _Parameters | None = _known.get(optimizer)
    if (
        known
        and known.latest_replacement == _replaced.latest
        and len(listed) == len(known.listed)
        and all(map(operator.is_, listed, known.listed))
    ):
        return known
    _replaced.refuse_replaced(optimizer, listed)
    known = _Parameters(listed, {}, [], _replaced.latest, [])
    plain: list[Tensor] = []
    for parameter in parameters_of(optimizer.param_groups):
        if not isinstance(parameter, ShardedTensor) and ShardedParameter.find(parameter):
            known.unsharded.append(parameter)
        elif isinstance(parameter, ShardedTensor) and _has_several_ranks(parameter):
            for group in counting_groups(parameter):
                known.by_group.setdefault(group, []).append(parameter)
        elif type(parameter) is nn.Parameter:
            plain.append(parameter)
    known.new.extend(new_among(plain))
    _known[optimizer] = known
    return known


def _refuse_unsharded(optimizer: torch.optim.Optimizer, parameter: Tensor) -> None:
    sharded = ShardedParameter.find(parameter)
    if (
        sharded is not None
        and (sharded.is_presented or parameter.grad is None)
        and sharded.handle.grad is not None
    ):
        raise RuntimeError(
            f"[shardine.optim] this {type(optimizer).__name__} would never update "
            f"{sharded.name!r} of unit {sharded.unit!r}: it was made between unshard() and "
            "reshard(). Make it from the parameters of the sharded model."
        )


def _begin_step(optimizer: torch.optim.Optimizer) -> None:
    # Our own step marks its parameters as written before it fails, so its state needs no watching.
    state = {} if isinstance(optimizer, Optimizer) else optimizer.state
    for group, shards in _known[optimizer].by_group.items():
        _C.begin_step(group, shards, state)


def _finish_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    known = _known.get(optimizer)
    for group in known.by_group if known else ():
        _C.finish_step(group)


def _stepping_after(optimizer: torch.optim.Optimizer, closure: Callable[..., Any]) -> Any:
    """A closure is no part of the step. Each stretch between two of its calls counts as one."""
    has_begun = False

    @functools.wraps(closure)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_begun
        if has_begun:
            _finish_step(optimizer)
        has_begun = False
        loss = closure(*args, **kwargs)
        _begin_step(optimizer)
        has_begun = True
        return loss

    return run


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    follow_sharding(optimizer)
    parameters = _sorted_parameters(optimizer)
    for parameter in parameters.unsharded:
        _refuse_unsharded(optimizer, parameter)
    refuse_unaveraged(optimizer, parameters.new)
    if not parameters.by_group:
        return None
    wrapped = with_closure(args, kwargs, functools.partial(_stepping_after, optimizer))
    if wrapped is None:
        _begin_step(optimizer)
    return wrapped


def _as_hook(function: Callable[..., Any]) -> Any:
    hook = torch.compiler.disable(function)
    vars(hook)["reads_no_gradient_values"] = True  # so the scaler need not unscale for it
    return hook


@functools.cache
def watch_optimizers() -> None:
    watch_wrappers()
    register_optimizer_step_pre_hook(_as_hook(_before_step))
    register_optimizer_step_post_hook(_as_hook(_finish_step))
