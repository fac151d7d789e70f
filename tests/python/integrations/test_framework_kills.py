"""Ranks that are killed inside a framework's save. SHARDINE_TEST_KILLS=200 makes the long run.

Each job resumes as the framework does by itself, and saves until one of its ranks is killed.
"""

import contextlib
import os
import random
import re
import signal
import time
import traceback
from pathlib import Path

import peft
import pytest
import transformers as hf
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from transformers.trainer_utils import get_last_checkpoint

import shardine
from checkpoints import barrier, rank
from file_system import KINDS, faulty
from hugging_face import as_under_torchrun, llama
from hugging_face_trainer import new_trainer as new_hf_trainer
from lightning_ranks import new_fabric, new_trainer
from ranks import run_ranks
from reference import local
from shardine.transformers import Trainer
from versions import (
    ROWS,
    Counter,
    CountingLoop,
    LightningCounter,
    assert_at,
    counting_trainer,
    optimizer_and_scheduler,
)

KILLS = int(os.environ.get("SHARDINE_TEST_KILLS", "2"))
FOREVER = 10**6


class LastJobIsDoneError(Exception):
    pass


class Job:
    """Its third save or a later one is the victim's last: a timer runs only inside those."""

    def __init__(self, root, kind, victim, moment):
        self.root, self.folder, self.renames = root, root / "run", kind != "bucket"
        self.victim, self.moment, self.saves = victim, moment, 0
        marks = [int(path.name.split("-")[1]) for path in root.glob("finished-*")]
        self.finished = max(marks, default=0)

    def resumed_at(self, version):
        assert version in (self.finished, self.finished + 1), (version, self.finished)
        barrier()

    @contextlib.contextmanager
    def saving(self, version):
        is_armed = self.saves >= 2 and rank() == self.victim
        start = time.monotonic()
        if is_armed:  # the kernel ends the process, with no handler and no need for the GIL
            signal.setitimer(signal.ITIMER_REAL, max(self.moment, 1e-6))
        yield
        if is_armed:
            self.moment, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        self.saves += 1
        if self.saves == 2:
            self.moment *= time.monotonic() - start
        if rank() == 0:
            (self.root / f"finished-{version}").touch()
        if self.saves == 1 and rank() == 0:
            leftovers = [*self.folder.rglob(".*"), *self.folder.rglob("*.shardine-*")]
            assert not [*leftovers, *self.root.glob(".*")]
        if self.saves == 1:
            barrier()
        if self.saves == 2 and self.victim is None:
            raise LastJobIsDoneError


def lightning_trainer(job, save_last):
    class Timed(ModelCheckpoint):
        def on_train_start(self, trainer, module):
            job.resumed_at(trainer.global_step)
            super().on_train_start(trainer, module)

        def on_train_epoch_end(self, trainer, module):
            with job.saving(trainer.global_step):
                super().on_train_epoch_end(trainer, module)

    best = {"monitor": "score", "mode": "max", "save_top_k": 2} if save_last is True else {}
    callback = Timed(job.folder, save_last=save_last, **best)
    trainer = new_trainer(callbacks=[callback], enable_checkpointing=True, max_epochs=FOREVER)
    trainer.fit(LightningCounter(), DataLoader(ROWS[:2]), ckpt_path="last")


