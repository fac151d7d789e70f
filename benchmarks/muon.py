"""Muon's step on the matrices of a GPT's blocks, on 2 ranks, beside torch's under DDP and FSDP2."""

import argparse
import functools

import torch
import torch.distributed as dist

import results
import shardine
from host import import_everything, run_ranks
from turns import ratio_spread, shown, spread, take_turns
from workloads import WORKLOADS, new_model, wrapped


def time_steps(rounds: int) -> dict[str, list[float]]:
    steps, workload = {}, WORKLOADS["wide"]
    for name in ("Shardine", "DDP", "FSDP2"):
        model = new_model(workload)
        tokens = torch.randint(workload.vocabulary, (1, workload.context))
        wrapped(name, model)(tokens).square().mean().backward()
        matrices = [each for each in model.blocks.parameters() if each.dim() == 2]
        steps[name] = (shardine if name == "Shardine" else torch).optim.Muon(matrices).step
    return take_turns(steps, rounds, fence=dist.barrier)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    import_everything()
    times = run_ranks(functools.partial(time_steps, parser.parse_args().rounds))
    for name, each in times.items():
        slower = shown(ratio_spread(each, times["Shardine"]), 2)
        print(f"  {name:10}{shown(spread(each)):>24} ms{slower:>24} times Shardine's")
    results.write("muon", {name: spread(each) for name, each in times.items()})


if __name__ == "__main__":
    main()
