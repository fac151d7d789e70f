"""The GPTs that the benchmarks train, and a step of each contender."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

import shardine
from shardine import _plan


class Workload(NamedTuple):
    width: int
    layers: int
    vocabulary: int
    batch: int
    context: int


WORKLOADS = {
    "wide": Workload(512, 8, 8192, 1, 128),
    "deep": Workload(128, 24, 512, 1, 32),
    "busy": Workload(512, 8, 8192, 4, 256),
}
COMPUTE = "compute alone"
STRATEGIES = ["zero2", "zero1", "ddp"]
CONTENDERS = [
    COMPUTE,
    "Shardine",
    "Shardine, no reshard",
    "Shardine, torch's AdamW",
    "Shardine, step in backward",
    *STRATEGIES,
    "DDP",
    "FSDP2",
    "FSDP2, no reshard",
    "DeepSpeed",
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
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.size(1), device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


def new_model(workload: Workload) -> Gpt:
    torch.manual_seed(0)
    return Gpt(workload)


def parameter_count(workload: Workload) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Gpt(workload).parameters())


def planned(workload: Workload, **job: Any) -> dict[str, dict[str, float]]:
    """What `shardine plan` says of a workload, by strategy."""
    parser = argparse.ArgumentParser()
    _plan.add_arguments(parser)
    flags = parser.parse_args([str(parameter_count(workload)), "--ranks=2"])
    vars(flags).update(units=workload.layers + 1, **job)
    return _plan.estimate(flags)["strategies"]


def wrapped(name: str, model: Gpt) -> nn.Module:
    if name == "DDP":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if name in STRATEGIES:
        return shardine.shard(model, name)
    if name != COMPUTE:
        library = shardine if name.startswith("Shardine") else fsdp
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        options = {"reshard_after_forward": False} if name.endswith("no reshard") else {}
        for unit in [*model.blocks, model]:
            library.fully_shard(unit, mesh=mesh, **options)
    return model


def under_deepspeed(model: Gpt) -> Any:
    """ZeRO-3, which keeps its weights between forward and backward by default at this size."""
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3},
        "gradient_clipping": 0,
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def new_step(name: str, workload: Workload, is_compiled: bool = False) -> Callable[[], float]:
    """A contender's step, which returns its loss. A compiled one computes in bf16."""
    model = new_model(workload)
    for block in model.blocks if is_compiled else ():
        block.compile()
    torch.manual_seed(1 + dist.get_rank())
    tokens, targets = torch.randint(workload.vocabulary, (2, workload.batch, workload.context))

    def loss_of(module: nn.Module) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16) if is_compiled else contextlib.nullcontext():
            return functional.cross_entropy(module(tokens).flatten(0, 1), targets.flatten())

    if name == "DeepSpeed":
        engine = under_deepspeed(model)

        def step_of_engine() -> float:
            engine.backward(loss := loss_of(engine))
            engine.step()
            return loss.item()

        return step_of_engine

    model = wrapped(name, model)
    is_ours = name in STRATEGIES or (name.startswith("Shardine") and "torch's" not in name)
    options = {"step_in_backward": True} if name.endswith("in backward") else {}
    optimizer = (shardine.optim if is_ours else torch.optim).AdamW(
        model.parameters(), lr=1e-5, fused=True, **options
    )

    def step() -> float:
        loss = loss_of(model)
        loss.backward()
        if name != COMPUTE:
            optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
