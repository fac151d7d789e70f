"""Where a parameter's shards go: the mesh and the placements that FSDP2 gives it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardine._compat.distributed import concatenated
from shardine._compat.dtensor import (
    DTensorSpec,
    TensorMeta,
    local_tensor,
    shard_placement,
    spec_of,
    split_of,
)
from shardine._groups import arrangement_of
from shardine._options import Options
from shardine._tensor import ShardedTensor, layout

PlacementFn = Callable[[nn.Parameter], Any]


class Placed(NamedTuple):
    """How parameters are sharded, whatever their shapes."""

    #: Of the sharded parameter.
    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    #: The dimension that the engine shards.
    dim: int = 0
    #: Of a parameter that was a DTensor before sharding, and is one again in forward.
    outer_mesh: DeviceMesh | None = None
    outer_placements: tuple[Placement, ...] = ()
    #: The dimensions of that mesh over which the engine reduces gradients.
    data_dims: tuple[int, ...] = ()

    def outer_spec(self, shape: torch.Size, dtype: torch.dtype) -> DTensorSpec | None:
        if self.outer_mesh is None:
            return None
        meta = TensorMeta(shape, torch.empty(shape, device="meta").stride(), dtype)
        return DTensorSpec(self.outer_mesh, self.outer_placements, meta)

    def unsharded_shape(self, shape: torch.Size) -> torch.Size:
        """Of what the engine all-gathers: under tensor parallelism, this rank's local tensor."""
        outer = self.outer_spec(shape, torch.float32)
        return layout.own_rows(torch.empty(shape, device="meta"), outer).shape if outer else shape


class Layouts:
    """How one unit shards its parameters. A deep copy of the unit knows its own by that."""

    def __init__(self) -> None:
        #: While the unit is being sharded: what `shard_placement_fn` chose, by the parameter's id.
        self.chosen_dims: dict[int, int] = {}
        self._known: dict[tuple[DeviceMesh, tuple[Placement, ...]], Placed] = {}

    def copy(self) -> "Layouts":
        clone = Layouts()
        clone._known = dict(self._known)
        return clone

    def add(self, placed: Placed) -> Placed:
        """Returns an equal one that it has, so that parameters share one mesh object."""
        known = self._known.setdefault((placed.mesh, placed.placements), placed)
        return known if known == placed else placed

    def find(self, tensor: Tensor, options: Options) -> Placed | None:
        if not isinstance(tensor, DTensor):
            return None
        key, is_ours = (tensor.device_mesh, tensor.placements), isinstance(tensor, ShardedTensor)
        if is_ours and key in self._known:
            return self._known[key]
        is_by_default = key == (options.mesh, options.placements_for(tensor))
        return Placed(*key) if is_by_default and options.spmd is None else None


def _refusal(name: str, fault: str) -> ValueError:
    return ValueError(f"[shardine.shard] {name!r} {fault}")


def choice_of(name: str, result: Any) -> tuple[int, DeviceMesh | None]:
    """The dimension, and a mesh of the parameter's own, in what `shard_placement_fn` returned."""
    info = getattr(result, "mesh_info", None)  # of torch's ShardPlacementResult
    placement = result if info is None else result.placement
    if placement is not None and type(placement) is not Shard:
        raise _refusal(
            name,
            f"got {placement!r:.100} from shard_placement_fn. Return a Shard, a "
            "ShardPlacementResult or None.",
        )
    if info is not None and (info.mesh.ndim > 2 or info.shard_mesh_dim != info.mesh.ndim - 1):
        raise _refusal(
            name,
            f"got the mesh {info.mesh} from shard_placement_fn, to shard over its dimension "
            f"{info.shard_mesh_dim}. Pass a 1-D mesh, or a 2-D one of (replicas, shards).",
        )
    return placement.dim if placement else 0, None if info is None else info.mesh


