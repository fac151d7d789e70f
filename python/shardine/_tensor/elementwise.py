"""Functions that work element by element, and so on this rank's rows alone.

torch's optimizers spend their time here, so the case of operands that share one spec comes first.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardine._compat.dtensor import DTensorSpec, local_of, local_tensor, spec_of
from shardine._compat.tensors import increment_versions
from shardine._tensor import full, gradients, layout
from shardine._tensor.arguments import Args, Function, Kwargs, tensors_in
from shardine._tensor.classes import ShardedTensor, ShardedView, has_shard_placement, is_by_rows
from shardine._tensor.gradients import is_tracked
from shardine._tensor.layout import from_rows, meta_of
from shardine._tensor.subclasses import has_inner_tensors, is_nf4


class _NotLocalError(Exception):
    """An operand has elements that this rank needs and lacks."""


def _operand(tensor: Tensor, spec: DTensorSpec | None, is_write: bool) -> Tensor:
    """The part of it that lines up with the local tensor of `spec`, or else with a plain tensor."""
    if isinstance(tensor, DTensor):
        own = spec_of(tensor)
        if isinstance(tensor, ShardedView):
            raise _NotLocalError
        if has_shard_placement(own):
            if spec is None or not layout.is_sharded_alike(own, spec):
                raise _NotLocalError
            shape, expected = meta_of(own).shape, meta_of(spec).shape
            if shape != expected and not (
                is_by_rows(spec) and len(shape) == len(expected) and shape[0] == expected[0]
            ):
                raise _NotLocalError
            return local_tensor(tensor)
        tensor = local_tensor(tensor)
    elif tensor.dim() == 0 or spec is None:
        return tensor
    elif not is_write:
        raise _NotLocalError  # it may differ between ranks, as a batch does
    if spec is None or not has_shard_placement(spec) or tensor.dim() == 0:
        return tensor
    shape = meta_of(spec).shape
    if not is_by_rows(spec):
        if torch.broadcast_shapes(tensor.shape, shape) != shape:
            raise _NotLocalError
        return layout.own_rows(tensor.expand(shape), spec)
    if tensor.dim() == len(shape) and tensor.shape[0] == shape[0]:
        return layout.own_rows(tensor, spec)
    if tensor.dim() < len(shape) or (tensor.dim() == len(shape) and tensor.shape[0] == 1):
        return tensor
    raise _NotLocalError


def _call(func: Function, args: Args, kwargs: Kwargs, spec: DTensorSpec, is_write: bool) -> Any:
    rows = [
        local_tensor(each)
        if type(each) is ShardedTensor and spec_of(each) is spec
        else _operand(each, spec, is_write)
        if isinstance(each, Tensor)
        else each
        for each in args
    ]
    if kwargs:
        kwargs = {
            name: _operand(each, spec, is_write) if isinstance(each, Tensor) else each
            for name, each in kwargs.items()
        }
    return func(*rows, **kwargs)


def _row_spec(tensor: Any) -> DTensorSpec | None:
    """If it is a tensor whose local tensor holds rows."""
    is_ours = type(tensor) is ShardedTensor
    return (
        spec_of(tensor)
        if is_ours or (type(tensor) is DTensor and is_by_rows(spec_of(tensor)))
        else None
    )


def _result(rows: Tensor, model: Any) -> Tensor:
    """`model` is the operand whose rows these are."""
    local, spec = local_tensor(model), spec_of(model)
    if rows.shape == local.shape and rows.stride() == local.stride():
        return from_rows(rows, spec)
    if not has_shard_placement(spec):
        return layout.replicated(rows, spec)
    if rows.shape == local.shape:
        return from_rows(torch.empty_like(local, dtype=rows.dtype).copy_(rows), spec)
    return layout.from_other_rows(rows, spec)


def _model_among(args: Args, kwargs: Kwargs) -> Any:
    """The first sharded operand, else the first replicated one."""
    if args and type(args[0]) is ShardedTensor and has_shard_placement(spec_of(args[0])):
        return args[0]
    known = [each for each in (*args, *kwargs.values()) if _row_spec(each) is not None]
    return next(
        (each for each in known if has_shard_placement(spec_of(each))),
        known[0] if known else None,
    )


def compute(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and (kwargs.get("out") is not None or kwargs.get("inplace")):
        return update(func, args, kwargs)
    if is_tracked(args, kwargs):
        if gradients.are_alike(args, kwargs) and not gradients.scales_rows_by_rank(args, kwargs):
            return gradients.by_dtensor(func, args, kwargs)
        return full.read(func, args, kwargs)
    if (model := _model_among(args, kwargs)) is not None:
        try:
            rows = _call(func, args, kwargs, spec_of(model), is_write=False)
        except _NotLocalError:
            pass
        else:
            return rows if rows is NotImplemented else _result(rows, model)
    return full.read(func, args, kwargs)


def update(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """In place, or into `out`."""
    if is_tracked(args, kwargs):
        if "out" not in kwargs and _row_spec(args[0]) and gradients.are_alike(args, kwargs):
            return func(*args, **kwargs)
        return gradients.write_without_gradient(update, func, args, kwargs)
    out = kwargs.get("out")
    target = args[0] if out is None else out
    spec = _row_spec(target)
    # An `out` of another shape would be resized.
    if spec is not None and (out is None or _shape_of_result(args, kwargs) == out.shape):
        try:
            _call(func, args, kwargs, spec, is_write=True)
        except _NotLocalError:
            pass
        else:
            increment_versions((target,))
            return target
    return full.write_own_rows(func, args, kwargs)


def copy(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """`copy_`. A quantized weight is quantized as a whole, or takes its part of one that is."""
    target, source = args[0], args[1] if len(args) > 1 else None
    if (
        type(target) is not ShardedTensor
        or not has_inner_tensors(local := local_tensor(target))
        or not isinstance(source, Tensor)
        or is_tracked(args, kwargs)
        or (isinstance(source, DTensor) and (not is_nf4(local) or is_nf4(local_of(source))))
    ):
        return update(func, args, kwargs)
    full = layout.full_of(source)
    layout.copy_into(target, full if full.shape == target.shape else full.expand(target.shape))
    increment_versions((target,))
    return target


def _shape_of_result(args: Args, kwargs: Kwargs) -> torch.Size:
    shapes = {each.shape for each in tensors_in(args, {**kwargs, "out": None}) if each.dim()}
    return shapes.pop() if len(shapes) == 1 else torch.broadcast_shapes(*shapes)  # type: ignore[no-any-return]


def where(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """With a condition alone, it returns indices."""
    return (compute if len(args) + len(kwargs) > 1 else full.read)(func, args, kwargs)


def _is_tensor_list(value: Any, length: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == length and isinstance(value[0], Tensor)


def _call_on_lists(func: Function, args: Args, kwargs: Kwargs, is_write: bool) -> Any:
    specs = [spec_of(each) if type(each) is ShardedTensor else _row_spec(each) for each in args[0]]

    def local(value: Any) -> Any:
        if isinstance(value, Tensor):
            return _operand(value, None, is_write)
        if not _is_tensor_list(value, len(specs)):
            return value
        return [
            local_tensor(each)
            if type(each) is ShardedTensor and spec_of(each) is spec
            else _operand(each, spec, is_write)
            for each, spec in zip(value, specs, strict=True)
        ]

    return func(*map(local, args), **{name: local(each) for name, each in kwargs.items()})


def _one_at_a_time(args: Args, kwargs: Kwargs) -> list[tuple[Args, Kwargs]]:
    """The same call on lists of one, so that only one full tensor exists at a time."""
    count = len(args[0])

    def part(value: Any, index: int) -> Any:
        is_list = isinstance(value, list | tuple) or (
            isinstance(value, Tensor) and value.dim() == 1
        )
        if is_list and len(value) not in (0, count):
            raise RuntimeError(
                f"[shardine.tensor] the lists must have one length, got {count} and {len(value)}."
            )
        return value[index : index + 1] if is_list else value

    return [
        (
            tuple(part(each, index) for each in args),
            {name: part(each, index) for name, each in kwargs.items()},
        )
        for index in range(count)
    ]


def compute_each(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A `_foreach` function."""
    if not args or not isinstance(args[0], list | tuple):
        return full.read(func, args, kwargs)
    if not is_tracked(args, kwargs):
        try:
            results = _call_on_lists(func, args, kwargs, is_write=False)
        except _NotLocalError:
            pass
        else:
            return type(results)(
                _result(rows, model) if isinstance(model, DTensor) else rows
                for rows, model in zip(results, args[0], strict=True)
            )
    return tuple(full.read(func, *call)[0] for call in _one_at_a_time(args, kwargs))


def update_each(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A `_foreach` function in place, or a fused optimizer step."""
    if is_tracked(args, kwargs):
        return gradients.write_without_gradient(update_each, func, args, kwargs)
    is_fused = func.__name__.startswith("_fused")
    try:
        result = _call_on_lists(func, args, kwargs, is_write=True)
    except _NotLocalError:
        for call in _one_at_a_time(args, kwargs):
            (full.write_all if is_fused else full.write_own_rows)(func, *call)
        return None if is_fused else args[0]
    increment_versions(args[0])
    return None if result is None else args[0]
