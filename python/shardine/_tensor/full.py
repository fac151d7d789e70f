"""Runs any function on full tensors, and keeps this rank's rows of what it writes."""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from shardine._compat.autograd import has_seen_custom_function
from shardine._compat.dtensor import local_tensor, spec_of
from shardine._compat.tensors import is_alias, version_of
from shardine._tensor import gradients
from shardine._tensor.arguments import Args, Function, Kwargs, mapped, targets_of, tensors_in
from shardine._tensor.classes import (
    ShardedTensor,
    ShardedView,
    is_by_rows,
    shard_count,
)
from shardine._tensor.gradients import NoGradient
from shardine._tensor.layout import (
    copy_into,
    empty_full,
    from_rows,
    full_of,
    gathered,
    own_rows,
    part_of,
    replicated,
    spec_for,
)
from shardine._tensor.subclasses import has_plain_values, plain_values

# A weight may be mixed with a plain tensor in these, since their results have no gradient.
_COMPARISONS = {
    *("equal", "allclose", "isclose", "isin", "__contains__"),
    *(
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "__eq__",
        "__ne__",
        "__lt__",
        "__le__",
        "__gt__",
        "__ge__",
    ),
}


# These take operands of one dtype only.
_PRODUCTS = {
    *("linear", "matmul", "__matmul__", "__rmatmul__", "mm", "addmm", "bmm", "einsum"),
    *("conv1d", "conv2d", "conv3d"),
}
_NARROW = (torch.bfloat16, torch.float16)


def view_of(base: DTensor, view: Tensor) -> ShardedView:
    """`view` is a view of a full tensor with the strides of `base`."""
    elements = view.untyped_storage().nbytes() // view.element_size()
    geometry = torch.empty(elements, dtype=view.dtype, device="meta")
    result: Any = from_rows(
        torch.empty(0, dtype=view.dtype, device=base.device),
        spec_for(view, spec_of(base), is_replicated=True),
    )
    if base.requires_grad and torch.is_grad_enabled():
        # Operations on the view take their gradient straight to the base.
        what = "a view of a sharded weight in a custom autograd.Function. Pass its full_tensor()."
        NoGradient.apply(what, result, base)
    elif base.requires_grad:
        base = from_rows(local_tensor(base), spec_of(base))
    result.__class__ = ShardedView
    result.sharded_base, result.geometry = base, part_of(geometry, view)
    return result  # type: ignore[no-any-return]


def _own_rows_only(tensor: DTensor) -> Tensor:
    """A full tensor whose other rows are left unset. It needs no communication."""
    if shard_count(spec_of(tensor)) == 1:
        return local_tensor(tensor)
    full = empty_full(tensor)
    own_rows(full, spec_of(tensor)).copy_(plain_values(local_tensor(tensor)))
    return full


class _Operand:
    """A sharded tensor, and the plain one that stands for it in a call."""

    def __init__(self, tensor: DTensor, gather: Callable[[DTensor], Tensor]) -> None:
        self.tensor = tensor
        self.base = tensor.sharded_base if isinstance(tensor, ShardedView) else tensor
        if tensor.requires_grad and torch.is_grad_enabled() and not self.base.requires_grad:
            raise RuntimeError(
                "[shardine.tensor] a view that crosses the shards of a tensor cannot have a "
                "gradient of its own. Call clone() on every rank first."
            )
        self.is_copy = shard_count(spec_of(self.base)) > 1
        self.full = gather(self.base)
        self.plain = (
            part_of(self.full, tensor.geometry) if isinstance(tensor, ShardedView) else self.full
        )
        if self.plain is local_tensor(self.base):
            self.plain = self.plain.detach()  # a function may set its flags
        self._version = version_of(self.plain)

    @property
    def was_written(self) -> bool:
        return version_of(self.plain) != self._version

    def write_back(self, func: Function) -> None:
        if self.plain.shape != self.tensor.shape:
            raise RuntimeError(
                f"[shardine.tensor] {func.__name__}() would change the shape of a sharded tensor "
                f"from {list(self.tensor.shape)} to {list(self.plain.shape)}. Compute it out of "
                "place."
            )
        if self.is_copy:
            with torch.no_grad():
                copy_into(self.base, self.full)
        increment_version(self.base)


def _can_gather(tensor: DTensor) -> bool:
    if isinstance(tensor, ShardedTensor):
        return isinstance(tensor, ShardedView) or has_plain_values(local_tensor(tensor))
    return is_by_rows(spec_of(tensor))


