"""For ranks that must watch each other from outside their group."""

import os
import time
from pathlib import Path

import shardine
from reference import batch, blocks


def wait_until(condition, what):
    """It fails long before the group's deadline."""
    for _ in range(1500):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError(f"waited in vain for {what}")


def wait_for(*marks):
    """Files that other ranks make, in the working folder that all share."""
    wait_until(lambda: all(Path(mark).exists() for mark in marks), marks)


def capture_errors(rank):
    """From here on, what this rank prints on standard error goes to `errors_of`."""
    os.dup2(os.open(f"errors-{rank}", os.O_WRONLY | os.O_CREAT), 2)


def errors_of(rank):
    path = Path(f"errors-{rank}")
    lines = path.read_text().splitlines() if path.exists() else []
    return [line for line in lines if line.startswith("[shardine.")]


def step(model):
    model(batch(0, 0)).sum().backward()


def trained_model(mesh=None):
    """Its next step follows a schedule."""
    model = shardine.shard(blocks(), mesh=mesh)
    step(model)
    return model
