"""Finds and replaces the tensors in whatever a forward takes or returns."""

import copy
import copyreg
import dataclasses
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_LEAVES = (
    str,
    bytes,
    int,
    float,
    complex,
    type,
    types.NoneType,
    types.FunctionType,
    types.ModuleType,
    nn.Module,
)


def _attributes(value: object, in_objects: bool) -> dict[str, Any]:
    if not in_objects and not dataclasses.is_dataclass(value):
        return {}
    found = dict(getattr(value, "__dict__", ()))
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        if hasattr(value, name):
            found[name] = getattr(value, name)
    return found


def _parts(value: object, in_objects: bool) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, nn.utils.rnn.PackedSequence):
        yield from (
            value.data,
            value.sorted_indices,
            value.unsorted_indices,
        )  # sizes stay on the host
    elif isinstance(value, tuple | list | deque | set | frozenset):
        yield from value
    yield from _attributes(value, in_objects).values()


def tensors_in(output: object, in_objects: bool = True) -> list[Tensor]:
    """Each tensor once, from any nest of containers, dataclasses and plain objects."""
    found = []
    seen = set()
    waiting = [output]
    while waiting:
        value = waiting.pop()
        if isinstance(value, _LEAVES) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            found.append(value)
        else:
            waiting.extend(_parts(value, in_objects))
    return found


def replace_tensors(output: Any, replacements: dict[int, Any], in_objects: bool = True) -> Any:
    """The output with some tensors replaced, by id. Only what holds one is copied."""
    if id(output) in replacements:
        return replacements[id(output)]
    if not any(id(tensor) in replacements for tensor in tensors_in(output, in_objects)):
        return output

    def replaced(part: Any) -> Any:
        return replace_tensors(part, replacements, in_objects)

    if isinstance(output, tuple | set | frozenset):
        make: Callable[..., Any] = getattr(output, "_make", type(output))
        return make([replaced(part) for part in output])
    result = replacements[id(output)] = copy.copy(output)
    if isinstance(output, dict | list | deque):
        for key, part in list(output.items() if isinstance(output, dict) else enumerate(output)):
            result[key] = replaced(part)
    for name, part in _attributes(output, in_objects).items():
        object.__setattr__(result, name, replaced(part))
    return result


def converted(nest: Any, dtype: torch.dtype | None, device: torch.device | None = None) -> Any:
    """The nest with its floating-point tensors cast, and all moved.

    Plain objects are left alone: a copy of a cache would not be the caller's any more.
    """
    changes = {}
    for tensor in tensors_in(nest, in_objects=False):
        new = tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)
        if new is not tensor:
            changes[id(tensor)] = new
    return replace_tensors(nest, changes, in_objects=False) if changes else nest
