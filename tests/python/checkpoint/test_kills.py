"""Ranks that are killed or stopped. SHARDINE_TEST_KILLS=200 makes the long run."""

import os
import random
import re
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import shardine
from checkpoints import barrier, new_state, rank, train
from file_system import KINDS, faulty
from programs import TORCHRUN, run
from ranks import run_ranks
from reference import batch, local

KILLS = int(os.environ.get("SHARDINE_TEST_KILLS", "3"))


def new_model():
    return nn.Sequential(*(nn.Linear(256, 512) for _ in range(4)))


def write(writer, folder, state):
    if writer == "save":
        shardine.save(folder / "ckpt", state)
    elif writer == "async_save":
        shardine.async_save(folder / "ckpt", state).wait()
    elif writer == "keep":
        shardine.save(folder / f"step-{state['version']}", state, keep=1)
    else:
        shardine.export(state["model"], folder, max_file_bytes=10**6 << 2 * (state["version"] % 2))


def version_in(writer, folder):
    model = new_model()
    if writer == "export":
        shardine.load_pretrained(model, folder, alone=True)
    else:
        shardine.load(shardine.latest_checkpoint(folder), {"model": model}, alone=True)
    (version,) = torch.cat([each.flatten() for each in model.parameters()]).unique().tolist()
    return int(version)


def write_until_killed(writer, folder, first, victim, moment, kind):
    """Writes version after version, each with its number in every element."""
    state = {"model": shardine.shard(new_model()), "version": first}

    def write_next():
        state["version"] += 1
        for parameter in state["model"].parameters():
            local(parameter).detach().fill_(state["version"])
        start = time.monotonic()
        write(writer, folder / "run", state)
        (folder / f"finished-{rank()}-{state['version']}").touch()
        return time.monotonic() - start

    with faulty(folder / "run", **KINDS[kind]):
        write_next()
        assert not list(folder.rglob(".shardine*")), "what the last kill left is still there"
        barrier()
        duration = write_next()
        if rank() == victim:
            threading.Timer(moment * duration, os.kill, (os.getpid(), signal.SIGKILL)).start()
        with pytest.raises(RuntimeError, match=f"rank {victim} ended"):  # noqa: PT012
            while True:
                write_next()


@pytest.mark.parametrize("writer", ["save", "async_save", "keep", "export"])
def test_a_kill_at_any_moment_of_a_save_loses_and_mixes_nothing(tmp_path, writer):
    generator = random.Random(writer)
    version = 0
    for _ in range(KILLS):
        size = generator.choice([2, 3])
        arguments = {
            "writer": writer,
            "folder": tmp_path,
            "first": version,
            "victim": (victim := generator.choice([0, generator.randrange(size)])),
            "moment": generator.uniform(0, 2),
            "kind": generator.choice(
                ["local", "overlay", "local" if writer == "export" else "bucket"]
            ),
        }
        run_ranks(write_until_killed, arguments, size, generator.choice(["shared", "gloo"]), victim)
        version = version_in(writer, tmp_path / "run")
        finished = max(int(path.name.split("-")[2]) for path in tmp_path.glob("finished-*"))
        assert version in (finished, finished + 1), arguments


def train_until_signalled(phase, number):
    if number == signal.SIGSTOP:
        os.environ["SHARDINE_TIMEOUT"] = "3"
    state = train(new_state(), 1)
    model, optimizer = state["model"], state["optimizer"]
    optimizer.param_groups[0]["max_grad_norm"] = 1.0

    def strike(*_):
        os.kill(os.getpid(), number)

    if rank() == 1:
        {
            "forward": model.blocks[1].register_forward_pre_hook,
            "backward": model.blocks[1].register_full_backward_hook,
            "step": optimizer.register_step_pre_hook,
        }[phase](strike)
    fate = "ended" if number == signal.SIGKILL else "missed the deadline"
    with pytest.raises(RuntimeError, match=f"rank 1 {fate}"):  # noqa: PT012
        model(batch(0, rank())).sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("phase", "transports"),
    [
        ("forward", ["gloo", "shared"]),
        ("backward", ["shared", "gloo"]),
        ("step", ["gloo", "shared"]),
    ],
)
def test_the_others_name_a_rank_that_is_killed_or_stopped(phase, transports):
    for number, transport in zip((signal.SIGKILL, signal.SIGSTOP), transports, strict=True):
        run_ranks(train_until_signalled, {"phase": phase, "number": number}, 3, transport, 1)


def train_unbroken(path):
    state = new_state(dropout=0.3)
    torch.manual_seed(rank())
    shardine.save(path, train(state, 6))


def test_torchrun_restarts_a_job_which_ends_on_the_same_bits(tmp_path):
    program = Path(__file__).parent.parent.parent / "support/restarted.py"
    status, out, err = run(*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", program, tmp_path)
    assert status == 0, err
    assert sorted(re.findall(r"starts at (\d)", out)) == ["0", "0", "3", "3"]
    run_ranks(train_unbroken, {"path": tmp_path / "unbroken"}, 2)
    models = [new_state(1, None)["model"] for _ in range(2)]
    for model, name in zip(models, ("step-6", "unbroken"), strict=True):
        shardine.load(tmp_path / name, {"model": model})
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
