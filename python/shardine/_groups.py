"""Shardine's own connection for each of the program's process groups."""

import os
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardine import _C

_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, _C.Group] = weakref.WeakKeyDictionary()


def group_of(process_group: dist.ProcessGroup) -> _C.Group:
    """Collective the first time. It needs only the process group's store."""
    if process_group not in _groups:
        _groups[process_group] = _C.Group(
            process_group.get_group_store(),
            process_group.rank(),
            process_group.size(),
            _timeout_of(process_group),
        )
    return _groups[process_group]


def _timeout_of(process_group: dist.ProcessGroup) -> timedelta:
    for device in process_group._device_types:
        options = getattr(process_group._get_backend(device), "options", None)
        if isinstance(timeout := getattr(options, "_timeout", None), timedelta):
            return timeout
    return dist.default_pg_timeout


def default_mesh() -> DeviceMesh:
    """All ranks. As FSDP2 does, it starts the default process group if the program has not."""
    if not dist.is_initialized():
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
        else:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # The mesh makes a tensor of ranks, which must be real under `with torch.device("meta")`.
    with torch.device("cpu"):
        return DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), "cpu")
