"""Seeded draws of Accelerate's options, hooks and calls, under DDP and under Shardine."""

import contextlib
import dataclasses
import random
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import utils
from torch.utils.data import DataLoader

import shardine
import shardine.accelerate
from hugging_face import check_each
from hugging_face_draws import (
    MODELS,
    assert_alike,
    batches_of_seeds,
    files_in,
    fresh_run,
    samples,
    weights,
)
from ranks import on_ranks
from reference import full_of

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.1),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-2),
    "ours": lambda parameters: shardine.optim.AdamW(parameters, 0.01, eps=1e-2),
}
CHOICES = {
    "model": list(MODELS),
    "strategy": ["full", "full", "zero2", "zero1", "ddp"],
    "optimizer": ["sgd", "sgd", "adamw", "ours"],
    "accumulation": [1, 2, 3],
    "sync": ["accumulate", "accumulate", "each batch", "no_sync", "triggered"],
    "precision": ["no", "no", "no", "bf16"],
    "clip": [None, "norm", "max norm", "value"],
    "prepare": ["together", "optimizer first", "model first"],
    "hooks": [None, None, "notes", "own files", "edits", "load only"],
    "export": ["save_model", "in parts", "pickled", "gathered", "own method", "own state", "save"],
}
SWITCHES = [
    "splits_batches",
    "names_checkpoints",
    "averages",
    "resumes",
    "has_subclass",
    "keeps_own_buffers",
]
Draw = dataclasses.make_dataclass("Draw", ["seed", *CHOICES, *SWITCHES, "refused"])


def drawn(seed):
    chance = random.Random(seed)
    return Draw(
        seed,
        *(chance.choice(each) for each in CHOICES.values()),
        *(chance.random() < 0.4 for _ in SWITCHES),
        chance.choice(["comm_hook", "Adafactor"]) if chance.random() < 0.04 else None,
    )


class Average:
    """Of the trained weights. It is registered for checkpointing."""

    def __init__(self, model):
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        self.values = [each.detach().clone() for each in self.parameters]

    def update(self):
        for value, parameter in zip(self.values, self.parameters, strict=True):
            value.lerp_(parameter.detach(), 0.5)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def add_hooks(accelerator, kind):
    def trained(model):
        named = accelerator.unwrap_model(model).named_parameters()
        return {name: each for name, each in named if each.requires_grad}

    def notes(models, states, folder):
        sums = [sum(each.sum() for each in states[0].values()), len(models)]
        torch.save(sums, Path(folder, f"sums-{dist.get_rank()}.pt"))

    def save_own(models, states, folder):
        if accelerator.is_main_process:
            torch.save(trained(models[0]), Path(folder, "own.pt"))
            states.pop()

    def load_own(models, folder):
        state = torch.load(Path(folder, "own.pt"))
        accelerator.unwrap_model(models.pop()).load_state_dict(state, strict=False)

    def edits(_models, states, _folder):
        del states[0][next(iter(states[0]))]

    def halves(models, _folder):
        for each in trained(models.pop()).values():
            each.data = each.data / 2

    save, load = {
        None: (None, None),
        "notes": (notes, None),
        "own files": (save_own, load_own),
        "edits": (edits, None),
        "load only": (None, halves),
    }[kind]
    if save:
        accelerator.register_save_state_pre_hook(save)
    if load:
        accelerator.register_load_state_pre_hook(load)


def new_accelerator(draw, is_ours, folder):
    base = shardine.accelerate.Accelerator if is_ours else accelerate.Accelerator

    class Subclass(base):
        def backward(self, loss):
            super().backward(loss * 2)

        def get_state_dict(self, model, unwrap=True):
            state = super().get_state_dict(model, unwrap)
            return state | {"mark": torch.ones(1)} if unwrap and state else state

    hook = utils.DDPCommunicationHookType.BF16 if draw.refused == "comm_hook" else "no"
    accelerator = (Subclass if draw.has_subclass else base)(
        **{"strategy": draw.strategy} if is_ours else {},
        cpu=True,
        mixed_precision=draw.precision,
        gradient_accumulation_plugin=utils.GradientAccumulationPlugin(
            draw.accumulation if draw.sync in {"accumulate", "each batch"} else 1,
            sync_each_batch=draw.sync == "each batch",
        ),
        dataloader_config=utils.DataLoaderConfiguration(split_batches=draw.splits_batches),
        project_config=utils.ProjectConfiguration(
            folder, automatic_checkpoint_naming=draw.names_checkpoints, total_limit=1
        ),
        kwargs_handlers=[
            utils.DistributedDataParallelKwargs(
                find_unused_parameters=draw.sync != "triggered",
                broadcast_buffers=not draw.keeps_own_buffers,
                comm_hook=utils.DDPCommunicationHookType(hook),
            )
        ],
    )
    add_hooks(accelerator, draw.hooks)
    return accelerator


def prepared(draw, accelerator):
    build, kind = MODELS[draw.model]
    torch.manual_seed(draw.seed)
    model = build()
    if draw.prepare == "model first":
        model = accelerator.prepare(model)
    make = hf.Adafactor if draw.refused == "Adafactor" else OPTIMIZERS[draw.optimizer]
    optimizer = make(p for p in model.parameters() if p.requires_grad)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    if draw.prepare == "optimizer first":
        optimizer = accelerator.prepare(optimizer)
    loader = DataLoader(samples(kind, 11), batch_size=2, shuffle=True)
    if draw.prepare == "together":
        return accelerator.prepare(optimizer, model, loader, scheduler)
    if draw.prepare == "optimizer first":
        model = accelerator.prepare(model)
    else:
        optimizer = accelerator.prepare(optimizer)
    return optimizer, model, *accelerator.prepare(loader, scheduler)


