"""What a save does to the folders around it, and what a path means."""

import os
import shutil
import stat
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from torch import nn

import shardine
from checkpoints import MANIFEST, VERSION_1, names, rewrite_manifest, step_in
from shardine._command import main


def test_only_a_checkpoint_is_replaced_and_other_files_in_it_stay(tmp_path):
    for name in ("file", "photos/cat.jpg", f"settings/{MANIFEST}"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    for name in ("file", "photos", "settings", "."):
        with pytest.raises(RuntimeError, match="is not a checkpoint"):
            shardine.save(tmp_path / name, {"step": 1})
    shardine.save(tmp_path / "ckpt", {"step": 1})
    mine = ["ckpt/mine/notes", "ckpt/shard-1-mine.safetensors", "ckpt/save-1/notes"]
    for name in mine:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    (tmp_path / "link").symlink_to("ckpt")
    shardine.save(tmp_path / "link", {"step": 3})
    assert step_in(tmp_path / "ckpt") == 3
    assert names(tmp_path) == ["ckpt", "file", "link", "photos", "settings"]
    assert [(tmp_path / name).read_text() for name in mine] == ["mine"] * 3


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_what_torchs_writer_wrote_is_not_taken_for_a_damaged_checkpoint(tmp_path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "step-1"), save_distributed=True)
    dcp.save(nn.Linear(2, 2).state_dict(), storage_writer=writer)
    before = names(tmp_path / "step-1")
    assert "shard-00001-model-00001-of-00001.safetensors" in before
    assert shardine.latest_checkpoint(tmp_path) is None
    with pytest.raises(RuntimeError, match="is not a checkpoint"):
        shardine.save(tmp_path / "step-1", {"step": 1})
    shardine.save(tmp_path / "step-2", {"step": 2}, keep=1)
    assert names(tmp_path / "step-1") == before


def test_a_copy_named_previous_is_the_users(tmp_path):
    shardine.save(tmp_path / "model.previous", {"step": 1})
    assert shardine.latest_checkpoint(tmp_path / "model") is None
    with pytest.raises(RuntimeError, match="there is one at .*model.previous"):
        step_in(tmp_path / "model")
    for step in (2, 3):
        shardine.save(tmp_path / "model", {"step": step})
    assert [step_in(tmp_path / name) for name in names(tmp_path)] == [3, 1]
    shutil.rmtree(tmp_path / "model.previous")
    shutil.copytree(tmp_path / "model", tmp_path / "model.previous")
    assert shardine.latest_checkpoint(tmp_path) == tmp_path / "model"


def test_a_copy_over_a_checkpoint_loads_and_verify_names_the_stray_file(tmp_path, capsys):
    for step in (1, 2):
        shardine.save(tmp_path / str(step), {"step": step})
    (stray,) = (tmp_path / "2").glob("shard-*")
    shutil.copytree(tmp_path / "1", tmp_path / "2", dirs_exist_ok=True)
    assert step_in(tmp_path / "2") == 1
    assert main(["verify", str(tmp_path / "2")]) == 1
    assert f"{stray.name} is of another save" in capsys.readouterr().err


def test_an_export_leaves_a_folder_that_is_named_like_weights(tmp_path):
    shardine.export(nn.Linear(2, 2), tmp_path / "model.safetensors")
    shardine.export(nn.Linear(2, 2), tmp_path, max_file_bytes=10)
    with pytest.raises(RuntimeError, match="is a folder, and a file of that name"):
        shardine.export(nn.Linear(2, 2), tmp_path)
    assert names(tmp_path / "model.safetensors") == ["model.safetensors"]
    assert len(names(tmp_path)) == 4


def test_keeping_the_last_goes_by_the_name_of_a_link_and_not_by_where_it_leads(tmp_path):
    for step in (1, 2):
        shardine.save(tmp_path / f"other/step-{step}", {"step": step})
    (tmp_path / "mine").symlink_to("not/made/yet")
    shardine.save(tmp_path / "mine/step-8", {"step": 8})
    (tmp_path / "mine/step-9").symlink_to(tmp_path / "other/step-3")
    shardine.save(tmp_path / "mine/step-9", {"step": 9}, keep=1)
    assert (names(tmp_path / "mine"), len(names(tmp_path / "other"))) == (["step-9"], 3)


