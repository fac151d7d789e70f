"""Python values as the JSON of a manifest, and back. docs/checkpoint-format.md lists the tags."""

import collections
import json
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardine._checkpoint import classes
from shardine._checkpoint.survey import MOST_NESTING as MOST_NESTING
from shardine._checkpoint.survey import Survey, check_count
from shardine._compat.dtensor import local_of
from shardine._former import current
from shardine._tensor.subclasses import is_wrapper

#: An entry's name and the keys below it. It becomes text only in an error.
_Trail = tuple[Any, ...]


def _text(trail: _Trail) -> str:
    return repr(".".join(map(str, trail))[:200])


def _refuse(trail: _Trail, what: str) -> NoReturn:
    raise TypeError(f"[shardine.checkpoint] {_text(trail)} holds {what}")


def is_utf8(text: str) -> bool:
    """A name from `os.listdir` need not be: it keeps other bytes as lone surrogates."""
    return text.isascii() or text.encode(errors="replace").decode() == text


def _is_name(key: Any) -> bool:
    return type(key) is str and key[:1] != "$" and is_utf8(key)


class Encoder:
    """Turns values into JSON, and collects their tensors."""

    def __init__(self, is_load: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self._is_load = is_load
        self._arrays: dict[int, tuple[Any, Any]] = {}

    def encode(self, value: Any, where: str) -> Any:
        check_count(Survey().size_of(value).values, where)
        return self._value(value, (where,))

    def members(self, state: Mapping[str, Any], where: str) -> dict[str, Any]:
        """A model's state, as an object of plain tensors and other values by name."""
        check_count(Survey().size_of(state).values, where)
        members = {}
        for name, value in state.items():
            is_tensor = isinstance(value, Tensor)
            if not (isinstance(name, str) and is_utf8(name)) or (name[:1] == "$" and not is_tensor):
                _refuse((where,), f"the name {name!r:.200}, which no file can hold. Rename it.")
            members[name] = (self._tensor if is_tensor else self._value)(value, (where, name))
        return members

    def _value(self, value: Any, trail: _Trail) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return _SCALARS[kind](value)
        if len(trail) > MOST_NESTING + 1:
            raise ValueError(
                f"[shardine.checkpoint] {_text(trail)} nests deeper than the limit of "
                f"{MOST_NESTING}, or holds itself."
            )
        if isinstance(value, Tensor):
            value = current(value)
            is_subclass = is_wrapper(value) and not (isinstance(value, DTensor) or value.is_nested)
            return self._subclass(value, trail) if is_subclass else self._tensor(value, trail)
        plain = self._plain(value, trail)
        form = classes.form_of(value)
        return plain if form is None else {"$as": [form, plain]}

    def _plain(self, value: Any, trail: _Trail) -> Any:
        if isinstance(value, Mapping):
            return self._mapping(value, trail)
        if isinstance(value, list | tuple):
            members = [self._value(each, (*trail, index)) for index, each in enumerate(value)]
            return members if isinstance(value, list) else {"$tuple": members}
        if isinstance(value, set | frozenset):
            return {"$set": self._set(value, trail)}
        if isinstance(value, PurePath):
            return {"$path": _string(str(value))}
        if numpy := sys.modules.get("numpy"):
            if type(value) in (numpy.ndarray, numpy.memmap):
                return self._array(value, trail)
            if isinstance(value, numpy.generic) and value.dtype.char in _NUMPY_NUMBERS:
                return {"$numpy": [value.dtype.name, self._value(value.item(), trail)]}
        return _refuse(
            trail,
            f"a {type(value).__qualname__}, and a checkpoint pickles nothing. Pass tensors, "
            "numbers, strings, and lists or dicts of them, or an object with state_dict() and "
            "load_state_dict().",
        )

    def _mapping(self, mapping: Mapping[Any, Any], trail: _Trail) -> Any:
        is_counter = isinstance(mapping, collections.Counter)
        if is_counter or not all(map(_is_name, mapping)):
            pairs = [
                [self._value(key, (*trail, "keys()")), self._value(each, (*trail, key))]
                for key, each in mapping.items()
            ]
            return {"$counter" if is_counter else "$dict": pairs}
        members = {key: self._value(each, (*trail, key)) for key, each in mapping.items()}
        keys = list(members)  # a manifest sorts them
        return members if keys == sorted(keys) else members | {"$order": keys}

    def _set(self, members: set[Any] | frozenset[Any], trail: _Trail) -> list[Any]:
        """Sorted, so that it is the same key in every process."""
        # Nothing tells which saved tensor is which of a set here, so a load fills none in place.
        kept = [each for each in members if not (self._is_load and _has_tensor(each))]
        return sorted((self._value(each, (*trail, "{}")) for each in kept), key=json.dumps)

    def _array(self, array: Any, trail: _Trail) -> Any:
        if array.dtype.char not in _NUMPY_NUMBERS or not array.dtype.isnative:
            _refuse(
                trail,
                f"an array of dtype {array.dtype.str}, which no file can hold. Turn it into a "
                "list, or into numbers of this machine's byte order with astype().",
            )
        if id(array) not in self._arrays:
            is_shared = array.flags.carray and all(
                stride >= 0 and stride % array.itemsize == 0 for stride in array.strides
            )
            tensor = torch.from_numpy((array if is_shared else array.copy()).view(array.dtype.name))
            self._arrays[id(array)] = {"$array": self._tensor(tensor, trail)}, array
        return self._arrays[id(array)][0]

    def _tensor(self, tensor: Tensor, trail: _Trail) -> Any:
        tensor = current(tensor)
        local = local_of(tensor)
        if local.is_nested:
            _refuse(trail, "a nested tensor, which is not a dense tensor. Pass its parts.")
        if is_wrapper(local) or (nn.parameter.is_lazy(local) and not self._is_load):
            _refuse(trail, f"a {type(local).__name__}, which is no plain tensor. Turn it into one.")
        self.tensors.append(tensor)
        return {"$tensor": len(self.tensors) - 1}

    def _subclass(self, tensor: Any, trail: _Trail) -> Any:
        name = classes.full_name(type(tensor))
        if classes.tensor_class(name) is not type(tensor):
            _refuse(
                trail,
                f"a {type(tensor).__name__}, which is no plain tensor. Turn it into one, or give "
                "its class __tensor_flatten__ and pass it to torch.serialization.add_safe_globals.",
            )
        names, context = tensor.__tensor_flatten__()
        parts = {
            "class": name,
            "context": context,
            "inner": {each: getattr(tensor, each) for each in names},
            "shape": list(tensor.shape),
            "stride": list(tensor.stride()),
        }
        return {"$subclass": self._mapping(parts, trail)}


def _has_tensor(member: Any) -> bool:
    if isinstance(member, tuple | frozenset):
        return any(map(_has_tensor, member))
    return isinstance(member, Tensor)


def _float(number: float) -> Any:
    return number if math.isfinite(number) else {"$float": str(number)}


def _string(text: str) -> Any:
    return text if is_utf8(text) else {"$str": text.encode(errors="surrogatepass").hex()}


#: The codes of NumPy's dtypes that torch has too.
_NUMPY_NUMBERS = "?bBhHiIlLqQefdFD"
_SCALARS: dict[type, Callable[[Any], Any]] = {
    type(None): lambda value: value,
    bool: lambda value: value,
    int: lambda value: value if -(2**63) <= value < 2**64 else {"$int": hex(value)},
    float: _float,
    complex: lambda value: {"$complex": [_float(value.real), _float(value.imag)]},
    str: _string,
    bytes: lambda value: {"$bytes": value.hex()},
    torch.dtype: lambda value: {"$dtype": str(value).removeprefix("torch.")},
    torch.device: lambda value: {"$device": str(value)},
}


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"[shardine.load] this torch has no dtype {name!r:.100}.")
    return dtype


