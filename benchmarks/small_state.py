"""What 8-bit state, stochastic rounding and stepping in backward save, and what a step costs."""

import argparse
import functools
import importlib
import itertools
import time
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

import results
import shardine
from host import MEMORY_STEPS, import_everything, run_ranks, run_watched
from optimizers import SHAPES, new_parameters
from turns import ratio_spread, shown, spread, take_turns
from workloads import Gpt, Workload, parameter_count

ALL = {"state_dtype": torch.int8, "stochastic_rounding": True, "step_in_backward": True}
OPTIONS = {
    "master weights": {"master_weights": True},
    "stochastic rounding": {"stochastic_rounding": True},
    "and 8-bit state": ALL | {"step_in_backward": False},
    "all three": ALL,
}


def gpt_of(size: str) -> Workload:
    """For a width, layers and perhaps tokens a rank, such as 2048x9 or 2048x9x16."""
    width, layers, tokens, *_ = *map(int, size.split("x")), 128
    return Workload(width, layers, 8192, 1, tokens)


def train(size: str, steps: int, **options: Any) -> float:
    """The median seconds of a step of a bf16 GPT that no rank has held whole."""
    workload = gpt_of(size)
    with torch.device("meta"):
        model = Gpt(workload).bfloat16()
    shardine.shard(model).to_empty(device="cpu")
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    optimizer = shardine.optim.AdamW(model.parameters(), lr=1e-5, **options)
    torch.manual_seed(1 + dist.get_rank())
    tokens, targets = torch.randint(workload.vocabulary, (2, workload.batch, workload.context))
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return median(seconds[1:])


def peak_of(size: str, name: str, steps: int) -> dict[str, float]:
    seconds, peak = run_watched(functools.partial(train, size, steps, **OPTIONS[name]))
    count = parameter_count(gpt_of(size))
    print(
        f"  {size:11}{count / 1e6:5.0f}M, {name:20}{peak:7.0f} MB"
        f"{peak * 1e6 / count:6.2f} bytes a parameter{seconds:6.1f} s a step",
        flush=True,
    )
    return {"parameters": count, "peak_mb": peak, "step_seconds": seconds}


def time_steps() -> dict[str, list[float]]:
    """Each rank steps its own half of GPT-2's weights, with one thread."""
    shapes = [(rows // 2, *rest) for rows, *rest in SHAPES["large"]]
    makers = {
        "8-bit": functools.partial(shardine.optim.AdamW, state_dtype=torch.int8),
        "fp32": shardine.optim.AdamW,
        "torchao": importlib.import_module("torchao.optim").AdamW8bit,
        "bitsandbytes": importlib.import_module("bitsandbytes.optim").AdamW8bit,
    }
    steps = {
        name: make(new_parameters(shapes, "cpu", torch.float32), lr=1e-4).step
        for name, make in makers.items()
    }
    return take_turns(steps, 5, fence=dist.barrier)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["options", "growth", "step"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sizes", nargs="+", default=["2048x9", "2048x39", "2048x96"])
    parser.add_argument("--steps", type=int, default=MEMORY_STEPS)
    flags = parser.parse_args()
    import_everything()
    figures: dict[str, Any] = {}
    if "options" in flags.parts:
        figures["options"] = {name: peak_of(flags.sizes[0], name, flags.steps) for name in OPTIONS}
    if "growth" in flags.parts:
        rows = figures["growth"] = [peak_of(n, "all three", flags.steps) for n in flags.sizes]
        for small, large in itertools.pairwise(rows):
            added = large["parameters"] - small["parameters"]
            each = (large["peak_mb"] - small["peak_mb"]) * 1e6 / added
            print(f"  up to {large['parameters'] / 1e6:.0f}M: {each:.2f} bytes for each one added")
    if "step" in flags.parts:
        times = run_ranks(time_steps)
        figures["step"] = {name: spread(each) for name, each in times.items()}
        for name, each in times.items():
            slower = shown(ratio_spread(each, times["8-bit"]), 2)
            print(f"  {name:14}{shown(spread(each)):>24} ms{slower:>24} times the 8-bit step's")
    results.write("small-state", figures)


if __name__ == "__main__":
    main()
