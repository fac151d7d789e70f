"""The requests of the store for URLs, made through fsspec. See bindings/remote_store.cpp."""

import contextlib
import datetime
import functools
import os
import zlib
from typing import Any

#: The members of fsspec's `info` in which its file systems keep the time of the last write.
_TIMES = ("LastModified", "mtime", "updated", "last_modified", "created")
#: How much is handed to fsspec at once, since it buffers all of that.
_SLICE_BYTES = 16 << 20

_Url = str | bytes


def file_system(url: _Url) -> tuple[Any, str]:
    """With the path in it. It caches no listing, since other ranks write there too."""
    try:
        from fsspec.core import url_to_fs  # type: ignore[import-untyped]

        files, path = url_to_fs(os.fsdecode(url), use_listings_cache=False)
    except ImportError as error:
        raise ImportError(f"{error}. For S3: pip install 'shardine[remote]'") from error
    return files, path.rstrip("/")


def _has_buckets(path: str) -> bool:
    """Such a store has no folders but the prefixes of its keys."""
    return not path.startswith("/")


@functools.cache
def _check_bucket(files: Any, bucket: str) -> None:
    """To fsspec, a bucket that is not there looks like an empty one."""
    try:
        files.info(bucket)
    except FileNotFoundError:
        raise FileNotFoundError(f"there is no bucket {bucket!r}") from None
    except PermissionError:  # a policy may allow only some of its keys
        pass


def _note_absence(files: Any, path: str) -> None:
    if _has_buckets(path):
        _check_bucket(files, path.partition("/")[0])


def _microseconds(info: dict[str, Any]) -> int:
    time = next((info[key] for key in _TIMES if info.get(key)), 0)
    time = datetime.datetime.fromisoformat(time) if isinstance(time, str) else time
    return round(1e6 * (time.timestamp() if isinstance(time, datetime.datetime) else time))


def status(url: _Url) -> tuple[bool, int, int, int] | None:
    """Whether it is a folder, its size, its time, and a number that changes with its content."""
    files, path = file_system(url)
    try:
        info = files.info(path)
    except (FileNotFoundError, NotADirectoryError):
        _note_absence(files, path)
        return None
    tag = str(info.get("ETag") or info.get("etag")).encode()
    return info["type"] == "directory", info["size"] or 0, _microseconds(info), zlib.crc32(tag)


def names_in(url: _Url) -> list[str] | None:
    """Sorted. None unless it is a folder."""
    files, path = file_system(url)
    try:
        found = files.ls(path, detail=False)
    except (FileNotFoundError, NotADirectoryError):
        _note_absence(files, path)
        return None
    if found == [path]:
        return None
    # Some programs make a folder as an empty object whose key ends in a slash.
    return sorted({each.rstrip("/").rpartition("/")[2] for each in found if each != f"{path}/"})


def read_into(url: _Url, offset: int, target: memoryview) -> None:
    files, path = file_system(url)
    data = files.cat_file(path, start=offset, end=offset + len(target))
    if len(data) != len(target):
        raise OSError(f"got {len(data)} of the {len(target)} bytes at offset {offset}")
    target[:] = data


def make_folder(url: _Url) -> None:
    """It never makes a bucket."""
    files, path = file_system(url)
    if not _has_buckets(path):
        files.makedirs(path, exist_ok=True)


def remove(url: _Url) -> None:
    """A file, or a folder if it is empty. It never removes a bucket."""
    files, path = file_system(url)
    if not _has_buckets(path) and files.isdir(path):
        with contextlib.suppress(OSError):
            files.rmdir(path)
    elif "/" in path:
        with contextlib.suppress(FileNotFoundError):
            files.rm_file(path)


class Upload:
    """A new file. In a bucket it appears with `finish`, whole."""

    def __init__(self, url: _Url) -> None:
        files, path = file_system(url)
        self._file = files.open(path, "wb")
        self._is_finished = False

    def append(self, data: memoryview) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            self._file.write(data[start : start + _SLICE_BYTES])

    def finish(self) -> None:
        self._file.close()
        self._is_finished = True

    def abandon(self) -> None:
        """Unless it is finished. fsspec would otherwise complete the file when it is collected."""
        if not self._is_finished:
            with contextlib.suppress(Exception):  # the server may be gone
                self._file.discard()
            with contextlib.suppress(AttributeError):
                self._file.closed = True
