"""Sums, norms and the like. Each rank reduces its rows, and the partial results are all-gathered.

That happens at once, and not when the result is read, so that one rank alone may go on to log it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardine._compat.dtensor import DTensorSpec, local_tensor, spec_of
from shardine._compat.tensors import foreach_norm
from shardine._tensor import elementwise, full, layout
from shardine._tensor.arguments import Args, Function, Kwargs, Rule
from shardine._tensor.classes import ShardedTensor, is_by_rows, shard_count
from shardine._tensor.gradients import is_tracked
from shardine._tensor.subclasses import is_wrapper

_Reduce = Callable[..., Tensor]


def _has_plain_shard(tensor: Any) -> bool:
    return type(tensor) is ShardedTensor and not is_wrapper(local_tensor(tensor))


def _is_split(tensor: Any) -> bool:
    return _has_plain_shard(tensor) and shard_count(spec_of(tensor)) > 1 and tensor.numel() > 0


def _widened(dtype: torch.dtype) -> torch.dtype | None:
    """torch accumulates these in fp32, and rounds once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else None


def _ranks_with_rows(spec: DTensorSpec) -> int:
    if not is_by_rows(spec):
        return shard_count(spec)  # only for sums and norms, to which a zero adds nothing
    rows = layout.meta_of(spec).shape[0]
    return math.ceil(rows / math.ceil(rows / shard_count(spec)))


def _reduce(reduce: _Reduce, tensor: ShardedTensor, options: Kwargs, *, is_mean: bool) -> Any:
    """`reduce(tensor, dims, keepdim)` gives the same when applied to its own partial results."""
    spec, dim = spec_of(tensor), options.get("dim")
    dims = [dim] if isinstance(dim, int) else list(dim or range(tensor.dim()))
    rows = layout.rows_of(tensor).to(options.get("dtype") or tensor.dtype)
    dtype = rows.dtype
    rows = rows.to(_widened(dtype) or dtype)
    keepdim = bool(options.get("keepdim"))
    crosses_rows = 0 in dims or -tensor.dim() in dims
    if not crosses_rows:
        result = reduce(rows, dims, keepdim)
    else:
        if rows.numel() == 0:  # a maximum needs a row, and this one is dropped below
            shape = (1, *rows.shape[1:]) if is_by_rows(spec) else (1,) * rows.dim()
            rows = torch.cat([rows.flatten(), rows.new_zeros(math.prod(shape))]).view(shape)
        partials = layout.all_partials(reduce(rows, dims, True), spec)
        result = reduce(partials[: _ranks_with_rows(spec)], dims, keepdim)
    if is_mean:
        result = result / math.prod(tensor.shape[each] for each in dims)
    if _widened(dtype) and result.is_floating_point():
        result = result.to(dtype)
    return layout.replicated(result, spec) if crosses_rows else layout.from_other_rows(result, spec)


def _options(names: tuple[str, ...], args: Args, kwargs: Kwargs) -> Kwargs | None:
    """The arguments after the tensor, by name, if this module can serve the call."""
    if not args or not _is_split(args[0]) or len(args) - 1 > len(names):
        return None
    options = dict(zip(names, args[1:], strict=False))
    options.update((name, value) for name, value in kwargs.items() if value is not None)
    dim = options.get("dim")
    is_known = options.keys() <= {*names, "dtype"} and isinstance(dim, int | list | tuple | None)
    # A sharded result would need a collective in backward.
    is_total = dim is None or (is_by_rows(spec_of(args[0])) and not is_tracked(args, kwargs))
    return options if is_known and is_total and dim not in ((), []) else None


def _otherwise(func: Function, args: Args, kwargs: Kwargs) -> Any:
    return (full.read if kwargs.get("out") is None else full.write)(func, args, kwargs)


