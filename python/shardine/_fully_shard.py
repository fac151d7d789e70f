"""`fully_shard`, with the signature of torch's."""

from collections.abc import Callable, Iterable
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule as TorchFSDPModule
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor, Shard

from shardine import _C
from shardine._compat.modules import mark_as_fsdp, own_buffers, own_parameters
from shardine._former import FormerParameter, current
from shardine._fsdp_module import FSDPModule, sharded_class
from shardine._groups import failing_together, group_of
from shardine._optimizer_hooks import watch_optimizers
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD, Options, checked_mesh, unsupported
from shardine._parameters import (
    Origin,
    ShardedParameter,
    is_sharded_with,
    origin_of,
    shard_parameter,
)
from shardine._to_empty import watch_to_empty
from shardine._unit import Slot, UnitState, state_of
from shardine._unsharded import stays_unsharded

_PlacementFn = Callable[[nn.Parameter], Any]


@overload
def fully_shard(
    module: nn.Module,
    *,
    mesh: DeviceMesh | None = ...,
    reshard_after_forward: bool | int | None = ...,
    shard_placement_fn: _PlacementFn | None = ...,
    mp_policy: MixedPrecisionPolicy = ...,
    offload_policy: OffloadPolicy = ...,
    ignored_params: Iterable[nn.Parameter] | None = ...,
    dp_mesh_dims: None = ...,
) -> FSDPModule: ...


@overload
def fully_shard(
    module: list[nn.Module],
    *,
    mesh: DeviceMesh | None = ...,
    reshard_after_forward: bool | int | None = ...,
    shard_placement_fn: _PlacementFn | None = ...,
    mp_policy: MixedPrecisionPolicy = ...,
    offload_policy: OffloadPolicy = ...,
    ignored_params: Iterable[nn.Parameter] | None = ...,
    dp_mesh_dims: None = ...,
) -> list[FSDPModule]: ...


def fully_shard(
    module: nn.Module | list[nn.Module],
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: _PlacementFn | None = None,
    mp_policy: MixedPrecisionPolicy = NO_MIXED_PRECISION,
    offload_policy: OffloadPolicy = NO_OFFLOAD,
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: None = None,
) -> Any:
    """Collective: makes a module, or a list of modules, one unit, in place, and returns it.

    The unit takes the parameters that no unit below it has, so call it from the bottom up. They
    become DTensors with rank 0's values. `ignored_params` are neither sharded nor averaged.
    A 2-D mesh is (replicas, shards).
    """
    if stays_unsharded(module):
        return module
    mesh = checked_mesh(mesh, module)
    with failing_together(group_of(mesh)):
        if dp_mesh_dims is not None:
            raise unsupported("dp_mesh_dims")
        options = Options(mesh, "full", reshard_after_forward, mp_policy, offload_policy)
        state = UnitState(outermost(module), options, set(ignored_params or ()))
    make_unit(state, shard_placement_fn)
    return module


def make_unit(state: UnitState, shard_placement_fn: _PlacementFn | None = None) -> None:
    """Collective: shards the parameters of a new unit, and gives its modules their new class."""
    modules = state.modules
    if len(modules) > 1:
        state.paths = [f"{type(each).__name__}[{index}]" for index, each in enumerate(modules)]
    slots = check_model(state, shard_placement_fn)

    state.share_buffers()
    for _, _, _, tensor in slots:
        if not isinstance(tensor, FormerParameter):  # or it is tied to one before it
            state.parameters.append(shard_parameter(tensor, state.options))
    for _, module, key, tensor in state.slots(own_parameters):
        if isinstance(tensor, FormerParameter):
            setattr(module, key, current(tensor))
    for each in modules:
        each.__dict__["_shardine"] = state
        each.__class__ = sharded_class(type(each))  # type: ignore[arg-type]
    for _, each, _ in state.walk():
        if state.awaits_buffers and state_of(each) is None:
            watch_to_empty(each)
        mark_as_fsdp(each)
    state.mark_ignored()
    state.bind()
    watch_optimizers()


