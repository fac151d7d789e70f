"""The ranks that take part in a save or a load."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardine import _C, _groups


def group_for(mesh: DeviceMesh | None, alone: bool) -> _C.Group:
    if alone or not (mesh is not None or dist.is_initialized() or _C.job_from_environment()):
        return _C.Group()
    return _groups.world() if mesh is None else _groups.group_of(mesh)
