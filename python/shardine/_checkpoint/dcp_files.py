"""The files of `torch.distributed.checkpoint`. torch's own reader reads them, all but the index."""

import io
import itertools
import math
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardine import _C
from shardine._checkpoint.paths import AnyPath, Url
from shardine._compat import dcp

INDEX = ".metadata"
_LONGEST_INDEX = 1_000_000_000

#: A key, with the offsets and the sizes of a part of that tensor.
Box = tuple[str, Sequence[int], Sequence[int]]


def is_dcp(folder: AnyPath) -> bool:
    """The index is written last."""
    try:
        return (folder / INDEX).is_file()
    except OSError:  # we may not look into it
        return False


def newest(folder: AnyPath, ours: AnyPath | None, saved_at: float) -> AnyPath | None:
    """Of such checkpoints in a folder and the newest one of ours, which was saved at that time.

    A copy changes the times of files, so names that differ only in numbers go by those.
    """
    inside = folder.iterdir() if folder.is_dir() and ours != folder else iter(())
    found = [folder] if is_dcp(folder) else [each for each in inside if is_dcp(each)]
    times = {each: (each / INDEX).stat().st_mtime for each in found}
    times |= {ours: saved_at} if ours else {}
    if len({re.sub(r"\d+", "", each.name) for each in times}) == 1:
        return max(times, key=lambda each: list(map(int, re.findall(r"\d+", each.name))))
    return max(times, key=times.__getitem__, default=None)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return lambda *parts: "/".join(map(str, parts))
        if name in dcp.NAMES_IN_AN_INDEX.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which such an index never holds")


class _Destinations:
    """As much of a `LoadPlanner` as the reader calls."""

    supports_batched_resolve = False

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.values: dict[str, Any] = {}

    def resolve_tensor(self, item: Any) -> Tensor:
        parts = zip(item.dest_offsets, item.lengths, strict=True)
        return self.tensors[id(item)][tuple(slice(start, start + size) for start, size in parts)]

    def commit_tensor(self, *_: object) -> None:
        pass

    def load_bytes(self, item: Any, value: io.BytesIO) -> None:
        key = item.storage_index.fqn
        try:
            self.values[key] = torch.load(value, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise pickle.UnpicklingError(
                f"{key!r} is an object that weights_only does not read. Leave it out of the state, "
                "or pass its class to torch.serialization.add_safe_globals"
            ) from error


class Folder:
    def __init__(self, path: AnyPath, shows_progress: bool) -> None:
        self._path, self._shows_progress = path, shows_progress
        try:
            if (path / INDEX).stat().st_size > _LONGEST_INDEX:
                raise ValueError(f"it has more bytes than the limit of {_LONGEST_INDEX}")
            index = _IndexUnpickler(io.BytesIO((path / INDEX).read_bytes())).load()
            self._stored, self._places = dict(index.state_dict_metadata), dict(index.storage_data)
            #: For each key, the keys and positions that lead to it in the state that was saved.
            self.trails: dict[str, tuple[Any, ...]] = {
                key: tuple((index.planner_data or {}).get(key, [key])) for key in self._stored
            }
            for name in {Path(each.relative_path) for each in self._places.values()}:
                if name.is_absolute() or ".." in name.parts:
                    raise ValueError(f"it names the file {str(name)!r} outside its folder")
        except Exception as error:
            raise self._fault(INDEX, error) from error
        self._reader = dcp.reader_of(str(path), is_remote=isinstance(path, Url))
        self._reader.set_up_storage_reader(index, False)

    def _fault(self, name: str, cause: object) -> RuntimeError:
        return RuntimeError(
            f"[shardine.load] could not read {self._path / name}: {cause!s:.400}. Nothing was "
            "loaded."
        )

    def example_of(self, key: str) -> Tensor | None:
        """On the meta device. None unless it is a tensor."""
        stored = self._stored[key]
        if not hasattr(stored, "properties"):
            return None
        return torch.empty(stored.size, dtype=stored.properties.dtype, device="meta")

    def _read(self, items: list[Any], destinations: _Destinations) -> None:
        def file_of(item: Any) -> str:
            if item.storage_index not in self._places:
                raise self._fault(INDEX, f"it has no file for {item.storage_index.fqn!r}")
            return str(self._places[item.storage_index].relative_path)

        def bytes_of(some: list[Any]) -> int:
            return sum(self._places[each.storage_index].length for each in some)

        items.sort(key=file_of)
        progress = _C.ByteProgress("load", bytes_of(items), self._shows_progress)
        for name, group in itertools.groupby(items, file_of):
            while some := list(itertools.islice(group, 64)):
                try:
                    dcp.read(self._reader, some, destinations)
                except Exception as error:
                    raise self._fault(name, error) from error
                progress.advance(bytes_of(some))

    def values(self, keys: list[str]) -> dict[str, Any]:
        """For those that are no tensors."""
        self._read(list(map(dcp.item_for_value, keys)), destinations := _Destinations())
        return destinations.values

    def boxes(self, boxes: list[Box]) -> list[Tensor]:
        destinations, results, items = _Destinations(), [], []
        for key, offsets, sizes in boxes:
            stored = self._stored[key]
            results.append(torch.empty(sizes, dtype=stored.properties.dtype, device="cpu"))
            own = dcp.items_for_box(key, stored, offsets, sizes) if math.prod(sizes) else []
            if sum(math.prod(each.lengths) for each in own) != math.prod(sizes):
                raise self._fault(INDEX, f"the parts of {key!r} do not make up the tensor")
            destinations.tensors.update(dict.fromkeys(map(id, own), results[-1]))
            items += own
        self._read(items, destinations)
        return results