def test_what_a_killed_save_of_version_1_left_opens_and_is_tidied(tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "ckpt.previous")
    hidden = shutil.copytree(VERSION_1, tmp_path / ".ckpt.partial-0123456789abcdef")
    (hidden / "notes").write_text("mine")
    with pytest.raises(RuntimeError, match="killed save has left .* at .*ckpt.previous"):
        shardine.latest_checkpoint(tmp_path / "ckpt")
    assert shardine.latest_checkpoint(tmp_path) == tmp_path / "ckpt.previous"
    for each in hidden.iterdir():
        os.utime(each, (0, 0))
    shardine.export(nn.Linear(2, 2), tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    assert (hidden / MANIFEST).exists()
    shardine.save(tmp_path / "ckpt", {"step": 3})
    assert names(tmp_path) == ["ckpt", "ckpt.previous"]
    assert (tmp_path / "ckpt/notes").read_text() == "mine"
    assert step_in(tmp_path / "ckpt.previous") == step_in(VERSION_1)


def test_a_checkpoint_of_version_1_is_replaced_and_counts_for_keep(tmp_path):
    for name in ("step-1", "step-2"):
        shutil.copytree(VERSION_1, tmp_path / name)
    (tmp_path / "step-1/notes").touch()
    shardine.save(tmp_path / "step-2", {"step": 7}, keep=1)
    assert names(tmp_path / "step-1") == ["notes"]
    assert len(names(tmp_path / "step-2")) == 2
    assert step_in(tmp_path / "step-2") == 7


def test_keeping_the_last_thins_out_a_long_series(tmp_path):
    for step in range(20):  # more than the manifests that stay parsed
        shardine.save(tmp_path / f"step-{step}", {"step": step})
    shardine.save(tmp_path / "step-20", {"step": 20}, keep=19)
    assert {each.name for each in tmp_path.iterdir()} == {f"step-{n}" for n in range(2, 21)}
    assert shardine.latest_checkpoint(tmp_path) == tmp_path / "step-20"


def test_keeping_the_last_removes_only_intact_ones_of_the_series(tmp_path):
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
    with pytest.raises(ValueError, match="keep"):
        shardine.save(tmp_path / "step-3", {"step": 3}, keep=0)


@pytest.mark.parametrize(
    "pattern",
    [
        "epoch-{step}-fold-{run}",
        "fold-{run}-epoch-{step}",
        "step{step}_seed{run}.ckpt",
        "run-{run}-step-{step}",
        "Step={step}-lr=0.0{run}",
        "epoch-{step}-lr1e-{run}",
        "gpt{run}-{step}",
        "llama-{run}b-{step}",
        "{step}-fold{run}",
        "fold-{run}/{step}",
    ],
)
def test_keeping_the_last_leaves_other_runs_alone(tmp_path, pattern):
    def path(run, step):
        return tmp_path / pattern.format(run=run, step=step)

    for run in range(3):
        for step in (8, 9, 10):
            shardine.save(path(run, step), {"step": step}, keep=2)
    kept = {each.parent for each in tmp_path.rglob(MANIFEST)}
    assert kept == {path(run, step) for run in range(3) for step in (9, 10)}


@pytest.mark.parametrize(
    "name",
    [
        *("last", "2-0", "e2-f0", "best-fold-1", "step-100-3", "step-9-loss-0.52", "ckpt-1-100"),
        *("best-lr1e-4", "llama-7b", "resnet50", "step-200-batch-64", "seed-0-width-64", "run-2"),
        *("model-v2", "step-9-warmup_steps-5", "step-200-epoch-1"),
    ],
)
def test_keeping_the_last_refuses_a_name_that_leaves_the_run_in_doubt(tmp_path, name):
    with pytest.raises(ValueError, match="does not show which those are"):
        shardine.save(tmp_path / name, {"step": 3}, keep=2)
    assert names(tmp_path) == []


def test_a_save_after_one_from_a_host_whose_clock_is_ahead_is_the_latest(tmp_path):
    shardine.save(tmp_path / "step-1", {"step": 1})
    rewrite_manifest(tmp_path / "step-1", lambda m: m.update(saved_at=m["saved_at"] + 10**10))
    shardine.save(tmp_path / "step-2", {"step": 2})
    assert shardine.latest_checkpoint(tmp_path) == tmp_path / "step-2"
    shardine.save(tmp_path / "step-3", {"step": 3}, keep=1)
    assert names(tmp_path) == ["step-3"]


def test_a_folder_of_only_damaged_checkpoints_is_not_taken_for_an_empty_one(tmp_path):
    shardine.save(tmp_path / "step-1", {"step": 1})
    for damage in (Path.touch, Path.unlink):
        (tmp_path / "step-1" / MANIFEST).write_text("")
        damage(tmp_path / "step-1" / MANIFEST)
        with pytest.raises(RuntimeError, match="No checkpoint in .* is intact"):
            shardine.latest_checkpoint(tmp_path)


def test_a_path_means_what_it_does_in_a_shell_or_a_browser(tmp_path, monkeypatch):
    home, work = tmp_path / "my höme", tmp_path / "work"
    work.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(work)
    (tmp_path / "link").symlink_to(home)
    model = nn.Linear(2, 2)
    uri = home.as_uri()
    starts = ["~", uri, f"file://{home}", uri.replace("//", "//localhost"), "../link", f"{home}/"]
    for step, start in enumerate(starts):
        for kind in (str, Path) if "localhost" not in start else (str,):
            shardine.async_save(kind(f"{start}/run/step-{step}/"), {"step": step}, keep=1)
            assert shardine.latest_checkpoint(kind(f"{start}/run")).samefile(*home.glob("run/*"))
            assert step_in(kind(f"{start}/run/step-{step}/")) == step
            shardine.export(model, kind(f"{start}/out-{step}/"))
            assert shardine.load_pretrained(model, kind(f"{start}/out-{step}")) == ([], [])
    assert names(work) == []
    assert len(names(home)) == 1 + len(starts)


@pytest.mark.parametrize(
    "url", ["nosuch://bucket/run", "cache::nosuch://b/c", "file://elsewhere/run"]
)
def test_an_unknown_url_is_refused_and_never_becomes_a_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(2, 2)
    for path in [url] if "file" in url else [url, Path(url), Path(url).absolute()]:
        for call in (
            lambda path: shardine.save(path, {"step": 1}),
            lambda path: shardine.async_save(path, {"step": 1}).wait(),
            lambda path: shardine.export(model, path),
            lambda path: shardine.load_pretrained(model, path),
            shardine.latest_checkpoint,
            step_in,
        ):
            with pytest.raises(
                RuntimeError, match="URL in its middle|Protocol not known|names another host"
            ):
                call(path)
    assert names(tmp_path) == []


def test_a_path_need_not_be_utf8_or_short(tmp_path):
    for name in (os.fsdecode(b"caf\xe9-1"), "a" * 253 + "-1", "12:30-step-1"):
        for step in (1, 2):
            shardine.save(tmp_path / name / name, {"step": step}, keep=1)
            shardine.export(nn.Linear(2, 2), tmp_path / name / name[1:])
        assert step_in(shardine.latest_checkpoint(tmp_path / name)) == 2
        with pytest.raises(RuntimeError, match="does not exist"):
            step_in(tmp_path / name / "none")


def test_the_working_directory_may_be_the_checkpoint_or_be_gone(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for step in (1, 2):
        shardine.save(".", {"step": step})
    assert step_in(".") == 2
    shutil.rmtree(tmp_path / "work")
    shardine.save(tmp_path / "step-1", {"step": 3}, keep=1)
    shardine.export(model := nn.Linear(2, 2), tmp_path / "out")
    shardine.load_pretrained(model, tmp_path / "out")
    assert step_in(shardine.latest_checkpoint(tmp_path)) == 3
    with pytest.raises(RuntimeError, match="working directory that cannot be found"):
        shardine.save("ckpt", {"step": 1})


@pytest.mark.parametrize("modes", [(0o700, 0o600), (0o2775, 0o664), (0o755, 0o640)])
def test_replacing_keeps_modes_and_groups(tmp_path, modes):
    group = 4321 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])

    def write(bytes_per_file):
        shardine.save(tmp_path / "ckpt", {"step": 1})
        shardine.export(nn.Linear(2, 2), tmp_path / "out", max_file_bytes=bytes_per_file)

    write(1000)
    for path in tmp_path.rglob("*"):
        os.chown(path, -1, group)
        path.chmod(modes[path.is_file()])
    for bytes_per_file in (1000, 10):
        write(bytes_per_file)
        for path in tmp_path.rglob("*"):
            status = path.stat()
            assert (stat.S_IMODE(status.st_mode), status.st_gid) == (modes[path.is_file()], group)
