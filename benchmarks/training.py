"""A training step from Python, beside DDP, FSDP2, and forward and backward alone, on 2 ranks."""

import argparse
import tempfile
from collections.abc import Callable
from statistics import median, quantiles
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

import shardine
from turns import ratio, take_turns


class Workload(NamedTuple):
    width: int
    layers: int
    vocabulary: int
    batch: int
    context: int
    rounds: int
    steps_per_round: int


WORKLOADS = {
    "wide": Workload(512, 8, 8192, 1, 128, rounds=15, steps_per_round=2),
    "deep": Workload(128, 24, 512, 1, 32, rounds=25, steps_per_round=4),
    "busy": Workload(512, 8, 8192, 4, 256, rounds=5, steps_per_round=1),
}
CONTENDERS = [
    "compute alone",
    "Shardine",
    "Shardine, torch's AdamW",
    "zero2",
    "zero1",
    "ddp",
    "DDP",
    "FSDP2",
    "FSDP2, no reshard",
]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Gpt(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.tokens = nn.Embedding(workload.vocabulary, workload.width)
        self.positions = nn.Embedding(workload.context, workload.width)
        self.blocks = nn.Sequential(*(Block(workload.width) for _ in range(workload.layers)))
        self.norm = nn.LayerNorm(workload.width)
        self.head = nn.Linear(workload.width, workload.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.size(1)))
        return self.head(self.norm(self.blocks(x)))


def new_step(name: str, workload: Workload, losses: dict[str, float]) -> Callable[[], None]:
    torch.manual_seed(0)
    model: nn.Module = Gpt(workload)
    if name == "DDP":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif name in {"zero2", "zero1", "ddp"}:
        shardine.shard(model, name)
    elif name != "compute alone":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        options = {"reshard_after_forward": False} if name == "FSDP2, no reshard" else {}
        for unit in [*model.blocks, model]:
            (shardine if name.startswith("Shardine") else fsdp).fully_shard(
                unit, mesh=mesh, **options
            )
    optimizer = (
        shardine.optim if name in {"Shardine", "zero2", "zero1", "ddp"} else torch.optim
    ).AdamW(model.parameters(), lr=1e-5, fused=True)
    torch.manual_seed(1 + dist.get_rank())
    tokens, targets = torch.randint(workload.vocabulary, (2, workload.batch, workload.context))

    def step() -> None:
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        if name != "compute alone":
            optimizer.step()
        optimizer.zero_grad()
        losses[name] = loss.item()

    return step


def run(rank: int, store: str, names: list[str], contenders: list[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for name in names:
        workload = WORKLOADS[name]
        losses: dict[str, float] = {}
        steps = {contender: new_step(contender, workload, losses) for contender in contenders}
        times = take_turns(steps, workload.rounds, workload.steps_per_round, dist.barrier)
        if rank == 0:
            print(f"{name}, 2 ranks, {workload.rounds} rounds, torch {torch.__version__}")
            print(f"{'ms/step':>35}{'quartiles':>15}{'/ Shardine':>12}{'last loss':>11}")
            for contender, values in times.items():
                low, _, high = quantiles(values)
                print(
                    f"  {contender:24}{median(values):9.1f}{low:8.1f}{high:7.1f}"
                    f"{ratio(values, times['Shardine']):12.2f}{losses[contender]:11.4f}",
                    flush=True,
                )
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["wide", "deep"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    flags = parser.parse_args()
    chosen = [name for name in CONTENDERS if name in {"Shardine", *flags.contenders}]
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (f"{folder}/store", flags.workloads, chosen), 2)
