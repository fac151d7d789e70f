"""Checkpoints, and weights in Hugging Face's layout."""

import atexit
import functools
import importlib
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardine import _C, _groups

if not hasattr(_C, "save"):
    raise ImportError("[shardine] this build has no checkpoints: SHARDINE_CHECKPOINTS was off.")

from shardine._checkpoint import dcp_files, hugging_face, pretrained
from shardine._checkpoint.framework_folders import as_meant
from shardine._checkpoint.loading import UnmatchedKeys as UnmatchedKeys
from shardine._checkpoint.loading import load as load
from shardine._checkpoint.model import ModelEntry
from shardine._checkpoint.paths import Url, as_path
from shardine._checkpoint.ranks import group_for
from shardine._checkpoint.state import entries_of, reshard_models
from shardine._checkpoint.weights import load_pretrained as load_pretrained
from shardine._exit import finish_at_os_exit

_Path = str | os.PathLike[str]


class Saving:
    """A save that is under way. A program waits for it at exit, and has status 1 if it fails."""

    def __init__(self, pending: "_C.PendingSave") -> None:
        self._pending = pending

    def done(self) -> bool:
        return self._pending.is_done()

    def wait(self) -> None:
        """Raises if the save failed. It is not collective.

        Without this call, the next save or load waits and raises that error.
        """
        self._pending.wait()


@functools.cache
def _finish_saving_at_exit() -> None:
    atexit.register(_C.PendingSave.has_last_failed)  # before the process groups are destroyed
    # Python shuts its thread pools down before `atexit`, and fsspec needs them to reach a server.
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_C.PendingSave.has_last_failed)  # type: ignore[attr-defined]
    finish_at_os_exit()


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

    `path` may be a URL that fsspec opens, such as `s3://bucket/run/step-100`.

    The state names modules, optimizers, anything else with a `state_dict`, and plain values.
    An earlier checkpoint at `path` is replaced only once the new one is complete and on the disk,
    and any other folder that is not empty is refused. If it fails on one rank, it raises on all.

    `keep` then leaves only that many of the run's checkpoints beside it: those whose names differ
    from its own in the number of the step alone. A name that leaves that in doubt is refused.

    All ranks take part, or those of `mesh`, or this one `alone`.
    """
    _C.save(group_for(mesh, alone), os.fsencode(path), _describing(state), keep)


def async_save(
    path: _Path,
    state: Mapping[str, Any],
    *,
    keep: int | None = None,
    mesh: DeviceMesh | None = None,
    alone: bool = False,
) -> Saving:
    """Collective: as `save`, but it returns once each rank has copied its part to host memory."""
    group = group_for(mesh, alone)
    pending = _C.async_save(
        group, os.fsencode(path), _describing(state), keep, lambda: _groups.twin_of(group)
    )
    _finish_saving_at_exit()
    return Saving(pending)


def latest_checkpoint(folder: _Path) -> Path | str | None:
    """The newest checkpoint in a folder, or the folder itself if it is one. A URL is a string.

    It warns of one whose manifest or headers are damaged and passes it over, and raises if that
    leaves none. Folders of `torch.distributed.checkpoint` count too.
    """
    found = _C.latest_checkpoint(os.fsencode(folder))
    ours = None if found is None else as_path(os.fsdecode(found[0]))
    latest = dcp_files.newest(as_path(as_meant(folder)), ours, found[1] / 1e6 if found else 0)
    return str(latest) if isinstance(latest, Url) else latest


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
    adapters. This replaces the folder's weights all at once, and its other files stay. Full weights
    are refused a folder with an adapter, which `from_pretrained` would apply to them.
    """
    reshard_models([model])
    entry = ModelEntry("model", model)
    group = group_for(mesh, alone)
    if hugging_face.is_peft(entry.model):
        pretrained.export_adapters(group, entry.model, folder)
    else:
        _C.export(
            group, os.fsencode(folder), entry.exported_item, max_file_bytes, entry.late_values
        )
