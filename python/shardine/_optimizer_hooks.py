"""Two hooks on every torch optimizer, for faults that would otherwise be silent."""

import functools

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardine._parameters import ShardedParameter, successor_of
from shardine.optim._base import Optimizer, parameters_of


def _refuse_replaced_parameters(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for parameter in parameters_of(optimizer.param_groups):
        if isinstance(parameter, DTensor) or not parameter.is_leaf or parameter.grad is not None:
            continue
        sharded = ShardedParameter.find(parameter) or successor_of(parameter)
        if sharded is not None and sharded.handle.grad is not None:
            raise RuntimeError(
                f"[shardine.optim] this {type(optimizer).__name__} would never update "
                f"'{sharded.name}' of unit '{sharded.unit}': it was made before sharding, or "
                "between unshard() and reshard(). Make it from the parameters of the sharded "
                "model."
            )


def _note_writes(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """torch's foreach operations bump no version of a DTensor, so a stale graph would not raise."""
    if not isinstance(optimizer, Optimizer):
        stepped = [
            p
            for p in parameters_of(optimizer.param_groups)
            if ShardedParameter.find(p) and p.grad is not None
        ]
        torch.autograd.graph.increment_version(stepped)


@functools.cache
def watch_optimizers() -> None:
    for hook in (_refuse_replaced_parameters, _note_writes):
        vars(hook)["reads_no_gradient_values"] = True  # so the scaler need not unscale for them
    register_optimizer_step_pre_hook(_refuse_replaced_parameters)
    register_optimizer_step_post_hook(_note_writes)
