"""Each writer on each kind of file system: killed at every operation, and beside another job."""

import contextlib
import errno
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardine
from checkpoints import MANIFEST, VERSION_1, barrier, names, on_first, rank, step_in
from file_system import KINDS, faulty, in_child, kill_at_each_operation, operations
from programs import run
from ranks import on_ranks, run_alone
from shardine._checkpoint.staging import replacing


@pytest.fixture(autouse=True)
def _in_memory(monkeypatch):
    """The ranks' folder: thousands of saves would otherwise wait for the disk."""
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")


def state_of(step):
    """With elements of several sizes, which a file orders in its own way."""
    return {
        "step": step,
        "a": torch.full([3], step, dtype=torch.int16),
        "b": torch.full([5], step, dtype=torch.float64),
    }


def version_in(path, **options):
    shardine.load(path, state := state_of(0), **options)
    assert (state["a"] == state["step"]).all()
    assert (state["b"] == state["step"]).all()
    return state["step"]


def versions_for_torch(path):
    """Of the files that torch's reader would take. None if it refuses them."""
    try:
        dcp.HuggingFaceStorageReader(str(path)).read_metadata()
    except Exception:
        return None
    files = [load_file(each) for each in path.glob("*.safetensors")]
    return {int(tensors["a"][0]) for tensors in files if "a" in tensors}


def files_in(folder):
    return [each for each in folder.rglob("*") if not each.is_dir()]


def assert_tidy(folder, checkpoints, kind):
    assert names(folder) == checkpoints
    assert len(files_in(folder)) == len(checkpoints) * (4 if kind == "bucket" else 2)


def kill_saves(kind):
    folder, faults = Path.cwd() / "run", KINDS[kind]

    def save(name, step, **options):
        with faulty(folder, **faults):
            shardine.save(folder / name, state_of(step), **options)

    def kills(name, step, **options):
        def action():
            shardine.save(folder / name, state_of(step), **options)

        return kill_at_each_operation(folder, action, **faults)

    for is_killed in kills("step-1", 1):
        latest = shardine.latest_checkpoint(folder)
        assert version_in(latest) == 1 if latest else is_killed
        assert latest or kind != "local" or not [*folder.glob("step*")]
        save("other", 0)
        assert_tidy(folder, ["other", "step-1"] if latest else ["other"], kind)
        shutil.rmtree(folder)

    save("step-1", 1)
    for is_killed in kills("step-1", 2):
        assert version_in(folder / "step-1") in ((1, 2) if is_killed else (2,))
        assert versions_for_torch(folder / "step-1") in (None, set(), {1}, {2})
        save("step-1", 1)
        assert_tidy(folder, ["step-1"], kind)
        assert versions_for_torch(folder / "step-1") == (set() if kind == "bucket" else {1})

    for is_killed in kills("step-2", 2, keep=1):
        assert version_in(shardine.latest_checkpoint(folder)) in ((1, 2) if is_killed else (2,))
        save("step-1", 1, keep=1)
        assert_tidy(folder, ["step-1"], kind)

    shutil.rmtree(folder)
    shutil.copytree(VERSION_1, folder / "old")
    for _ in kills("old", -1):
        assert step_in(folder / "old") in (-1, step_in(VERSION_1))
        save("old", 1)
        assert_tidy(folder, ["old"], kind)
        shutil.rmtree(folder)
        shutil.copytree(VERSION_1, folder / "old")


@pytest.mark.parametrize("kind", ["local", "overlay", "bucket"])
def test_a_save_that_is_killed_at_any_operation_leaves_the_old_or_the_new(kind):
    run_alone(kill_saves, {"kind": kind})


class Versioned(nn.Module):
    def __init__(self, version):
        super().__init__()
        self.register_buffer("a", torch.full([3], version, dtype=torch.int16))
        self.register_buffer("b", torch.full([5], version, dtype=torch.float64))


def export(folder, version, is_split):
    with replacing(shardine._C.Group(), folder, ["model*", "state/*.bin"]) as staged:
        shardine.export(Versioned(version), staged, max_file_bytes=10 if is_split else 100)
        (staged / "config.json").write_text(str(version))
        (staged / "state").mkdir(exist_ok=True)
        (staged / f"state/{version}.bin").touch()


