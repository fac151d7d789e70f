"""Saving and loading beside torch.distributed.checkpoint, on 2 ranks. Both sync their files."""

import argparse
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import results
import shardine
from turns import ratio_spread, shown, spread, take_turns

#: Blocks, and the rows and columns of each block's one weight.
WORKLOADS = {"large": (24, 4096, 1024), "many": (100, 64, 64), "more": (1000, 64, 64)}


def new_state(blocks: int, rows: int, columns: int) -> dict[str, Any]:
    model = nn.Sequential(
        *(
            nn.Sequential(*(nn.Linear(columns, rows, bias=False) for _ in range(4)))
            for _ in range(blocks // 4)
        )
    )
    optimizer = shardine.optim.AdamW(shardine.shard(model).parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def forget_cached(folder: Path) -> None:
    for path in folder.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def settle(seconds: float) -> None:
    """So that neither pays for freeing the other's old files."""
    time.sleep(seconds)
    os.sync()


def peak_rise(action: Callable[[], object]) -> float:
    """Of this rank's resident memory, in MB."""

    def read(field: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    action()
    return read("VmHWM") - before


def compare(workload: str, folder: Path, rounds: int, pause: float) -> dict[str, Any]:
    state = new_state(*WORKLOADS[workload])
    model, optimizer = state.values()
    ours, theirs = folder / "shardine", folder / "dcp"

    def state_dicts() -> dict[str, Any]:
        return dict(zip(state, get_state_dict(model, optimizer), strict=True))

    def load_theirs() -> None:
        dcp.load(loaded := state_dicts(), checkpoint_id=theirs)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    writer = dcp.FileSystemWriter(theirs, sync_files=True, overwrite=True)
    contenders = {
        "settle": lambda: settle(pause),
        "save": lambda: shardine.save(ours, state),
        "settle again": lambda: settle(pause),
        "their save": lambda: dcp.save(state_dicts(), storage_writer=writer),
        "forget": lambda: forget_cached(folder),
        "load, from disk": lambda: shardine.load(ours, state),
        "load, cached": lambda: shardine.load(ours, state),
        "forget again": lambda: forget_cached(folder),
        "their load, from disk": load_theirs,
        "their load, cached": load_theirs,
    }
    peaks = {name: peak_rise(contenders[name]) for name in ("save", "load, cached")}
    times = take_turns(contenders, rounds, fence=dist.barrier)
    size = sum(path.stat().st_size for path in ours.iterdir())
    operations = {
        name: {
            "dcp_ms": spread(times[f"their {name}"]),
            "ms": spread(times[name]),
            "speedup": ratio_spread(times[f"their {name}"], times[name]),
            "memory_mb": peaks.get(name),
        }
        for name in ("save", "load, cached", "load, from disk")
    }
    return {"weights": WORKLOADS[workload][0], "size_mb": size / 1e6, "operations": operations}


def report(workload: str, figures: dict[str, Any]) -> None:
    print("{}: {weights} weights with AdamW, {size_mb:.0f} MB".format(workload, **figures))
    for name, row in figures["operations"].items():
        print(
            f"  {name:16} DCP {shown(row['dcp_ms']):>20} ms   Shardine {shown(row['ms']):>20} ms"
            f"{row['speedup']['median']:7.2f}x"
            + ("" if row["memory_mb"] is None else f"   memory +{row['memory_mb']:.0f} MB"),
            flush=True,
        )


def run(rank: int, folder: Path, flags: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for workload in flags.workloads:
        figures = compare(workload, folder / workload, flags.rounds, flags.pause)
        dist.barrier()
        if rank == 0:
            report(workload, figures)
            results.write(f"checkpoints-{workload}", figures)
            shutil.rmtree(folder / workload)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--pause", type=float, default=0.5, help="seconds before each save")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        torch.multiprocessing.spawn(run, (Path(scratch).absolute(), arguments), nprocs=2)
