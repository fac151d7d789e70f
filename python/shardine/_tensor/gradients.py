"""What has a gradient on shards, and the errors for what has none."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardine._compat.dtensor import spec_of
from shardine._compat.tensors import is_forward_grad_enabled
from shardine._tensor.arguments import Args, Function, Kwargs, Rule, targets_of, tensors_in
from shardine._tensor.classes import ShardedTensor, as_ours, shard_count
from shardine._tensor.layout import has_layout


def is_tracked(args: Args, kwargs: Kwargs) -> bool:
    """Whether autograd would record a call with these arguments."""
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(args, kwargs))


def is_number(tensor: Tensor) -> bool:
    """Whether a plain tensor counts as a number: it then does not make a result a plain tensor."""
    return tensor.dim() == 0 and not (tensor.requires_grad and torch.is_grad_enabled())


def plain_among(args: Args, kwargs: Kwargs) -> list[Tensor]:
    tensors = tensors_in(args, kwargs)
    return [each for each in tensors if not (isinstance(each, DTensor) or is_number(each))]


def activations_among(args: Args, kwargs: Kwargs) -> list[Tensor]:
    """DTensors of tensor parallelism that meet a sharded weight, whose mesh is a larger one."""
    tensors = [each for each in tensors_in(args, kwargs) if isinstance(each, DTensor)]
    meshes = [each.device_mesh for each in tensors if isinstance(each, ShardedTensor)]
    return [each for each in tensors if type(each) is DTensor and each.device_mesh not in meshes]


def are_alike(args: Args, kwargs: Kwargs) -> bool:
    """Whether DTensor itself can compute element by element, forward and backward."""
    tensors = list(tensors_in(args, kwargs))
    spec = next(spec_of(each) for each in tensors if isinstance(each, DTensor))
    return all(
        has_layout(each, spec) if isinstance(each, DTensor) else is_number(each) for each in tensors
    )


def scales_rows_by_rank(args: Args, kwargs: Kwargs) -> bool:
    """Whether sharded rows meet a plain scalar, such as a loss, which may differ between ranks."""
    tensors = list(tensors_in(args, kwargs))
    is_split = any(isinstance(each, DTensor) and shard_count(spec_of(each)) > 1 for each in tensors)
    return is_split and not all(isinstance(each, DTensor) for each in tensors)


def by_dtensor(func: Function, args: Args, kwargs: Kwargs) -> Any:
    return as_ours(func(*args, **kwargs))


def is_in_custom_function() -> bool:
    """In the forward of an `autograd.Function`, which turns both kinds of gradient off."""
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def refuse_in_custom_function(func: Function, weight: Tensor) -> NoReturn:
    from shardine._parameters import title_of  # parameters are made of these tensors

    raise RuntimeError(
        f"[shardine.tensor] {func.__name__}() got {title_of(weight)} and a plain tensor in a "
        "custom autograd.Function, so its gradient would not be averaged over the ranks. Pass the "
        "weight as an argument of its own to MyFunction.apply(), not to an alias of apply from "
        "before sharding. Or pass its full_tensor()."
    )


class NoGradient(torch.autograd.Function):
    """Makes a tensor depend on others, through a backward that raises."""

    @staticmethod
    def forward(ctx: Any, what: str, tensor: Tensor, *_: Tensor) -> Tensor:
        ctx.what = what
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(f"[shardine.backward] the loss depends on {ctx.what}")


def write_without_gradient(rule: Rule, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """For a write that autograd would record, such as `weight.data.copy_(other_weight)`.

    Nearly always no backward comes through it, so only that backward raises.
    """
    targets = targets_of(args, kwargs)
    if not any(isinstance(each, DTensor) for each in targets):  # as in `loss += weight.norm()`
        from shardine._tensor.full import write_plain  # it needs this module

        return write_plain(func, args, kwargs)
    for target in targets:
        base = getattr(target, "sharded_base", target)
        if base.requires_grad and base.is_leaf:
            raise RuntimeError(
                f"[shardine.tensor] {func.__name__}() would write a leaf Variable that requires "
                "grad in place. Put the write under torch.no_grad()."
            )
    sources = [each for each in tensors_in(args, kwargs) if each.requires_grad]
    with torch.no_grad():
        result = rule(func, args, kwargs)
    what = (
        f"the in-place {func.__name__}() with a sharded tensor, which has no gradient. Compute it "
        "out of place, on full_tensor()."
    )
    for target in targets:
        base = getattr(target, "sharded_base", target)
        if base.is_floating_point() or base.is_complex():
            NoGradient.apply(what, base, *(each for each in sources if each is not base))
    return result
