"""The peak memory of the host while 2 ranks build a model and train it, and their traffic. Beside
Shardine's figures stand those of `shardine plan`."""

import argparse
import functools
import os
from statistics import median
from typing import Any

import results
import shardine
from host import MEMORY_STEPS, import_everything, run_watched
from turns import shown
from workloads import STRATEGIES, WORKLOADS, Workload, new_step, planned

OURS = {"Shardine": "full"} | {name: name for name in STRATEGIES}
PEERS = ["DDP", "FSDP2", "FSDP2, no reshard"]
CONTENDERS = [*OURS, "Shardine, step in backward", *(f"{name}, Gloo" for name in OURS), *PEERS]


def train(name: str, workload: Workload, steps: int, shares_memory: bool = True) -> int:
    """The bytes that Shardine sends in a step."""
    os.environ["SHARDINE_SHARED_MEMORY"] = str(int(shares_memory))
    step = new_step(name, workload)
    for _ in range(steps - 1):
        step()
    before = shardine.summary()
    step()
    return (shardine.summary() - before).bytes_sent


def measure(contender: str, workload: Workload, rounds: int, steps: int) -> dict[str, Any]:
    name = contender.removesuffix(", Gloo")
    body = functools.partial(train, name, workload, steps, name == contender)
    sent, peaks = zip(*(run_watched(body) for _ in range(rounds)), strict=True)
    row = {"peak_mb": {"median": median(peaks), "low": min(peaks), "high": max(peaks)}}
    if name in OURS:
        plan = planned(workload, no_shared_memory=name != contender, collectives="ordered")[
            OURS[name]
        ]
        row["planned_mb"] = 2 * (plan["shard_bytes"] + plan["buffer_bytes"]) / 1e6
        row["sent_mb"] = sent[0] / 1e6
        row["planned_sent_mb"] = plan["sent_bytes"] / 1e6
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="wide")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=MEMORY_STEPS)
    flags = parser.parse_args()
    import_everything()
    print(f"{flags.workload}: the peak rise of AnonPages + Shmem, and what a rank sends, in MB")
    print(f"{'peak (range)':>52}{'ratio':>7}{'planned':>9}{'sent':>7}{'planned':>9}")
    rows: dict[str, Any] = {}
    for name in flags.contenders:
        row = rows[name] = measure(name, WORKLOADS[flags.workload], flags.rounds, flags.steps)
        row["ratio"] = row["peak_mb"]["median"] / rows[flags.contenders[0]]["peak_mb"]["median"]
        line = f"  {name:28}{shown(row['peak_mb']):>22}{row['ratio']:7.2f}"
        if "planned_mb" in row:
            line += "{planned_mb:9.0f}{sent_mb:7.1f}{planned_sent_mb:9.1f}".format(**row)
        print(line, flush=True)
    results.write(f"memory-{flags.workload}", rows)


if __name__ == "__main__":
    main()
