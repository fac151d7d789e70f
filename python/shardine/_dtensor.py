"""All that Shardine does with DTensors."""

from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from shardine import _C
from shardine._groups import group_of


def placements_for(tensor: Tensor) -> tuple[Placement]:
    return (Shard(0),) if tensor.dim() > 0 else (Replicate(),)


def wrap(rows: Tensor, shape: torch.Size, mesh: DeviceMesh) -> DTensor:
    """This rank's rows as a DTensor. Dim 0 is outermost, so the whole has the same strides."""
    return _from_spec(
        rows, DTensorSpec(mesh, placements_for(rows), TensorMeta(shape, rows.stride(), rows.dtype))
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


def align_gradient(parameter: DTensor) -> DTensor:
    """Cuts a gradient as its parameter is cut. Tensor parallelism can leave it a partial sum."""
    gradient = parameter.grad = cut_like(cast("Tensor", parameter.grad), parameter)
    return gradient


def groups_cutting(tensor: DTensor) -> list[_C.Group]:
    """The groups whose ranks each hold another part of this tensor."""
    mesh = tensor.device_mesh
    return [
        group_of(mesh.get_group(dim))
        for dim, placement in enumerate(tensor.placements)
        if not placement.is_replicate() and mesh.size(dim) > 1
    ]
