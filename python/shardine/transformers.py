"""Hugging Face's Trainers, sharded."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

from shardine import _checkpoint, _integration, optim
from shardine._checkpoint import hugging_face
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD
from shardine.accelerate import _SUBFOLDER, Accelerator

try:
    import transformers
    from transformers.dynamic_module_utils import custom_object_save
    from transformers.integrations import DVCLiveCallback, WandbCallback
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "[shardine.transformers] this needs transformers: pip install 'shardine[huggingface]'."
    ) from error

__all__ = ["Seq2SeqTrainer", "Trainer"]


def _check_arguments(args: Any) -> None:
    for name, remedy in (
        ("fsdp", "Shardine does the sharding"),
        ("deepspeed", "Shardine does the sharding"),
        ("auto_find_batch_size", "ranks would retry alone; set the batch size"),
        ("enable_jit_checkpoint", "each rank would save at its own moment; set save_steps"),
        ("save_on_each_node", "all ranks must share the output folder"),
    ):
        if getattr(args, name, None):
            raise ValueError(f"[shardine.transformers] leave {name} out: {remedy}.")
    if args.n_gpu > 1:
        raise ValueError(
            "[shardine.transformers] one process sees several GPUs, and would use DataParallel. "
            "Launch one for each with torchrun."
        )


def _check_callback(callback: Any) -> None:
    """When training ends, these two save through a plain Trainer that only rank 0 makes."""
    if (isinstance(callback, WandbCallback) and callback._log_model.is_enabled) or (
        isinstance(callback, DVCLiveCallback) and callback._log_model is True
    ):
        raise ValueError(
            f"[shardine.transformers] {type(callback).__name__} would save the model on one rank, "
            "which has only a shard. Turn its logging of models off, and upload what save_model "
            "writes."
        )


def _save_code(model: Any, folder: Path) -> None:
    """Of a model that has its own. This enters its classes in the configuration."""
    if not hugging_face.is_pretrained(model):
        return
    # The sharded class has another name.
    unsharded = object.__new__(getattr(model, "_unsharded_class", type(model)))
    for each in (unsharded, model.config):
        if each._auto_class is not None:
            folder.mkdir(parents=True, exist_ok=True)
            custom_object_save(each, folder, config=model.config)


def _load_weights(model: Any, folder: str) -> None:
    """Those that `save_model` wrote."""
    if not hugging_face.is_peft(model):
        _checkpoint.load_pretrained(model, folder)
        return
    rename = hugging_face.adapter_names(model)
    path = Path(folder, "adapter_model.safetensors")
    missing, unexpected = _checkpoint.load_pretrained(
        model, path, strict=False, rename=lambda key: rename.get(key, key)
    )
    if wrong := [*unexpected, *set(missing) & set(rename.values())]:
        raise RuntimeError(f"[shardine.load] {path} is of another adapter: see '{wrong[0]}'.")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """It adds the options of `shardine.accelerate.Accelerator`.

    To shard a subclass of Hugging Face's, put this first: `class Mine(Trainer, SFTTrainer)`.
    """

    def __init__(
        self,
        *args: Any,
        strategy: str = "full",
        shards: int | None = None,
        reshard_after_forward: bool | int | None = None,
        mp_policy: MixedPrecisionPolicy = NO_MIXED_PRECISION,
        offload_policy: OffloadPolicy = NO_OFFLOAD,
        **kwargs: Any,
    ) -> None:
        self._sharding = _integration.Sharding(
            strategy, shards, reshard_after_forward, mp_policy, offload_policy
        )
        super().__init__(*args, **kwargs)
        for callback in self.callback_handler.callbacks if self.args.world_size > 1 else ():
            _check_callback(callback)

    def create_accelerator_and_postprocess(self) -> None:
        _check_arguments(self.args)
        super().create_accelerator_and_postprocess()
        # The Trainer has no way to be given another class.
        self.accelerator.__class__ = Accelerator
        self.accelerator._take_over(self._sharding)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        # Sharding moves each rank's part of the trained one, and no device need hold the whole.
        # While `model_init` makes the first, the Trainer has none yet.
        if getattr(self, "model", None) not in (None, model):
            super()._move_model_to_device(model, device)

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        cls, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        name = getattr(cls, "__name__", "")
        if cls is not getattr(torch.optim, name, None) or not hasattr(optim, name):
            raise ValueError(
                f"[shardine.transformers] optim='{getattr(args.optim, 'value', args.optim)}' "
                "cannot step shards. Use adamw_torch, sgd, adagrad or rmsprop, or pass your own "
                "optimizer."
            )
        return getattr(optim, name), options

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        if self.args.should_save:
            _save_code(self.model, folder)
        _checkpoint.export(self.model, folder)
        if self.args.should_save:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, folder / "training_args.bin")
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        model = self.model if model is None else model
        self.accelerator._shard(model)
        _load_weights(model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        _load_weights(self.model, self.state.best_model_checkpoint)

    def _optimizer_state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.optimizer, "scheduler": self.lr_scheduler}

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        _checkpoint.save(Path(output_dir, _SUBFOLDER), self._optimizer_state())

    def _load_optimizer_and_scheduler(self, checkpoint: str | os.PathLike[str] | None) -> None:
        if checkpoint is not None and Path(checkpoint, _SUBFOLDER).exists():
            _checkpoint.load(
                Path(checkpoint, _SUBFOLDER), self._optimizer_state(), random_state=False
            )
        else:  # one that DDP wrote
            super()._load_optimizer_and_scheduler(checkpoint)
            _integration.follow_sharding(self.optimizer.optimizer)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """Hugging Face's, sharded."""