def _numpy_scalar(pair: list[Any]) -> Any:
    import numpy

    dtype = numpy.dtype(pair[0])
    if dtype.char not in _NUMPY_NUMBERS:
        raise ValueError(f"[shardine.load] {dtype} is not a dtype of numbers.")
    return dtype.type(pair[1])


def _subclass(parts: dict[str, Any]) -> Any:
    if (cls := classes.tensor_class(parts["class"])) is None:
        raise TypeError(
            f"[shardine.load] the checkpoint holds a tensor of the class {parts['class']!r:.200}. "
            "Import that class, and pass it to torch.serialization.add_safe_globals."
        )
    shape, stride = torch.Size(parts["shape"]), tuple(parts["stride"])
    return cls.__tensor_unflatten__(parts["inner"], parts["context"], shape, stride)


_TAGS: dict[str, Callable[[Any], Any]] = {
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$counter": lambda pairs: collections.Counter(dict(pairs)),
    "$float": float,
    "$int": lambda text: int(text, 16),
    "$bytes": bytes.fromhex,
    "$complex": lambda pair: complex(*pair),
    "$str": lambda text: bytes.fromhex(text).decode(errors="surrogatepass"),
    "$path": Path,
    "$dtype": _dtype,
    "$device": torch.device,
    "$array": lambda tensor: tensor.detach().numpy(),
    "$numpy": _numpy_scalar,
    "$as": lambda pair: classes.in_form(*pair),
    "$subclass": _subclass,
}


def decode(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(each, tensors) for each in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1:
        ((tag, content),) = value.items()
        if tag == "$tensor" and isinstance(content, int):
            return tensors[content]
        if tag in _TAGS:
            return _TAGS[tag](decode(content, tensors))
    order = value.get("$order")  # a model may have a tensor of that name
    return {key: decode(value[key], tensors) for key in (order if type(order) is list else value)}
