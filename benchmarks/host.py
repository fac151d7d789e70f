"""Runs contenders in processes of their own, and watches the host's memory meanwhile."""

import importlib
import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

#: For a peak of memory. It climbs for about eight steps.
MEMORY_STEPS = 20


def host_memory(fields: tuple[str, ...] = ("AnonPages:", "Shmem:")) -> int:
    """The sum of those fields, in bytes."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(fields))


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


def run_watched(
    body: Callable[[], Any], ranks: int = 2, watches: bool = True, cap: float = math.inf
) -> tuple[Any, float]:
    """Rank 0's result, and the peak rise of the host's memory in MB. The ranks are forked, so what
    has been imported does not count. Nothing else may run on the host.

    A job that rises by more than `cap` MB is killed, and its result is None.
    """
    with tempfile.TemporaryDirectory() as folder:
        idle = host_memory()
        job = torch.multiprocessing.start_processes(
            _rank_main, (ranks, Path(folder), body), ranks, join=False, start_method="fork"
        )
        peak = 0
        while not job.join(timeout=0 if watches else None):
            peak = max(peak, host_memory())
            if (peak - idle) / 1e6 > cap:
                for process in job.processes:
                    process.kill()
                for process in job.processes:
                    process.join()
                return None, (peak - idle) / 1e6
            time.sleep(0.005)
        result, before = torch.load(Path(folder, "result"))
    return result, (peak - before) / 1e6


def run_ranks(body: Callable[[], Any], ranks: int = 2) -> Any:
    """Rank 0's result, with no watcher to take time from the ranks."""
    return run_watched(body, ranks, watches=False)[0]


def import_everything() -> None:
    """So that no import counts as a contender's memory."""
    torch.set_num_threads(1)
    importlib.import_module("shardine._shard")
    torch.optim.AdamW([torch.zeros(1)]).step()  # which imports the compiler
