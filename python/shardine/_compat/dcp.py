"""The inner parts of `torch.distributed.checkpoint`, which takes a while to import."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

#: By module, the classes and functions in the pickle that lists a checkpoint's content.
NAMES_IN_AN_INDEX = {
    "collections": {"OrderedDict"},
    "torch": {"Size"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex"),
        *("StorageMeta", "TensorProperties", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING"),
    },
    "torch.serialization": {"_get_layout"},
}


def reader_of(path: str, *, is_remote: bool) -> Any:
    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    return FsspecReader(path) if is_remote else FileSystemReader(path)


def read(reader: Any, items: list[Any], planner: Any) -> None:
    from torch.distributed.checkpoint import LoadPlan

    reader.read_data(LoadPlan(items), planner).wait()


def item_for_value(key: str) -> Any:
    from torch.distributed.checkpoint.metadata import MetadataIndex
    from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

    index, zero = MetadataIndex(key), torch.Size([0])
    return ReadItem(LoadItemType.BYTE_IO, index, zero, index, zero, zero)


def items_for_box(key: str, stored: Any, offsets: Sequence[int], sizes: Sequence[int]) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
    return create_read_items_for_chunk_list(key, stored, [chunk])


@functools.cache
def let_checkpoints_lack(options: frozenset[str]) -> None:
    """From now on `dcp.load` leaves these options of an optimizer alone if they were not saved."""
    from torch.distributed.checkpoint import DefaultLoadPlanner

    create = DefaultLoadPlanner.create_local_plan
    pattern = re.compile(rf"(^|\.)param_groups\..+\.({'|'.join(options)})$")

    @functools.wraps(create)
    def create_local_plan(planner: Any) -> Any:
        saved = planner.metadata.state_dict_metadata
        if any(key not in saved and pattern.search(key) for key in planner.state_dict):
            wanted = planner.state_dict.items()
            planner.state_dict = {k: v for k, v in wanted if k in saved or not pattern.search(k)}
        return create(planner)

    DefaultLoadPlanner.create_local_plan = create_local_plan  # type: ignore[assignment,method-assign]
