"""The peak memory of the host while 2 ranks build a model and train it."""

import argparse
import functools
from statistics import median

import torch

import shardine._shard  # noqa: F401  # so that no import counts
from host import run_watched
from training import CONTENDERS, WORKLOADS, new_step


def train(name: str, workload: str) -> None:
    step = new_step(name, WORKLOADS[workload], {})
    for _ in range(4):
        step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="wide")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS[1:])
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)]).step()  # which imports the compiler
    print(f"{flags.workload}, peak rise of AnonPages + Shmem")
    first = None
    for name in flags.contenders:
        body = functools.partial(train, name, flags.workload)
        peaks = [run_watched(body)[1] for _ in range(flags.rounds)]
        first = first or median(peaks)
        print(
            f"  {name:24}{median(peaks):6.0f} MB ({min(peaks):.0f} to {max(peaks):.0f})"
            f"{median(peaks) / first:7.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
