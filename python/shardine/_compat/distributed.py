"""Process groups and device meshes, and a default of FSDP2 that depends on torch's version."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor as AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh

#: Whether FSDP2 reduces in `param_dtype` if it is given no `reduce_dtype`. torch's version compares
#: as a version, not as text.
FSDP2_REDUCES_IN_PARAM_DTYPE = torch.__version__ < "2.15"


def default_group() -> dist.ProcessGroup:
    """Unlike `dist.group.WORLD`, it raises torch's own error if there is none."""
    return dist.distributed_c10d._get_default_group()


def backends_of(process_group: dist.ProcessGroup) -> dict[torch.device, Any]:
    return {device: process_group._get_backend(device) for device in process_group._device_types}


def timeout_of(process_group: dist.ProcessGroup) -> timedelta:
    for device in process_group._device_types:
        with contextlib.suppress(RuntimeError):  # a backend need not have options
            options = getattr(process_group._get_backend(device), "options", None)
            if isinstance(timeout := getattr(options, "_timeout", None), timedelta):
                return timeout
    return dist.default_pg_timeout


def new_backend(
    store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta
) -> Any:
    """Collective: torch's usual backend for that device, such as NCCL. None if this build has none.

    `new_group` would need every rank of the job, and would put the ranks in ascending order.
    """
    name = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    kind = None if name == "gloo" else getattr(dist, f"ProcessGroup{name.upper()}", None)
    if kind is None:
        return None
    options = kind.Options()
    options._timeout = timeout
    return kind(store, rank, size, options)


def concatenated(meshes: list[DeviceMesh]) -> DeviceMesh:
    """Slices of one mesh as one, with their dimensions in this order. It makes no process group."""
    return DeviceMesh._concatenate(meshes)


def flattened(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    """These dimensions as one, named as FSDP2 names it. For several it makes a process group."""
    return mesh[names[0]] if len(names) == 1 else mesh[names]._flatten("_".join(names))
