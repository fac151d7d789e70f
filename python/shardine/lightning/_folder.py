"""Reads the items of a checkpoint in Shardine's format as the values that Lightning expects."""

import dataclasses
import json
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from shardine import _C, _checkpoint, _groups
from shardine._checkpoint import paths, ranks
from shardine._checkpoint.paths import AnyPath
from shardine.lightning._values import restored


def path_of(path: Any, storage_options: Any = None) -> AnyPath:
    if storage_options is not None:
        raise ValueError(
            "[shardine.lightning] storage_options are for a CheckpointIO plugin. Leave them out, "
            "and configure a URL's file system through fsspec."
        )
    # The Trainer shortens a default_root_dir of file:///run to file:/run.
    return paths.path_of(re.sub("^file:/(?!/)", "/", os.fspath(path)), "lightning")


def path_to_save(path: Any, storage_options: Any) -> AnyPath:
    """Collective: rank 0's, since a name may hold a metric that differs by rank.

    It travels over Shardine's own connection, where a rank that saves alone is told so.
    """
    return path_of(ranks.text_of_first(_groups.world(), str(path)), storage_options)


def is_ours(path: Any) -> bool:
    """Lightning's own checkpoints are files."""
    is_path = isinstance(path, str | os.PathLike)
    return is_path and not str(path).startswith(("http:", "https:")) and not path_of(path).is_file()


def remove_checkpoint(path: Any) -> None:
    own = path_of(path)
    if own.is_symlink() or own.is_file():
        own.unlink()
    else:
        _C.remove_checkpoint(os.fsencode(own))


class Weights(nn.Module):
    """A state dict that is saved as a model, so that `shardine export` finds it."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__()
        self._state = state

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return self._state


@dataclasses.dataclass
class Holder:
    """One item, whatever is in it. A load shards each tensor as the one of that name here is."""

    state: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state


def _as_state_dict(optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """torch's form of a stored optimizer, which docs/checkpoint-format.md describes."""
    keys = [each.get("key", f"#{index}") for index, each in enumerate(optimizer["parameters"])]
    groups, first = [], 0
    for group in optimizer["param_groups"]:
        groups.append({**group["options"], "params": list(range(first, first + group["size"]))})
        first += group["size"]
    states = optimizer["state"]
    return {
        "state": {index: states[key] for index, key in enumerate(keys) if key in states},
        "param_groups": groups,
    }


class Folder:
    def __init__(self, path: Any) -> None:
        self.path = path_of(path)
        try:
            self._report = self._inspect()
        except RuntimeError as error:
            if self.path.exists():
                raise
            raise FileNotFoundError(
                f"[shardine.lightning] there is no checkpoint at {str(path)!r}. {error}"
            ) from error
        #: The kind of each item, by name.
        self.kinds: dict[str, str] = {
            name: item["kind"]
            for name, item in self._report["items"].items()
            if item["kind"] != "random"
        }

    def _inspect(self) -> Any:
        return json.loads(_C.inspect_checkpoint(os.fsencode(self.path)))

    def was_edited_unequally(self, name: str) -> bool:
        """Then a collective load would give each rank its own version, and not rank 0's."""
        item = self._report["items"][name]
        return item["type"] == Weights.__name__ and bool(item["differs_by_rank"])

    def read_plain(self, name: str) -> Any:
        """Rank 0's value, with full tensors, as every rank gets it under DDP. Not collective."""
        state: dict[str, Any] = {name: None}
        _checkpoint.load(self.path, state, alone=True)
        if self._inspect()["saved_at"] != self._report["saved_at"]:
            raise RuntimeError(
                f"[shardine.lightning] {str(self.path)!r} was replaced after it was opened, and "
                f"{name!r} had not been read yet. Load it again."
            )
        return state[name]

    def read(self, name: str) -> Any:
        value = self.read_plain(name)
        return _as_state_dict(value) if self.kinds[name] == "optimizer" else restored(value)

    def read_shards(self, name: str, model: nn.Module) -> dict[str, Any]:
        """Collective: a state dict with only this rank's rows of what is sharded in the model."""
        shapes = {key: each["shape"] for key, each in self._report["tensors"].items()}
        holder = Holder(
            {
                key: each
                for key, each in model.state_dict().items()
                if isinstance(each, DTensor)
                and shapes.get(f"{name}.{key}") in (None, list(each.shape))
            }
        )
        _checkpoint.load(self.path, {name: holder})
        return OrderedDict(holder.state)


@dataclasses.dataclass
class Unread:
    read: Callable[[], Any]


class LazyDict(dict[str, Any]):
    """Reads an `Unread` value at its first use, so that full tensors exist only if asked for."""

    def is_unread(self, key: str) -> bool:
        return isinstance(super().get(key), Unread)

    def __getitem__(self, key: str) -> Any:
        if self.is_unread(key):
            self[key] = super().__getitem__(key).read()
        return super().__getitem__(key)

    def _read(self, *keys: str) -> None:
        for key in filter(self.is_unread, keys):
            self[key]

    def __iter__(self) -> Iterator[str]:
        # Without this, `dict(self)` and `{**self}` would copy the values past `__getitem__`.
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        self._read(key)
        return super().get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self._read(key)
        return super().setdefault(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._read(key)
        return super().pop(key, *default)

    def popitem(self) -> tuple[str, Any]:
        self._read(*list(self)[-1:])
        return super().popitem()

    def values(self) -> Any:
        self._read(*self)
        return super().values()

    def items(self) -> Any:
        self._read(*self)
        return super().items()

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