def fabric(job):
    fabric, model = new_fabric(), Counter()
    optimizer, scheduler = optimizer_and_scheduler(model)
    model, optimizer = fabric.setup(model, optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    if job.finished:
        fabric.load(job.folder / "last.ckpt", state)
    job.resumed_at(state["step"])
    while True:
        fabric.backward(model()["loss"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        state["step"] += 1
        assert_at(state["step"], model, scheduler)
        with job.saving(state["step"]):
            fabric.save(job.folder / "last.ckpt", state)


def hugging_face_checkpoints(job):
    class Timed(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            if not job.saves:
                job.resumed_at(self.state.global_step - 1)
            with job.saving(self.state.global_step):
                super()._save_checkpoint(*args, **kwargs)

    sizes = [len(list(each.rglob("*"))) for each in job.folder.glob("checkpoint-*")]
    assert len(sizes) - sizes.count(0) <= 2
    assert len(set(sizes)) <= 1 or not job.renames, "one is not complete"
    finds_its_own = job.finished and job.renames and job.moment < 0.5
    trainer = counting_trainer(job.folder, Timed, max_steps=FOREVER, save_total_limit=1)
    trainer.train(get_last_checkpoint(job.folder) if finds_its_own else bool(job.finished))


def save_state(job, is_automatic):
    naming = {"automatic_checkpoint_naming": is_automatic, "total_limit": 1}
    loop = CountingLoop(project_dir=str(job.folder), **naming)
    folder = None if is_automatic else job.folder
    if job.finished:
        loop.accelerator.load_state(folder)
        loop.accelerator.project_configuration.iteration = loop.step
    assert all(re.fullmatch(r"checkpoint_\d+", x.name) for x in job.folder.glob("checkpoints/*"))
    job.resumed_at(loop.step)
    while True:
        loop.train()
        with job.saving(loop.step):
            loop.accelerator.save_state(folder)


def fill(model, version):
    for each in model.parameters():
        local(each).detach().fill_(version)


def save_model(job):
    """In turn one file and several, of which `from_pretrained` would prefer a stale single one."""
    version = 0
    if job.finished:
        opened = hf.AutoModelForCausalLM.from_pretrained(job.folder)
        version = opened.config.version
        assert all((each == version).all() for each in opened.parameters())
    job.resumed_at(version)
    trainer = new_hf_trainer(Trainer, llama, job.folder)
    model = trainer.accelerator.prepare_model(trainer.model)
    saves = [
        trainer.save_model,
        lambda: model.save_pretrained(job.folder, max_shard_size="8KB"),
        lambda: trainer.accelerator.save_model(model, job.folder, "6KB"),
    ]
    while True:
        model.config.version = version = version + 1
        fill(model, version)
        with job.saving(version):
            saves[version % 3]()


def export_adapters(job):
    version = 0
    if job.finished:
        opened = peft.PeftModel.from_pretrained(llama(), job.folder)
        opened.load_adapter(job.folder / "other", "other")
        (version,) = {each.lora_alpha for each in opened.peft_config.values()}
        assert all((x == version).all() for name, x in opened.named_parameters() if "lora" in name)
    job.resumed_at(version)
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj"]))
    shardine.shard(model)
    while True:
        version += 1
        fill(model, version)
        for config in model.peft_config.values():
            config.lora_alpha = version
        with job.saving(version):
            shardine.export(model, job.folder)


WRITERS = {
    "lightning-last": lambda job: lightning_trainer(job, True),
    "lightning-link": lambda job: lightning_trainer(job, "link"),
    "fabric": fabric,
    "trainer-checkpoints": hugging_face_checkpoints,
    "save-model": save_model,
    "save-state": lambda job: save_state(job, False),
    "save-state-automatic": lambda job: save_state(job, True),
    "peft-export": export_adapters,
}


def run_job(writer, root, kind, victim, moment):
    as_under_torchrun()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    job = Job(root, kind, victim, moment)
    try:
        with faulty(job.folder, **KINDS[kind]):
            WRITERS[writer](job)
    except LastJobIsDoneError:
        pass
    except Exception:
        if rank() == victim or job.saves < 2:  # the other one has lost the victim
            Path(root, f"failure-{rank()}").write_text(traceback.format_exc())


@pytest.mark.parametrize(
    ("writer", "kind"),
    [
        *((writer, "local") for writer in WRITERS),
        ("lightning-link", "bucket"),
        ("trainer-checkpoints", "bucket"),
        ("save-state-automatic", "bucket"),
        ("save-state", "no-links"),
    ],
)
def test_a_kill_inside_a_save_leaves_one_complete_version_and_the_next_save_clears_up(
    writer, kind, tmp_path
):
    generator = random.Random(writer)
    for kill in range(KILLS + 1):
        # Rank 0 writes the most, and commits.
        victim = None if kill == KILLS else generator.choice([0, 0, 0, 1])
        arguments = {"root": tmp_path, "kind": kind, "victim": victim, "moment": generator.random()}
        run_ranks(run_job, {"writer": writer, **arguments}, 2, victim=victim)
        failures = [path.read_text() for path in tmp_path.glob("failure-*")]
        assert not failures, f"after {kill} kills: " + "\n".join(failures)
    assert len(list(tmp_path.glob("finished-*"))) >= 2 * (KILLS + 1)
