"""The tensors that a load hook may give their saved shape, as a lazy module or an observer does.

They are left out of the description of their model, so that a load reads their full tensors in any
shape.
"""

import collections
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from shardine._checkpoint import hooks


def shape_of(tensor: Tensor) -> list[int] | None:
    return None if nn.parameter.is_lazy(tensor) else list(tensor.shape)


def _is_empty(tensor: Tensor) -> bool:
    return nn.parameter.is_lazy(tensor) or tensor.numel() == 0


def resizable(
    model: nn.Module, state: dict[str, Any], optimized: Container[int]
) -> dict[str, Tensor]:
    """The engine still has to see ties, and the parameters that name an optimizer's state."""
    hooked = list(filter(hooks.has_early_hook, model.modules()))
    ids = {id(each) for module in hooked for each in module.buffers()}
    ids |= {id(each) for module in hooked for each in module.parameters(recurse=False)}
    if not ids:
        return {}
    plain = {
        name: each
        for name, each in state.items()
        if nn.parameter.is_lazy(each)
        or (type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided)
    }
    uses = collections.Counter(each.data_ptr() for each in plain.values() if not _is_empty(each))
    return {
        name: each
        for name, each in plain.items()
        if id(each) in ids
        and not name.startswith("$")
        and (
            _is_empty(each)
            or (id(each) not in optimized and uses[each.data_ptr()] == 1 and each.is_contiguous())
        )
    }


def _kind(dtype: torch.dtype) -> object:
    """A checkpoint's tensors are cast only within these, as `can_cast` in matcher.cpp says."""
    if dtype.is_floating_point and dtype.itemsize > 1:
        return float
    return complex if dtype.is_complex else dtype


def fault_in(saved: dict[str, Any], own: dict[str, Tensor]) -> str | None:
    """What no hook is asked to fix: anything but a shape."""
    first: dict[int, str] = {}
    for name, value in saved.items():
        if not isinstance(value, Tensor):
            return f"{name!r} is not a tensor"
        if _kind(value.dtype) != _kind(own[name].dtype):
            return f"{name!r} is {value.dtype} there, and {own[name].dtype} here"
        other = first.setdefault(id(own[name]), name)
        if other != name and not torch.equal(
            hooks.bytes_of(value, own[name]), hooks.bytes_of(saved[other], own[name])
        ):
            return f"{other!r} and {name!r} differ there, and are tied here. Untie them"
    return None
