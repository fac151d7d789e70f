"""A training state to save and load, and ways to compare and to damage it."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import shardine
from reference import Block, Net, batch, full_of

MANIFEST = "shardine-manifest.json"
VERSION_1 = Path(__file__).parent.parent / "data/version-1"


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def step_in(path):
    shardine.load(path, state := {"step": None})
    return state["step"]


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def barrier():
    if dist.is_initialized():
        dist.all_gather_object([None] * dist.get_world_size(), None)


def on_first(action):
    barrier()
    if rank() == 0:
        action()
    barrier()


def model_with_everything(dropout=0.0):
    """Units, a tie across them, a scalar, a weight of two rows, one of none, and buffers."""
    net = Net(
        lambda net, x, _: net.head(net.drop(net.norm(net.blocks(x)))) * net.gain,
        blocks=nn.Sequential(Block(), Block()),
        norm=nn.BatchNorm1d(5),
        drop=nn.Dropout(dropout),
        head=nn.Linear(5, 2),
        gain=nn.Parameter(torch.tensor(0.7)),
        nothing=nn.Parameter(torch.ones(0, 3)),
    )
    net.blocks[1].up.weight = net.blocks[0].up.weight
    return net


def new_state(seed=0, strategy="full", optimizer=shardine.optim.AdamW, dropout=0.0, **options):
    """With no strategy, the model is not sharded."""
    torch.manual_seed(seed)
    model = model_with_everything(dropout)
    if strategy:
        shardine.shard(model, strategy, **options)
    optimizer = optimizer(model.parameters(), lr=0.01 * (1 + seed))
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3, 3], 0.5 + seed / 10),
        "scaler": shardine.GradScaler(
            torch.get_default_device().type, init_scale=2.0**seed, growth_interval=3
        ),
        "step": 0,
    }


def train(state, steps, is_batch_shared=False):
    for _ in range(steps):
        loss = (
            state["model"](batch(state["step"], 0 if is_batch_shared else rank())).square().mean()
        )
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["optimizer"].zero_grad()
        state["schedule"].step()
        state["step"] += 1
    return state


def snapshot(state):
    """Collective: a copy of everything, with full tensors."""
    plain = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}
    return copy.deepcopy(tree_map_only(Tensor, lambda t: full_of(t.detach()).cpu(), plain))


def assert_equal(actual, expected, path="state"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), (path, actual.keys(), expected.keys())
        for key in expected:
            assert_equal(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, Tensor):
        assert_close(actual, expected, rtol=0, atol=0, msg=lambda text: f"{path}: {text}")
    else:
        assert (type(actual), actual) == (type(expected), expected), (path, actual, expected)


def assert_refused(path, state, *parts, error=RuntimeError, **options):
    before, generator = snapshot(state), torch.get_rng_state()
    with pytest.raises(error) as caught:
        shardine.load(path, state, **options)
    assert all(part in str(caught.value) for part in parts), (parts, caught.value)
    assert_equal(snapshot(state), before)
    assert torch.equal(torch.get_rng_state(), generator)


def flip_bit(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)


def crc32c(data):
    """Bit by bit, from the definition."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    return f"{crc ^ 0xFFFFFFFF:08x}"


def rewrite_manifest(folder, edit):
    """With a checksum that fits, made as docs/checkpoint-format.md says."""
    manifest = json.loads(Path(folder, MANIFEST).read_text())
    del manifest["checksum"]
    edit(manifest)
    covered = '",' + json.dumps(manifest, separators=(",", ":"))[1:]
    Path(folder, MANIFEST).write_text('{"checksum":"' + crc32c(covered.encode()) + covered)
