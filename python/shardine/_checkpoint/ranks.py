"""The ranks that take part in a save or a load, and the path that they mean."""

import os
from pathlib import Path

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardine import _C, _groups


def group_for(mesh: DeviceMesh | None, alone: bool) -> _C.Group:
    if alone or not (mesh is not None or dist.is_initialized() or _C.job_from_environment()):
        return _C.Group()
    return _groups.world() if mesh is None else _groups.group_of(mesh)


def local_path(path: str | os.PathLike[str], operation: str = "checkpoint") -> Path:
    """Absolute, with `~` and `file://` spelled out. It raises for any other URL."""
    return Path(os.fsdecode(_C.local_path(os.fsencode(path), operation)))
