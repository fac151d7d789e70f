"""Runs contenders in processes of their own, and watches the host's memory meanwhile."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def host_memory() -> int:
    """AnonPages and Shmem, in bytes."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    return sum(
        int(line.split()[1]) * 1024 for line in lines if line.startswith(("AnonPages:", "Shmem:"))
    )


def _rank_main(rank: int, ranks: int, folder: Path, body: Callable[[], Any]) -> None:
    own, size = str(rank), str(ranks)
    os.environ.update(RANK=own, LOCAL_RANK=own, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    os.chdir(folder)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks
    )
    dist.barrier()
    before = host_memory()
    dist.barrier()
    result = body()
    if rank == 0:
        torch.save((result, before), "result")
    dist.destroy_process_group()


def run_watched(body: Callable[[], Any], ranks: int = 2, watches: bool = True) -> tuple[Any, float]:
    """Rank 0's result, and the peak rise of the host's memory in MB. The ranks are forked, so what
    has been imported does not count. Nothing else may run on the host."""
    with tempfile.TemporaryDirectory() as folder:
        job = torch.multiprocessing.start_processes(
            _rank_main, (ranks, Path(folder), body), ranks, join=False, start_method="fork"
        )
        peak = 0
        while not job.join(timeout=0 if watches else None):
            peak = max(peak, host_memory())
            time.sleep(0.005)
        result, before = torch.load(Path(folder, "result"))
    return result, (peak - before) / 1e6
