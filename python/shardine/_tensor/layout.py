"""From this rank's shard to a sharded tensor, and from that to the full tensor."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from shardine import _C
from shardine._compat.dispatch import DisableTorchFunctionSubclass
from shardine._compat.dtensor import DTensorSpec, TensorMeta, local_tensor, spec_of
from shardine._compat.tensors import negative_view
from shardine._groups import Arrangement, arrangement_of, group_of
from shardine._tensor.averaging import mean_over
from shardine._tensor.classes import (
    ShardedTensor,
    ShardedView,
    as_ours,
    is_by_boxes,
    is_by_rows,
    shard_count,
)
from shardine._tensor.subclasses import (
    chunks_of,
    has_inner_tensors,
    has_plain_values,
    inner_tensors,
    is_nf4,
    plain_values,
)


def meta_of(spec: DTensorSpec) -> TensorMeta:
    return cast("TensorMeta", spec.tensor_meta)


def is_sharded_alike(first: DTensorSpec, second: DTensorSpec) -> bool:
    return first.placements == second.placements and (
        first.mesh is second.mesh or first.mesh == second.mesh
    )


def has_layout(tensor: Tensor, spec: DTensorSpec) -> bool:
    """Whether its local tensor holds the same elements as that of a tensor with this spec."""
    return (
        isinstance(tensor, DTensor)
        and not isinstance(tensor, ShardedView)
        and is_sharded_alike(spec_of(tensor), spec)
        and meta_of(spec_of(tensor)).shape == meta_of(spec).shape
    )


def from_rows(rows: Tensor, spec: DTensorSpec) -> ShardedTensor:
    """The spec may be that of another dtype."""
    meta = meta_of(spec)
    if rows.dtype is not meta.dtype:
        spec = DTensorSpec(
            spec.mesh, spec.placements, TensorMeta(meta.shape, meta.stride, rows.dtype)
        )
    # DTensor's __init__ does nothing, and takes longer than an operation on a small tensor.
    return cast(
        "ShardedTensor", ShardedTensor.__new__(ShardedTensor, rows, spec, requires_grad=False)
    )


def spec_for(like: Tensor, model: DTensorSpec, *, is_replicated: bool) -> DTensorSpec:
    """For a tensor with the shape, strides and dtype of `like`, on the mesh of `model`."""
    placements = (Replicate(),) * model.mesh.ndim if is_replicated else model.placements
    return DTensorSpec(model.mesh, placements, TensorMeta(like.shape, like.stride(), like.dtype))


def from_other_rows(rows: Tensor, model: DTensorSpec) -> ShardedTensor:
    """For rows that are as many as those of `model`, and have another shape."""
    full = torch.empty(meta_of(model).shape[0], *rows.shape[1:], dtype=rows.dtype, device="meta")
    return from_rows(rows.contiguous(), spec_for(full, model, is_replicated=False))


def replicated(full: Tensor, model: DTensorSpec) -> ShardedTensor:
    """A tensor that every rank of the mesh has computed. It keeps its gradient."""
    spec = spec_for(full, model, is_replicated=True)
    if not (full.requires_grad and torch.is_grad_enabled()):
        return from_rows(full.detach() if full.requires_grad else full, spec)
    return cast("ShardedTensor", as_ours(DTensor.from_local(full, spec.mesh, spec.placements)))


def _arrangement(spec: DTensorSpec) -> Arrangement:
    if (arrangement := arrangement_of(spec.mesh, spec.placements)) is None:
        raise NotImplementedError(
            f"[shardine.tensor] a DTensor placed as {spec.placements} is not one box on each rank. "
            "Redistribute it to Shard or Replicate placements first."
        )
    return arrangement


def shard_spec(shape: Sequence[int], spec: DTensorSpec) -> _C.ShardSpec:
    """For a tensor of this shape that is placed as `spec` says."""
    return _C.ShardSpec(shape, *_arrangement(spec))


def own_rows(full: Tensor, spec: DTensorSpec) -> Tensor:
    """The view of a full tensor that this rank would own."""
    return shard_spec(full.shape, spec).shard_of(full)


def copy_into(tensor: DTensor, full: Any) -> None:
    """Gives its local tensor this rank's part of a full one. Either may be quantized."""
    local: Any = local_tensor(tensor)
    spec = spec_of(tensor)
    if is_nf4(local) and not is_nf4(full):  # all its blocks share a mean
        full = type(local).from_tensor(
            full.to(local.device), local.block_size, local.scaler_block_size
        )
    if not (has_inner_tensors(full) and type(full) is type(local) and is_by_rows(spec)):
        local.copy_(own_rows(plain_values(full), spec))
        return
    count = shard_count(spec)
    part = inner_tensors(chunks_of(full, 0, count)[(spec.mesh.get_coordinate() or [0])[-1] % count])
    for name, inner in inner_tensors(local).items():
        inner.copy_(part[name])


