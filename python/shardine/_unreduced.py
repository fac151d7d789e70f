"""Keeps optimizers from stepping with a gradient that is not reduced yet."""

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardine._parameters import ShardedParameter
from shardine.optim._base import Optimizer, parameters_of, with_closure


def _refuse_step(optimizer: torch.optim.Optimizer) -> None:
    for parameter in parameters_of(optimizer.param_groups):
        known = ShardedParameter.find(parameter)
        if known is not None and not isinstance(known.handle.grad, DTensor | None):
            raise RuntimeError(
                f"[shardine.optim] the gradient of {known.name!r} is not reduced yet. Run a "
                "backward with gradient sync on, and set_requires_all_reduce too, before stepping."
            )


def _checking_after(optimizer: torch.optim.Optimizer, closure: Any) -> Any:
    @functools.wraps(closure)
    def checked(*args: Any, **kwargs: Any) -> Any:  # it may run the backward that reduces
        loss = closure(*args, **kwargs)
        _refuse_step(optimizer)
        return loss

    return checked


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(optimizer, Optimizer):  # it checks by itself
        return None
    wrapped = with_closure(args, kwargs, functools.partial(_checking_after, optimizer))
    if wrapped is None:
        _refuse_step(optimizer)
    return wrapped


@functools.cache
def watch_steps() -> None:
    """Only programs that turn gradient sync off pay for it."""
    vars(_before_step)["reads_no_gradient_values"] = True
    register_optimizer_step_pre_hook(_before_step)
