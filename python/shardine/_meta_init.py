"""Gives a sharded model that was built on the meta device its first values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardine._checkpoint.hugging_face import is_pretrained
from shardine._checkpoint.model import leave_meta_device
from shardine._parameters import ShardedParameter
from shardine._unit import state_of


def _initializer(module: nn.Module, owner: Any) -> Callable[[], object] | None:
    if owner is not None:
        return lambda: owner._init_weights(module)
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def initialize(module: nn.Module, group: Any = None, owner: Any = None) -> None:
    """Collective: one module at a time is made whole and initialized, and all take rank 0's rows.

    Initializing the shards themselves would give every rank with the same seed the same rows. A
    module with no `reset_parameters` stays on the meta device, for a checkpoint to fill.
    """
    group = state.group if (state := state_of(module)) else group
    owner = module if is_pretrained(module) else owner
    for child in module.children():
        initialize(child, group, owner)
    parameters = {key: each for key, each in module._parameters.items() if each is not None}
    buffers = [each for each in module._buffers.values() if each is not None and each.is_meta]
    reset = _initializer(module, owner)
    if reset is None or not (buffers or any(each.is_meta for each in parameters.values())):
        return
    with torch.no_grad(), torch.device("cpu"):
        for buffer in buffers:
            leave_meta_device(buffer, torch.zeros(buffer.shape, dtype=buffer.dtype))
        wholes = {
            key: nn.Parameter(torch.zeros(each.shape, dtype=each.dtype), each.requires_grad)
            for key, each in parameters.items()
        }
        module._parameters.update(wholes)
        try:
            reset()
        finally:
            module._parameters.update(parameters)
        for key, parameter in parameters.items():
            if parameter.is_meta:  # or it is tied to one that is done
                known = ShardedParameter.find(parameter)
                rows = group.scatter_rows(known.policy, wholes[key]) if known else wholes[key]
                leave_meta_device(parameter, rows)
