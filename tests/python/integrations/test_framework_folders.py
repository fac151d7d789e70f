"""What the frameworks' saves do to the folders that they find, and which folder a path means."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import accelerate
import lightning
import peft
import pytest
import torch
import transformers as hf
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import shardine
from checkpoints import MANIFEST, barrier, on_first, rank
from file_system import KINDS, faulty
from hugging_face import as_under_torchrun, llama, lora
from hugging_face_trainer import new_trainer as new_hf_trainer
from lightning_ranks import new_fabric, new_trainer
from ranks import on_ranks
from shardine import _C
from shardine._checkpoint.staging import replacing
from shardine._checkpoint.subfolder import is_superseded
from shardine.accelerate import Accelerator
from shardine.transformers import Trainer
from versions import ROWS, CountingLoop, LightningCounter, counting_trainer

on_two_ranks = on_ranks(2, transports=("shared",))


def names_in(folder):
    barrier()
    names = sorted(each.name for each in Path(folder).iterdir())
    barrier()
    return names


def put(path, text="mine"):
    on_first(
        lambda: (Path(path).parent.mkdir(parents=True, exist_ok=True), Path(path).write_text(text))
    )


def copy_without(source, target, *names):
    on_first(lambda: shutil.copytree(source, target, ignore=shutil.ignore_patterns(*names)))


def leave_unfinished(checkpoint, target):
    """What a killed save leaves where there is no rename: its files, and no mark of a commit."""
    shard = next(Path(checkpoint).glob("shard-*"))
    copy_without(checkpoint, f"{target}/save-{shard.stem.rpartition('-')[2]}", MANIFEST)


def fit(steps, *callbacks, ckpt_path=None, **options):
    """Returns the trainer, and the step that it started from."""
    model, starts = LightningCounter(), []
    model.on_train_start = lambda: starts.append(model.global_step)
    trainer = new_trainer(
        callbacks=list(callbacks), enable_checkpointing=bool(callbacks), max_epochs=steps, **options
    )
    trainer.fit(model, DataLoader(ROWS[:2]), ckpt_path=ckpt_path)
    return trainer, starts[0]


def step_in(checkpoint):
    shardine.load(checkpoint, state := {"lightning": None}, alone=True)
    return state["lightning"]["global_step"]


@on_two_ranks
def test_lightning_on_slurm_resumes_past_what_killed_saves_left():
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2")
    os.environ.update(SLURM_NODEID="0", SLURM_PROCID=str(rank()), SLURM_LOCALID=str(rank()))
    slurm = {"environment": SLURMEnvironment, "default_root_dir": "run"}
    fit(2, **slurm)[0].save_checkpoint("run/hpc_ckpt_1.ckpt")
    put(
        "run/.hpc_ckpt_2.ckpt.partial-0123456789abcdef/shard-00001-model-00001-of-00001.safetensors"
    )
    leave_unfinished("run/hpc_ckpt_1.ckpt", "run/hpc_ckpt_2.ckpt")
    trainer, start = fit(3, **slurm)
    assert start == 2
    trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path("run"))
    assert names_in("run") == ["hpc_ckpt_1.ckpt", "hpc_ckpt_2.ckpt"]
    assert len(names_in("run/hpc_ckpt_2.ckpt")) == len(names_in("run/hpc_ckpt_1.ckpt"))
    assert fit(4, **slurm)[1] == 3


@on_two_ranks
def test_lightnings_last_is_neither_an_unfinished_folder_nor_the_users_previous():
    fit(2, ModelCheckpoint("run", save_last=True, save_top_k=0))
    leave_unfinished("run/last.ckpt", "run/last-v1.ckpt")
    assert fit(3, ModelCheckpoint("run", save_last=True, save_top_k=0), ckpt_path="last")[1] == 2

    copy_without("run/last.ckpt", "model.ckpt.previous", "nothing")
    with pytest.raises(FileNotFoundError, match="there is no checkpoint at 'model.ckpt'"):
        new_fabric().load("model.ckpt")


@on_two_ranks
def test_lightnings_link_always_leads_to_a_checkpoint_and_a_save_does_not_go_through_it():
    class Watching(ModelCheckpoint):
        def _remove_checkpoint(self, *args):
            super()._remove_checkpoint(*args)
            assert rank() != 0 or Path("run/last.ckpt").exists()

    options = {"save_last": "link", "monitor": "score", "filename": "{step}"}
    fit(3, Watching("run", mode="max", **options))
    assert names_in("run") == ["last.ckpt", "step=3.ckpt"]

    # No later step is better, so Lightning has nothing to link to, and saves under the link's name.
    options |= {"dirpath": "best", "enable_version_counter": False}
    fit(1, ModelCheckpoint(**options))
    fit(2, ModelCheckpoint(**options), ckpt_path="last")
    assert {name: step_in(f"best/{name}") for name in names_in("best")} == {
        "last.ckpt": 2,
        "step=1.ckpt": 1,
    }

    with mock.patch.object(os, "symlink", side_effect=PermissionError):
        fit(2, ModelCheckpoint("no links", save_last="link"))
    assert step_in("no links/last.ckpt") == 2


def fit_plain(steps, callback):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=callback, max_epochs=steps, **quiet)
    trainer.fit(LightningCounter(), DataLoader(ROWS[:1]), ckpt_path="last")


@on_two_ranks
def test_a_resume_from_the_first_epoch_keeps_the_name_of_lightnings_link():
    for steps in (1, 3):
        fit_plain(steps, ModelCheckpoint(f"plain-{rank()}", save_last="link"))
        fit(steps, ModelCheckpoint("ours", save_last="link"), ckpt_path="last")
    assert names_in("ours") == names_in("plain-0")
    assert step_in("ours/last.ckpt") == 3


@on_two_ranks
def test_lightning_replaces_its_own_checkpoint_file_and_no_other_file():
    for kind in ("local", "bucket"):
        options = {"dirpath": f"{kind}-0", "save_last": True, "save_top_k": 0}
        fit_plain(1, ModelCheckpoint(**options | {"dirpath": f"{kind}-{rank()}"}))
        barrier()
        with faulty(Path(f"{kind}-0").absolute(), **KINDS[kind]):
            trainer, start = fit(3, ModelCheckpoint(**options), ckpt_path="last")
        assert (start, step_in(f"{kind}-0/last.ckpt")) == (1, 3)
        assert names_in(f"{kind}-0") == ["last.ckpt"]
    on_first(lambda: torch.save({"mine": 1}, "mine.ckpt"))
    with pytest.raises(RuntimeError, match="is not a checkpoint"):
        trainer.save_checkpoint("mine.ckpt")


@on_two_ranks
def test_lightning_takes_a_file_url_and_refuses_an_unknown_one():
    url = f"file://{Path.cwd()}"
    for steps in (1, 2):
        callback = ModelCheckpoint(f"{url}/run", save_last=True)
        assert fit(steps, callback, ckpt_path="last")[1] == steps - 1
        callback = ModelCheckpoint(save_last="link")
        assert (
            fit(steps, callback, ckpt_path="last", default_root_dir=f"{url}/root")[1] == steps - 1
        )
    with pytest.raises(RuntimeError, match="does not see memory://run"):
        fit(1, ModelCheckpoint("memory://run"))
    with pytest.raises(RuntimeError, match="nosuch://bucket/run"):
        new_fabric().save("nosuch://bucket/run", {"step": 1})
    assert names_in(".") == ["root", "run", "store"]


@on_two_ranks
def test_the_trainer_resumes_past_an_unfinished_checkpoint_and_rotates_that_out_first():
    as_under_torchrun()
    counting_trainer("out", max_steps=2).train()
    for step in (3, 9):
        copy_without("out/checkpoint-2", f"out/checkpoint-{step}", "trainer_state.json")
    put("out/checkpoint-3/trainer_state.json", '{"best_global_step": ')
    trainer = counting_trainer("out", max_steps=3, save_total_limit=2)
    with pytest.raises(ValueError, match="checkpoint-9' is not a complete checkpoint"):
        trainer.train("out/checkpoint-9")
    assert trainer.train(True).global_step == 3
    assert names_in("out") == ["checkpoint-2", "checkpoint-3"]
    assert names_in("out/checkpoint-3") == names_in("out/checkpoint-2")
    counting_trainer("out", max_steps=5).train(True)


@on_two_ranks
def test_the_trainer_never_resumes_with_the_optimizer_of_an_earlier_save():
    as_under_torchrun()
    counting_trainer("out", max_steps=2).train()
    counting_trainer("out", max_steps=1, save_only_model=True).train()
    counting_trainer("plain", hf.Trainer, max_steps=1, save_only_model=True).train()
    assert names_in("out/checkpoint-1") == names_in("plain/checkpoint-1")

    # The momentum of step 1 is now stale in checkpoint-2, and would fail the check of step 4.
    on_first(lambda: shutil.rmtree("out/checkpoint-2"))
    counting_trainer("first", max_steps=1).train()
    copy_without("first/checkpoint-1", "out/checkpoint-2")
    counting_trainer("out", hf.Trainer, max_steps=2).train()
    barrier()
    counting_trainer("out", max_steps=4).train(True)


def test_only_an_older_plain_optimizer_yields_to_one_of_format_version_1(tmp_path):
    data = Path(__file__).parents[2] / "data/version-1"
    shutil.copytree(min(data.rglob(MANIFEST)).parent, tmp_path / "shardine")
    (plain := tmp_path / "optimizer.pt").touch()
    os.utime(plain, (2**32, 2**32))
    with pytest.raises(ValueError, match="remove optimizer.pt"):
        is_superseded(tmp_path, plain.name)
    os.utime(plain, (10**9, 10**9))
    assert not is_superseded(tmp_path, plain.name)


@on_two_ranks
def test_the_trainers_limit_spares_the_users_folders_and_one_that_a_job_writes_into():
    as_under_torchrun()
    trainer = counting_trainer("out", max_steps=2)
    trainer.train()
    trainer.save_model("out/checkpoint-999")
    spared = ["checkpoint-0", "checkpoint-7-best", "checkpoint-999"]
    for name in spared[:2]:
        put(f"out/{name}/mine.txt")
    with replacing(_C.Group(), "out/checkpoint-1"):
        barrier()
        counting_trainer("out", max_steps=3, save_total_limit=1).train(True)
        assert names_in("out") == sorted([*spared, "checkpoint-1", "checkpoint-3"])
    barrier()
    put(f"out/checkpoint-1/.shardine-partial-{'0' * 28}/started")  # of a write long dead
    on_first(lambda: [os.utime(x, (0, 0)) for x in Path("out/checkpoint-1").rglob("*")])
    counting_trainer("out", max_steps=4, save_total_limit=1).train(True)
    assert names_in("out") == sorted([*spared, "checkpoint-4"])


@on_two_ranks
def test_a_subclass_and_a_callback_find_their_files_where_ddp_puts_them():
    class Adds(hf.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            if self.args.should_save:
                (beside := Path(output_dir).parent / "heads").mkdir(exist_ok=True)
                (beside / f"{Path(output_dir).name}.txt").touch()
                (latest := beside.with_name("latest")).unlink(missing_ok=True)
                latest.symlink_to(Path(output_dir).name)

        def _push_from_checkpoint(self, folder):
            assert not self.args.should_save or Path(folder, "trainer_state.json").is_file()
            pushed.append(folder)

    class Ours(Trainer, Adds):
        pass

    as_under_torchrun()
    results = []
    for cls in (Adds, Ours):
        pushed = []
        best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
        trainer = new_hf_trainer(cls, llama, "out", save_total_limit=1, **best)
        trainer.args.push_to_hub = True  # now, when it no longer makes a repository
        trainer.train()
        folder = trainer.state.best_model_checkpoint
        listings = names_in("out"), names_in("out/heads"), Path("out/latest").readlink()
        state = json.loads(Path(folder, "trainer_state.json").read_text())
        results.append((pushed, folder, state["best_model_checkpoint"], listings))
        on_first(lambda: shutil.rmtree("out"))
    assert results[1] == results[0]


@on_two_ranks
def test_a_save_of_weights_keeps_the_users_files_and_model_card():
    as_under_torchrun()
    put("out/README.md", "---\nlicense: mit\n---\nMy own words.")
    model = Accelerator().prepare(llama())
    model.save_pretrained("out", variant="fp16")
    model.save_pretrained("out")
    model.save_pretrained("out", max_shard_size="8KB")
    parts = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"].values()
    shardine.export(shardine.shard(lora()), "out")
    assert {name for name in names_in("out") if name.endswith(".safetensors")} == {
        "adapter_model.safetensors",
        "model.fp16.safetensors",
        *parts,
    }
    assert "My own words." in Path("out/README.md").read_text()
    assert peft.PeftConfig.from_pretrained("out").r == 3


@on_two_ranks
def test_a_failed_upload_keeps_what_save_pretrained_wrote():
    as_under_torchrun()
    model = Accelerator().prepare(llama())
    hub = mock.Mock()
    hub.create_repo.return_value.repo_id = "me/tuned"
    hub.create_commit.side_effect = ConnectionError("no network")
    with (
        mock.patch("transformers.modeling_utils.hf_api", return_value=hub),
        mock.patch("transformers.utils.hub.hf_api", return_value=hub),
        mock.patch("transformers.modeling_utils.create_and_tag_model_card"),
        pytest.raises((ConnectionError, RuntimeError), match="no network"),
    ):
        model.save_pretrained("tuned", push_to_hub=True)
    assert load_file("tuned/model.safetensors").keys() == model.state_dict().keys()
    if rank() == 0:
        assert hub.create_repo.call_args.args == ("tuned",)
        operations = hub.create_commit.call_args.kwargs["operations"]
        assert {Path("tuned", each.path_in_repo) for each in operations} == set(
            Path("tuned").iterdir()
        )


@on_two_ranks
def test_a_save_state_that_fails_on_one_rank_leaves_the_earlier_one():
    def fail(*_):
        if rank() == 1:
            raise OSError("the disk is full")

    as_under_torchrun()
    for project in ({}, {"automatic_checkpoint_naming": True, "total_limit": 1}):
        loop = CountingLoop(project_dir="project", **project)
        loop.train()
        folder = loop.accelerator.save_state("state")
        loop.train()
        with (
            loop.accelerator.register_save_state_pre_hook(fail),
            pytest.raises((OSError, RuntimeError), match="the disk is full"),
        ):
            loop.accelerator.save_state("state")
        loop.accelerator.load_state(folder)
        assert loop.step == 1
        loop.train()


@on_two_ranks
def test_automatic_naming_counts_and_removes_only_checkpoints():
    as_under_torchrun()
    loop = CountingLoop(project_dir="run", automatic_checkpoint_naming=True, total_limit=2)
    accelerator = loop.accelerator
    put("run/checkpoints/notes.txt")
    put("run/checkpoints/best-0/mine")
    accelerator.register_save_state_pre_hook(
        lambda _, __, folder: Path(folder, f"{Path(folder).name}.{rank()}").touch()
    )
    for _ in range(3):
        loop.train()
        folder = accelerator.save_state()
    assert folder == Path("run/checkpoints/checkpoint_2")
    assert {"checkpoint_2.0", "checkpoint_2.1"} < set(names_in(folder))
    for number in (3, 7):
        copy_without(folder, f"run/checkpoints/checkpoint_{number}", "shardine", "model*")
    loop.train()
    accelerator.load_state()
    assert loop.step == 3
    accelerator.save_state()
    assert names_in("run/checkpoints") == ["best-0", "checkpoint_2", "checkpoint_3", "notes.txt"]
    accelerator.project_configuration.iteration = 3
    with pytest.raises(ValueError, match="checkpoint_3' already exists"):
        accelerator.save_state()


@on_two_ranks
def test_automatic_naming_keeps_the_newest_after_a_restart_and_the_users_folder():
    as_under_torchrun()
    put("run/checkpoints/checkpoint_99/mine")
    for resumed_at in (0, 4, 8):
        loop = CountingLoop(project_dir="run", automatic_checkpoint_naming=True, total_limit=2)
        if resumed_at:
            loop.accelerator.load_state()
        assert loop.step == resumed_at
        for _ in range(4):
            loop.train()
            loop.accelerator.save_state()
    assert names_in("run/checkpoints") == ["checkpoint_10", "checkpoint_11", "checkpoint_99"]


@on_two_ranks
def test_load_state_refuses_a_folder_that_plain_accelerate_has_written_over():
    as_under_torchrun()
    loop, plain, model = CountingLoop(), accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
    plain.prepare(model, torch.optim.SGD(model.parameters()))
    loop.accelerator.save_state("state")
    plain.save_state("state")
    barrier()
    loop.train()
    with pytest.raises(ValueError, match="has written over 'state'"):
        loop.accelerator.load_state("state")
    loop.train()
    loop.accelerator.load_state(loop.accelerator.save_state("state"))


@on_two_ranks
def test_hugging_faces_writers_expand_home_and_file_urls_and_refuse_an_unknown_one():
    as_under_torchrun()
    os.environ["HOME"] = str(home := Path.cwd() / "home")
    trainer = new_hf_trainer(Trainer, llama, f"file://{home}/trainer", max_steps=2)
    trainer.train()
    new_hf_trainer(Trainer, llama, "~/trainer").train("~/trainer/checkpoint-2")
    accelerator, adapted = trainer.accelerator, shardine.shard(lora())
    writers = {
        "save_model": trainer.save_model,
        "save_pretrained": trainer.model.save_pretrained,
        "accelerate": lambda path: accelerator.save_model(trainer.model, path),
        "save_state": lambda path: (accelerator.save_state(path), accelerator.load_state(path)),
        "export": lambda path: shardine.export(adapted, path),
        "trainer": lambda path: new_hf_trainer(Trainer, llama, path).save_model(),
    }
    for name, write in writers.items():
        write(f"~/{name}/home")
        write(f"file://{home}/{name}/url/")
        assert names_in(home / name / "home") == names_in(home / name / "url") != []
        if name == "trainer" and torch.distributed.get_rank():
            continue  # its model is not sharded yet, so only rank 0 writes
        with pytest.raises((ValueError, RuntimeError), match="nosuch://bucket/run"):
            write("nosuch://bucket/run")
    assert names_in(".") == ["home", "store", "trainer_output"]  # for the logs of a remote run
