"""Copies, casts and new tensors like a sharded one."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardine._compat.dtensor import local_tensor, spec_of
from shardine._tensor import full, layout
from shardine._tensor.arguments import Args, Function, Kwargs, mapped
from shardine._tensor.classes import ShardedTensor, ShardedView, has_shard_placement
from shardine._tensor.gradients import by_dtensor
from shardine._tensor.views import stand_in


def _input_first(args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
    if args:
        return args[0], args[1:], kwargs
    return kwargs["input"], (), {name: each for name, each in kwargs.items() if name != "input"}


def convert(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """`clone`, `to` and the like. Of any other tensor, only the dtype and the device are read."""
    tensor, rest, kwargs = _input_first(args, kwargs)
    if any(isinstance(each, Tensor) for each in (*rest, *kwargs.values())):
        rest, kwargs = mapped(Tensor, stand_in, (rest, kwargs))
    if isinstance(tensor, ShardedView):
        return full.read(func, (tensor, *rest), kwargs)
    if not isinstance(tensor, ShardedTensor):
        return func(tensor, *rest, **kwargs)
    changes_strides = func.__name__ == "contiguous" or kwargs.get("memory_format") not in (
        None,
        torch.preserve_format,
    )
    if changes_strides or (tensor.requires_grad and torch.is_grad_enabled()):
        return by_dtensor(func, (tensor, *rest), kwargs)
    rows = func(local_tensor(tensor), *rest, **kwargs)
    if rows is local_tensor(tensor):
        return tensor
    if not isinstance(rows, Tensor):  # the name that type() returns
        return rows
    return _like(rows, tensor)


def _like(rows: Tensor, model: ShardedTensor) -> Tensor:
    if not has_shard_placement(spec_of(model)) and rows.stride() != model.stride():
        return layout.replicated(rows, spec_of(model))
    return layout.from_rows(rows, spec_of(model))


def fill_like(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """`zeros_like` and the like."""
    model, rest, kwargs = _input_first(args, kwargs)
    if isinstance(model, ShardedView):
        return _for_view(func, model, rest, kwargs)
    if kwargs.get("memory_format") not in (None, torch.preserve_format):
        return by_dtensor(func, (model, *rest), kwargs)
    rows = func(local_tensor(model), *rest, **kwargs)
    requires_grad = rows.requires_grad
    return _like(rows.requires_grad_(False), model).requires_grad_(requires_grad)


def _for_view(func: Function, view: ShardedView, rest: Args, kwargs: Kwargs) -> Tensor:
    result = func(_unset_like(view), *rest, **kwargs)
    return layout.replicated(result.detach(), spec_of(view)).requires_grad_(result.requires_grad)


def _unset_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def draw_like(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """`randn_like` and the like draw the full tensor, and keep this rank's rows."""
    model, rest, kwargs = _input_first(args, kwargs)
    if isinstance(model, ShardedView):
        return _for_view(func, model, rest, kwargs)
    return _own_part(func(_unset_like(model), *rest, **kwargs), model)


def _own_part(made: Tensor, model: ShardedTensor) -> Tensor:
    rows = layout.own_rows(made.detach(), spec_of(model)).clone()
    result = layout.from_rows(rows, layout.spec_for(made, spec_of(model), is_replicated=False))
    return result.requires_grad_(made.requires_grad)


def new(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """`new_zeros` and the like: sharded if it has the shape of its model, and else plain."""
    model = args[0]
    rest, kwargs = mapped(DTensor, layout.full_of, (args[1:], kwargs))
    result = func(stand_in(model), *rest, **kwargs)
    has_data = func.__name__ in {"new", "new_tensor"}
    if has_data or type(model) is not ShardedTensor or result.shape != model.shape:
        return result
    return _own_part(result, model)
