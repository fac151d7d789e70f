"""Lets another library write files, which then appear in a folder all at once."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardine import _C


@contextlib.contextmanager
def replacing(
    group: _C.Group,
    folder: str | os.PathLike[str],
    superseded: Sequence[str] = (),
    operation: str = "save",
    beside: str | os.PathLike[str] | None = None,
) -> Iterator[Path]:
    """Collective: yields where any rank may write. An exception on one rank raises on all.

    `superseded` has `fnmatch` patterns of the files of an earlier write. It is read again at the
    end. src/checkpoint/weights/folder_writer.h has the rest.
    """
    writer = _C.FolderWriter(
        group,
        operation,
        os.fsencode(folder),
        list(map(os.fsencode, superseded)),
        None if beside is None else os.fsencode(beside),
    )
    try:
        yield Path(os.fsdecode(writer.path))
    except BaseException as error:
        writer.fail(f"{type(error).__name__}: {error}".encode(errors="replace"))
        raise
    writer.commit(list(map(os.fsencode, superseded)))