def backward(draw, accelerator, model, batch):
    """Two halves of a batch, where the loop turns gradient sync off by hand."""
    if draw.sync in {"no_sync", "triggered"}:
        with accelerator.no_sync(model):
            accelerator.backward(model(**batch)["loss"] / 2)
    with contextlib.ExitStack() as stack:
        if draw.sync == "triggered":
            stack.enter_context(accelerator.no_sync(model))
        loss = model(**batch)["loss"]
        if draw.sync == "triggered":
            stack.enter_context(accelerator.trigger_sync_in_backward(model))
        accelerator.backward(loss)
    return loss.detach()


def train_epoch(draw, accelerator, things, average):
    optimizer, model, loader, scheduler = things
    log = []
    for batch in loader:
        with accelerator.accumulate(model):
            log.append(accelerator.gather(backward(draw, accelerator, model, batch)))
            if accelerator.sync_gradients and draw.clip == "value":
                accelerator.clip_grad_value_(model.parameters(), 0.01)
            elif accelerator.sync_gradients and draw.clip:
                order = 2 if draw.clip == "norm" else float("inf")
                log.append(accelerator.clip_grad_norm_(model.parameters(), 0.05, order))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        average.update()
    return log


def export(draw, accelerator, model, folder):
    inner = accelerator.unwrap_model(model)
    is_main = accelerator.is_main_process
    if draw.export == "in parts":
        accelerator.save_model(model, folder, max_shard_size="5KB")
    elif draw.export == "pickled":
        accelerator.save_model(model, folder, safe_serialization=False)
    elif draw.export == "save":
        accelerator.save(accelerator.get_state_dict(model), f"{folder}.pt")
    elif draw.export == "save_model" or not hasattr(inner, "save_pretrained"):
        accelerator.save_model(model, folder)
    elif draw.export == "gathered":
        state = accelerator.get_state_dict(model)
        inner.save_pretrained(f"{folder} {dist.get_rank()}", state_dict=state)
    elif draw.export == "own state":
        inner.save_pretrained(folder, is_main_process=is_main, state_dict=inner.state_dict())
    else:
        inner.save_pretrained(f"{folder} {dist.get_rank()}", variant="fine", max_shard_size="9KB")


def run(draw, is_ours):
    results, saved = {}, None
    for folder in ["first", "resumed"] if draw.resumes else ["first"]:
        accelerator = new_accelerator(draw, is_ours, folder)
        things = _, model, _, _ = prepared(draw, accelerator)
        average = Average(model)
        if draw.averages:
            accelerator.register_for_checkpointing(average)
        log = []
        if saved:
            # DDP's own file lacks the later names of a tied weight.
            accelerator.load_state(saved, strict=draw.hooks == "load only")
        else:
            log = train_epoch(draw, accelerator, things, average)
            saved = accelerator.save_state("first/state")
        log += train_epoch(draw, accelerator, things, average)
        export(draw, accelerator, model, f"{folder} model")
        results[folder] = {
            "weights": weights(accelerator.unwrap_model(model)),
            "log": log,
            "average": [full_of(each) for each in average.values],
        }
        dist.barrier()
    return things, saved, results


def assert_same_files(draw, ours, theirs, saved, ddp, tolerance):
    actual, expected = files_in(ours, ["shardine"]), files_in(theirs)
    optimizer, model, *_ = ddp
    state = {"optimizer": optimizer.optimizer}
    if draw.hooks in {None, "load only"}:
        state["model"] = model.module
    shardine.load(ours / saved / "shardine", state, random_state=False, alone=True)
    actual[f"{saved}/optimizer.bin"] = optimizer.state_dict()
    if draw.averages:  # the resumed run shows its values
        del expected[f"{saved}/custom_checkpoint_0.pkl"]
    if (name := f"{saved}/model.safetensors") in expected:
        expected[name] = {key.removeprefix("module."): x for key, x in expected[name].items()}
        if "model" in state:
            actual[name] = {key: model.module.state_dict()[key] for key in expected[name]}
    if draw.export in {"save_model", "in parts", "pickled"}:  # ours adds what from_pretrained needs
        actual = {name: each for name, each in actual.items() if name in expected}
    assert_alike(actual, expected, tolerance, "the files")


def check(draw):
    ours, theirs = Path(f"{draw.seed}/ours"), Path(f"{draw.seed}/ddp")
    if draw.refused:
        with fresh_run(ours), pytest.raises(ValueError, match=draw.refused):
            run(draw, is_ours=True)
        return
    with fresh_run(theirs):
        ddp, saved, expected = run(draw, is_ours=False)
    with fresh_run(ours):
        *_, actual = run(draw, is_ours=True)
    tolerance = 2e-2 if draw.precision == "bf16" else 2e-5
    assert_alike(actual, expected, tolerance)
    assert_same_files(draw, ours, theirs, saved, ddp, tolerance)


@pytest.mark.parametrize("seeds", batches_of_seeds(8), ids=str)
@on_ranks(2, transports=("shared",))
def test_a_draw_matches_ddp_or_is_refused_by_name(seeds):
    check_each(map(drawn, seeds), check)
