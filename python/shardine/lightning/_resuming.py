"""Lightning finds the checkpoint to resume from by its name. This keeps that true after a kill."""

import datetime
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]
from lightning.pytorch.callbacks import ModelCheckpoint, model_checkpoint
from lightning.pytorch.trainer.connectors import checkpoint_connector

from shardine import _C
from shardine.lightning._folder import path_of
from shardine.lightning._last import link_checkpoint, moved_off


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
            Path(own) in moved_off or _is_leftover(own)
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
        (link_checkpoint if is_ours else own_link)(trainer, filepath, linkpath)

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
