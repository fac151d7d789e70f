"""Lists a new unit's tensors for the C++ code that checks and shards them.

The checks here are those that concern Python's own kinds of modules and tensors.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule as TorchFSDPModule

from shardine import _C, _bitsandbytes, _buffers
from shardine._compat.dtensor import local_of
from shardine._compat.modules import own_parameters
from shardine._former import current
from shardine._groups import failing_together
from shardine._options import Options
from shardine._parameters import ShardedParameter
from shardine._placement import Placed, place
from shardine._slots import Slot
from shardine._splitting import check_subclass
from shardine._tensor.subclasses import is_wrapper
from shardine._unit import UnitState, state_of


class Outline(NamedTuple):
    for_engine: "_C._ModelOutline"
    #: Each new parameter and its place, by the id of the tensor that the engine gets for it.
    new: dict[int, tuple[Tensor, Placed]]


def outline_of(state: UnitState) -> Outline:
    """If it raises, the other ranks raise in `_C.check_model`."""
    options = state.options
    new: dict[int, tuple[Tensor, Placed]] = {}
    with failing_together(state.group):
        _check_modules(state)
        # Units below have each been sharded without seeing the others' memory.
        parameters = [
            _sharded_before(name, known, known.policy)
            for module in state.modules
            for name, tensor in module.named_parameters()
            if (known := ShardedParameter.find(tensor))
        ]
        for slot in state.slots(own_parameters):
            name, tensor = slot.name, current(slot.tensor)
            if tied := ShardedParameter.find(tensor):
                _check_same_mesh(name, tied, options)
                parameters.append(
                    _sharded_before(name, tied, options.policy_for(tied.handle, slot.module))
                )
            elif not nn.parameter.is_lazy(tensor) and tensor.is_nested:
                # It has no shape to plan with, and the engine refuses it.
                parameters.append((name, tensor, options.policy, None))
            elif state.placed_of(tensor) is None:
                policy, placed = _plan(state, slot, tensor)
                new[id(local_of(tensor))] = tensor, placed
                parameters.append((name, local_of(tensor), policy, None))
    return Outline((state.group, options.policy, parameters, _buffers.plain(state)), new)


def _plan(state: UnitState, slot: Slot, tensor: Tensor) -> tuple[_C.Policy, Placed]:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(
            f"[shardine.shard] {slot.name!r} is not initialized yet. Run a forward before sharding "
            "a lazy module."
        )
    local, options = local_of(tensor), state.options
    policy = options.policy_for(tensor, slot.module).on_dim(
        state.layouts.chosen_dims.get(id(tensor), 0), slot.name, tensor.shape, not is_wrapper(local)
    )
    placed = place(slot.name, tensor, policy.dim, options)
    if is_wrapper(local):
        check_subclass(slot.name, local, policy.dim, options)
    return policy, placed


def _sharded_before(
    name: str, parameter: ShardedParameter, policy: _C.Policy
) -> "_C._ParameterOutline":
    return name, parameter.handle, policy, (parameter.policy, parameter.origin)


def _check_modules(state: UnitState) -> None:
    for path, module, owner in state.walk():
        if owner is state:
            _bitsandbytes.check_quantized(path or state.name, module)
            _bitsandbytes.release_weight(module)
        if (
            isinstance(module, torch.jit.ScriptModule)
            and next(module.parameters(), None) is not None
        ):
            raise ValueError(
                f"[shardine.shard] {path or state.name!r} is a ScriptModule, whose weights Python "
                "cannot swap. Shard the module that it was made from."
            )
        if isinstance(module, TorchFSDPModule) and state_of(module) is None:
            raise ValueError(
                f"[shardine.shard] {path!r} was sharded by torch's fully_shard. Use one of the "
                "two for the whole model."
            )


def _check_same_mesh(name: str, tied: ShardedParameter, options: Options) -> None:
    if tied.mesh != options.mesh:
        raise ValueError(
            f"[shardine.shard] {name!r} is tied to {tied.name!r} of unit {tied.unit!r}, which is "
            "sharded over another mesh. Give both units one mesh, or clone the weight's "
            "full_tensor()."
        )
