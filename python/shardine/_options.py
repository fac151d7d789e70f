"""The arguments of `fully_shard` and `shard`, as the engine takes them."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import Placement, Replicate, Shard

from shardine import _C
from shardine._bitsandbytes import is_packed
from shardine._compat.distributed import (
    FSDP2_REDUCES_IN_PARAM_DTYPE,
    concatenated,
    default_group,
    flattened,
)
from shardine._compat.modules import own_buffers
from shardine._groups import (
    accelerator_backends,
    failing_together,
    group_of,
    rank_mesh_of,
    world,
    world_mesh,
)

NO_MIXED_PRECISION = MixedPrecisionPolicy()
NO_OFFLOAD = OffloadPolicy()


class Spmd(NamedTuple):
    """The mesh that parameters are DTensors on, and its dimensions in `dp_mesh_dims`."""

    mesh: DeviceMesh
    shard_names: tuple[str, ...]
    replicate_names: tuple[str, ...]

    def data_mesh(self) -> DeviceMesh:
        """Collective."""
        names = filter(None, (self.replicate_names, self.shard_names))
        meshes = [flattened(self.mesh, each) for each in names]
        return meshes[0] if len(meshes) == 1 else concatenated(meshes)


def checked_spmd(mesh: DeviceMesh | None, dims: Any) -> Spmd:
    """Collective."""
    with failing_together(group_of(mesh) if isinstance(mesh, DeviceMesh) else world()):
        known = getattr(mesh, "mesh_dim_names", None)
        if mesh is None or known is None or not hasattr(dims, "shard_names"):
            raise ValueError(
                "[shardine.shard] dp_mesh_dims must be a DataParallelMeshDims, and the mesh must "
                f"have mesh_dim_names. Got {dims!r:.100} and {mesh!r}."
            )
        names = [*dims.shard_names, *dims.replicate_names]
        for name in names:
            if name not in known or names.count(name) > 1:
                raise ValueError(
                    f"[shardine.shard] the name {name!r} of dp_mesh_dims is not found in "
                    f"mesh_dim_names {known}, or is used twice. Name each dimension at most once."
                )
    return Spmd(mesh, tuple(dims.shard_names), tuple(dims.replicate_names))


def checked_mesh(mesh: DeviceMesh | None, module: object) -> DeviceMesh:
    """Collective. The default is all ranks, on the model's device. It picks this rank's too."""
    devices = _accelerators_of(module)
    if isinstance(mesh, DeviceMesh):
        with failing_together(group_of(mesh)):
            if mesh.ndim > 2:
                raise ValueError(
                    f"[shardine.shard] expected a 1-D mesh, or a 2-D one of (replicas, shards), "
                    f"got one of shape {tuple(mesh.shape)}. Slice it, or pass dp_mesh_dims."
                )
    else:
        with failing_together(world(devices[0].type if devices else "cpu")):
            if mesh is not None:
                _check_type(mesh, DeviceMesh)
            mesh = world_mesh(_device_type_for(module))
    if bound := default_group().bound_device_id:
        devices.append(bound)
    _C.pick_accelerator(group_of(mesh), torch.device(mesh.device_type), devices)
    return mesh


def _parameters_of(module: object) -> Iterator[nn.Parameter]:
    for each in module if isinstance(module, list | tuple) else [module]:
        yield from each.parameters() if isinstance(each, nn.Module) else ()


def _accelerators_of(module: object) -> list[torch.device]:
    devices = dict.fromkeys(parameter.device for parameter in _parameters_of(module))
    return [device for device in devices if device.type not in {"cpu", "meta"}]


def _device_type_for(module: object) -> str:
    """The parameters' accelerator; else the one that the process group was made for; else none."""
    for parameter in _parameters_of(module):
        mesh = getattr(parameter, "device_mesh", None)
        if mesh is not None or parameter.device.type not in {"cpu", "meta"}:
            return str(mesh.device_type if mesh is not None else parameter.device.type)
    backends = accelerator_backends(default_group())
    return next((device.type for device in backends), "cpu")


