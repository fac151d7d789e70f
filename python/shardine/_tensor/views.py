"""Views of sharded tensors. Taking one needs no communication."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from shardine._compat.dtensor import local_tensor, spec_of
from shardine._compat.tensors import is_alias
from shardine._tensor import attributes, full, layout
from shardine._tensor.arguments import Args, Function, Kwargs, mapped, tensors_in
from shardine._tensor.classes import ShardedTensor, ShardedView, as_ours, is_by_rows, shard_count
from shardine._tensor.gradients import is_tracked
from shardine._tensor.subclasses import is_wrapper


def stand_in(tensor: Tensor) -> Tensor:
    """A plain tensor with its shape, dtype and device, and no values."""
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _bytes_per_shard(tensor: Tensor, shards: int) -> int:
    return math.ceil(len(tensor) / shards) * math.prod(tensor.shape[1:]) * tensor.element_size()


def _view(base: ShardedTensor, view: Tensor) -> Tensor:
    """`view` is a view of a meta tensor with the strides of `base`."""
    is_all = view.storage_offset() == 0 and not (view.is_conj() or view.is_neg())
    if is_all and (view.shape, view.stride(), view.dtype) == (
        base.shape,
        base.stride(),
        base.dtype,
    ):
        # Code finds a weight's node in the graph through `weight.view_as(weight).grad_fn`.
        if is_tracked((base,), {}):
            return cast("Tensor", as_ours(torch.ops.aten.alias.default(base)))
        return attributes.alias_of(base)
    shards, rows = shard_count(spec_of(base)), local_tensor(base)
    if shards == 1:
        return layout.replicated(layout.part_of(layout.rows_of(base), view), spec_of(base))
    keeps_shards = (
        is_all
        and is_by_rows(spec_of(base))
        and not is_wrapper(rows)
        and view.dim() > 0
        and view.nbytes == base.nbytes > 0
        and all(each.is_contiguous() for each in (view, base, rows))
        and _bytes_per_shard(view, shards) == _bytes_per_shard(base, shards)
    )
    if not keeps_shards or is_tracked((base,), {}):
        return full.view_of(base, view)
    shape = layout.own_rows(view, spec_of(base)).shape
    return layout.from_rows(
        rows.view(-1).view(view.dtype).view(shape),
        layout.spec_for(view, spec_of(base), is_replicated=False),
    )


def view(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Tries the function on the meta device, to learn whether it gives a view, and which."""
    tensor = args[0] if args else None
    if not isinstance(tensor, ShardedTensor) or any(True for _ in tensors_in(args[1:], kwargs)):
        return full.read(func, args, kwargs)
    base = tensor.sharded_base if isinstance(tensor, ShardedView) else tensor
    if shard_count(spec_of(base)) == 1 and (
        local_tensor(base).storage_offset() or local_tensor(base).stride() != base.stride()
    ):
        return full.read(func, args, kwargs)
    unsharded = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
    probe = (
        layout.part_of(unsharded, tensor.geometry) if isinstance(tensor, ShardedView) else unsharded
    )
    try:
        result = func(probe, *args[1:], **kwargs)
    except NotImplementedError:  # an index that is a list of bools
        return full.read(func, args, kwargs)
    if result is probe:
        return tensor
    if not all(is_alias(each, unsharded) for each in tensors_in(result)):
        return full.read(func, args, kwargs)
    return mapped(Tensor, lambda each: _view(base, each), result)


def view_as(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Of its second tensor, only the shape is read."""
    tensor, other = (*args, *kwargs.values())
    method = getattr(Tensor, func.__name__.removesuffix("_as"))
    if isinstance(tensor, ShardedTensor):
        return view(method, (tensor, other.shape), {})
    return method(tensor, other.shape)


def reshape_in_place(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """`t_()` and the like: the object becomes a view of what it was."""
    tensor = args[0]
    if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
        refuse(func, args, kwargs)
    method = getattr(Tensor, func.__name__.removesuffix("_"))
    attributes.replace(tensor, view(method, (attributes.alias_of(tensor), *args[1:]), kwargs))
    return tensor


def refuse(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not isinstance(args[0], ShardedTensor):
        return func(args[0], *mapped(Tensor, stand_in, args[1:]), **kwargs)
    raise RuntimeError(
        f"[shardine.tensor] {func.__name__}() would change the shape of a sharded tensor. "
        "Change shapes before sharding, and write values with copy_()."
    )
