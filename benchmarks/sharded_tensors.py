"""What Shardine's subclass of DTensor costs torch's optimizers, against plain DTensors.

It counts rank 0's CPU time, so that a busy machine disturbs it little.

    torchrun --standalone --nproc-per-node=2 benchmarks/sharded_tensors.py
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import shardine
from shardine._compat.dtensor import local_tensor, spec_of
from turns import ratio_spread, shown
from workloads import WORKLOADS, new_model

_Parameters = list[nn.Parameter]


def stepping(name: str, **options: object) -> Callable[[_Parameters], Callable[[], object]]:
    return lambda parameters: getattr(torch.optim, name)(parameters, lr=1e-5, **options).step


TASKS = {
    "AdamW, for-loop": stepping("AdamW", foreach=False),
    "AdamW, foreach": stepping("AdamW", foreach=True),
    "AdamW, fused": stepping("AdamW", fused=True),
    "SGD, for-loop": stepping("SGD", momentum=0.9, foreach=False),
    "SGD, foreach": stepping("SGD", momentum=0.9, foreach=True),
    "SGD, foreach, no momentum": stepping("SGD", foreach=True),
    "clip_grad_norm_": lambda each: functools.partial(nn.utils.clip_grad_norm_, each, 1.0),
}


def as_dtensor(tensor: DTensor) -> DTensor:
    return DTensor(local_tensor(tensor).detach().clone(), spec_of(tensor), requires_grad=False)


def cpu_milliseconds(call: Callable[[], object]) -> float:
    dist.barrier()
    start = time.process_time()
    call()
    return (time.process_time() - start) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="deep")
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    workload = WORKLOADS[flags.workload]
    model = shardine.shard(new_model(workload))
    model(torch.randint(workload.vocabulary, (workload.batch, workload.context))).mean().backward()

    ours = list(model.parameters())
    plain = [nn.Parameter(as_dtensor(each)) for each in ours]
    for twin, parameter in zip(plain, ours, strict=True):
        twin.grad = as_dtensor(parameter.grad)

    if dist.get_rank() == 0:
        print("| | DTensor, ms | Shardine, ms | ratio (quartiles) |\n|---|---|---|---|")
    for name, make in TASKS.items():
        calls = make(plain), make(ours)
        rounds = [[cpu_milliseconds(call) for call in calls] for _ in range(flags.rounds + 1)]
        theirs, mine = map(list, zip(*rounds[1:], strict=True))  # the first makes the state
        if dist.get_rank() == 0:
            medians = f"{statistics.median(theirs):.1f} | {statistics.median(mine):.1f}"
            print(f"| {name} | {medians} | {shown(ratio_spread(mine, theirs), 2)} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
