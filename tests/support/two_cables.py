"""Trains as a rank that `two_hosts` starts, and prints the bytes that came through each cable."""

from pathlib import Path

import torch.distributed as dist

import shardine
from reference import blocks
from waiting import step

dist.init_process_group("gloo")
step(shardine.shard(blocks(width=50_000)))
dist.barrier()
rows = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()]
print(" ".join(row[1] for row in rows if row[0].startswith("cable")) + "\n", end="", flush=True)
dist.destroy_process_group()
