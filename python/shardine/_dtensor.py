"""All that Shardine does with DTensors."""

from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from shardine import _C
from shardine._groups import group_of


def wrap(
    rows: Tensor, shape: torch.Size, mesh: DeviceMesh, placements: tuple[Placement, ...]
) -> DTensor:
    """This rank's rows as a DTensor. Dim 0 is outermost, so the whole has the same strides."""
    return _from_spec(
        rows, DTensorSpec(mesh, placements, TensorMeta(shape, rows.stride(), rows.dtype))
    )


def wrap_like(rows: Tensor, model: DTensor) -> DTensor:
    """Local rows as a DTensor that is cut as `model` is."""
    spec = model._spec
    if rows.dtype != model.dtype:
        spec = DTensorSpec(
            spec.mesh, spec.placements, TensorMeta(model.shape, model.stride(), rows.dtype)
        )
    return _from_spec(rows, spec)


def _from_spec(rows: Tensor, spec: DTensorSpec) -> DTensor:
    return DTensor(rows, spec, requires_grad=False)


def cut_like(tensor: Tensor, model: DTensor) -> DTensor:
    """A whole tensor, or a DTensor, cut as `model` is."""
    if isinstance(tensor, DTensor):
        return (
            tensor
            if tensor.placements == model.placements
            else tensor.redistribute(placements=model.placements)
        )
    return distribute_tensor(
        tensor.detach(), model.device_mesh, model.placements, src_data_rank=None
    )


def shard_count(tensor: DTensor) -> int:
    """Over how many ranks its rows are cut."""
    mesh = tensor.device_mesh
    return 1 if tensor.placements[-1].is_replicate() else mesh.size(mesh.ndim - 1)


def own_rows(whole: Tensor, model: DTensor) -> Tensor:
    """The view of a whole tensor that this rank would own, were it cut by rows as `model` is."""
    mesh = model.device_mesh
    return _C.rows_of(whole, shard_count(model), mesh.get_local_rank(mesh.ndim - 1))


def align_gradient(parameter: DTensor) -> DTensor:
    """Cuts a gradient as its parameter is cut. Tensor parallelism can leave it a partial sum."""
    gradient = parameter.grad = cut_like(cast("Tensor", parameter.grad), parameter)
    return gradient


def spread_of(tensor: DTensor) -> tuple[_C.Group, bool]:
    """The ranks that hold a tensor, and whether this is the first of those with the same part."""
    mesh = tensor.device_mesh
    places = zip(tensor.placements, mesh.get_coordinate() or (), strict=True)
    return group_of(mesh), not any(index for placement, index in places if placement.is_replicate())