def shard_like(value: Tensor, model: DTensor) -> ShardedTensor:
    """The values of a tensor of the same shape, sharded as `model` is, without their gradient.

    It is an alias of `value` if that is sharded so already. Collective if it is sharded otherwise.
    """
    spec = spec_of(model)
    if has_layout(value, spec):
        return from_rows(local_tensor(value), spec)
    with torch.no_grad():
        rows = own_rows(full_of(value), spec)
        local = local_tensor(model)
        device = rows.device if local.is_meta or rows.is_meta else local.device
        strides = meta_of(spec).stride if is_by_rows(spec) else local.stride()
        dense = torch.empty_strided(rows.shape, strides, dtype=rows.dtype, device=device)
        return from_rows(dense.copy_(rows), spec)


def rows_of(tensor: DTensor) -> Tensor:
    """The local tensor, with a gradient if the tensor has one."""
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    return tensor.to_local() if is_tracked else local_tensor(tensor)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, spec: _C.ShardSpec, mesh: DeviceMesh) -> Tensor:
        ctx.spec, ctx.mesh = spec, mesh
        return _all_gather(rows, spec, mesh)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.spec.shard_of(mean_over(ctx.mesh, gradient)).clone(), None, None


def _all_gather(rows: Tensor, spec: _C.ShardSpec, mesh: DeviceMesh) -> Tensor:
    if rows.is_meta:
        return torch.empty(spec.shape, dtype=rows.dtype, device="meta")
    try:
        return _C.Shard(plain_values(rows), spec, group_of(mesh)).whole()
    except RuntimeError as error:
        raise (_C.PeerError if isinstance(error, _C.PeerError) else RuntimeError)(
            f"{error} This rank was computing with a sharded tensor. Its norm, its sum or any "
            "other use of all its rows is collective: compute it on every rank, and log it on one."
        ) from None


def all_gather(rows: Tensor, spec: _C.ShardSpec, mesh: DeviceMesh) -> Tensor:
    """Collective, on Shardine's own connection, which tells a rank that comes alone."""
    if rows.requires_grad and torch.is_grad_enabled():
        return cast("Tensor", _AllGather.apply(rows, spec, mesh))
    return _all_gather(rows, spec, mesh)


def all_partials(partial: Tensor, spec: DTensorSpec) -> Tensor:
    """Collective: one row from each shard."""
    count = shard_count(spec)
    rows = _C.ShardSpec((count, *partial.shape[1:]), _arrangement(spec).rank_mesh, [(0, count)])
    return all_gather(partial, rows, spec.mesh)


def empty_full(tensor: DTensor) -> Tensor:
    meta, local = meta_of(spec_of(tensor)), local_tensor(tensor)
    return torch.empty_strided(meta.shape, meta.stride, dtype=local.dtype, device=local.device)


def gathered(tensor: DTensor) -> Tensor:
    """The full tensor, with its strides. Collective, unless this rank has it: then an alias."""
    if shard_count(spec_of(tensor)) == 1:
        return rows_of(tensor)
    spec = spec_of(tensor)
    meta = meta_of(spec)
    full = all_gather(rows_of(tensor), shard_spec(meta.shape, spec), spec.mesh)
    return full if full.stride() == meta.stride else empty_full(tensor).copy_(full)


def part_of(full: Tensor, geometry: Tensor) -> Tensor:
    """The view of a full tensor that `geometry` is of its own storage."""
    if geometry.dtype != full.dtype:
        full = full.new_empty(0, dtype=geometry.dtype).set_(full.untyped_storage())
    return same_view_of(full, geometry)


def same_view_of(full: Tensor, geometry: Tensor) -> Tensor:
    """The same in the dtype of `full`, which may be a cast."""
    part = full.as_strided(geometry.shape, geometry.stride(), geometry.storage_offset())
    return part.conj() if geometry.is_conj() else negative_view(part) if geometry.is_neg() else part


def full_of(tensor: Tensor) -> Tensor:
    """Any tensor's values as a plain one, which may be an alias. Collective for a sharded one."""
    if isinstance(tensor, ShardedView):
        return part_of(gathered(tensor.sharded_base), tensor.geometry)
    if not isinstance(tensor, DTensor):
        return tensor
    if is_by_boxes(spec_of(tensor)) and has_plain_values(local_tensor(tensor)):
        return gathered(tensor)
    return DTensor.full_tensor(tensor)


def full_copy(tensor: DTensor) -> Tensor:
    """Collective: its values, in new memory and without a gradient."""
    with DisableTorchFunctionSubclass(), torch.no_grad():
        full = full_of(tensor).detach()
        full = plain_values(full) if has_plain_values(full) else full
        return full.clone() if shard_count(spec_of(tensor)) == 1 else full
