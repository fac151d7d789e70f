"""examples/minimal in Python, with a checkpoint. scripts/try-install runs it under torchrun."""

import torch
import torch.distributed as dist
from torch import nn

import shardine

dist.init_process_group("gloo")
model = shardine.shard(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1)))
optimizer = shardine.optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)
state = {"model": model, "optimizer": optimizer}

torch.manual_seed(dist.get_rank())
for step in range(201):
    x = torch.randn(32, 8)
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 100:
        shardine.save("checkpoint", state)
        shardine.load("checkpoint", state)
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"step {step}  loss {loss.item():.6f}")
dist.destroy_process_group()