def exported_version(folder):
    """As another library finds it. None if it finds no weights."""
    files = ["model.safetensors"]
    if not (folder / files[0]).is_file():
        if not (index := folder / "model.safetensors.index.json").is_file():
            return None
        files = json.loads(index.read_text())["weight_map"].values()
    tensors = {key: each for name in files for key, each in load_file(folder / name).items()}
    assert tensors.keys() == {"a", "b"}
    found = {int(each[0]) for each in tensors.values()}
    if (folder / "config.json").exists():
        found.add(int((folder / "config.json").read_text()))
        assert [each.stem for each in folder.glob("state/*") if each.exists()] == [str(*found)]
    (version,) = found
    return version


def kill_exports(kind):
    folder, faults = Path.cwd() / "run/out", KINDS[kind]

    def write(version, is_split, is_direct):
        if is_direct:
            shardine.export(Versioned(version), folder, max_file_bytes=10 if is_split else 100)
        else:
            export(folder, version, is_split)

    for is_killed in kill_at_each_operation(folder.parent, lambda: write(1, True, True), **faults):
        assert exported_version(folder) in ((None, 1) if is_killed else (1,))
        write(2, False, True)
        assert files_in(folder.parent) == [folder / "model.safetensors"]
        shutil.rmtree(folder.parent)

    for was_split, is_split, is_direct in [(1, 1, 1), (0, 0, 1), (1, 0, 1), (0, 1, 0)]:
        (folder / "logs").mkdir(parents=True)
        (folder / "logs/notes").write_text("mine")
        write(1, was_split, is_direct)
        before = sorted(folder.parent.rglob("*"))
        for is_killed in kill_at_each_operation(
            folder.parent, lambda s=is_split, d=is_direct: write(2, s, d), **faults
        ):
            assert (folder / "logs/notes").read_text() == "mine"
            if kind == "no-links" and exported_version(folder) is None:
                with faulty(folder, **faults):
                    shardine.load_pretrained(Versioned(0), folder)
            assert exported_version(folder) in ((1, 2) if is_killed else (2,))
            shardine.load_pretrained(model := Versioned(0), folder)
            assert model.a[0] == model.b[0] == exported_version(folder)
            write(1, was_split, is_direct)
            assert sorted(folder.parent.rglob("*")) == before
            assert not any(each.is_symlink() for each in before)
        shutil.rmtree(folder.parent)


@pytest.mark.parametrize("kind", ["local", "overlay", "no-links"])
def test_an_export_that_is_killed_at_any_operation_leaves_the_old_or_the_new(kind):
    run_alone(kill_exports, {"kind": kind})


def export_to_a_bucket():
    folder = Path.cwd() / "out"

    def write(version):
        shardine.export(Versioned(version), folder, max_file_bytes=10)

    for _ in kill_at_each_operation(folder.parent, lambda: write(1), is_bucket=True):
        with faulty(folder.parent, is_bucket=True):
            try:
                write(2)
            except RuntimeError:
                assert exported_version(folder) == 1
            else:
                assert exported_version(folder) == 2
            with pytest.raises(RuntimeError, match="cannot rename.*Write to a new folder"):
                write(3)
        assert exported_version(folder) in (1, 2)
        assert len(files_in(folder)) == 3
        shutil.rmtree(folder)

    def write_other():
        with replacing(shardine._C.Group(), folder, ["other.bin"]) as written:
            (written / "other.bin").touch()

    write(1)
    for _ in kill_at_each_operation(folder.parent, write_other, is_bucket=True):
        with (
            faulty(folder.parent, is_bucket=True),
            pytest.raises(RuntimeError, match="cannot rename"),
        ):
            write(2)
        assert exported_version(folder) == 1
        (folder / "other.bin").unlink(missing_ok=True)


def test_without_a_rename_a_new_export_is_written_and_replacing_one_is_refused():
    run_alone(export_to_a_bucket, {})


