"""`to_empty` on a sharded model leaves no garbage that could pass for values.

A tensor that leaves the meta device is marked as unfilled, one that had values keeps them, and
ties hold.
"""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardine import _C
from shardine._compat.dtensor import local_of
from shardine._compat.modules import convert_tensors, own_buffers, own_parameters
from shardine._parameters import ShardedParameter
from shardine._tensor.subclasses import plain_parts

Conversion = Callable[[Tensor], Tensor]

#: In a module's `__dict__`: the keys of its marked tensors, until a forward finds them filled.
MARKED = "_shardine_marked"


def is_to_empty(convert: Conversion) -> bool:
    """A module above the units calls their `_apply`, and not their `to_empty`."""
    code = getattr(convert, "__code__", None)
    return code is not None and code in nn.Module.to_empty.__code__.co_consts


def _filling(convert: Conversion) -> Conversion:
    def fill(old: Tensor) -> Tensor:
        new = convert(old)
        if old.is_meta and not new.is_meta:
            for each in plain_parts(local_of(new)):
                _C.mark_unfilled(each)
            if known := ShardedParameter.find(old):
                known.core.options.may_be_unfilled = True
        elif not new.is_meta:
            with torch.no_grad():
                local_of(new).copy_(local_of(old))
        return new

    return fill


@contextlib.contextmanager
def materializing(root: nn.Module, convert: Conversion, recurse: bool) -> Iterator[Conversion]:
    """Gives the conversion that `_apply` is to use in place of that of `to_empty`."""
    slots: dict[int, list[tuple[dict[str, Any], str]]] = {}
    for module in root.modules() if recurse else [root]:
        for members in (own_parameters(module), own_buffers(module)):
            for key, tensor in members.items():
                if tensor is not None and not ShardedParameter.find(tensor):
                    slots.setdefault(id(tensor), []).append((members, key))
                    if tensor.is_meta:
                        vars(module)[MARKED] = {*vars(module).get(MARKED, ()), key}
    yield _filling(convert)
    # A sharded parameter stays one object. Any other tensor is replaced once for each of its slots.
    for (first, name), *others in slots.values():
        for members, key in others:
            members[key] = first[name]


class _ToEmpty:
    """The method of a module below a unit, whose class stays the user's."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, *, device: Any, recurse: bool = True) -> nn.Module:
        def convert(tensor: Tensor) -> Tensor:
            return torch.empty_like(tensor, device=device)

        module: Any = self._module()
        with materializing(module, convert, recurse) as filling:
            return convert_tensors(module, filling, recurse)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ToEmpty":
        module: Any = self._module()
        return _ToEmpty(copy.deepcopy(module, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return _ToEmpty, (self._module(),)


def watch_to_empty(module: nn.Module) -> None:
    """For code that materializes one module at a time."""
    if type(module).to_empty is nn.Module.to_empty:
        vars(module).setdefault("to_empty", _ToEmpty(module))
