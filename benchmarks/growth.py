"""How time and memory grow with the parameters, the units, the ranks and the steps."""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

import results
import shardine
from host import MEMORY_STEPS, import_everything, run_ranks, run_watched
from memory import train
from turns import ratio_spread, shown, spread, take_turns
from workloads import COMPUTE, WORKLOADS, Workload, new_step, parameter_count

DEEP = WORKLOADS["deep"]
STEPS, SAMPLES = 10_000, 10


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
