"""Python values as the JSON of a manifest, and back. docs/checkpoint-format.md lists the tags."""

import collections
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from shardine._former import current

MOST_NESTING = 64


class Encoder:
    """Turns values into JSON, and collects their tensors."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        if depth > MOST_NESTING:
            raise ValueError(
                f"[shardine.checkpoint] '{where:.100}' nests deeper than the limit of "
                f"{MOST_NESTING}, or holds itself."
            )
        if isinstance(value, Tensor):
            self.tensors.append(current(value))
            return {"$tensor": len(self.tensors) - 1}
        if isinstance(value, Mapping):
            return self._mapping(value, where, depth + 1)
        if isinstance(value, list | tuple | set):
            members = [self.encode(each, where, depth + 1) for each in value]
            if isinstance(value, list):
                return members
            return {"$tuple": members} if isinstance(value, tuple) else {"$set": members}
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
            array = numpy.require(value, requirements="CW")
            return {"$array": self.encode(torch.from_numpy(array), where)}
        if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biuf":
            return {"$numpy": [value.dtype.name, _scalar(value.item(), where)]}
        return _scalar(value, where)

    def members(self, mapping: Mapping[str, Any], where: str, depth: int = 0) -> dict[str, Any]:
        """A JSON object, whose keys a manifest sorts."""
        return {key: self.encode(each, f"{where}.{key}", depth) for key, each in mapping.items()}

    def _mapping(self, mapping: Mapping[Any, Any], where: str, depth: int) -> Any:
        is_counter = isinstance(mapping, collections.Counter)
        if is_counter or not all(type(key) is str and key[:1] != "$" for key in mapping):
            pairs = [
                [self.encode(key, where, depth), self.encode(each, f"{where}.{key}", depth)]
                for key, each in mapping.items()
            ]
            return {"$counter" if is_counter else "$dict": pairs}
        keys = list(mapping)
        return self.members(mapping, where, depth) | (
            {} if keys == sorted(keys) else {"$order": keys}
        )


def _scalar(value: Any, where: str) -> Any:
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"$float": str(value)}
    if kind is int and not -(2**63) <= value < 2**64:
        return {"$int": hex(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is bytes:
        return {"$bytes": value.hex()}
    if kind is complex:
        return {"$complex": [_scalar(value.real, where), _scalar(value.imag, where)]}
    if isinstance(value, PurePath):
        return {"$path": str(value)}
    if kind in (torch.dtype, torch.device):
        return {f"${kind.__name__}": str(value).removeprefix("torch.")}
    raise TypeError(
        f"[shardine.checkpoint] '{where}' holds a {kind.__qualname__}, and a checkpoint pickles "
        "nothing. Pass tensors, numbers, strings, and lists or dicts of them, or an object with "
        "state_dict() and load_state_dict()."
    )


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"[shardine.load] this torch has no dtype {name!r:.100}.")
    return dtype


def _numpy_scalar(pair: list[Any]) -> Any:
    import numpy

    dtype = numpy.dtype(pair[0])
    if dtype.kind not in "biuf":
        raise ValueError(f"[shardine.load] {dtype} is not a dtype of numbers.")
    return dtype.type(pair[1])


_TAGS: dict[str, Callable[[Any], Any]] = {
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$counter": lambda pairs: collections.Counter(dict(pairs)),
    "$float": float,
    "$int": lambda text: int(text, 16),
    "$bytes": bytes.fromhex,
    "$complex": lambda pair: complex(*pair),
    "$path": Path,
    "$dtype": _dtype,
    "$device": torch.device,
    "$array": lambda tensor: tensor.numpy(),
    "$numpy": _numpy_scalar,
}


def decode(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(each, tensors) for each in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1:
        ((tag, content),) = value.items()
        if tag == "$tensor":
            return tensors[content]
        if tag in _TAGS:
            return _TAGS[tag](decode(content, tensors))
    return {key: decode(value[key], tensors) for key in value.get("$order", value)}
