"""In a folder of `save_state` or of the Trainer, the checkpoint of what is sharded."""

import json
import os

from shardine import _C
from shardine._checkpoint.paths import AnyPath, PathLike
from shardine._checkpoint.transfers import origin_of

SUBFOLDER = "shardine"
#: Patterns for its files.
SUBFOLDER_FILES = tuple(f"{SUBFOLDER}/{name}" for name in _C.checkpoint_file_patterns())


def subfolder_of(folder: PathLike) -> AnyPath:
    """Ranks write and read it in place, also where the framework has a stand-in for a URL."""
    return origin_of(folder) / SUBFOLDER


def is_superseded(folder: AnyPath, optimizer_file: str) -> bool:
    """Whether the plain framework has saved to the folder since, which leaves the subfolder there.

    Our saves remove its optimizer's file, but those of format version 1 did not.
    """
    ours, plain = folder / SUBFOLDER, folder / optimizer_file
    if not plain.is_file():
        return False
    if not _C.has_checkpoint(os.fsencode(ours)):
        return True
    report = json.loads(_C.inspect_checkpoint(os.fsencode(ours)))
    if report["version"] > 1:
        return True
    # A copy can make a file's time later, so only an earlier one proves anything.
    if plain.stat().st_mtime < report["saved_at"] / 1e6:
        return False
    raise ValueError(
        f"[shardine.load] {str(folder)!r} has the optimizers of two saves, and their times do not "
        f"tell which came last. If Shardine saved last, remove {optimizer_file}. If not, remove "
        f"the folder {SUBFOLDER}, and load with the Trainer or with plain Accelerate."
    )
