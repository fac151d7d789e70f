"""Seeded draws of the Trainer's options, callbacks and overrides, under DDP and under Shardine."""

import copy
import dataclasses
import json
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.utils._pytree import tree_map

import shardine
import shardine.transformers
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

OPTIONS = {
    "label_smoothing_factor": [0.1],
    "gradient_accumulation_steps": [2, 3],
    "max_grad_norm": [0.0, 0.05],
    "weight_decay": [0.1],
    "optim": ["adamw_torch", "sgd", "adagrad"],
    "lr_scheduler_type": ["cosine", "constant_with_warmup", "polynomial"],
    "warmup_steps": [1],
    "bf16": [True],
    "activation_checkpointing": [True],
    "neftune_noise_alpha": [5.0],
    "average_tokens_across_devices": [False],
    "include_num_input_tokens_seen": ["all"],
    "dataloader_drop_last": [True],
    "save_total_limit": [2],
    "save_only_model": [True],
    "load_best_model_at_end": [True],
    "eval_on_start": [True],
    "eval_accumulation_steps": [1],
    "restore_callback_states_from_checkpoint": [True],
    "ddp_broadcast_buffers": [False],
    "ddp_bucket_cap_mb": [1],
    "accelerator_config": [{"split_batches": True}, {"dispatch_batches": True}],
    "seed": [1, 2],
}
REFUSED_OPTIONS = {"optim": "adafactor", "auto_find_batch_size": True, "save_on_each_node": True}


def note(name, value):
    with Path(f"{name}-{dist.get_rank()}.txt").open("a") as file:
        file.write(f"{value}\n")


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


class SavesPretrained(hf.TrainerCallback):
    def on_save(self, _args, state, _control, model, **_):
        if hasattr(model, "save_pretrained"):
            folder = f"by callback/{state.global_step}"
            model.save_pretrained(folder, is_main_process=state.is_world_process_zero)


class ShrinksWeights(hf.TrainerCallback):
    @torch.no_grad()
    def on_step_end(self, *_, model, **__):
        for each in trained(model):
            each.mul_(0.99)


class HalvesGradients(hf.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        for each in trained(model)[::2]:
            if each.grad is not None:
                each.grad.mul_(0.5)


class LowersTheRate(hf.TrainerCallback):
    def on_step_begin(self, *_, optimizer, **__):
        optimizer.param_groups[0]["lr"] *= 0.5


class RecordsNorms(hf.TrainerCallback):
    def on_pre_optimizer_step(self, _args, state, _control, model, **_):
        last = [each for each in trained(model) if each.grad is not None][-1]
        norms = {"weight": last.norm().item(), "gradient": last.grad.norm().item()}
        Path(f"norms-{state.global_step}-{dist.get_rank()}.json").write_text(json.dumps(norms))


class Generates(hf.TrainerCallback):
    """The ranks sample, and stop at different lengths."""

    def on_evaluate(self, *_, model, **__):
        if getattr(model, "can_generate", bool)():
            rank = dist.get_rank()
            tokens = model.generate(
                input_ids=torch.tensor([[5 + rank, 7]]), do_sample=True, max_new_tokens=1 + rank
            )
            note("generated", tokens.tolist())


class StopsEarly(hf.TrainerCallback):
    def on_step_end(self, _args, state, control, **_):
        control.should_training_stop |= state.global_step == 3


class AsksForASave(hf.TrainerCallback):
    def on_step_end(self, _args, state, control, **_):
        control.should_save |= state.global_step == 3


class NotesEvents(hf.TrainerCallback):
    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)
        return lambda _, state, *__, **___: note("events", (name, state.global_step))


CALLBACKS = [
    SavesPretrained,
    ShrinksWeights,
    HalvesGradients,
    LowersTheRate,
    RecordsNorms,
    Generates,
    StopsEarly,
    AsksForASave,
    NotesEvents,
]


