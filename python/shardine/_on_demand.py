"""Operations on weights outside their unit's forward.

Note [Gather on demand]
Use triggers a gather, and attribute access never does.

  during a pass    An idle unit shows `IdleParameter`s. A use acquires that unit until the enclosing
                   call ends, and again for that call's backward. Ranks may differ in it.
  outside a pass   A submodule's call is a pass (`_parts`). So is an operation in which a shard
                   meets a plain tensor, if that needs a gradient or the policy's dtype or device.

A tensor that was computed from shards is all-gathered when it meets a plain one, and its gradient
is averaged over the ranks (`_tensor.averaging`).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardine import _C
from shardine._compat.autograd import around_custom_functions, before_backward
from shardine._compat.dispatch import DisableTorchFunctionSubclass, EnableTorchFunction
from shardine._compat.dtensor import spec_of
from shardine._former import FormerParameter, shown_by
from shardine._parameters import ShardedParameter
from shardine._runner import Runner
from shardine._tensor.arguments import Args, Function, Kwargs, mapped, tensors_in
from shardine._tensor.averaging import average_at_leaf
from shardine._tensor.classes import ShardedTensor, ShardedView, shard_count
from shardine._tensor.gradients import activations_among
from shardine._tensor.idle import IdleParameter
from shardine._tensor.layout import same_view_of

#: By the id of the tensor that stands for each in a call.
_Weights = dict[int, ShardedParameter]

_MOST_NAMED_WEIGHTS = 4


class _Operation(Runner):
    """A part for one operation. It runs in no module, so the engine has nothing to refresh."""

    modules = ()

    def __init__(self, weights: list[ShardedParameter]) -> None:
        owners = list(dict.fromkeys(filter(None, (each.owner() for each in weights))))
        super().__init__(owners[0].group)
        name = ", ".join(each.name for each in weights[:_MOST_NAMED_WEIGHTS])
        self.core.bind(name, 1, [core for each in weights for core in each.cores], [])
        self.core.be_part_of([owner.core for owner in owners], False)


def _weights_among(tensors: list[Tensor]) -> _Weights:
    """The parameters and their views, as far as they are in living units of one group."""
    weights, group = {}, None
    for tensor in tensors:
        base = tensor.sharded_base if isinstance(tensor, ShardedView) else tensor
        known = (
            ShardedParameter.find(base) if isinstance(base, ShardedTensor | IdleParameter) else None
        )
        owner = known.owner() if known and tensor.dtype == base.dtype else None
        if known and owner and (group := group or owner.group) is owner.group:
            weights[id(tensor)] = known
    return weights


def _call_with(weights: _Weights, func: Function, args: Args, kwargs: Kwargs) -> Any:
    def unsharded(tensor: Tensor) -> Tensor:
        if id(tensor) not in weights:
            return tensor
        full = weights[id(tensor)].full
        return same_view_of(full, tensor.geometry) if isinstance(tensor, ShardedView) else full

    def operation() -> Any:
        full_args, full_kwargs = mapped(Tensor, unsharded, (args, kwargs))
        return func(*full_args, **full_kwargs)

    with EnableTorchFunction():
        return _Operation(list(dict.fromkeys(weights.values()))).run(operation, (), {})


def _needs_the_unit(weight: Tensor, known: ShardedParameter, plain: list[Tensor]) -> bool:
    if known.is_presented:
        return True
    dtype = known.policy.param_dtype if weight.is_floating_point() else None
    is_cast = dtype not in (None, weight.dtype)
    is_moved = known.policy.home != known.policy.device
    if not (is_cast or is_moved):
        return weight.requires_grad and torch.is_grad_enabled()
    return any(
        (is_cast and each.dtype == dtype) or (is_moved and not each.is_cpu) for each in plain
    )


def with_units(func: Function, args: Args, kwargs: Kwargs, plain: list[Tensor]) -> Any:
    """For shards and `plain` tensors. It returns NotImplemented if a copy of each shard will do."""
    tensors = list(tensors_in(args, kwargs))
    weights = _weights_among(tensors)
    if any(
        id(each) in weights and _needs_the_unit(each, weights[id(each)], plain) for each in tensors
    ):
        return _call_with(weights, func, args, kwargs)
    return NotImplemented


def _gather_for_enclosing_call(tensors: list[Tensor]) -> list[Tensor]:
    """Returns those that are still idle."""
    for tensor in tensors:
        known = ShardedParameter.find(tensor) if type(tensor) is IdleParameter else None
        if known and (owner := known.owner()) is not None:
            owner.core.gather_on_demand(owner)
    return [each for each in tensors if type(each) is IdleParameter]


def call_with_idle(func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensors: list[Tensor] = [
        each for each in tensors_in(args, kwargs) if type(each) is IdleParameter
    ]
    idle = _gather_for_enclosing_call(tensors)
    if tensors and not idle:
        return func(*args, **kwargs)
    weights = _weights_among(idle)
    if len(weights) < len(set(map(id, idle))) or all(w.core.is_readable for w in weights.values()):
        with DisableTorchFunctionSubclass():  # it has its values, or its storage says why not
            return func(*args, **kwargs)
    if _C.is_any_engine_busy():
        return _call_with(weights, func, args, kwargs)
    args, kwargs = mapped(IdleParameter, lambda each: weights[id(each)].handle, (args, kwargs))
    return func(*args, **kwargs)


def _apply_custom_function(apply: Callable[..., Any], cls: type, args: Args, kwargs: Kwargs) -> Any:
    """Its forward must see plain tensors: it may build a gradient like them, or run a kernel."""
    if cls.__module__.startswith(("shardine.", "torch.distributed.")):
        return apply(*args, **kwargs)
    args = tuple(shown_by(each) if isinstance(each, FormerParameter) else each for each in args)
    tensors = [each for each in args if isinstance(each, Tensor)]
    _gather_for_enclosing_call(tensors)
    if all(isinstance(each, DTensor) for each in tensors) and not activations_among(args, {}):
        return apply(*args, **kwargs)
    weights = _weights_among(tensors)
    args = tuple(
        each.full_tensor() if isinstance(each, ShardedTensor) and id(each) not in weights else each
        for each in args
    )
    return _call_with(weights, apply, args, kwargs) if weights else apply(*args, **kwargs)


@torch.compiler.disable
def _prepare_backward(roots: list[Tensor]) -> None:
    for leaf in _C.expect_backward(roots):
        if (
            isinstance(leaf, ShardedTensor)
            and shard_count(spec_of(leaf)) == 1 < leaf.device_mesh.size()
        ):
            average_at_leaf(leaf)


@functools.cache
def watch_autograd() -> None:
    kinds = (ShardedTensor, IdleParameter, FormerParameter)
    around_custom_functions(kinds, torch.compiler.disable(_apply_custom_function))
    before_backward(_prepare_backward)
