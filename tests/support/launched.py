"""usage: launched.py torchrun|spawn|fork|none|waits STORE_FILE"""

import sys

import torch
import torch.distributed as dist

from reference import Trainee, assert_same, mlp, plain_loop, shard_marked, unsharded


def train(rank=None, store=None):
    if store:
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    actual, expected = Trainee(shard_marked(mlp())), unsharded(mlp)
    plain_loop(actual)
    plain_loop(expected)
    assert_same(actual, expected)
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} matches", flush=True)
    if sys.argv[1] == "waits":
        sys.stdin.read()
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] in {"spawn", "fork"}:
        torch.multiprocessing.start_processes(train, (sys.argv[2],), 2, start_method=sys.argv[1])
    else:
        train()
