"""`fully_shard`, with the signature of torch's."""

from collections.abc import Iterable
from typing import Any, cast, overload

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule as TorchFSDPModule
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

from shardine import _C
from shardine._companions import add_companion
from shardine._compat.modules import has_forward, own_parameters, register_as_fully_shard
from shardine._distribution import distribute, mark_modules, watch_registrations
from shardine._former import current
from shardine._fsdp_module import FSDPModule, sharded_class
from shardine._groups import failing_together, group_of
from shardine._libraries import extend_libraries
from shardine._on_demand import watch_autograd
from shardine._optimizer_hooks import watch_optimizers
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD, Options, checked_mesh, checked_spmd
from shardine._outline import outline_of
from shardine._parameters import ShardedParameter
from shardine._parts import stop_watching_calls
from shardine._pipelining import watch_schedules
from shardine._placement import PlacementFn, choice_of
from shardine._unit import UnitState
from shardine._unsharded import stays_unsharded


@overload
def fully_shard(
    module: nn.Module,
    *,
    mesh: DeviceMesh | None = ...,
    reshard_after_forward: bool | int | None = ...,
    shard_placement_fn: PlacementFn | None = ...,
    mp_policy: MixedPrecisionPolicy = ...,
    offload_policy: OffloadPolicy = ...,
    ignored_params: Iterable[nn.Parameter] | None = ...,
    dp_mesh_dims: Any = ...,
) -> FSDPModule: ...


@overload
def fully_shard(
    module: list[nn.Module],
    *,
    mesh: DeviceMesh | None = ...,
    reshard_after_forward: bool | int | None = ...,
    shard_placement_fn: PlacementFn | None = ...,
    mp_policy: MixedPrecisionPolicy = ...,
    offload_policy: OffloadPolicy = ...,
    ignored_params: Iterable[nn.Parameter] | None = ...,
    dp_mesh_dims: Any = ...,
) -> list[FSDPModule]: ...


def fully_shard(
    module: nn.Module | list[nn.Module],
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: PlacementFn | None = None,
    mp_policy: MixedPrecisionPolicy = NO_MIXED_PRECISION,
    offload_policy: OffloadPolicy = NO_OFFLOAD,
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
) -> Any:
    """Collective: makes a module, or a list of modules, one unit, in place, and returns it.

    The unit takes the parameters that no unit below it has, so call it from the bottom up. They
    become DTensors with rank 0's values. `ignored_params` are neither sharded nor averaged.
    A 2-D mesh is (replicas, shards). Only the ranks of the mesh take part. A parameter may be a
    DTensor on other dimensions of the mesh that this one was sliced from, or a tensor subclass.
    """
    if stays_unsharded(module):
        return module
    spmd = None if dp_mesh_dims is None else checked_spmd(mesh, dp_mesh_dims)
    mesh = checked_mesh(spmd.data_mesh() if spmd else mesh, module)
    with failing_together(group_of(mesh)):
        only_replicates = spmd is not None and not spmd.shard_names
        options = Options(
            mesh,
            "ddp" if only_replicates else "full",
            None if only_replicates else reshard_after_forward,
            mp_policy,
            offload_policy,
            spmd=spmd,
        )
        state = UnitState(outermost(module), options, set(ignored_params or ()))
        own_meshes = _ask(shard_placement_fn, state) if shard_placement_fn else {}
    for own_mesh, tensors in own_meshes.items():
        add_companion(state, own_mesh, tensors)
    make_unit(state)
    return module


def _ask(shard_placement_fn: PlacementFn, state: UnitState) -> dict[DeviceMesh, list[Tensor]]:
    """Notes each new parameter's dimension, and returns those that have a mesh of their own."""
    own_meshes: dict[DeviceMesh, list[Tensor]] = {}
    for name, _, _, tensor in state.slots(own_parameters):
        if not (ShardedParameter.find(current(tensor)) or id(tensor) in state.layouts.chosen_dims):
            result = shard_placement_fn(cast("nn.Parameter", tensor))
            state.layouts.chosen_dims[id(tensor)], mesh = choice_of(name, result)
            if mesh is not None and mesh != state.options.mesh:
                own_meshes.setdefault(mesh, []).append(tensor)
    return own_meshes


def make_unit(state: UnitState) -> None:
    """Collective: shards the parameters of a new unit, and gives its modules their new class."""
    modules = state.modules
    if len(modules) > 1:
        state.paths[:] = [f"{type(each).__name__}[{index}]" for index, each in enumerate(modules)]
    with failing_together(state.group):  # first, so that an error changes nothing
        for companion in state.companions:
            _C.check_model(outline_of(companion).for_engine)
    for unit in state.with_companions():
        distribute(unit, outline_of(unit))
    for each in modules:
        each.__dict__["_shardine"] = state
        each.__class__ = sharded_class(each)
        stop_watching_calls(each)
        register_as_fully_shard(each)
    mark_modules(state)
    state.mark_ignored()
    state.bind()
    extend_libraries(module for _, module, _ in state.walk())
    watch_optimizers()
    watch_autograd()
    watch_registrations()
    watch_schedules()


def outermost(module: nn.Module | list[nn.Module]) -> list[nn.Module]:
    modules = list(dict.fromkeys(module)) if isinstance(module, list | tuple) else [module]
    if not modules or not all(isinstance(each, nn.Module) for each in modules):
        raise TypeError(
            f"[shardine.shard] expected a module or a list of modules, got {module!r:.100}."
        )
    for each in modules:
        if isinstance(each, nn.ModuleList | nn.ModuleDict) and not has_forward(each):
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
