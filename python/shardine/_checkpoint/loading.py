"""Loads checkpoints and pretrained weights."""

import os
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardine import _C
from shardine._checkpoint import hugging_face
from shardine._checkpoint.entries import Entry
from shardine._checkpoint.model import ModelEntry
from shardine._checkpoint.ranks import group_for
from shardine._checkpoint.state import entries_of, reshard_models

_Path = str | os.PathLike[str]


class UnmatchedKeys(NamedTuple):
    """The names that only a model has, and that only the files have. Empty after a strict load."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def _fill(
    group: _C.Group,
    path: _Path,
    make_entries: Callable[[], list[Entry]],
    strict: bool,
    random_state: bool | None = None,
    rename: Callable[[str], str | None] | None = None,
) -> UnmatchedKeys:
    entries: list[Entry] = []
    unmatched = UnmatchedKeys([], [])

    def describe() -> list["_C.Item"]:
        entries.extend(make_entries())
        return [entry.item(is_load=True) for entry in entries]

    def prepare(read: list["_C.Loaded"]) -> None:
        for entry, loaded in zip(entries, read, strict=True):
            unmatched.missing_keys.extend(loaded.missing)
            unmatched.unexpected_keys.extend(loaded.unexpected)
            entry.prepare(loaded)

    try:
        _C.load(group, os.fsencode(path), describe, prepare, strict, random_state, rename)
    except BaseException:
        for entry in reversed(entries):
            entry.undo()
        raise
    for entry in entries:
        entry.commit()
    return unmatched


def load(
    path: _Path,
    state: MutableMapping[str, Any],
    *,
    strict: bool = True,
    random_state: bool | None = None,
    mesh: DeviceMesh | None = None,
    alone: bool = False,
) -> UnmatchedKeys:
    """Collective: fills the state in place, at any world size and under any strategy.

    It may be part of what was saved. A plain value, such as a number, is replaced in `state`. If a
    file is damaged or anything does not fit, all ranks raise and nothing has changed.

    With `strict`, a model and its saved state must have the same names. Random state is restored if
    an optimizer is, unless `random_state` says otherwise.
    """
    reshard_models(state)
    return _fill(group_for(mesh, alone), path, lambda: entries_of(state), strict, random_state)


def load_pretrained(
    model: nn.Module,
    path: _Path,
    *,
    strict: bool = True,
    rename: Callable[[str], str | None] | None = None,
    mesh: DeviceMesh | None = None,
    alone: bool = False,
) -> UnmatchedKeys:
    """Collective: fills a model from a safetensors file, an index, or a folder with either.

    The model may be sharded, and on the meta device. Each rank reads only its rows. `rename` gives
    the model's name for a key of the files, or None to pass it over. The default follows Hugging
    Face's rules for a base model's prefix, old names of norms, and keys to ignore.
    """
    reshard_models([model])
    entry = ModelEntry("model", model, is_pretrained=True)
    generation_config = hugging_face.published_generation_config(entry.model, path)
    if rename is None:
        renamed = hugging_face.renaming(entry.model)

        def rename(key: str) -> str | None:
            return hugging_face.name_in(entry.model, entry.names, key, renamed(key))

    unmatched = _fill(group_for(mesh, alone), path, lambda: [entry], strict, False, rename)
    if generation_config is not None:
        entry.model.generation_config = generation_config
    return unmatched
