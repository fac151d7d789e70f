"""Turns a module's parameters into DTensors, and ties each DTensor to the engine."""

import functools
import weakref
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from shardine import _C, _dtensor
from shardine._deferred import first_value
from shardine._options import Options


def refuse_call(module: nn.Module, _: object) -> None:
    """A forward pre-hook of every module that shows shards."""
    for key, parameter in module._parameters.items():
        if isinstance(parameter, DTensor):
            known = ShardedParameter.find(parameter)
            place = f"the forward of unit '{known.unit}'" if known else "any unit"
            raise RuntimeError(
                f"[shardine.forward] a {type(module).__name__} was called while its weight "
                f"'{known.name if known else key}' is sharded: the call is outside {place}. Make "
                "the method that calls it a forward with register_fsdp_forward_method(), call "
                "fully_shard() on it, or put the call between unshard() and reshard()."
            )


def _refuse_gradient(sharded: "ShardedParameter", _: Tensor) -> None:
    raise RuntimeError(
        f"[shardine.backward] the loss depends on the tensor that was '{sharded.name}' of unit "
        f"'{sharded.unit}' before sharding, and that is no longer trained. Read the weight from "
        "its module instead of keeping a reference, and shard every module that shares it."
    )


class ShardedParameter:
    """One parameter: the DTensor that the module shows, its whole, and the engine's record."""

    # By the id of either tensor. A weak reference to a DTensor would stop `Module.to`.
    _by_id: ClassVar["weakref.WeakValueDictionary[int, ShardedParameter]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, handle: DTensor, policy: _C.Policy) -> None:
        self.handle = handle
        self.policy = policy
        self.whole = nn.Parameter(
            torch.empty(0, dtype=handle.dtype, device="cpu"), handle.requires_grad
        )
        self.whole.__dict__.update(_users_attributes(handle))
        self.core = _C.Parameter(policy, handle, self.whole, refuse_call)
        self.name = self.unit = ""
        self._by_id[id(handle)] = self._by_id[id(self.whole)] = self

    @classmethod
    def find(cls, tensor: Tensor | None) -> "ShardedParameter | None":
        return cls._by_id.get(id(tensor))

    def rename(self, name: str, unit: str) -> None:
        self.name, self.unit = name, unit
        self.core.rename(name, unit)


def _users_attributes(parameter: Tensor) -> dict[str, Any]:
    return {name: value for name, value in parameter.__dict__.items() if name != "_is_param"}


def _as_parameter(tensor: DTensor, model: Tensor) -> DTensor:
    handle = nn.Parameter(tensor, model.requires_grad)
    handle.__dict__.update(_users_attributes(model))
    return cast("DTensor", handle)


def copy_of(handle: DTensor) -> DTensor:
    return _as_parameter(_dtensor.wrap_like(handle._local_tensor.detach().clone(), handle), handle)


# What each plain parameter became. A module that is wrapped later finds its tied weight here.
_successors = WeakIdKeyDictionary()


def successor_of(original: Tensor) -> ShardedParameter | None:
    return cast("ShardedParameter | None", _successors.get(original))


def shard_parameter(original: Tensor, options: Options) -> ShardedParameter:
    """Collective, unless the parameter is tied to one that is sharded already."""
    sharded = successor_of(original)
    if sharded is not None and sharded.handle.device_mesh == options.mesh:
        return sharded
    policy = options.policy_for(original)
    is_first_rank = not any(options.mesh.get_coordinate() or ())
    rows = options.group.scatter_rows(policy, first_value(original, is_first_rank))
    handle = _dtensor.wrap(rows, original.shape, options.mesh, options.placements_for(rows))
    sharded = _successors[original] = ShardedParameter(_as_parameter(handle, original), policy)
    sharded.core.watch_old_views(original)
    # These were written for a whole gradient, and see this rank's, as under DDP.
    for hook in (original._backward_hooks or {}).values():
        sharded.whole.register_hook(hook)
    for hook in (original._post_accumulate_grad_hooks or {}).values():
        sharded.handle.register_post_accumulate_grad_hook(hook)
    if original.requires_grad:
        original.register_hook(functools.partial(_refuse_gradient, sharded))
    return sharded


def is_sharded_with(tensor: Tensor, options: Options) -> bool:
    return (
        isinstance(tensor, DTensor)
        and tensor.device_mesh == options.mesh
        and tensor.placements == options.placements_for(tensor)
    )