def outermost(module: nn.Module | list[nn.Module]) -> list[nn.Module]:
    modules = list(dict.fromkeys(module)) if isinstance(module, list | tuple) else [module]
    if not modules or not all(isinstance(each, nn.Module) for each in modules):
        raise TypeError(
            f"[shardine.shard] expected a module or a list of modules, got {module!r:.100}."
        )
    for each in modules:
        if (
            isinstance(each, nn.ModuleList | nn.ModuleDict)
            and type(each).forward is nn.Module.forward
        ):
            raise ValueError(
                "[shardine.shard] fully_shard does not support containers that do not implement "
                f"forward. Shard the members of this {type(each).__name__}."
            )
        if isinstance(each, TorchFSDPModule):
            raise ValueError(
                f"[shardine.shard] this {type(each).__name__} is sharded already. Shard a module "
                "once."
            )
    inner = {below for each in modules for below in each.modules() if below is not each}
    return [each for each in modules if each not in inner]


def check_model(state: UnitState, shard_placement_fn: _PlacementFn | None = None) -> list[Slot]:
    """Collective: the parameters to shard. If any rank cannot shard them, all raise."""
    with failing_together(state.group):
        slots = _checked_slots(state, shard_placement_fn)
        policies = [
            state.options.policy,
            *(state.options.policy_for(slot.tensor) for slot in slots),
        ]
    tensors = [(slot.name, slot.tensor) for slot in slots + state.slots(own_buffers)]
    options = "".join(policy.text() for policy in policies if policy is not policies[0])
    state.awaits_buffers = state.group.check_same_model(policies[0].text() + options, tensors)
    return slots


def _checked_slots(state: UnitState, shard_placement_fn: _PlacementFn | None) -> list[Slot]:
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
    options = state.options
    slots = [slot._replace(tensor=current(slot.tensor)) for slot in state.slots(own_parameters)]
    for name, _, _, tensor in slots:
        if tied := ShardedParameter.find(tensor):
            _check_tie(name, tied, options)
    slots = [
        slot
        for slot in slots
        if not ShardedParameter.find(slot.tensor) and not is_sharded_with(slot.tensor, options)
    ]
    for name, _, _, tensor in slots:
        _check_parameter(name, tensor)
        _C.check_device(name, tensor, options.policy)
        placement = shard_placement_fn(tensor) if shard_placement_fn else None  # type: ignore[arg-type]
        if placement not in (None, Shard(0)):
            raise unsupported(f"the placement {placement} for {name!r}")
    _C.check_distinct_memory([(slot.name, slot.tensor) for slot in slots])
    _check_distinct_origins(state, slots)
    return slots


def _check_distinct_origins(state: UnitState, slots: list[Slot]) -> None:
    """The same for parameters that units below have sharded, each without seeing the other."""
    below: list[tuple[str, Tensor]] = [
        (name, tensor)
        for module in state.modules
        for name, tensor in module.named_parameters()
        if ShardedParameter.find(tensor)
    ]
    seen: dict[Origin | None, tuple[str, Tensor]] = {}
    for name, tensor in below and [*below, *((slot.name, slot.tensor) for slot in slots)]:
        origin = origin_of(tensor)
        first_name, first = seen.setdefault(origin, (name, tensor))
        if origin and first is not tensor and (first.requires_grad or tensor.requires_grad):
            raise ValueError(
                f"[shardine.shard] {first_name!r} and {name!r} are two parameters in one memory. "
                "To tie them, use the same parameter in both places; else clone one."
            )


def _check_tie(name: str, tied: ShardedParameter, options: Options) -> None:
    if tied.handle.device_mesh != options.mesh:
        raise ValueError(
            f"[shardine.shard] {name!r} is tied to {tied.name!r} of unit {tied.unit!r}, which is "
            "sharded over another mesh. Give both units one mesh, or clone the weight."
        )
    _C.check_tie(name, tied.policy, options.policy_for(tied.handle))


def _check_parameter(name: str, tensor: Tensor) -> None:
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
    _C.check_shardable(name, tensor)
