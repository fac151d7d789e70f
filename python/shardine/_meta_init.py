"""Gives a sharded model that was built on the meta device its first values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardine import _dtensor
from shardine._checkpoint.hugging_face import is_pretrained, probing_buffers
from shardine._checkpoint.model import leave_meta_device
from shardine._groups import group_of
from shardine._integration import whole_of
from shardine._parameters import ShardedParameter
from shardine._unit import state_of


def _initializer(module: nn.Module, owner: Any) -> Callable[[], object] | None:
    if owner is not None:
        return lambda: owner._init_weights(module)
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


class _WritingWholes(TorchDispatchMode):
    """For an initializer that reaches into submodules: it writes each of their weights whole."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else None
        if not (func._schema.is_mutable and isinstance(target, DTensor)) or target.is_meta:
            return func(*args, **kwargs or {})
        whole, *rest = map(whole_of, args)
        func(whole, *rest, **kwargs or {})
        first = group_of(target.device_mesh).broadcast(whole)
        target._local_tensor.copy_(_dtensor.own_rows(first, target))
        return target


def initialize(module: nn.Module, group: Any = None, owner: Any = None) -> None:
    """Collective: one module at a time is made whole and initialized, and all take rank 0's rows.

    Initializing the shards themselves would give every rank with the same seed the same rows. What
    no `reset_parameters` fills stays on the meta device, for a checkpoint to fill.
    """
    if not any(each.is_meta for each in (*module.parameters(), *module.buffers())):
        return
    group = state.group if (state := state_of(module)) else group
    owner = module if is_pretrained(module) else owner
    parameters = {key: each for key, each in module._parameters.items() if each is not None}
    own = (*parameters.values(), *module.buffers(recurse=False))
    is_due = all(each.is_meta for each in module.parameters()) or any(each.is_meta for each in own)
    for child in module.children():
        initialize(child, group, owner)
    reset = _initializer(module, owner)
    if reset is None or not is_due:
        return
    with probing_buffers(module, list(module._buffers)):
        wholes = {
            key: nn.Parameter(torch.zeros(each.shape, dtype=each.dtype), each.requires_grad)
            for key, each in parameters.items()
        }
        module._parameters.update(wholes)
        try:
            with _WritingWholes():
                reset()
        finally:
            module._parameters.update(parameters)
        for key, parameter in parameters.items():
            if parameter.is_meta:  # or it is tied to one that is done
                known = ShardedParameter.find(parameter)
                rows = group.scatter_rows(known.policy, wholes[key]) if known else wholes[key]
                leave_meta_device(parameter, rows)