class AddsAPenalty(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        loss, outputs = super().compute_loss(model, inputs, True, **options)
        loss = loss + 0.1 * outputs["logits"].square().mean()
        return (loss, outputs) if return_outputs else loss


class SavesMore(hf.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        torch.save(self.model.state_dict(), Path(output_dir, f"more-{dist.get_rank()}.pt"))


class SavesDoubledWeights(hf.Trainer):
    def save_model(self, *args, **options):
        for each in trained(self.model):
            each.data = each.data * 2
        super().save_model(*args, **options)
        for each in trained(self.model):
            each.data = each.data / 2


class EditsWhatItLoads(hf.Trainer):
    def _load_from_checkpoint(self, *args):
        super()._load_from_checkpoint(*args)
        trained(self.model)[0].data[:1] = 0.25

    def _load_best_model(self):
        super()._load_best_model()
        trained(self.model)[0].data.copy_(torch.full(trained(self.model)[0].shape, 0.125))


class NotesItsOptimizer(hf.Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        note("optimizer", Path(output_dir).name)  # the folder is still hidden

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        note("optimizer", checkpoint)


class MakesItsOptimizer(hf.Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = self.optimizer or torch.optim.SGD(trained(self.model), 0.05, momentum=0.9)
        return self.optimizer


class ChoosesItsOptimizer(hf.Trainer):
    @staticmethod
    def get_optimizer_cls_and_kwargs(_args, _model=None):
        return torch.optim.RMSprop, {"lr": 0.003, "eps": 1e-2}


SUBCLASSES = [
    AddsAPenalty,
    SavesMore,
    SavesDoubledWeights,
    EditsWhatItLoads,
    NotesItsOptimizer,
    MakesItsOptimizer,
    ChoosesItsOptimizer,
]


class EvaluatesRank0sBuffers(hf.Trainer):
    """For the reference. Under DDP the Trainer scores each rank's own statistics."""

    def evaluation_loop(self, *args, **options):
        for buffer in self.model.buffers() if self.args.ddp_broadcast_buffers is not False else ():
            dist.broadcast(buffer, 0)
        return super().evaluation_loop(*args, **options)


@dataclasses.dataclass
class Draw:
    seed: int
    model: str
    strategy: str
    options: dict
    callbacks: list
    subclasses: list
    is_ours_first: bool
    uses_model_init: bool
    evaluates_first: bool
    resumes: bool
    refused: str | None


def drawn(seed):
    chance = random.Random(seed)

    def some(things, share):
        return [each for each in things if chance.random() < share]

    draw = Draw(
        seed=seed,
        model=chance.choice(list(MODELS)),
        strategy=chance.choice(["full", "full", "zero2", "zero1", "ddp"]),
        options={name: chance.choice(OPTIONS[name]) for name in some(OPTIONS, 0.2)},
        callbacks=some(CALLBACKS, 0.25),
        subclasses=some(SUBCLASSES, 0.2),
        is_ours_first=chance.random() < 0.5,
        uses_model_init=chance.random() < 0.15,
        evaluates_first=chance.random() < 0.3,
        resumes=chance.random() < 0.5,
        refused=chance.choice(list(REFUSED_OPTIONS)) if chance.random() < 0.03 else None,
    )
    if draw.refused:
        draw.options[draw.refused] = REFUSED_OPTIONS[draw.refused]
        draw.subclasses = []
    return _within_reach_of_ddp(draw)


def _within_reach_of_ddp(draw):
    """Takes out what transformers or peft cannot do under DDP either."""
    options = draw.options
    if draw.model in {"plain", "batch norm", "vit", "prompt tuning", "prefix tuning", "p-tuning"}:
        options.pop("neftune_noise_alpha", None)
    if draw.model in {"plain", "batch norm", "prefix tuning"}:
        options.pop("activation_checkpointing", None)
    if draw.model in {"plain", "batch norm", "prompt tuning", "p-tuning", "t5"}:
        options.pop("label_smoothing_factor", None)
    if draw.model in {"vit", "adapter in place"}:  # it cannot load what it saved of these
        draw.resumes = options["load_best_model_at_end"] = False
    if options.get("bf16"):  # rounding could change a token
        draw.callbacks = [each for each in draw.callbacks if each is not Generates]
    if draw.resumes:
        options.pop("save_total_limit", None)
    return draw


def new_trainer(draw, is_ours, folder):
    build, kind = MODELS[draw.model]
    own = shardine.transformers.Trainer if is_ours else EvaluatesRank0sBuffers
    bases = (own, *draw.subclasses) if draw.is_ours_first else (*draw.subclasses, own)
    cls = type("Drawn", bases, {})
    settings = {
        "use_cpu": True,
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-2,  # Adam magnifies the rounding of a gradient that is near zero
        "logging_steps": 1,
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "disable_tqdm": True,
        "report_to": [],
    }
    if draw.options.get("optim") == "adagrad":  # and so does Adagrad
        settings["optim_args"] = "eps=0.01"
    arguments = hf.TrainingArguments(folder, **settings | copy.deepcopy(draw.options))
    torch.manual_seed(draw.seed)
    data = samples(kind, 19)
    return cls(
        **{"model_init": lambda: build()} if draw.uses_model_init else {"model": build()},
        **{"strategy": draw.strategy} if is_ours else {},
        args=arguments,
        train_dataset=data,
        eval_dataset=data[:5],
        callbacks=[each() for each in draw.callbacks],
    )


def run(draw, is_ours):
    results = {}
    for folder in ["first", "resumed"] if draw.resumes else ["first"]:
        trainer = new_trainer(draw, is_ours, folder)
        if draw.evaluates_first:
            results[f"{folder} score"] = trainer.evaluate()
            # Or the Trainer would take the model for prepared, and train it without DDP.
            vars(trainer.model).pop("_is_accelerate_prepared" * (not is_ours), None)
        trainer.train("first/checkpoint-2" if folder == "resumed" else None)
        trainer.save_model(f"{folder} model")
        results[folder] = {
            "weights": weights(trainer.model),
            "trained": [each.requires_grad for each in trainer.model.parameters()],
            "log": trainer.state.log_history,
            # A tiny T5 magnifies the rounding of its weights some hundred times.
            "predictions": tree_map(
                lambda each: each / (100 if draw.model == "t5" else 1),
                trainer.predict(trainer.eval_dataset).predictions,
            ),
        }
        dist.barrier()
    return trainer, results


def assert_same_checkpoints(ours, theirs, ddp, tolerance):
    """Ours hold the optimizer and the scheduler in Shardine's format."""
    folders = [path.parent.relative_to(theirs) for path in theirs.rglob("optimizer.pt")]
    assert set(folders) == {path.parent.relative_to(ours) for path in ours.rglob("shardine")}
    for folder in folders:
        state = {"optimizer": ddp.optimizer.optimizer, "scheduler": ddp.lr_scheduler}
        shardine.load(ours / folder / "shardine", state, random_state=False, alone=True)
        for name, thing in state.items():
            actual, expected = thing.state_dict(), torch.load(theirs / folder / f"{name}.pt")
            assert_alike(actual, expected, tolerance, f"{folder}/{name}")


def check(draw):
    ours, theirs = Path(f"{draw.seed}/ours"), Path(f"{draw.seed}/ddp")
    if draw.refused:
        with fresh_run(ours), pytest.raises(ValueError, match=draw.refused):
            run(draw, is_ours=True)
        return
    with fresh_run(theirs):
        ddp, expected = run(draw, is_ours=False)
    with fresh_run(ours):
        _, actual = run(draw, is_ours=True)
    tolerance = 2e-2 if draw.options.get("bf16") else 2e-5
    assert_alike(actual, expected, tolerance)
    left_out = ("shardine", "optimizer.pt", "scheduler.pt", "training_args.bin")
    assert_alike(files_in(ours, left_out), files_in(theirs, left_out), tolerance, "the files")
    assert_same_checkpoints(ours, theirs, ddp, tolerance)


@pytest.mark.parametrize("seeds", batches_of_seeds(6), ids=str)
@on_ranks(2, transports=("shared",))
def test_a_draw_matches_ddp_or_is_refused_by_name(seeds):
    check_each(map(drawn, seeds), check)
