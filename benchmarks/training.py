"""A training step beside DDP, FSDP2, and forward and backward alone, on 2 ranks of one host."""

import argparse
import contextlib
import functools
import importlib.util
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import results
import shardine
from host import import_everything, run_ranks
from turns import ratio_spread, shown, spread, take_turns
from workloads import COMPUTE, CONTENDERS, STRATEGIES, WORKLOADS, Workload, new_model, new_step

IN_CPP = {"C++, compute alone": "alone", "C++": "shardine", "C++, by hand": "by-hand"}
PEERS = ["DDP", "FSDP2", "FSDP2, no reshard"]
ACTIVITIES = ["check", "gather", "reduce", "step", "wait"]


class Run(NamedTuple):
    workload: str
    contenders: list[str]
    rounds: int
    steps_per_round: int
    shares_memory: bool = True
    is_compiled: bool = False


OURS = ["Shardine", "Shardine, step in backward"]
RUNS = {
    "wide": Run("wide", [COMPUTE, *OURS, *PEERS, *IN_CPP], 21, 1),
    "deep": Run("deep", [COMPUTE, *OURS, "Shardine, torch's AdamW", *PEERS, *IN_CPP], 25, 3),
    "busy": Run("busy", [COMPUTE, "Shardine", *PEERS], 9, 1),
    "gloo": Run("wide", [COMPUTE, "Shardine", "zero2", *PEERS], 15, 1, False),
    "strategies": Run("wide", ["Shardine", "Shardine, torch's AdamW", *STRATEGIES, "DDP"], 15, 1),
    "compiled": Run("wide", [COMPUTE, "Shardine", *PEERS], 15, 1, is_compiled=True),
    "deepspeed": Run("wide", ["Shardine", "DeepSpeed"], 15, 1),
}


@contextlib.contextmanager
def cpp_rank(workload: Workload) -> Iterator[Callable[[str], float]]:
    """Starts this rank's twin in C++, with the same weights, which takes a step when it is told."""
    shardine.export(new_model(workload), "weights")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = torch.tensor(free.getsockname()[1])
    dist.broadcast(port, 0)
    with subprocess.Popen(
        [results.ROOT / "build/benchmarks/bench_training", "weights", *map(str, workload)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"MASTER_PORT": str(port.item())},
    ) as twin:

        def step(contender: str) -> float:
            print(contender, file=twin.stdin, flush=True)
            return float(twin.stdout.readline())

        yield step


def time_inside(step: Callable[[], float], steps: int) -> dict[str, float]:
    before = shardine.summary()
    for _ in range(steps):
        step()
    spent = shardine.summary() - before
    return {name: getattr(spent, f"{name}_seconds") * 1000 / steps for name in ACTIVITIES}


def measure(run: Run) -> dict[str, Any]:
    os.environ["SHARDINE_SHARED_MEMORY"] = str(int(run.shares_memory))
    workload = WORKLOADS[run.workload]
    losses: dict[str, float] = {}
    with contextlib.ExitStack() as stack:
        in_cpp = stack.enter_context(cpp_rank(workload)) if IN_CPP.keys() & run.contenders else None
        steps = {
            name: functools.partial(in_cpp, IN_CPP[name])
            if name in IN_CPP
            else new_step(name, workload, run.is_compiled)
            for name in run.contenders
        }

        def take_step(name: str) -> None:
            losses[name] = steps[name]()
            dist.barrier()  # a step ends when its slower rank's does

        calls = {name: functools.partial(take_step, name) for name in steps}
        times = take_turns(calls, run.rounds, run.steps_per_round)
    contenders = {
        name: {
            "ms": spread(values),
            "ratio": ratio_spread(values, times["Shardine"]),
            "loss": losses[name],
        }
        for name, values in times.items()
    }
    inside = time_inside(steps["Shardine"], 5 * run.steps_per_round)
    return {"rounds": run.rounds, "contenders": contenders, "ms_inside": inside}


def report(name: str, figures: dict[str, Any]) -> None:
    print(f"{name}, {figures['rounds']} rounds")
    print(f"{'ms (quartiles)':>54}{'/ Shardine':>22}{'last loss':>11}")
    ours = figures["contenders"]["Shardine"]["loss"]
    for contender, row in figures["contenders"].items():
        print(
            f"  {contender:28}{shown(row['ms']):>24}{shown(row['ratio'], 2):>22}{row['loss']:11.4f}"
        )
        if COMPUTE not in contender and abs(row["loss"] - ours) > 1e-3:
            raise RuntimeError(f"{contender} ended on another loss than Shardine.")
    print("  in Shardine, ms:", *(f"{key} {ms:.1f}" for key, ms in figures["ms_inside"].items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--contenders", nargs="+", choices=[*CONTENDERS, *IN_CPP])
    parser.add_argument("--rounds", type=int)
    flags = parser.parse_args()
    import_everything()
    for name in flags.runs:
        if name == "deepspeed" and importlib.util.find_spec(name) is None:
            print("deepspeed is not installed, so its run is left out.")
            continue
        run = RUNS[name]._replace(rounds=flags.rounds or RUNS[name].rounds)
        if flags.contenders:
            run = run._replace(contenders=list(dict.fromkeys(["Shardine", *flags.contenders])))
        figures = run_ranks(functools.partial(measure, run))
        report(name, figures)
        results.write(f"training-{name}", figures)


if __name__ == "__main__":
    main()
