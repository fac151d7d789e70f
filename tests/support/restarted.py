"""usage: restarted.py FOLDER, under torchrun. The first time, rank 1 is killed after step 4."""

import os
import signal
import sys

import torch
import torch.distributed as dist

import shardine
from checkpoints import new_state, train

state = new_state(dropout=0.3)
torch.manual_seed(dist.get_rank())
if latest := shardine.latest_checkpoint(sys.argv[1]):
    shardine.load(latest, state)
print(f"starts at {state['step']}", flush=True)
while state["step"] < 6:
    train(state, 1)
    if (state["step"], dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (4, 1, "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    if state["step"] % 3 == 0:
        shardine.save(f"{sys.argv[1]}/step-{state['step']}", state, keep=1)
dist.destroy_process_group()
