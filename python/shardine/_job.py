"""Starts torch's default process group for the job that a launcher made this process part of."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from shardine import _C


def backends_for(device_type: str) -> str:
    """Gloo for the host, and for an accelerator torch's own too: "cpu:gloo,cuda:nccl"."""
    name = dist.Backend.default_device_backend_map.get(device_type, "gloo")
    if name == "gloo" or not dist.is_backend_available(name):
        return "gloo"
    return f"cpu:gloo,{device_type}:{name}"


def start_process_group(
    job: _C.Job | None = None,
    backend: str = "gloo",
    timeout: timedelta | None = None,
    device: torch.device | None = None,
) -> None:
    """Collective. Without `job` it is the one in the environment, or else this process alone."""
    job = job or _C.job_from_environment() or _C.Job()
    store = job.open_store(timeout or dist.default_pg_timeout)
    if job.is_on_one_host:
        # Gloo would listen on the address of the host's name. Later subgroups read this too.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        backend, store=store, rank=job.rank, world_size=job.size, timeout=timeout, device_id=device
    )
