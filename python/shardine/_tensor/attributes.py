"""`.data`, `.grad`, hooks and autograd's entry points."""

import functools
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, increment_version
from torch.distributed.tensor import DTensor

from shardine._compat.dispatch import DisableTorchFunctionSubclass, EnableTorchFunction
from shardine._compat.dtensor import local_tensor, set_members, spec_of
from shardine._compat.tensors import keep_hooks, swap_contents
from shardine._former import current
from shardine._tensor import full, layout
from shardine._tensor.arguments import Args, Function, Kwargs, mapped
from shardine._tensor.classes import ShardedTensor, ShardedView, as_ours
from shardine._tensor.local_gradient import LocalGradient, refuse_local_gradient


def alias_of(tensor: ShardedTensor) -> ShardedTensor:
    """It shares the local tensor, and so stays an alias when the engine moves that."""
    if isinstance(tensor, ShardedView):
        return full.view_of(alias_of(tensor.sharded_base), tensor.geometry)
    is_watched = tensor.requires_grad or isinstance(tensor, nn.Parameter)
    if not is_watched or torch.is_inference_mode_enabled():
        return layout.from_rows(local_tensor(tensor), spec_of(tensor))
    alias = as_ours(Tensor.detach(tensor))  # for the version counter
    set_members(alias, local_tensor(tensor), spec_of(tensor))
    return cast("ShardedTensor", alias)


def detach(_: Function, args: Args, kwargs: Kwargs) -> Any:
    """For `.data` too, so that a write through it counts as a write to the weight."""
    return alias_of(args[0] if args else kwargs["input"])


def replace(tensor: Any, new: Any) -> None:
    """Gives the object the contents of `new`, which must not be used again."""
    with DisableTorchFunctionSubclass():
        is_view, spec = isinstance(new, ShardedView), spec_of(new)
        tensor.__class__ = new.__class__ = ShardedTensor
        if new.device.type == tensor.device.type:
            tensor.data = new
        else:
            swap_contents(tensor, new.requires_grad_(tensor.requires_grad))
            keep_hooks(tensor)
        set_members(tensor, local_tensor(new), spec)
        if is_view:
            tensor.__class__ = ShardedView
            tensor.sharded_base, tensor.geometry = new.sharded_base, new.geometry


def _check_fits(what: str, value: Any, tensor: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"[shardine.tensor] {what} must be a tensor, got {value!r:.100}.")
    if isinstance(value, LocalGradient):
        refuse_local_gradient(f"the assignment of {what}")
    if value.shape != tensor.shape:
        raise RuntimeError(
            f"[shardine.tensor] {what} must have the shape {list(tensor.shape)} of the full "
            f"tensor, got {list(value.shape)}. Change shapes before sharding, or give the module "
            "a new nn.Parameter."
        )


def set_data(_: Function, args: Args, __: Kwargs) -> None:
    """As in torch, an earlier `.data` keeps the old values, so that they can be assigned back."""
    tensor, value = args[0], current(args[1])
    _check_fits("the new .data of a sharded tensor", value, tensor)
    if value.dtype != tensor.dtype and vars(tensor).get("quant_state") is not None:
        return  # peft casts every weight whose class is not bitsandbytes' own, but these are bytes
    if isinstance(tensor, ShardedView):
        replace(tensor, layout.replicated(layout.full_of(value).detach(), spec_of(tensor)))
        return
    new = layout.shard_like(value, tensor)
    if local_tensor(new) is not local_tensor(tensor):  # as it is after `weight.data += 1`
        replace(tensor, new)
    increment_version(tensor)


def get_gradient(func: Function, args: Args, _: Kwargs) -> Any:
    return as_ours(func(*args))


def _as_gradient(what: str, value: Any, tensor: DTensor) -> Any:
    value = current(value)
    if value is None or layout.has_layout(value, spec_of(tensor)) or type(value) is DTensor:
        return value
    _check_fits(what, value, tensor)
    return layout.shard_like(value.to_dense() if value.is_sparse else value, tensor)


def set_gradient(func: Function, args: Args, _: Kwargs) -> None:
    tensor, value = args
    # A gradient that is not reduced yet is a plain tensor, and `grad *= 2` assigns it back.
    if value is None or value is not Tensor.grad.__get__(tensor):  # type: ignore[union-attr]
        func(tensor, _as_gradient("the .grad of a sharded tensor", value, tensor))


def register_hook(func: Function, args: Args, _: Kwargs) -> Any:
    tensor, hook = args

    @functools.wraps(hook)
    def on_shard(gradient: Any) -> Any:
        result = hook(as_ours(gradient))
        if gradient is None:
            return result
        with DisableTorchFunctionSubclass():
            return _as_gradient("what a hook returns", result, gradient)

    if isinstance(tensor, ShardedView):
        raise RuntimeError(
            "[shardine.tensor] a view that crosses the shards of a weight cannot have a hook. "
            "Register it on the weight."
        )
    return func(tensor, on_shard)


def _root(tensor: Any) -> Any:
    """A plain tensor from which a backward is the same as from this one."""
    return layout.full_of(tensor) if isinstance(tensor, ShardedView) else tensor.to_local()


def differentiate(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """`backward` and `autograd.grad`.

    Hooks must not run with `__torch_function__` off, so the call is given no tensor of ours.
    """
    outputs = args[0]
    name = next((key for key in ("gradient", "grad_tensors", "grad_outputs") if key in kwargs), "")
    if (seeds := kwargs.get(name)) is not None:
        pairs = zip(_listed(outputs), _listed(seeds), strict=True)
        seeds = [
            _root(_as_gradient("its gradient", seed, output))
            if isinstance(output, ShardedTensor) and seed is not None
            else seed
            for output, seed in pairs
        ]
        kwargs = {**kwargs, name: seeds[0] if name == "gradient" else seeds}
    with torch.enable_grad():
        outputs = mapped(ShardedTensor, _root, outputs)
        inputs = args[1] if len(args) > 1 else kwargs.get("inputs")
        inputs = None if inputs is None else _listed(inputs)
        edges = inputs and [_edge_of(each) for each in inputs]
    if len(args) == 1:
        with EnableTorchFunction():
            return func(outputs, **{**kwargs, "inputs": edges})
    with EnableTorchFunction():
        results = func(outputs, edges, **{**kwargs, "materialize_grads": False})
        return tuple(
            torch.zeros_like(each)
            if result is None and kwargs.get("materialize_grads")
            else as_ours(result)
            for result, each in zip(results, inputs or (), strict=True)
        )


def _edge_of(tensor: Any) -> Any:
    return get_gradient_edge(tensor) if isinstance(tensor, ShardedTensor) else tensor


def _listed(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return [value] if isinstance(value, Tensor | GradientEdge) else list(value)


def module_load(_: Function, args: Args, kwargs: Kwargs) -> Any:
    """What `load_state_dict` calls if it is set to swap tensors."""
    tensor, value = args
    with EnableTorchFunction():
        return (value if kwargs["assign"] else tensor.copy_(value)).detach()
