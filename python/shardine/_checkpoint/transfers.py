"""Local stand-ins for remote folders, for code that can only read and write local files."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from shardine import _C
from shardine._checkpoint import remote
from shardine._checkpoint.paths import AnyPath, PathLike, Url, as_path
from shardine._checkpoint.ranks import failing_together

_CHUNK_BYTES = 16 << 20

_origins: dict[Path, Url] = {}


def origin_of(folder: PathLike) -> AnyPath:
    """The remote folder that this one stands in for, or else the folder itself."""
    return _origins.get(Path(folder)) or as_path(folder)


@contextlib.contextmanager
def standing_in(url: Url) -> Iterator[Path]:
    """A path with the same name, in a new temporary folder of this process."""
    with tempfile.TemporaryDirectory(prefix="shardine-") as scratch:
        _origins[local := Path(scratch, url.name)] = url
        try:
            yield local
        finally:
            del _origins[local]


def _download(url: Url, local: Path, is_wanted: Callable[[Url], bool], is_shown: bool) -> None:
    if url.is_dir():
        local.mkdir()
        for each in filter(is_wanted, url.iterdir()):
            _download(each, local / each.name, is_wanted, is_shown)
        return
    size = url.stat().st_size
    progress = _C.ByteProgress("download", size, is_shown)
    with local.open("wb") as file, url.requesting("download"):
        for offset in range(0, size, _CHUNK_BYTES):
            chunk = memoryview(bytearray(min(_CHUNK_BYTES, size - offset)))
            remote.read_into(url.text, offset, chunk)
            progress.advance(file.write(chunk))


@contextlib.contextmanager
def downloaded(
    group: _C.Group, path: AnyPath, is_wanted: Callable[[Url], bool] = Url.is_file
) -> Iterator[Path]:
    """Collective for a URL: a temporary copy of a file, or of the wanted members of a folder."""
    if isinstance(path, Path):
        yield path
        return
    with standing_in(path) as local:
        with failing_together(group, f"could not download {path}", "load"):
            _download(path, local, is_wanted, group.rank == 0)
        yield local


def upload(file: Path, url: Url, is_shown: bool) -> None:
    """Moves the file there."""
    progress = _C.ByteProgress("upload", file.stat().st_size, is_shown)
    with file.open("rb") as stream, url.requesting("write"), contextlib.ExitStack() as stack:
        remote.make_folder(url.parent.text)
        stack.callback((target := remote.Upload(url.text)).abandon)
        while chunk := stream.read(_CHUNK_BYTES):
            target.append(memoryview(chunk))
            progress.advance(len(chunk))
        target.finish()
    file.unlink()


def remove_all(url: Url) -> None:
    for each in url.iterdir():
        remove_all(each)
    url.unlink()