def share_a_folder(kind, rounds=40):
    """Two jobs on hosts of their own, and a reader."""
    folder = Path.cwd() / "run"

    def job(host, write):
        def work():
            try:
                with faulty(folder, host=host, **KINDS[kind]):
                    for step in range(host, 2 * rounds + 1, 2):
                        write(step)
            finally:
                (folder.parent / f"done-{host}").touch()

        return in_child(work)

    def race(write, read):
        for each in folder.parent.glob("done-*"):
            each.unlink()
        write(0)
        jobs = [job(1, write), job(2, write)]
        while len(list(folder.parent.glob("done-*"))) < 2:
            read()
        assert [wait() for wait in jobs] == [0, 0]

    def read_latest():
        latest = shardine.latest_checkpoint(folder / "series")
        assert latest is not None
        assert f"step-{version_in(latest)}" == latest.name

    race(lambda n: shardine.save(folder / f"series/step-{n}", state_of(n), keep=1), read_latest)
    assert version_in(shardine.latest_checkpoint(folder / "series")) >= 2 * rounds - 1
    assert len(names(folder / "series")) <= 2

    race(
        lambda n: shardine.save(folder / "one/a", state_of(n)), lambda: version_in(folder / "one/a")
    )
    assert version_in(folder / "one/a") >= 2 * rounds - 1
    assert_tidy(folder / "one", ["a"], kind)

    def read_export():
        shardine.load_pretrained(model := Versioned(-1), folder / "out")
        assert model.a[0] == model.b[0] >= 0

    if kind not in ("bucket", "no-links"):
        race(
            lambda n: shardine.export(Versioned(n), folder / "out", max_file_bytes=10), read_export
        )
        assert exported_version(folder / "out") >= 2 * rounds - 1
        assert len(names(folder / "out")) == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["local", "overlay", "bucket"])
def test_two_jobs_that_share_a_folder_lose_nothing_and_a_reader_finds_a_good_one(kind):
    run_alone(share_a_folder, {"kind": kind})


def leave_from_another_host():
    folder = Path.cwd() / "run"
    shardine.save(folder / "best", state_of(1))
    for write in (
        lambda: shardine.save(folder / "step-1", state_of(2)),
        lambda: shardine.save(folder / "best", state_of(2)),
        lambda: shardine.export(Versioned(2), folder / "out"),
    ):
        for _ in kill_at_each_operation(folder, write, host=1):
            left = [each for each in files_in(folder) if each.parent != folder / "best"]
            if any(each.suffix == ".safetensors" for each in left):
                break
        shardine.save(folder / "best", state_of(1))
        assert all(each.exists() for each in left), "it could still be alive"
        for each in folder.rglob("*"):
            os.utime(each, (0, time.time() - 4000))
        with faulty(folder):
            shardine.save(folder / "other", state_of(1))
            assert "u" in operations().partition("w")[0], "it must make room before it writes"
        assert_tidy(folder, ["best", "other"], "local")
        shutil.rmtree(folder / "other")


def test_what_another_host_has_left_is_removed_only_after_an_hour():
    run_alone(leave_from_another_host, {})


@on_ranks(2, transports=("shared",))
def test_the_latest_checkpoint_loads_once_although_another_job_has_just_removed_it():
    def save_elsewhere():
        assert in_child(lambda: shardine.save("run/step-2", state_of(2), keep=1, alone=True))() == 0

    shardine.save("run/step-1", state_of(1))
    latest = shardine.latest_checkpoint("run")
    on_first(save_elsewhere)
    assert (names("run"), version_in(latest)) == (["step-2"], 1)
    with pytest.raises(RuntimeError, match="does not exist"):
        version_in(latest)


@on_ranks(2, transports=("gloo",))
def test_hosts_that_cache_failed_look_ups_save_into_a_new_parent():
    folder = Path.cwd() / "nfs"
    model = shardine.shard(nn.Linear(4, 4))
    # Longer than the test: a save must not look up what is not there yet.
    with faulty(folder, caches_misses=600_000, host=1 + rank()):
        for step in (1, 2, 2):
            shardine.save(folder / f"a/b/step-{step}", state_of(step) | {"model": model}, keep=1)
            assert version_in(shardine.latest_checkpoint(folder / "a/b")) == step
    # The program has looked before, and so must wait.
    with faulty(folder, caches_misses=500, host=1 + rank()):
        assert shardine.latest_checkpoint(folder / "c/d") is None
        barrier()
        shardine.save(folder / "c/d/step-1", state_of(1) | {"model": model})
        assert shardine.latest_checkpoint(folder / "c/d/step-2") is None
        barrier()
        shardine.save(folder / "c/d/step-2", state_of(2) | {"model": model})
        assert version_in(shardine.latest_checkpoint(folder / "c/d/step-2")) == 2


