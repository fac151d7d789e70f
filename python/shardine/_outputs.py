"""Finds the tensors in whatever a forward returns."""

import copy
import copyreg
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


def _attributes(value: object) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        if hasattr(value, name):
            found[name] = getattr(value, name)
    return found


def _parts(value: object) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, tuple | list | deque | set | frozenset):
        yield from value
    yield from _attributes(value).values()


def tensors_in(output: object) -> list[Tensor]:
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
            waiting.extend(_parts(value))
    return found


def replace_tensors(output: Any, replacements: dict[int, Any]) -> Any:
    """The output with some tensors replaced, by id. Only what holds one is copied."""
    if id(output) in replacements:
        return replacements[id(output)]
    if not any(id(tensor) in replacements for tensor in tensors_in(output)):
        return output

    def replaced(part: Any) -> Any:
        return replace_tensors(part, replacements)

    if isinstance(output, tuple | set | frozenset):
        make: Callable[..., Any] = getattr(output, "_make", type(output))
        return make([replaced(part) for part in output])
    result = replacements[id(output)] = copy.copy(output)
    if isinstance(output, dict | list | deque):
        for key, part in list(output.items() if isinstance(output, dict) else enumerate(output)):
            result[key] = replaced(part)
    for name, part in _attributes(output).items():
        object.__setattr__(result, name, replaced(part))
    return result
