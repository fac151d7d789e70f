"""Loads checkpoints."""

import os
from collections.abc import MutableMapping
from typing import Any, NamedTuple

from torch.distributed.device_mesh import DeviceMesh

from shardine import _C
from shardine._checkpoint import dcp_files, dcp_items
from shardine._checkpoint.entries import Entry
from shardine._checkpoint.model import ModelEntry
from shardine._checkpoint.optimizer import OptimizerEntry
from shardine._checkpoint.paths import path_of
from shardine._checkpoint.ranks import group_for
from shardine._checkpoint.state import entries_of, reshard_models

_Path = str | os.PathLike[str]


class UnmatchedKeys(NamedTuple):
    """The names that only a model has, and that only the files have. Empty after a strict load."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def _targets_of(entries: list[Entry]) -> list["_C.LoadTarget"]:
    optimizers = (entry for entry in entries if isinstance(entry, OptimizerEntry))
    optimized = {id(each) for entry in optimizers for each in entry.parameters()}
    for entry in entries:
        if isinstance(entry, ModelEntry):
            entry.optimized = optimized
    return [entry.load_target() for entry in entries]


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

    With `strict`, a model and its saved state must have the same names, and without it at least
    one. Random state is restored if an optimizer is, unless `random_state` says otherwise.

    `path` may also be a folder of `torch.distributed.checkpoint`, whose entries have these names.
    """
    reshard_models(state)
    group = group_for(mesh, alone)
    entries: list[Entry] = []

    def targets() -> list["_C.LoadTarget"]:
        entries[:] = entries_of(state)
        return _targets_of(entries)

    def foreign() -> Any:
        folder = path_of(path, "load")
        if dcp_files.is_dcp(folder) and not _C.has_checkpoint(os.fsencode(folder)):
            return dcp_items.described(folder, entries, group.rank == 0)
        return None

    return UnmatchedKeys(*_C.load(group, os.fsencode(path), targets, strict, random_state, foreign))
