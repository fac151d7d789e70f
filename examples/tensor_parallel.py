"""Trains a small Llama with sharding on one mesh dimension and tensor parallelism on the other.

torchrun --nproc-per-node=4 examples/tensor_parallel.py

For FSDP2, import `fully_shard` from `torch.distributed.fsdp`. Nothing else differs.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional

from shardine import fully_shard

WORDS, WIDTH, HEAD, LAYERS, CONTEXT = 64, 64, 16, 2, 32


def rotated(x: Tensor) -> Tensor:
    """Rotary position embeddings."""
    angles = torch.outer(torch.arange(x.size(-2)), 1e4 ** -torch.linspace(0, 1, HEAD // 2))
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        # Each rank has some of the heads.
        q, k, v = (f(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        heads = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.mlp_norm, self.mlp = nn.RMSNorm(WIDTH), FeedForward()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.embed(tokens))))


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
torch.manual_seed(0)
model = Llama()

# Between the blocks, each rank has a part of the sequence.
plan = {
    "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "norm": SequenceParallel(),
    "head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    "layers.*.*_norm": SequenceParallel(),
}
for block, columns, rows in (("attention", "[qkv]", "out"), ("mlp", "[gu]*", "down")):
    plan[f"layers.*.{block}"] = PrepareModuleInput(
        input_layouts=Shard(1), desired_input_layouts=Replicate()
    )
    plan[f"layers.*.{block}.{columns}"] = ColwiseParallel()
    plan[f"layers.*.{block}.{rows}"] = RowwiseParallel(output_layouts=Shard(1))
parallelize_module(model, mesh["tp"], plan)
for unit in [*model.layers, model]:
    fully_shard(unit, mesh=mesh["dp"])

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
torch.manual_seed(mesh["dp"].get_local_rank())  # tensor-parallel ranks take the same batch
for step in range(1, 21):
    tokens = (
        torch.randint(WORDS, (8, 1)) + torch.arange(CONTEXT + 1)
    ) % WORDS  # it learns to count
    with loss_parallel():
        loss = functional.cross_entropy(
            model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        )
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}  loss {loss.to_local().item():.4f}")
dist.destroy_process_group()
