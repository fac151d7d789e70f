"""Finds and replaces the tensors in whatever a forward takes or returns."""

import copy
import copyreg
import dataclasses
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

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


def attributes_of(value: object, in_objects: bool) -> dict[str, Any]:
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
    yield from attributes_of(value, in_objects).values()


def members_of(nest: object, in_objects: bool = True) -> Iterator[Any]:
    """Each tensor, container, dataclass and plain object of a nest, once."""
    seen = set()
    waiting = [nest]
    while waiting:
        value = waiting.pop()
        if isinstance(value, _LEAVES) or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if not isinstance(value, Tensor):
            waiting.extend(_parts(value, in_objects))


def tensors_in(nest: object, in_objects: bool = True) -> list[Tensor]:
    return [value for value in members_of(nest, in_objects) if isinstance(value, Tensor)]


def replace_members(output: Any, replacements: dict[int, Any], in_objects: bool = True) -> Any:
    """The nest with some members replaced, by id.

    Only what holds one is copied, and each mutable copy is added to `replacements`.
    """
    if id(output) in replacements:
        return replacements[id(output)]
    if not any(id(member) in replacements for member in members_of(output, in_objects)):
        return output

    def replaced(part: Any) -> Any:
        return replace_members(part, replacements, in_objects)

    if isinstance(output, tuple | set | frozenset):
        make: Callable[..., Any] = getattr(output, "_make", type(output))
        return make([replaced(part) for part in output])
    result = replacements[id(output)] = copy.copy(output)
    if isinstance(output, dict | list | deque):
        for key, part in list(output.items() if isinstance(output, dict) else enumerate(output)):
            result[key] = replaced(part)
    for name, part in attributes_of(output, in_objects).items():
        object.__setattr__(result, name, replaced(part))
    return result