def place(name: str, tensor: Tensor, dim: int, options: Options) -> Placed:
    """`dim` is one that the tensor has."""
    is_sharded = tensor.dim() > 0 and options.strategy != "ddp"
    replicas = [Replicate()] * (options.mesh.ndim - 1)
    if not isinstance(tensor, DTensor):
        if options.spmd is not None:
            raise _refusal(
                name,
                "is a plain tensor. With dp_mesh_dims, all parameters must be DTensors on the full "
                "SPMD mesh. Call distribute_module on the model first.",
            )
        return Placed(options.mesh, (*replicas, Shard(dim) if is_sharded else Replicate()), dim)
    _check_boxes(name, tensor)
    if options.spmd is not None:
        return _within_mesh(name, tensor, dim, options, is_sharded)
    mesh, placements = tensor.device_mesh, tensor.placements
    try:
        both = concatenated([options.mesh, mesh])
    except (RuntimeError, AssertionError, TypeError) as error:
        raise _refusal(
            name,
            f"is a DTensor on {mesh}, which does not combine with {options.mesh}, the mesh to "
            "shard it over. Pass other dimensions of the mesh that it was sliced from, such as "
            "mesh['dp'] beside mesh['tp'], or pass its own mesh with dp_mesh_dims.",
        ) from error
    own = shard_placement(dim, _parts_of(dim, tensor, 0)) if is_sharded else Replicate()
    return Placed(both, (*replicas, own, *placements), dim, mesh, placements)


def _check_boxes(name: str, tensor: DTensor) -> None:
    if arrangement_of(tensor.device_mesh, tensor.placements) is None:
        raise _refusal(
            name, f"is placed as {tensor.placements}. Give it Shard or Replicate placements."
        )
    expected = layout.own_rows(torch.empty(tensor.shape, device="meta"), spec_of(tensor)).shape
    if (shape := local_tensor(tensor).shape) != expected:
        raise _refusal(
            name,
            f"has a local tensor of shape {list(shape)}, where its placements give this rank "
            f"{list(expected)}. Split it as torch.chunk does.",
        )


def _parts_of(dim: int, tensor: DTensor, first: int) -> int:
    """Into how many the mesh dimensions from `first` on divide this dimension of the tensor."""
    return math.prod(
        tensor.device_mesh.size(index)
        for index, split in enumerate(map(split_of, tensor.placements))
        if index >= first and split and split[0] == dim
    )


def _within_mesh(
    name: str, tensor: DTensor, dim: int, options: Options, is_sharded: bool
) -> Placed:
    """For `dp_mesh_dims`. Several dimensions that shard become one."""
    assert options.spmd is not None
    mesh, shard_names, replicate_names = options.spmd
    if tensor.device_mesh != mesh:
        raise _refusal(
            name,
            f"is a DTensor on {tensor.device_mesh}. With dp_mesh_dims it must be on the same mesh "
            f"that fully_shard got, {mesh}.",
        )
    names = list(mesh.mesh_dim_names or ())
    data_dims = tuple(map(names.index, (*shard_names, *replicate_names)))
    for index in data_dims:
        if not tensor.placements[index].is_replicate():
            raise _refusal(
                name,
                f"is placed as {tensor.placements[index]} on {names[index]!r}. Expected "
                "Replicate() on each dimension of dp_mesh_dims.",
            )
    placements = dict(zip(names, tensor.placements, strict=True))
    first = min(map(names.index, shard_names), default=0)
    if is_sharded:
        placements[names[first]] = shard_placement(dim, _parts_of(dim, tensor, first))
    own_mesh, own = mesh, list(placements.values())
    if len(shard_names) > 1:
        meshes, own = [], []
        for index, each in enumerate(names):
            if index == first:
                meshes.append(options.mesh)
                own += [*[Replicate()] * (options.mesh.ndim - 1), placements[each]]
            elif index not in data_dims:
                meshes.append(mesh[each])
                own.append(placements[each])
        own_mesh = concatenated(meshes)
    return Placed(own_mesh, tuple(own), dim, mesh, tensor.placements, data_dims)
