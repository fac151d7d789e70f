"""How much of the traffic hides behind compute, between two network namespaces with a rank each.
The contenders take turns on a link that is now limited and now not."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import results
from turns import ratio_spread, shown, spread, take_turns
from workloads import WORKLOADS, Workload, new_step, planned

#: With the strategy of `shardine plan` that sends as much.
CONTENDERS = {
    "Shardine": "full",
    "Shardine, no reshard": "zero2",
    "FSDP2": None,
    "FSDP2, no reshard": None,
}


def cable() -> str:
    return os.environ["GLOO_SOCKET_IFNAME"]


def bytes_sent() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == f"{cable()}:")


def set_limit(gbits: float | None) -> None:
    shape = f"tbf rate {gbits}gbit burst 1mb latency 100ms" if gbits else "pfifo limit 10000"
    subprocess.run(["tc", "qdisc", "replace", "dev", cable(), "root", *shape.split()], check=True)


def measure(workload: Workload, gbits: float, rounds: int) -> dict[str, Any]:
    sent: dict[str, int] = {}
    turns: dict[str, Callable[[], object]] = {}
    for name in CONTENDERS:
        step = new_step(name, workload)

        def counted(name: str = name, step: Callable[[], float] = step) -> None:
            before = bytes_sent()
            step()
            sent[name] = bytes_sent() - before

        turns |= {
            f"free {name}": lambda: set_limit(None),
            f"{name} unlimited": step,
            f"limit {name}": lambda: set_limit(gbits),
            name: counted,
        }
    times = take_turns(turns, rounds, fence=dist.barrier)
    plans = planned(workload, hosts=2, bandwidth=gbits)
    rows = {}
    for name, strategy in CONTENDERS.items():
        link_ms = sent[name] * 8 / gbits / 1e6
        pairs = zip(times[name], times[f"{name} unlimited"], strict=True)
        rows[name] = {
            "ms": spread(times[name]),
            "unlimited_ms": spread(times[f"{name} unlimited"]),
            "ratio": ratio_spread(times[name], times["Shardine"]),
            "sent_mb": sent[name] / 1e6,
            "planned_mb": plans[strategy]["link_bytes"] / 1e6 if strategy else None,
            "link_ms": link_ms,
            "hidden": spread([1 - (limited - free) / link_ms for limited, free in pairs]),
        }
    return rows


def report(rows: dict[str, Any]) -> None:
    print(f"{'unlimited, ms':>44}{'limited, ms':>22}{'MB':>5}{'link, ms':>10}{'hidden':>22}")
    for name, row in rows.items():
        print(
            f"  {name:20}{shown(row['unlimited_ms']):>22}{shown(row['ms']):>22}"
            f"{row['sent_mb']:5.0f}{row['link_ms']:10.0f}{shown(row['hidden'], 2):>22}"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="busy")
    parser.add_argument("--gbits", type=float, default=1.0, help="each way; default: 1")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    if "RANK" not in os.environ:
        command = [results.ROOT / "tests/support/two_hosts", sys.executable, *sys.argv]
        return subprocess.call(command, env=os.environ | {"RANKS_PER_HOST": "1"})
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rows = measure(WORKLOADS[flags.workload], flags.gbits, flags.rounds)
    if dist.get_rank() == 0:
        report(rows)
        results.write("network", {"gbits": flags.gbits, "contenders": rows})
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
