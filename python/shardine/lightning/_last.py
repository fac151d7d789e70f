"""Replaces `last.ckpt`, a link or a checkpoint, so that a kill leaves one to resume from."""

import contextlib
import glob
import os
import secrets
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from shardine._checkpoint.paths import AnyPath
from shardine.lightning._folder import path_of, remove_checkpoint

_HEX = "[0-9a-f]"

#: Links that Lightning alone would have left leading nowhere. It takes such a name for free.
moved_off: set[Path] = set()


def _spare_name(last: Path) -> Path:
    """Where its successor is made. `ckpt_path="last"` finds that too."""
    return last.with_stem(f"{last.stem}.shardine-{secrets.token_hex(8)}")


def _replace_last(last: Path, spare: Path) -> None:
    if not (last.is_symlink() and spare.is_symlink()):
        remove_checkpoint(last)
    try:
        spare.replace(last)
    except OSError:
        if spare.is_symlink():
            spare.unlink()
        raise
    _remove_spares(last)


def _remove_spares(last: Path) -> None:
    pattern = f"{glob.escape(last.stem)}.shardine-{_HEX * 16}{glob.escape(last.suffix)}"
    for left in last.parent.glob(pattern):
        remove_checkpoint(left)


def _point(link: Path, target: Path) -> None:
    (spare := _spare_name(link)).symlink_to(os.path.relpath(target, link.parent))
    _replace_last(link, spare)


def link_checkpoint(trainer: Any, filepath: str, linkpath: str) -> None:
    """Lightning's own removes the old link first, and where there are no links copies one file."""
    target, link, has_failed = Path(path_of(filepath)), Path(path_of(linkpath)), False
    moved_off.clear()
    if trainer.is_global_zero and target != link:
        try:
            _point(link, target)
        except OSError:
            has_failed = True
    if trainer.strategy.reduce_boolean_decision(has_failed, all=False):
        callbacks = [each for each in _callbacks(trainer) if each.last_model_path == linkpath]
        trainer.save_checkpoint(linkpath, any(each.save_weights_only for each in callbacks))


def _callbacks(trainer: Any) -> Iterable[Any]:
    return (each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint))


def move_links_off(trainer: Any, doomed: AnyPath) -> None:
    """Lightning removes the checkpoint that `last.ckpt` points at before it points at the new."""
    for callback in _callbacks(trainer):
        if callback.save_last == "link" and (newest := callback._last_checkpoint_saved):
            for link in map(Path, callback._find_last_checkpoints(trainer)):
                if (
                    link.is_symlink()
                    and link != doomed
                    and link.resolve() == Path(doomed).resolve()
                ):
                    with contextlib.suppress(OSError):
                        _point(link, Path(path_of(newest)))
                        moved_off.add(link)


def _is_lightnings_file(path: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        pickles = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return any(b"pytorch-lightning_version" in archive.read(name) for name in pickles)
    return False


def save_over(trainer: Any, path: AnyPath, save: Callable[[AnyPath], object]) -> None:
    """Collective: a save replaces a checkpoint file of Lightning's own. It also replaces the link
    `last.ckpt`, and not the best one that it points at."""
    if not isinstance(path, Path):
        save(path)
        return
    strategy = trainer.strategy
    lasts = [path_of(each.last_model_path) for each in _callbacks(trainer) if each.last_model_path]
    is_in_the_way = trainer.is_global_zero and (
        (path in lasts and path.is_symlink()) or _is_lightnings_file(path)
    )
    if (spare := strategy.broadcast(_spare_name(path) if is_in_the_way else None)) is None:
        save(path)
        return
    save(spare)
    has_failed = False
    try:
        if trainer.is_global_zero:
            _replace_last(path, spare)
    except OSError:  # no rename
        has_failed = True
    if strategy.broadcast(has_failed):
        save(path)
        if trainer.is_global_zero:
            _remove_spares(path)
