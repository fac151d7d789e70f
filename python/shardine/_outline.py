"""Lists a new unit's tensors for the C++ code that checks and shards them.

The checks here are those that concern Python's own kinds of modules and tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule as TorchFSDPModule
from torch.distributed.tensor import DTensor, Shard

from shardine import _C
from shardine._compat.modules import own_parameters
from shardine._former import current
from shardine._groups import failing_together
from shardine._options import Options, unsupported
from shardine._parameters import ShardedParameter, is_sharded_with
from shardine._unit import UnitState, state_of

PlacementFn = Callable[[nn.Parameter], Any]


def outline_of(
    state: UnitState, shard_placement_fn: PlacementFn | None = None
) -> "_C._ModelOutline":
    """If it raises, the other ranks raise in `_C.check_model`."""
    options = state.options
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
            elif not is_sharded_with(tensor, options):
                _check_parameter(name, tensor, shard_placement_fn)
                parameters.append((name, tensor, options.policy_for(tensor, slot.module), None))
    return state.group, options.policy, parameters, state.plain_buffers()


def _sharded_before(
    name: str, parameter: ShardedParameter, policy: _C.Policy
) -> "_C._ParameterOutline":
    return name, parameter.handle, policy, (parameter.policy, parameter.origin)


def _check_modules(state: UnitState) -> None:
    for path, module, _ in state.walk():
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
    if tied.handle.device_mesh != options.mesh:
        raise ValueError(
            f"[shardine.shard] {name!r} is tied to {tied.name!r} of unit {tied.unit!r}, which is "
            "sharded over another mesh. Give both units one mesh, or clone the weight's "
            "full_tensor()."
        )


def _check_parameter(name: str, tensor: Tensor, shard_placement_fn: PlacementFn | None) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(
            f"[shardine.shard] {name!r} is not initialized yet. Run a forward before sharding a "
            "lazy module."
        )
    if isinstance(tensor, DTensor):
        raise unsupported(f"{name!r} being a DTensor of another mesh or placement")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise unsupported(f"the tensor subclass {type(tensor).__name__} of {name!r}")
    if tensor.grad_dtype not in (None, tensor.dtype):
        raise unsupported(f"the grad_dtype {tensor.grad_dtype} of {name!r}")
    placement = shard_placement_fn(tensor) if shard_placement_fn else None  # type: ignore[arg-type]
    if placement not in (None, Shard(0)):
        raise unsupported(f"the placement {placement} for {name!r}")
