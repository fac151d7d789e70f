"""Checkpoints, and weights in Hugging Face's layout."""

import atexit
import os
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardine import _C, _groups
from shardine._checkpoint import hugging_face, pretrained
from shardine._checkpoint.entries import Entry
from shardine._checkpoint.model import ModelEntry
from shardine._checkpoint.state import entries_of, reshard_models

if not hasattr(_C, "save"):
    raise ImportError("[shardine] this build has no checkpoints: SHARDINE_CHECKPOINTS was off.")

_Path = str | os.PathLike[str]


class UnmatchedKeys(NamedTuple):
    """The names that only a model has, and that only the files have. Empty after a strict load."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Saving:
    """A save that is under way. A program waits for it when it exits."""

    def __init__(self, pending: "_C.PendingSave") -> None:
        self._pending = pending

    def done(self) -> bool:
        return self._pending.is_done()

    def wait(self) -> None:
        """Raises if the save failed. It is not collective.

        Without this call, the next save or load waits and raises that error.
        """
        self._pending.wait()


_unfinished: list["_C.PendingSave"] = []


@atexit.register
def _finish_saving() -> None:
    for pending in _unfinished:
        pending.wait_and_print()


def _group(mesh: DeviceMesh | None, alone: bool) -> _C.Group:
    if alone or not (mesh is not None or dist.is_initialized() or _C.job_from_environment()):
        return _C.Group()
    return _groups.world() if mesh is None else _groups.group_of(mesh)


def _describing(state: Mapping[str, Any]) -> Callable[[], list["_C.Item"]]:
    reshard_models(state)
    return lambda: [entry.item(is_load=False) for entry in entries_of(state)]


def save(
    path: _Path,
    state: Mapping[str, Any],
    *,
    keep: int | None = None,
    mesh: DeviceMesh | None = None,
    alone: bool = False,
) -> None:
    """Collective: writes the state, and each rank's random state, to a folder that all ranks see.

    The state names modules, optimizers, anything else with a `state_dict`, and plain values.
    An earlier checkpoint at `path` is replaced only once the new one is whole and on the disk, and
    any other folder that is not empty is refused. If it fails on one rank, it raises on all.

    `keep` then leaves only that many of the checkpoints beside it whose names differ from its own
    in their last number alone. All ranks take part, or those of `mesh`, or this one `alone`.
    """
    _C.save(_group(mesh, alone), os.fsencode(path), _describing(state), keep)


def async_save(
    path: _Path,
    state: Mapping[str, Any],
    *,
    keep: int | None = None,
    mesh: DeviceMesh | None = None,
    alone: bool = False,
) -> Saving:
    """Collective: as `save`, but it returns once each rank has copied its part to host memory."""
    group = _group(mesh, alone)
    pending = _C.async_save(
        group, os.fsencode(path), _describing(state), keep, lambda: _groups.twin_of(group)
    )
    _unfinished[:] = [pending]
    return Saving(pending)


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
    return _fill(_group(mesh, alone), path, lambda: entries_of(state), strict, random_state)


def latest_checkpoint(folder: _Path) -> Path | None:
    """The newest checkpoint in a folder, or the folder itself if it is one.

    It warns of one whose manifest or headers are damaged and passes it over, and raises if that
    leaves none.
    """
    found = _C.latest_checkpoint(os.fsencode(folder))
    return None if found is None else Path(os.fsdecode(found))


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

    unmatched = _fill(_group(mesh, alone), path, lambda: [entry], strict, False, rename)
    if generation_config is not None:
        entry.model.generation_config = generation_config
    return unmatched


def export(
    model: nn.Module,
    folder: _Path,
    *,
    max_file_bytes: int = 5_000_000_000,
    mesh: DeviceMesh | None = None,
    alone: bool = False,
) -> None:
    """Collective: rank 0 writes a model in Hugging Face's layout, one tensor at a time.

    A Hugging Face model's configuration goes with it, and of a PEFT model peft writes the
    adapters. This replaces the folder's weights, and its other files stay.
    """
    reshard_models([model])
    entry = ModelEntry("model", model)
    group = _group(mesh, alone)
    if hugging_face.is_peft(entry.model):
        pretrained.export_adapters(group, entry.model, folder)
    else:
        _C.export(group, os.fsencode(folder), entry.exported_item, "model", max_file_bytes)
