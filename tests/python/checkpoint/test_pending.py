"""Saves that fail, and saves in the background."""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch

import shardine
from checkpoints import (
    assert_equal,
    barrier,
    names,
    new_state,
    on_first,
    rank,
    snapshot,
    step_in,
    train,
)
from file_system import in_child
from programs import run
from ranks import ON_CPU, on_ranks, run_alone
from reference import batch


@on_ranks(2, transports=ON_CPU)
def test_a_save_on_one_rank_names_both_operations():
    state = new_state()
    shardine.save("ckpt", state)
    with pytest.raises(RuntimeError, match="rank 0 is in the save of .*; rank 1 is in the forward"):
        shardine.save("ckpt", state | {"step": 1}) if rank() == 0 else state["model"](batch(0, 0))
    assert step_in("ckpt") == 0


@on_ranks(2, transports=ON_CPU)
def test_a_rank_that_cannot_write_leaves_the_last_checkpoint():
    state = new_state()
    shardine.async_save("out/ckpt", state).wait()
    train(state, 1)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 if rank() == 1 else most, most))
    message = "could not write .*shard-00002"
    with pytest.raises(RuntimeError, match=message):
        shardine.save("out/ckpt", state)
    with pytest.raises(RuntimeError, match=message):
        shardine.async_save("out/ckpt", state).wait()
    shardine.async_save("out/ckpt", state)
    with pytest.raises(RuntimeError, match=f"{message}.*the asynchronous save before this call"):
        shardine.save("elsewhere", state)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))

    barrier()
    is_root = os.geteuid() == 0
    Path("out").chmod(0o555)
    if is_root and rank() == 1:
        Path().chmod(0o755)
        os.seteuid(65534)
    with pytest.raises(RuntimeError, match="Permission denied"):
        shardine.save("out/ckpt", state)
    os.seteuid(os.getuid())
    on_first(lambda: Path("out").chmod(0o755))
    assert step_in("out/ckpt") == 0
    assert names("out") == ["ckpt"]


@on_ranks(2)
def test_training_goes_on_beside_an_asynchronous_save():
    state = train(new_state(), 1) | {"ballast": torch.zeros(4_000_000)}
    for _ in range(2):
        expected = snapshot(state)
        saving = shardine.async_save(f"run/step-{state['step']}", state, keep=1)
        state["ballast"] += 1
        train(state, 2)
        saving.wait()
        assert saving.done()
        other = new_state(1) | {"ballast": None}
        shardine.load(shardine.latest_checkpoint("run"), other)
        assert_equal(snapshot(other), expected)
    assert names("run") == ["step-3"]


def save_as_last_act(path):
    shardine.async_save(path, {"step": 1, "ballast": torch.zeros(5_000_000)})


def end_forked_processes():
    def through_multiprocessing(path):
        process = multiprocessing.get_context("fork").Process(target=save_as_last_act, args=[path])
        process.start()
        process.join()
        return process.exitcode

    multiprocessing.current_process().daemon = False
    Path("taken").touch()
    for index, end in enumerate(
        [through_multiprocessing, lambda path: in_child(lambda: save_as_last_act(path))()]
    ):
        assert end(f"good-{index}") == 0
        assert step_in(f"good-{index}") == 1
        assert end("taken") == 1


def test_a_forked_process_finishes_its_last_save_or_says_so_in_its_status():
    run_alone(end_forked_processes, {})


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("shardine.async_save('good', state)", 0),
        ("shardine.async_save('.', state)", 1),
        ("with suppress(RuntimeError): shardine.async_save('.', state).wait()", 0),
    ],
)
def test_a_program_finishes_its_last_save_or_says_so_in_its_status(tmp_path, ending, expected):
    program = f"""if True:
        import sys, torch, shardine
        from contextlib import suppress
        state = dict(step=1, ballast=torch.zeros(20_000_000))
        shardine.async_save("good", state | dict(step=0))
        print("last words", end="")
        {ending}"""
    status, out, err = run(sys.executable, "-c", program, cwd=tmp_path)
    assert (status, out) == (expected, "last words"), err
    assert err.count("An asynchronous save failed: [shardine.save]") == (expected != 0)
    assert step_in(tmp_path / "good") == ("good" in ending)
