"""The classes that a checkpoint may name. A name from a file never makes Python import anything."""

import collections
import functools
from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "OrderedDict": collections.OrderedDict,
    "Size": torch.Size,
    "frozenset": frozenset,
    "PurePosixPath": PurePosixPath,
    "PureWindowsPath": PureWindowsPath,
}
_NAMES = {cls: name for name, cls in _BUILDERS.items()}
_FACTORIES: dict[str | None, Any] = {None: None} | {
    cls.__name__: cls for cls in (bool, int, float, str, list, dict, set, collections.Counter)
}


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def form_of(value: Any) -> list[Any] | None:
    """What turns a plain dict, tuple, set or path into this one's class. None leaves it plain."""
    cls = type(value)
    if cls in _NAMES:
        return [_NAMES[cls]]
    if cls is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return ["defaultdict", getattr(value.default_factory, "__name__", None)]
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return ["namedtuple", full_name(cls), list(value._fields)]  # type: ignore[attr-defined]
    return None


def in_form(form: list[Any], plain: Any) -> Any:
    if form[0] == "defaultdict":
        return collections.defaultdict(_FACTORIES[form[1]], plain)
    if form[0] == "namedtuple":
        return tuple.__new__(named_tuple(form[1], tuple(form[2])), plain)
    return _BUILDERS[form[0]](plain)


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """The program's newest class of that name, and with none, one that has the same fields."""
    classes: list[type] = [tuple]
    for cls in classes:
        classes += type.__subclasses__(cls)
    for cls in reversed(classes):
        if getattr(cls, "_fields", None) == fields and full_name(cls) == name:
            return cls
    return collections.namedtuple(name.rpartition(".")[2], fields, rename=True)


def tensor_class(name: str) -> Any:
    """The subclass that `torch.load` would build too with `weights_only`, or None."""
    for cls in torch.serialization.get_safe_globals():
        is_wrapper = isinstance(cls, type) and issubclass(cls, Tensor)
        if is_wrapper and hasattr(cls, "__tensor_unflatten__") and full_name(cls) == name:  # type: ignore[arg-type]
            return cls
    return None