def _check_type(value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"[shardine.shard] expected a {kind.__name__}, got {value!r}.")


@dataclasses.dataclass(frozen=True)
class Options:
    """Making one raises for a bad value, on this rank alone."""

    mesh: DeviceMesh
    strategy: str
    reshard_after_forward: bool | int | None
    mp_policy: MixedPrecisionPolicy
    offload_policy: OffloadPolicy
    #: DDP's option. Unset, ranks take rank 0's buffers for evaluation only.
    broadcast_buffers: bool | None = None
    #: With it, `mesh` is its dimensions for data parallelism.
    spmd: Spmd | None = None

    def __post_init__(self) -> None:
        _check_type(self.strategy, str)
        _check_type(self.mp_policy, MixedPrecisionPolicy)
        _check_type(self.offload_policy, OffloadPolicy)
        if not isinstance(self.reshard_after_forward, int | None):
            raise ValueError(
                "[shardine.shard] reshard_after_forward must be a bool, an int or None, got "
                f"{self.reshard_after_forward!r}."
            )
        _ = self.policy

    @functools.cached_property
    def policy(self) -> _C.Policy:
        return self._policy(self.mp_policy.param_dtype)

    @property
    def group(self) -> _C.Group:
        return group_of(self.mesh)

    @property
    def shard_count(self) -> int:
        return 1 if self.strategy == "ddp" else self.mesh.shape[-1]

    @property
    def shard_index(self) -> int:
        return (self.mesh.get_coordinate() or [0])[-1] % self.shard_count

    @functools.cached_property
    def shard_mesh(self) -> DeviceMesh:
        """This rank's row."""
        mesh = self.mesh
        if mesh.ndim == 1:
            return mesh
        if mesh.mesh_dim_names:
            return mesh[mesh.mesh_dim_names[-1]]
        return DeviceMesh.from_group(mesh.get_group(1), mesh.device_type)

    def policy_for(self, parameter: Tensor, module: nn.Module) -> _C.Policy:
        if is_packed(module, parameter):
            return self._policy(None)
        if own_buffers(module).get("running_mean") is not None:
            return self._policy(None)  # a norm needs its weights in the dtype of its statistics
        override = getattr(self.mp_policy, "param_dtype_override_fn", None)
        dtype = override(parameter) if override else None
        if dtype not in (None, self.mp_policy.param_dtype, parameter.dtype):
            raise ValueError(
                "[shardine.shard] param_dtype_override_fn must return None, param_dtype or the "
                f"parameter's own dtype, got {dtype}."
            )
        return self.policy if dtype is None else self._policy(dtype)

    def placements_for(self, tensor: Tensor) -> tuple[Placement, ...]:
        is_sharded = tensor.dim() > 0 and self.strategy != "ddp"
        return (*[Replicate()] * (self.mesh.ndim - 1), Shard(0) if is_sharded else Replicate())

    def _policy(self, param_dtype: torch.dtype | None) -> _C.Policy:
        precision, offload = self.mp_policy, self.offload_policy
        reduce_dtype: Any = precision.reduce_dtype
        if FSDP2_REDUCES_IN_PARAM_DTYPE:
            reduce_dtype = reduce_dtype or precision.param_dtype
        for dtype in (param_dtype, reduce_dtype, precision.output_dtype):
            _check_type(dtype or torch.float32, torch.dtype)
        return _C.Policy(
            rank_mesh_of(self.mesh),
            strategy=self.strategy,
            reshard_after_forward=self.reshard_after_forward,
            param_dtype=param_dtype,
            reduce_dtype=reduce_dtype,
            output_dtype=precision.output_dtype,
            cast_forward_inputs=bool(precision.cast_forward_inputs),
            pin_memory=bool(offload.pin_memory) if isinstance(offload, CPUOffloadPolicy) else None,
            device=torch.device(self.mesh.device_type),
        )