@on_ranks(4, transports=("shared",))
def test_torchs_reader_raises_or_reads_one_save_while_the_files_are_exchanged():
    folder = Path.cwd() / "ckpt"
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = shardine.fully_shard(nn.Linear(2, 3, bias=False), mesh=mesh)

    def save(version):
        nn.init.constant_(model.weight, version)
        shardine.save(folder, {"model": model})

    def check():
        read = {"model.weight": torch.zeros(3, 2)}
        with contextlib.suppress(dcp.CheckpointException):
            dcp.load(read, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
            assert read["model.weight"].unique().tolist() in ([1], [2])

    with faulty(folder):
        save(1)
        save(1)
        count = int(shardine._groups.world().broadcast(torch.tensor(len(operations()))))
    for failing in range(count):
        faults = {"failing": failing, "is_for_good": True} if rank() == 0 else {}
        with faulty(folder, **faults), contextlib.suppress(RuntimeError):
            save(2)
        on_first(check)
        save(1)


def use_real_mounts(folder):
    """The folders are a mount point, and ones of an overlay's lower layer."""
    for place in ("mounted", "merged"):
        for version in (2, 3):
            shardine.save(folder / place / "ckpt", state_of(version))
            shardine.export(Versioned(version), folder / place / "out", max_file_bytes=10)
        assert version_in(folder / place / "ckpt") == exported_version(folder / place / "out") == 3
        assert names(folder / place) == ["ckpt", "out"]


def test_a_mount_point_and_a_folder_of_an_image_layer_are_replaced(tmp_path):
    for name in ("mounted/ckpt", "mounted/out", "upper", "work", "merged"):
        (tmp_path / name).mkdir(parents=True)
    shardine.save(tmp_path / "lower/ckpt", state_of(1))
    shardine.export(Versioned(1), tmp_path / "lower/out", max_file_bytes=10)
    mounts = (
        "mount -t tmpfs none mounted/ckpt && mount -t tmpfs none mounted/out && "
        "mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged"
    )
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or run(*private, mounts, cwd=tmp_path)[0] != 0:
        pytest.skip("this user cannot mount in a namespace")
    program = "from test_file_systems import *; use_real_mounts(Path.cwd())"
    status, _, err = run(
        *private,
        f'{mounts} && exec "$0" -c "$1"',
        sys.executable,
        program,
        cwd=tmp_path,
        PYTHONPATH=os.pathsep.join(sys.path),
    )
    assert status == 0, err


@on_ranks(2, transports=("shared",))
def test_a_write_starts_anew_only_if_its_folder_is_removed_as_it_begins():
    folder = Path("out").absolute()
    on_first(folder.mkdir)

    def write(text, **faults):
        with (
            faulty(folder, **faults if rank() == 0 else {}),
            replacing(shardine._groups.world(), folder) as staged,
        ):
            (staged / f"rank-{rank()}").write_text(text)
            return operations().find("c")

    first_file = write("old")
    write("new", failing=first_file, error=errno.ENOENT)
    with pytest.raises(RuntimeError, match="could not create .*probe: No space left"):
        write("newer", failing=first_file, error=errno.ENOSPC)
    assert [each.read_text() for each in folder.glob("rank-*")] == ["new", "new"]


@on_ranks(2, transports=("shared",))
def test_an_exception_on_one_rank_leaves_a_folder_as_it_was():
    world, folder = shardine._groups.world(), Path("out")
    for failing in (None, 0, 1):
        with contextlib.ExitStack() as stack:
            if failing is not None:
                stack.enter_context(pytest.raises((KeyError, RuntimeError), match="mine"))
            with replacing(world, folder) as staged:
                (staged / f"rank-{rank()}").write_text(str(failing))
                barrier()
                if rank() == failing:
                    raise KeyError("mine")
                shardine.save(staged / "inner", state_of(1))
        barrier()
        assert {each.read_text() for each in folder.glob("rank-*")} == {"None"}
    with replacing(world, folder) as staged:
        shardine.save(staged / "inner", state_of(2))
    assert names(folder) == ["inner", "rank-0", "rank-1"]
    assert (version_in(folder / "inner"), len(names(folder / "inner"))) == (2, 3)
    assert (folder / "inner" / MANIFEST).is_file()
