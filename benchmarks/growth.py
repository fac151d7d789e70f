"""How time and memory grow with the parameters, the units, the modules, the ranks and the steps."""

import argparse
import functools
import gc
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import results
import shardine
from host import MEMORY_STEPS, import_everything, run_ranks, run_watched
from memory import train
from turns import ratio_spread, shown, spread, take_turns
from workloads import COMPUTE, STRATEGIES, WORKLOADS, Workload, new_step, parameter_count

DEEP = WORKLOADS["deep"]
STEPS, SAMPLES = 10_000, 10
FEW_MODULES = 200


def time_both(small: Workload, large: Workload) -> dict[str, list[float]]:
    steps = {
        f"{name} {size}": new_step(name, workload)
        for size, workload in (("small", small), ("large", large))
        for name in (COMPUTE, "Shardine")
    }
    return take_turns(steps, 9, fence=dist.barrier)


def tenfold(small: Workload, large: Workload) -> dict[str, Any]:
    times = run_ranks(functools.partial(time_both, small, large))
    peaks = [
        run_watched(functools.partial(train, "Shardine", each, MEMORY_STEPS))[1]
        for each in (small, large)
    ]
    row = {
        "parameters": [parameter_count(small), parameter_count(large)],
        "ms": [spread(times["Shardine small"]), spread(times["Shardine large"])],
        "time_ratio": ratio_spread(times["Shardine large"], times["Shardine small"]),
        "compute_ratio": ratio_spread(times[f"{COMPUTE} large"], times[f"{COMPUTE} small"]),
        "peak_mb": peaks,
    }
    print(
        f"  parameters {row['parameters'][1] / row['parameters'][0]:.1f}x, "
        f"compute alone {shown(row['compute_ratio'], 1)}x, time {shown(row['time_ratio'], 1)}x, "
        f"memory {peaks[1] / peaks[0]:.1f}x"
    )
    return row


class TinyBlocks(nn.Module):
    """They compute next to nothing, so the time is Shardine's own."""

    def __init__(self, count: int, recomputes: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(count))
        self.recomputes = recomputes

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = (
                x
                + (checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)).sin()
            )
        return x


def shard_as_lists(model: TinyBlocks, lists: int) -> None:
    for first in range(lists):
        shardine.fully_shard(list(model.blocks)[first::lists])
    shardine.fully_shard(model)


LAYOUTS: dict[str, Callable[[TinyBlocks], object]] = {
    "one list": functools.partial(shard_as_lists, lists=1),
    "one list, recomputed": functools.partial(shard_as_lists, lists=1),
    "two interleaved lists": functools.partial(shard_as_lists, lists=2),
    **{
        f"units, {strategy}": functools.partial(shardine.shard, strategy=strategy)
        for strategy in ("full", *STRATEGIES)
    },
}


def processor_ms(action: Callable[[], object]) -> float:
    start = time.thread_time()
    action()
    return (time.thread_time() - start) * 1000


def time_layout(layout: str, count: int) -> dict[str, float]:
    model = TinyBlocks(count, recomputes=layout.endswith("recomputed"))
    gc.collect()

    def step() -> None:
        model(torch.ones(1, 4)).sum().backward()

    return {
        "sharding": processor_ms(lambda: LAYOUTS[layout](model)),
        "first step": processor_ms(step),
        "step": min(processor_ms(step) for _ in range(3)),
    }


def time_layouts(shares_memory: bool) -> dict[str, list[dict[str, float]]]:
    os.environ["SHARDINE_SHARED_MEMORY"] = str(int(shares_memory))
    gc.disable()  # a full collection goes over all of torch, and comes when it likes
    counts = (2, FEW_MODULES, 10 * FEW_MODULES)  # the first warms up
    return {layout: [time_layout(layout, count) for count in counts][1:] for layout in LAYOUTS}


def more_modules() -> dict[str, Any]:
    rows = {}
    for transport in ("shared memory", "Gloo"):
        rows[transport] = run_ranks(functools.partial(time_layouts, transport != "Gloo"))
        for layout, (few, many) in rows[transport].items():
            cells = (f"{key} {many[key] / few[key]:.1f}x" for key in few)
            print(f"  {transport}, {layout}:", ", ".join(cells))
    return rows


def time_crowded() -> dict[str, list[float]]:
    steps = {name: new_step(name, DEEP) for name in (COMPUTE, "Shardine", "DDP", "FSDP2")}
    return take_turns(steps, 7, fence=dist.barrier)


def more_ranks() -> dict[str, Any]:
    rows = {}
    for ranks in (2, 4, 8):
        times = run_ranks(time_crowded, ranks)
        rows[str(ranks)] = {
            name: {"ms": spread(values), "ratio": ratio_spread(values, times["Shardine"])}
            for name, values in times.items()
        }
        cells = (f"{name} {shown(row['ms'])}" for name, row in rows[str(ranks)].items())
        print(f"  {ranks} ranks, ms:", ", ".join(cells))
    return rows


def sample_long_run(shares_memory: bool) -> list[dict[str, float]]:
    os.environ["SHARDINE_SHARED_MEMORY"] = str(int(shares_memory))
    step = new_step("Shardine", Workload(64, 2, 64, 1, 8))
    samples = []
    for _ in range(SAMPLES):
        for _ in range(STEPS // SAMPLES):
            step()
        samples.append(
            {
                "mb": shardine.summary().host_bytes / 1e6,
                "descriptors": len(list(Path("/proc/self/fd").iterdir())),
                "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
            }
        )
    return samples


def many_steps() -> dict[str, Any]:
    rows = {}
    for transport in ("shared memory", "Gloo"):
        rows[transport] = run_ranks(functools.partial(sample_long_run, transport != "Gloo"))
        first, *_, last = rows[transport]
        cells = (f"{key} {first[key]:.5g} to {last[key]:.5g}" for key in first)
        print(f"  {transport}, from step {STEPS // SAMPLES} to {STEPS}:", ", ".join(cells))
    return rows


PARTS: dict[str, Callable[[], dict[str, Any]]] = {
    "parameters": lambda: tenfold(Workload(320, 8, 5120, 1, 128), Workload(1024, 8, 16384, 1, 128)),
    "units": lambda: tenfold(DEEP, DEEP._replace(layers=10 * DEEP.layers)),
    "modules": more_modules,
    "ranks": more_ranks,
    "steps": many_steps,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    flags = parser.parse_args()
    import_everything()
    for name in flags.parts:
        print(f"more {name}", flush=True)
        results.write(f"growth-{name}", PARTS[name]())


if __name__ == "__main__":
    main()
