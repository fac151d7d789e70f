"""What the engine, the optimizers and checkpoints do with DTensors, ours or torch's FSDP2's."""

from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor

from shardine import _C
from shardine._compat.dtensor import DTensorSpec, TensorMeta, spec_of
from shardine._groups import group_among, group_of, is_within
from shardine._tensor import ShardedTensor, classes, layout


def wrap(
    rows: Tensor, shape: torch.Size, mesh: DeviceMesh, placements: tuple[Placement, ...]
) -> ShardedTensor:
    """This rank's shard as a DTensor. Rows have the strides of the full tensor."""
    spec = DTensorSpec(mesh, placements, TensorMeta(shape, rows.stride(), rows.dtype))
    if not classes.is_by_rows(spec):
        full = torch.empty(shape, dtype=rows.dtype, device="meta")
        spec = layout.spec_for(full, spec, is_replicated=False)
    return layout.from_rows(rows, spec)


def _in_class_of(model: DTensor, tensor: DTensor) -> DTensor:
    if not isinstance(model, ShardedTensor):
        tensor.__class__ = DTensor
    return tensor


def wrap_like(rows: Tensor, model: DTensor) -> DTensor:
    """Local rows as a DTensor that is sharded as `model` is, and is ours if that is."""
    return _in_class_of(model, layout.from_rows(rows, spec_of(model)))


def wrap_beside(rows: Tensor, shape: list[int], model: DTensor) -> DTensor:
    """The same for a contiguous tensor of another shape."""
    full = torch.empty(shape, dtype=rows.dtype, device="meta")
    spec = layout.spec_for(full, spec_of(model), is_replicated=False)
    return _in_class_of(model, layout.from_rows(rows, spec))


def sharding_of(tensor: DTensor) -> tuple[_C.ShardSpec, _C.Group]:
    spec = spec_of(tensor)
    return layout.shard_spec(spec.shape, spec), group_of(spec.mesh)


def shard_like(tensor: Tensor, model: DTensor) -> DTensor:
    """A full tensor, or a DTensor, sharded as `model` is."""
    if isinstance(model, ShardedTensor):
        return layout.shard_like(tensor, model)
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
    """Over how many ranks it is sharded."""
    return classes.shard_count(spec_of(tensor))


def own_rows(full: Tensor, model: DTensor) -> Tensor:
    """The view of a full tensor that this rank would own, were it sharded as `model` is."""
    return layout.own_rows(full, spec_of(model))


def align_gradient(parameter: DTensor) -> DTensor:
    """Shards a gradient as its parameter is. Tensor parallelism can leave it a partial sum."""
    gradient = parameter.grad = shard_like(cast("Tensor", parameter.grad), parameter)
    return gradient


def holders_of(tensor: DTensor) -> tuple[_C.Group, bool, _C.Group | None]:
    """The ranks that hold a tensor, whether this is the first of those with the same shard, and the
    ranks that have the other stages of its pipeline."""
    from shardine._parameters import ShardedParameter  # it needs this module

    mesh, known = tensor.device_mesh, ShardedParameter.find(tensor)
    dims = zip(tensor.placements, mesh.get_coordinate() or (), strict=True)
    is_first = not any(index for placement, index in dims if placement.is_replicate())
    stages = group_among(known.pipeline) if known and known.pipeline else None
    group = group_of(mesh)
    # The ranks of the unit around it train on other data, so what they hold is no copy of it.
    outer = getattr(known and known.owner(), "outer_group", None)
    if outer is not None and is_within(group, outer):
        group = outer
    return group, is_first, stages if stages and stages.size > 1 else None
