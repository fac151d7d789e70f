"""A program that chooses no device and starts no process group, as one with `.cuda()` does."""

import torch
import torch.distributed as dist

import shardine
import simulated
from reference import Trainee, assert_same, mlp, plain_loop, unsharded

library = simulated.install()
simulated.register_backend(library)
torch.manual_seed(0)
actual = Trainee(shardine.shard(mlp().to(simulated.NAME)))
assert dist.get_backend_config() == "cpu:gloo,simulated:simulated"
assert "through simulated (native)" in shardine.describe(actual.model)

with torch.device("cpu"):
    expected = unsharded(mlp)
expected.model.to(simulated.NAME)
torch.set_default_device(simulated.NAME)
plain_loop(actual)
plain_loop(expected)
assert_same(actual, expected)
weight = actual.model.head.weight.full_tensor()
assert not library.simulated_take_races()
print(f"rank {dist.get_rank()} matches on {weight.device}", flush=True)
dist.destroy_process_group()
