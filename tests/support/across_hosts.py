"""usage: across_hosts.py EXPECTED_WEIGHTS, as one of the four ranks that `two_hosts` starts."""

import functools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close

import shardine
from reference import assert_reference, blocks, mesh_of
from strategies import STRATEGIES, assert_same_bits


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:shardine")


torch.set_num_threads(1)
dist.init_process_group("gloo")
across = assert_reference(blocks, wrap=shardine.shard).model
assert "4 ranks (shared memory and gloo)" in shardine.describe(across)
assert shared_mappings() == 1  # the rings of this host

hybrid = assert_reference(
    blocks, wrap=lambda model: shardine.shard(model, mesh=mesh_of(2, 2))
).model
assert shared_mappings() == 3  # and two views of one copy of the weights

# Each shard group has a rank on either host, and then each is on one host in reverse order.
for rows, mappings in (([[0, 2], [1, 3]], 3), ([[3, 2], [1, 0]], 5)):
    mesh = DeviceMesh("cpu", rows)
    model = assert_reference(blocks, wrap=functools.partial(shardine.shard, mesh=mesh)).model
    assert shared_mappings() == mappings

weights = assert_same_bits(
    [{"strategy": name, "mesh": mesh} for name in STRATEGIES for mesh in (None, mesh_of(2, 2))]
    + [{"reshard_after_forward": 2}]
)
assert_close(weights, torch.load(sys.argv[1]), rtol=0, atol=0)
print("same bits", flush=True)
dist.destroy_process_group()