def _run(
    func: Function,
    args: Args,
    kwargs: Kwargs,
    written: Container[int] = (),
    not_gathered: Container[int] = (),
) -> Any:
    """`written` and `not_gathered` hold ids. Writes that a version counter shows need no naming."""
    tensors = list(tensors_in(args, kwargs))
    sharded = {id(each): each for each in tensors if isinstance(each, DTensor)}
    if not all(map(_can_gather, sharded.values())):
        return func(*args, **kwargs)
    operands = {
        key: _Operand(each, _own_rows_only if key in not_gathered else gathered)
        for key, each in sharded.items()
    }
    args, kwargs = mapped(DTensor, lambda each: operands[id(each)].plain, (args, kwargs))
    result = func(*args, **kwargs)
    for key, operand in operands.items():
        if key in written or operand.was_written:
            operand.write_back(func)
    is_plain = any(id(each) not in sharded and not gradients.is_number(each) for each in tensors)
    if type(result).__name__ == "ndarray" and any(each.is_copy for each in operands.values()):
        result.flags.writeable = False  # a write to it would be lost
    present = functools.partial(_presented, tensors, [*operands.values()], is_plain)
    return mapped(Tensor, present, result)


def _presented(given: list[Tensor], operands: list[_Operand], is_plain: bool, value: Tensor) -> Any:
    if value.layout != torch.strided or value.is_quantized:
        return value
    for operand in operands:
        if value is operand.plain:
            return operand.tensor
    for operand in operands:
        if operand.is_copy and is_alias(value, operand.full):
            return view_of(operand.base, value)
    # With a plain tensor in it, a result may differ between ranks.
    if is_plain or not operands or any(value is each for each in given):
        return value
    return replicated(value, spec_of(operands[0].base))


def _in_dtype_of(plain: list[Tensor], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Under a mixed-precision policy, what is computed from shards has their wider dtype."""
    dtype = next((each.dtype for each in plain if each.dtype in _NARROW), None)

    def narrowed(tensor: DTensor) -> Tensor:
        return full_of(tensor).to(dtype) if tensor.dtype == torch.float32 else tensor

    return mapped(ShardedTensor, narrowed, (args, kwargs)) if dtype else (args, kwargs)


def read(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Collective, unless every operand is replicated."""
    plain = gradients.plain_among(args, kwargs) or gradients.activations_among(args, kwargs)
    if not plain or func.__name__ in _COMPARISONS:
        return _run(func, args, kwargs)
    if gradients.is_in_custom_function() and not has_seen_custom_function():
        for tensor in tensors_in(args, kwargs):
            if isinstance(tensor, ShardedTensor):
                gradients.refuse_in_custom_function(func, tensor)
    from shardine._on_demand import with_units  # parameters are made of these tensors

    result = with_units(func, args, kwargs, plain)
    if result is not NotImplemented:
        return result
    if func.__name__ in _PRODUCTS:
        args, kwargs = _in_dtype_of(plain, args, kwargs)
    return _run(func, args, kwargs)


def write_plain(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """For a write whose targets are plain tensors. It keeps its gradient."""
    return _run(func, args, kwargs)


def write(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """For a function in place, or with `out=`. Collective, unless every operand is replicated."""
    if gradients.is_tracked(args, kwargs):
        return gradients.write_without_gradient(write, func, args, kwargs)
    return _run(func, args, kwargs, written=set(map(id, targets_of(args, kwargs))))


def write_own_rows(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """For a write in which no element of the target depends on another one of it.

    The target is not gathered. A random fill draws for all of it, as it would unsharded.
    """
    if gradients.is_tracked(args, kwargs):
        return gradients.write_without_gradient(write_own_rows, func, args, kwargs)
    targets = set(map(id, targets_of(args, kwargs)))
    uses = [id(each) for each in tensors_in(args, kwargs)]
    return _run(func, args, kwargs, targets, {key for key in targets if uses.count(key) == 1})


def initialize(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """For the functions of `nn.init`, which turn gradients off themselves."""
    with torch.no_grad():
        return write_own_rows(func, args, kwargs)


def write_all(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """For torch's collectives and fused steps, whose writes no version counter shows."""

    @functools.wraps(func)
    def to_its_end(*args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, torch.distributed.Work):
            result.wait()
        return result

    with torch.no_grad():
        return _run(to_its_end, args, kwargs, written=set(map(id, tensors_in(args, kwargs))))


def communicate(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """For torch's collectives, which are called to settle what ranks have written differently."""
    if any(
        isinstance(each, DTensor) and shard_count(spec_of(getattr(each, "sharded_base", each))) > 1
        for each in tensors_in(args, kwargs)
    ):
        raise RuntimeError(
            f"[shardine.tensor] {func.__name__}() got a sharded tensor. Each rank keeps only its "
            "own rows, so it cannot pass on what it wrote to the others. Communicate a plain "
            "tensor, and then copy_() that into the sharded one on every rank. Sharding has "
            "broadcast the weights, and backward averages the gradients."
        )
    return write_all(func, args, kwargs)