def by(reduce: _Reduce, *, is_mean: bool = False) -> Rule:
    def rule(func: Function, args: Args, kwargs: Kwargs) -> Any:
        options = _options(("dim", "keepdim"), args, kwargs)
        if (
            options is None
            or ((is_mean or "dtype" in options) and not args[0].is_floating_point())
            or not options.get("dtype", torch.float32).is_floating_point
            # Equal maxima share a gradient, which a maximum of maxima would split otherwise.
            or (reduce is not torch.sum and is_tracked(args, kwargs))
            or (reduce is not torch.sum and not is_by_rows(spec_of(args[0])))
        ):
            return _otherwise(func, args, kwargs)
        return _reduce(reduce, args[0], options, is_mean=is_mean)

    return rule


def extremum(reduce: _Reduce) -> Rule:
    """`max` and `min` reduce a tensor, compare two, or find indices along a dimension."""
    total = by(reduce)

    def rule(func: Function, args: Args, kwargs: Kwargs) -> Any:
        if len(args) == 2 and isinstance(args[1], Tensor):
            return elementwise.compute(func, args, kwargs)
        return (total if len(args) == 1 and not kwargs else _otherwise)(func, args, kwargs)

    return rule


def _can_split_norm(tensor: Tensor, order: Any, dtype: torch.dtype | None) -> bool:
    return (
        isinstance(order, int | float)
        and order > 0
        and tensor.is_floating_point()
        and (dtype is None or dtype.is_floating_point)
        and not (math.isinf(order) and is_tracked((tensor,), {}))
    )


def _vector_norm(order: float, tensor: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return torch.linalg.vector_norm(tensor, order, dims, keepdim)  # type: ignore[no-any-return]


def norm(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """`norm`, which calls the order `p`, and `linalg.vector_norm`, which calls it `ord`."""
    name = "p" if func.__name__.startswith("norm") else "ord"
    if (options := _options((name, "dim", "keepdim"), args, kwargs)) is not None:
        order = 2 if options.get(name) in (None, "fro") else options[name]
        if _can_split_norm(args[0], order, options.get("dtype")):
            return _reduce(functools.partial(_vector_norm, order), args[0], options, is_mean=False)
    return _otherwise(func, args, kwargs)


def norm_of_each(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """`_foreach_norm`, as torch's `clip_grad_norm_` calls it: one all-gather for all norms."""
    tensors = args[0]
    options = dict(zip(("ord", "dtype"), args[1:], strict=False)) | kwargs
    order, dtype = options.get("ord", 2), options.get("dtype")
    norms: list[Any] = [None] * len(tensors)
    batches: dict[Any, list[int]] = {}
    is_local = not is_tracked(args, kwargs)
    for index, tensor in enumerate(tensors):
        if is_local and _has_plain_shard(tensor) and _can_split_norm(tensor, order, dtype):
            spec = spec_of(tensor)
            key = (spec.mesh, spec.placements, tensor.device, dtype or tensor.dtype)
            batches.setdefault(key, []).append(index)
        else:
            (norms[index],) = full.read(func, ([tensor], *args[1:]), kwargs)
    for (*_, result_dtype), indices in batches.items():
        spec = spec_of(tensors[indices[0]])
        rows = [local_tensor(tensors[index]) for index in indices]
        rows = [each if each.numel() else each.new_zeros(1) for each in rows]
        stacked = torch.stack(foreach_norm(rows, order, dtype=_widened(result_dtype) or dtype))
        if shard_count(spec) > 1:
            stacked = _vector_norm(order, layout.all_partials(stacked[None], spec), [0], False)
        stacked = stacked.to(result_dtype)
        scalar = layout.spec_for(stacked[0], spec, is_replicated=True)
        for index, total in zip(indices, stacked.unbind(), strict=True):
            norms[index] = layout.from_rows(total, scalar)
    return tuple(norms)


def stack(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Clipping stacks a replicated norm for each parameter, which `full.read` does slowly."""
    tensors = args[0] if args and isinstance(args[0], list | tuple) else ()
    spec = spec_of(tensors[0]) if tensors and isinstance(tensors[0], ShardedTensor) else None
    if (
        spec is not None
        and shard_count(spec) == 1
        and all(type(each) is ShardedTensor and spec_of(each) is spec for each in tensors)
        and not (kwargs or is_tracked(args, kwargs))
    ):
        return layout.replicated(func([local_tensor(each) for each in tensors], *args[1:]), spec)
    return _otherwise(func, args, kwargs)
