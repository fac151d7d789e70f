"""A hook on every torch optimizer, for parameters that sharding has replaced."""

import functools

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardine._former import follow_sharding
from shardine._parameters import ShardedParameter
from shardine.optim._base import parameters_of


def _step_the_shards(optimizer: torch.optim.Optimizer, *_: object) -> None:
    follow_sharding(optimizer)
    for parameter in parameters_of(optimizer.param_groups):
        if type(parameter) is not nn.Parameter or parameter.grad is not None:
            continue
        sharded = ShardedParameter.find(parameter)
        if sharded is not None and sharded.handle.grad is not None:
            raise RuntimeError(
                f"[shardine.optim] this {type(optimizer).__name__} would never update "
                f"{sharded.name!r} of unit {sharded.unit!r}: it was made between unshard() and "
                "reshard(). Make it from the parameters of the sharded model."
            )


@functools.cache
def watch_optimizers() -> None:
    # So the scaler need not unscale for it.
    vars(_step_the_shards)["reads_no_gradient_values"] = True
    register_optimizer_step_pre_hook(_step_the_shards)
