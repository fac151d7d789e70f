"""The objects that programs put in Lightning's checkpoints, as values that need no pickle."""

import enum
import sys
import warnings
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from lightning.fabric.utilities.data import AttributeDict

from shardine._checkpoint.values import MOST_NESTING, Encoder

# A dict with this key stands for an object: its value is the kind and the content.
_TAG = "shardine_object"
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
#: The names of those that have no value, by the key of their dict.
MISSING = "missing_hyper_parameters"


def _member(module: str, path: str, name: str) -> enum.Enum:
    """Nothing is imported or called, since the names come from a file."""
    owner: Any = sys.modules.get(module)
    for part in path.split("."):
        owner = getattr(owner, "__dict__", {}).get(part)
    if not (isinstance(owner, enum.EnumMeta) and name in owner.__members__):
        raise LookupError(
            f"[shardine.lightning] the checkpoint holds {path}.{name}, an Enum of the module "
            f"{module!r}. Import that module before loading."
        )
    member: enum.Enum = owner.__members__[name]
    return member


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "attributes": AttributeDict,
    "deque": lambda content: deque(*content),
    "enum": lambda content: _member(*content),
    "namespace": lambda content: Namespace(**content),
    "timedelta": lambda content: timedelta(*content),
}


def _tagged(value: Any) -> tuple[str, Any] | None:
    kind = type(value)
    if isinstance(value, enum.Enum) and value.name in kind.__members__:
        is_found_by_name = "<locals>" not in kind.__qualname__
        return (
            ("enum", [kind.__module__, kind.__qualname__, value.name]) if is_found_by_name else None
        )
    if kind is deque:
        return "deque", [list(value), value.maxlen]
    if kind is timedelta:
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if kind is Namespace:
        return "namespace", vars(value)
    if kind is AttributeDict:
        return "attributes", dict(value)
    return None


def _each_member(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(function, value))
    if isinstance(value, Mapping) and not isinstance(value, Counter):
        members = {key: function(each) for key, each in value.items()}
        if isinstance(value, defaultdict):
            return defaultdict(value.default_factory, members)
        return OrderedDict(members) if type(value) is OrderedDict else members
    return value


def plain(value: Any, depth: int = 0) -> Any:
    """Whatever has no plain form stays, and the save then refuses it by name."""
    if depth > MOST_NESTING:
        return value
    if tagged := _tagged(value):
        return {_TAG: [tagged[0], plain(tagged[1], depth + 1)]}
    return _each_member(lambda each: plain(each, depth + 1), value)


def restored(value: Any) -> Any:
    if type(value) is dict and value.keys() == {_TAG}:
        kind, content = value[_TAG]
        return _BUILDERS[kind](restored(content))
    return _each_member(restored, value)


def plain_checkpoint(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A hyperparameter that needs a pickle is left out, and its name is noted."""
    result = {key: plain(each) for key, each in checkpoint.items() if key not in _HYPERPARAMETERS}
    for key in checkpoint.keys() & _HYPERPARAMETERS:
        result.pop(key.replace("hyper_parameters", "hparams_type"), None)
        result[key] = {}
        for name, value in checkpoint[key].items():
            try:
                Encoder().encode(plain(value), name)
                result[key][name] = plain(value)
            except TypeError:
                result.setdefault(MISSING, {}).setdefault(key, []).append(name)
                warnings.warn(
                    f"[shardine.lightning] the hyperparameter {name!r} is not saved, since it "
                    "would need a pickle. Pass it to load_from_checkpoint, and name it in "
                    "save_hyperparameters(ignore=...).",
                    stacklevel=2,
                )
    return result


def restored_checkpoint(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A resume needs no hyperparameters, so one that cannot be restored is only noted."""
    result = {key: restored(each) for key, each in saved.items() if key not in _HYPERPARAMETERS}
    for key in saved.keys() & _HYPERPARAMETERS:
        result[key] = {}
        for name, value in saved[key].items():
            try:
                result[key][name] = restored(value)
            except LookupError:
                result.setdefault(MISSING, {}).setdefault(key, []).append(name)
    return result
