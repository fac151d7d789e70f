"""Makes Accelerate join the job that Shardine's launch code finds.

Accelerate does not know srun, needs MASTER_ADDR under MPI, and listens on every interface. It
starts its process group in `PartialState`, and `TrainingArguments` makes one before there is a
Trainer. So `install` puts a step in front of that constructor, which then finds the group started.
"""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState

from shardine import _C
from shardine._job import start_process_group


def job_size() -> int:
    """That of the program's own process group, if it has one."""
    if dist.is_initialized():
        return dist.get_world_size()
    return job.size if (job := _C.job_from_environment()) else 1


def _join(cpu: bool, options: dict[str, Any]) -> None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = "cpu" if cpu else accelerator and accelerator.type
    is_arranged = options.get("init_method") or options.get("backend") == "mpi"
    if not device or is_arranged or (dist.is_initialized() and "LOCAL_RANK" in os.environ):
        return
    job = _C.job_from_environment()
    if job is None or job.size != job_size():
        return
    if not dist.is_initialized():
        backend = options.get("backend") or dist.get_default_backend_for_device(device)
        start_process_group(job, "gloo" if cpu else backend, options.get("timeout"))
    # Accelerate reads its rank and the world size from torchrun's variables.
    os.environ.update(
        RANK=str(job.rank),
        WORLD_SIZE=str(job.size),
        LOCAL_RANK=str(job.local_rank),
        LOCAL_WORLD_SIZE=str(job.local_size),
    )
    os.environ.setdefault("MASTER_ADDR", job.host)
    if job.port:
        os.environ.setdefault("MASTER_PORT", str(job.port))


def install() -> None:
    construct = PartialState.__init__

    @functools.wraps(construct)
    def joining(self: Any, cpu: bool = False, **options: Any) -> None:
        if not self._shared_state:
            _join(cpu, options)
        construct(self, cpu, **options)

    PartialState.__init__ = joining
