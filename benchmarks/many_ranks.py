"""The host's time for a step on one rank of 1,024, beside FSDP2's.

The backend is torch's `fake`, where nothing travels and Shardine's agreements cost nothing. The
weights are narrow, so that a step is mostly the work that the host does for any accelerator.
A fake collective copies once for each rank of its group. Both libraries pay for that, so FSDP2's
collectives are also timed alone.
"""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import results
import shardine
from turns import ratio_spread, shown, spread, take_turns

LIBRARIES = {"Shardine": shardine, "FSDP2": fsdp, "compute alone": None}
COLLECTIVES = "collectives alone"
#: In a hybrid mesh, as on hosts of eight GPUs.
SHARDS = 8


class Block(nn.Module):
    """Twelve parameters, as in a GPT's block, each with a row for every rank."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(width, 2) / width for _ in range(8))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        weights = iter(self.weights)
        for norm in self.norms:
            y = norm(x)
            for _ in range(2):
                y = y @ next(weights) @ next(weights).T
            x = x + y
        return x


def new_step(library: Any, mesh: DeviceMesh, blocks: int) -> Callable[[], None]:
    width = dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(width), *(Block(width) for _ in range(blocks)))
    if library is not None:
        for unit in [*list(model)[1:], model]:
            library.fully_shard(unit, mesh=mesh)
    x = torch.randn(1, width)

    def step() -> None:
        model(x).sum().backward()
        model.zero_grad()

    return step


def new_collectives(mesh: DeviceMesh, blocks: int) -> Callable[[], None]:
    group = mesh.get_group("shard")
    rows = torch.zeros(sum(each.numel() for each in Block(mesh.size()).parameters()))
    own = rows.chunk(group.size())[0].clone()

    def step() -> None:
        for _ in range(blocks):
            dist.all_gather_into_tensor(rows, own, group)
            dist.all_gather_into_tensor(rows, own, group)
            dist.reduce_scatter_tensor(own, rows, group=group)

    return step


def measure(form: str, shape: tuple[int, ...], flags: argparse.Namespace) -> dict[str, list[float]]:
    os.environ["SHARDINE_COLLECTIVES"] = form
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # what a fake collective leaves in its output is arbitrary
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=flags.ranks)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    steps = {name: new_step(library, mesh, flags.blocks) for name, library in LIBRARIES.items()}
    steps[COLLECTIVES] = new_collectives(mesh, flags.blocks)
    return take_turns(steps, flags.rounds, repeats=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--blocks", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=20)
    flags = parser.parse_args()
    if flags.ranks < 2 * SHARDS or flags.ranks % SHARDS or flags.rounds < 2:
        parser.error(f"--ranks must be a multiple of {SHARDS} above it, and --rounds at least 2")

    figures = {}
    heads = ["ms for a forward and backward", *LIBRARIES, COLLECTIVES, "Shardine / FSDP2"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for form in ("native", "ordered"):
        for shape in ((flags.ranks,), (flags.ranks // SHARDS, SHARDS)):
            # A process reads SHARDINE_COLLECTIVES once.
            with ProcessPoolExecutor(1, get_context("fork")) as process:
                times = process.submit(measure, form, shape, flags).result()
            name = f"{form}, {' x '.join(map(str, shape))} ranks"
            row = {contender: spread(values) for contender, values in times.items()}
            ratio = ratio_spread(times["Shardine"], times["FSDP2"])
            cells = [*(shown(each, 1) for each in row.values()), shown(ratio, 2)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            figures[name] = {"milliseconds": row, "ratio": ratio}
    results.write("many_ranks", figures)


if __name__ == "__main__":
    main()
