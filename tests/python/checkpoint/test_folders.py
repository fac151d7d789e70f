"""What a save does to the folders around it, and saves that fail."""

import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch

import shardine
from checkpoints import MANIFEST, assert_equal, barrier, new_state, on_first, rank, snapshot, train
from programs import run
from ranks import ON_CPU, on_ranks
from reference import batch

both_routes = pytest.mark.parametrize("exchange", ["1", "0"], ids=["exchange", "two-renames"])


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def step_in(path):
    shardine.load(path, state := {"step": None})
    return state["step"]


@both_routes
def test_only_a_checkpoint_is_replaced_and_other_files_in_it_stay(tmp_path, monkeypatch, exchange):
    monkeypatch.setenv("SHARDINE_RENAME_EXCHANGE", exchange)
    for name in ("file", "photos/cat.jpg", f"settings/{MANIFEST}", "ckpt.previous/notes"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    for name in ("file", "photos", "settings", "."):
        with pytest.raises(RuntimeError, match="is not a checkpoint"):
            shardine.save(tmp_path / name, {"step": 1})
    shardine.save(tmp_path / "ckpt", {"step": 1})
    if exchange == "0":
        with pytest.raises(RuntimeError, match="ckpt.previous exists and is not a checkpoint"):
            shardine.save(tmp_path / "ckpt", {"step": 2})
    (tmp_path / "ckpt.previous").rename(tmp_path / "ckpt/mine")
    (tmp_path / "link").symlink_to("ckpt")
    shardine.save(tmp_path / "link", {"step": 3})
    assert step_in(tmp_path / "ckpt") == 3
    assert names(tmp_path) == ["ckpt", "file", "link", "photos", "settings"]
    assert (tmp_path / "ckpt/mine/notes").read_text() == "mine"


def test_a_save_that_was_killed_between_two_renames_is_found_and_tidied(tmp_path):
    shardine.save(tmp_path / "new", {"step": 2})
    (tmp_path / "new").rename(tmp_path / ".ckpt.partial-0123456789abcdef")
    shardine.save(tmp_path / "ckpt.previous", {"step": 1})
    assert shardine.latest_checkpoint(tmp_path) == tmp_path / "ckpt"
    assert step_in(tmp_path / "ckpt") == 1
    shardine.save(tmp_path / "ckpt", {"step": 3})
    assert names(tmp_path) == ["ckpt"]
    (tmp_path / "ckpt").rename(tmp_path / "ckpt.previous")  # now it is the user's own copy
    shardine.save(tmp_path / "ckpt", {"step": 4})
    assert step_in(tmp_path / "ckpt.previous") == 3


def test_keeping_the_last_removes_only_whole_ones_of_the_series(tmp_path):
    assert shardine.latest_checkpoint(tmp_path / "none") is None
    (tmp_path / "step-1").mkdir()
    (tmp_path / "step-1/notes").touch()
    for name in ("best", "epoch-1", "step-8", "step-9", "step-10"):
        shardine.save(tmp_path / name, {"step": name})
    next((tmp_path / "step-10").glob("shard-*")).write_text("damaged")
    with pytest.warns(UserWarning, match="passing over .*step-10"):
        assert shardine.latest_checkpoint(tmp_path) == tmp_path / "step-9"

    with pytest.raises(TypeError):
        shardine.save(tmp_path / "step-11", {"step": object()}, keep=1)
    assert "step-8" in names(tmp_path)
    shardine.save(tmp_path / "step-11", {"step": 11}, keep=2)
    assert names(tmp_path) == ["best", "epoch-1", "step-1", "step-10", "step-11", "step-9"]
    shardine.save(tmp_path / "step-2", {"step": 2}, keep=1)
    assert names(tmp_path) == ["best", "epoch-1", "step-1", "step-10", "step-2"]
    for name, keep in [("step-3", 0), ("last", 1)]:
        with pytest.raises(ValueError, match="keep"):
            shardine.save(tmp_path / name, {"step": 3}, keep=keep)


def test_a_folder_of_only_damaged_checkpoints_is_not_taken_for_an_empty_one(tmp_path):
    shardine.save(tmp_path / "step-1", {"step": 1})
    for damage in (Path.touch, Path.unlink):
        (tmp_path / "step-1" / MANIFEST).write_text("")
        damage(tmp_path / "step-1" / MANIFEST)
        with pytest.raises(RuntimeError, match="No checkpoint in .* is whole"):
            shardine.latest_checkpoint(tmp_path)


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


def test_a_program_finishes_its_last_save_and_shows_an_error_that_nobody_saw(tmp_path):
    program = """if True:
        import os, sys, torch, shardine
        shardine.async_save("good", {"step": 1, "ballast": torch.zeros(20_000_000)})
        if os.fork() == 0:
            shardine.async_save(".", {"step": 1})
        else:
            os.wait()"""
    status, _, err = run(sys.executable, "-c", program, cwd=tmp_path)
    assert status == 0
    assert "An asynchronous save failed: [shardine.save]" in err
    assert step_in(tmp_path / "good") == 1
