"""What a path that a user gives means: a place on this host, or a URL."""

import contextlib
import dataclasses
import fnmatch
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardine import _C
from shardine._checkpoint import remote

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, order=True)
class Url:
    """As much of `pathlib.Path` as the integrations need, on the store for URLs."""

    text: str

    def __fspath__(self) -> str:
        return self.text

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: PathLike) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        above = self.text.rpartition("/")[0]
        return self if above.endswith(":/") else Url(above)

    @contextlib.contextmanager
    def requesting(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RuntimeError(
                f"[shardine.checkpoint] could not {action} {self}: {type(error).__name__}: {error}"
            ) from error

    def _status(self) -> tuple[bool, int, int, int] | None:
        with self.requesting("look at"):
            return remote.status(self.text)

    def exists(self) -> bool:
        return self._status() is not None

    def is_dir(self) -> bool:
        return (found := self._status()) is not None and found[0]

    def is_file(self) -> bool:
        return (found := self._status()) is not None and not found[0]

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Any:
        if (found := self._status()) is None:
            raise FileNotFoundError(f"[shardine.checkpoint] {self} does not exist.")
        return types.SimpleNamespace(st_size=found[1], st_mtime=found[2] / 1e6)

    def iterdir(self) -> Iterator["Url"]:
        with self.requesting("list"):
            return iter([self / name for name in remote.names_in(self.text) or ()])

    def glob(self, pattern: str) -> Iterator["Url"]:
        first, _, rest = pattern.partition("/")
        for each in self.iterdir():
            if fnmatch.fnmatchcase(each.name, first):
                yield from each.glob(rest) if rest else [each]

    def read_bytes(self) -> bytes:
        return first_bytes(self, self.stat().st_size)

    def unlink(self, missing_ok: bool = True) -> None:  # noqa: ARG002
        with self.requesting("remove"):
            remote.remove(self.text)


AnyPath = Path | Url


def path_of(path: PathLike, operation: str = "checkpoint") -> AnyPath:
    """Absolute, with `~` and `file://` spelled out."""
    full = _C.absolute_path(os.fsencode(path), operation)
    return Url(os.fsdecode(full)) if _C.is_url(full) else Path(os.fsdecode(full))


def as_path(path: PathLike) -> AnyPath:
    """For one that is spelled out already. A relative path stays relative."""
    return path_of(path) if _C.is_url(os.fsencode(path)) else Path(path)


def first_bytes(file: AnyPath, count: int) -> bytes:
    if isinstance(file, Path):
        with file.open("rb") as stream:
            return stream.read(count)
    data = bytearray(min(count, file.stat().st_size))
    if data:
        with file.requesting("read"):
            remote.read_into(file.text, 0, memoryview(data))
    return bytes(data)
