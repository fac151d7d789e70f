"""Lightning finds the checkpoint to resume from by its name. This keeps that true after a kill."""

import contextlib
import datetime
import functools
import glob
import json
import os
import re
import secrets
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]
from lightning.pytorch.callbacks import ModelCheckpoint, model_checkpoint
from lightning.pytorch.trainer.connectors import checkpoint_connector

from shardine import _C
from shardine._checkpoint.paths import AnyPath
from shardine.lightning._folder import path_of, remove_checkpoint

_HEX = "[0-9a-f]"

#: Links that Lightning alone would have left leading nowhere. It takes such a name for free.
_moved_off: set[Path] = set()


def _is_leftover(path: str) -> bool:
    """With no rename, a killed save or removal leaves a folder that has no checkpoint in it."""
    return _C.is_leftover(os.fsencode(path))


class _WithoutLeftovers:
    """Stands for one of fsspec's file systems."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_files":  # a copy asks before it has its members
            raise AttributeError(name)
        return getattr(self._files, name)

    def _url(self, path: Any) -> str:
        own = self._files._strip_protocol(path)
        is_local = isinstance(self._files, LocalFileSystem)
        return str(own if is_local else self._files.unstrip_protocol(own))

    def ls(self, path: Any, detail: bool = False, **kwargs: Any) -> list[Any]:
        self._files.invalidate_cache()
        found = self._files.ls(path, detail=detail, **kwargs)
        return [x for x in found if not _is_leftover(self._url(x["name"] if detail else x))]

    def listdir(self, path: Any, detail: bool = True, **kwargs: Any) -> list[Any]:
        return self.ls(path, detail, **kwargs)

    def exists(self, path: Any, **kwargs: Any) -> bool:
        self._files.invalidate_cache()
        own = self._url(path)
        return self._files.exists(path, **kwargs) and not (
            Path(own) in _moved_off or _is_leftover(own)
        )

    def modified(self, path: Any) -> Any:
        own = os.fsencode(self._url(path))
        if not (_C.is_url(own) and _C.has_checkpoint(own)):
            return self._files.modified(path)
        saved_at = json.loads(_C.inspect_checkpoint(own))[
            "saved_at"
        ]  # a bucket's folder has no time
        return datetime.datetime.fromtimestamp(saved_at / 1e6, datetime.timezone.utc)


def _url_to_fs(path: Any, **kwargs: Any) -> tuple[Any, str]:
    files, rest = url_to_fs(str(path), **kwargs)
    return _WithoutLeftovers(files) if not str(path).startswith("http") else files, rest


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


def _link_checkpoint(trainer: Any, filepath: str, linkpath: str) -> None:
    """Lightning's own removes the old link first, and where there are no links copies one file."""
    target, link, has_failed = Path(path_of(filepath)), Path(path_of(linkpath)), False
    _moved_off.clear()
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
                        _moved_off.add(link)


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


def _folder_as_meant(folder: Any) -> Any:
    """ModelCheckpoint takes a `dirpath` of file:///run for a folder "file:" in the working one."""
    if url := re.search("(?:^|/)file:(/.*)", str(folder)):
        return os.path.realpath(url[1])
    own = path_of(folder)
    return folder if isinstance(own, Path) else str(own)


def extend_model_checkpoint_for(strategy_class: type) -> None:
    cls: Any = ModelCheckpoint
    own_link, own_folder = cls._link_checkpoint, cls._ModelCheckpoint__resolve_ckpt_dir

    @functools.wraps(own_link)
    def link(trainer: Any, filepath: str, linkpath: str) -> None:
        is_ours = isinstance(trainer.strategy, strategy_class)
        (_link_checkpoint if is_ours else own_link)(trainer, filepath, linkpath)

    @functools.wraps(own_folder)
    def folder(callback: ModelCheckpoint, trainer: Any) -> Any:
        found = own_folder(callback, trainer)
        return _folder_as_meant(found) if isinstance(trainer.strategy, strategy_class) else found

    find_last = cls._find_last_checkpoints

    @functools.wraps(find_last)
    def find_last_urls(callback: ModelCheckpoint, trainer: Any) -> set[str]:
        """Lightning drops the scheme of a URL here, and would then start from the beginning."""
        found: set[str] = find_last(callback, trainer)
        is_ours = isinstance(trainer.strategy, strategy_class)
        if is_ours and not isinstance(url := path_of(folder(callback, trainer)), Path):
            return {str(url / Path(each).name) for each in found}
        return found

    cls._find_last_checkpoints = find_last_urls
    cls._link_checkpoint, cls._ModelCheckpoint__resolve_ckpt_dir = staticmethod(link), folder


# Lightning lists and tests names through these, and asks no strategy or plugin.
vars(checkpoint_connector)["url_to_fs"] = _url_to_fs
for _module in (checkpoint_connector, model_checkpoint):
    vars(_module)["get_filesystem"] = lambda path, **kwargs: _url_to_fs(path, **kwargs)[0]
