"""Fine-tunes distilgpt2 on 2 ranks through Lightning, Hugging Face's Trainer and Accelerate, each
beside its own DDP. It downloads the model."""

import argparse
import functools
import logging
import multiprocessing
import time
import warnings
from collections.abc import Callable
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers as hf
from huggingface_hub import snapshot_download
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader

import results
import shardine.accelerate
import shardine.lightning
import shardine.transformers
from host import MEMORY_STEPS, run_ranks, run_watched
from turns import ratio, ratio_spread, spread

NAME = "distilbert/distilgpt2"
STEPS, CONTEXT = 8, 128
Note = Callable[[float], None]


def new_model() -> Any:
    torch.manual_seed(0)
    return hf.GPT2LMHeadModel.from_pretrained(NAME, local_files_only=True).train()


def with_lightning(is_ours: bool, rows: Tensor, note: Note) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = new_model()

        def training_step(self, batch: Tensor) -> Tensor:
            return self.model(input_ids=batch, labels=batch).loss

        def on_train_batch_end(self, outputs: Any, *_: object) -> None:
            note(outputs["loss"].item())

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)

    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="shardine" if is_ours else DDPStrategy(gradient_as_bucket_view=True),
        plugins=[TorchElasticEnvironment()],
        max_steps=len(rows) // 2,
        gradient_clip_val=1.0,
        barebones=True,
    ).fit(Module(), DataLoader(rows))


def with_trainer(is_ours: bool, rows: Tensor, note: Note) -> None:
    class Noting(hf.TrainerCallback):
        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            if "loss" in logs:
                note(logs["loss"])

    arguments = hf.TrainingArguments(
        "out",
        use_cpu=True,
        max_steps=len(rows) // 2,
        per_device_train_batch_size=1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
    )
    samples = [{"input_ids": row, "labels": row} for row in rows]
    cls = shardine.transformers.Trainer if is_ours else hf.Trainer
    trainer = cls(new_model(), arguments, train_dataset=samples, callbacks=[Noting()])
    trainer.remove_callback(hf.PrinterCallback)
    if not is_ours:
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    trainer.train()


def with_accelerate(is_ours: bool, rows: Tensor, note: Note) -> None:
    handler = accelerate.DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    cls = shardine.accelerate.Accelerator if is_ours else accelerate.Accelerator
    accelerator = cls(cpu=True, kwargs_handlers=[handler])
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows))
    for batch in loader:
        loss = model(input_ids=batch, labels=batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        note(loss.item())


def timed(train: Callable[..., None], is_ours: bool, rows: Tensor, turns: Any = None) -> Any:
    """The losses, and the seconds of each step but the first.

    With `turns`, each rank hands its core to the same rank of the other job after every step.
    """
    losses: list[float] = []
    seconds: list[float] = []
    started: list[float] = []

    def note(loss: float) -> None:
        seconds.extend(time.perf_counter() - each for each in started)
        losses.append(loss)
        dist.barrier()
        if turns:
            if is_ours or len(losses) > 1:
                turns[not is_ours][dist.get_rank()].release()
            if len(losses) < len(rows) // 2:
                turns[is_ours][dist.get_rank()].acquire()
        dist.barrier()
        started[:] = [time.perf_counter()]

    train(is_ours, rows, note)
    return losses, seconds


def side_by_side(train: Callable[..., None], rows: Tensor) -> list[Any]:
    """Speeds drift on shared machines, so the two jobs live at once and take turns."""
    context = multiprocessing.get_context("fork")
    turns = [[context.Semaphore(0) for _ in range(2)] for _ in range(2)]
    queues = [context.SimpleQueue() for _ in range(2)]

    def run(is_ours: bool) -> None:
        queues[is_ours].put(run_ranks(functools.partial(timed, train, is_ours, rows, turns)))

    jobs = [context.Process(target=run, args=(is_ours,)) for is_ours in (False, True)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    if any(job.exitcode for job in jobs):
        raise RuntimeError("a job failed")
    return [queue.get() for queue in queues]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    snapshot_download(NAME, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    tokens = hf.AutoTokenizer.from_pretrained(NAME)(topics["specialnames"], return_tensors="pt")
    rows = tokens.input_ids[0].unfold(0, CONTEXT, CONTEXT)[: 2 * MEMORY_STEPS]
    print(f"{'':12}{'DDP: ms':>8}{'MB':>6}{'Shardine: ms':>14}{'MB':>6}  speed-up  gap in loss")
    figures = {}
    for train in (with_lightning, with_trainer, with_accelerate):
        (losses, theirs), (our_losses, ours) = side_by_side(train, rows[: 2 * STEPS])
        peaks = [
            run_watched(functools.partial(timed, train, is_ours, rows))[1]
            for is_ours in (False, True)
        ]
        gap = max(abs(a - b) for a, b in zip(losses, our_losses, strict=True))
        name = train.__name__.removeprefix("with_")
        figures[name] = {
            "ddp_ms": spread([1000 * each for each in theirs]),
            "ms": spread([1000 * each for each in ours]),
            "speedup": ratio_spread(theirs, ours),
            "ddp_mb": peaks[0],
            "mb": peaks[1],
            "gap_in_loss": gap,
        }
        print(
            f"{name:12}{median(theirs) * 1000:8.0f}{peaks[0]:6.0f}"
            f"{median(ours) * 1000:14.0f}{peaks[1]:6.0f}{ratio(theirs, ours):10.2f}{gap:13.1e}",
            flush=True,
        )
    results.write("integrations", figures)


if __name__ == "__main__":
    main()
