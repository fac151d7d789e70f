"""Hugging Face's Trainers, sharded."""

import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

from shardine import _accelerate_config, _checkpoint, _groups, _integration
from shardine._checkpoint import hugging_face, pretrained, unsharded
from shardine._checkpoint.framework_folders import reading
from shardine._checkpoint.paths import Url, as_path
from shardine._checkpoint.subfolder import subfolder_of
from shardine._checkpoint.transfers import origin_of
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD
from shardine.accelerate import Accelerator
from shardine.optim._in_backward import any_steps_in_backward

try:
    import transformers
    from transformers.integrations import DVCLiveCallback, WandbCallback

    from shardine import _trainer_checkpoints, _trainer_optimizers
    from shardine._accelerate_job import job_size
    from shardine._trainer_checkpoints import as_meant, get_last_checkpoint
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "[shardine.transformers] this needs transformers: pip install 'shardine[huggingface]'."
    ) from error

hugging_face.require_recent("transformers")

__all__ = ["Seq2SeqTrainer", "Trainer", "get_last_checkpoint", "sharded"]

#: A program may cause these on one rank alone, or before there are shards.
_LOCAL_EVENTS = {"on_init_end", "on_log", "on_push_begin"}


def _check_arguments(args: Any) -> None:
    for name, remedy in (
        ("deepspeed", "Shardine does the sharding"),
        ("auto_find_batch_size", "ranks would retry alone; set the batch size"),
        ("enable_jit_checkpoint", "each rank would save at its own moment; set save_steps"),
        ("save_on_each_node", "all ranks must share the output folder"),
    ):
        if getattr(args, name, None):
            raise ValueError(f"[shardine.transformers] leave {name} out: {remedy}.")
    if args.push_to_hub and isinstance(as_path(as_meant(args.output_dir)), Url):
        raise ValueError(
            "[shardine.transformers] push_to_hub uploads a local output_dir, and this one is a "
            "URL. Leave one of the two out."
        )
    if args.n_gpu > 1:
        raise ValueError(
            "[shardine.transformers] one process sees several GPUs, and would use DataParallel. "
            "Launch one for each with torchrun."
        )


def _fsdp_config_of(args: Any) -> Any:
    return args.fsdp_config if getattr(args, "fsdp", None) else None


def _is_raised_by_shardine(error: Exception) -> bool:
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return str(innermost.f_globals.get("__name__")).startswith("shardine.")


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


@contextlib.contextmanager
def _showing_full_tensors(model: nn.Module, call: str) -> Iterator[None]:
    """For a method that a subclass has changed: it runs on every rank, as it does under DDP."""
    if not unsharded.is_sharded(model):
        yield
        return
    unsharded.is_first(_groups.world(), call)
    with unsharded.unsharded(model):
        yield
    unsharded.is_first(_groups.world(), call)


def _with_full_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(self: "Trainer", *args: Any, **kwargs: Any) -> Any:
        with _showing_full_tensors(self.model, method.__name__):
            return method(self, *args, **kwargs)

    return wrapper


class _ShardedMethods(transformers.Trainer):  # type: ignore[misc]
    """What must change for shards. It comes right before Hugging Face's class in the MRO, so that
    the overrides of every subclass run, and their `super()` leads here."""

    _logs_on_all_ranks = False

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        # Sharding moves each rank's part of the trained one, and no device need hold all of it.
        # While `model_init` makes the first, the Trainer has none yet.
        if getattr(self, "model", None) not in (None, model):
            super()._move_model_to_device(model, device)

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        return _trainer_optimizers.class_and_options(args, model)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is not None:
            _trainer_optimizers.check_clipping(self.args, self.optimizer)
        return super().training_step(*args, **kwargs)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        has_none = any_steps_in_backward(model.parameters())
        return None if has_none else super()._get_grad_norm(model, grad_norm)

    def add_callback(self, callback: Any) -> None:
        super().add_callback(callback)
        for each in self.callback_handler.callbacks if self.args.world_size > 1 else ():
            _check_callback(each)

    @contextlib.contextmanager
    def _naming_callbacks(self, event: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            callbacks = self.callback_handler.callbacks
            names = [type(c).__name__ for c in callbacks if pretrained.is_overridden(c, event)]
            if names and _is_raised_by_shardine(error):
                error.args = (
                    f"[shardine.transformers] in {event} of {' or '.join(names)}: {error} A "
                    "callback that runs the model, reads its weights or saves it must do so on "
                    "every rank.",
                )
            raise

    def _agree(self, control: Any) -> None:
        """A rank that all-gathers alone in a callback now raises, where it would have waited for
        ranks that are in one of the Trainer's own collectives. All save when rank 0 does."""
        if self.args.world_size > 1:
            flag = torch.tensor(bool(control.should_save), device="cpu")
            control.should_save = bool(_groups.world().broadcast(flag))

    def _call_event(self, event: str, *args: Any, **kwargs: Any) -> Any:
        handler = self.callback_handler
        with self._naming_callbacks(event):
            control = type(handler).call_event(handler, event, *args, **kwargs)
            if event not in _LOCAL_EVENTS or (event == "on_log" and self._logs_on_all_ranks):
                self._logs_on_all_ranks = False
                self._agree(control)
        return control

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._logs_on_all_ranks = self.control.should_log
        try:
            super()._maybe_log_save_evaluate(*args, **kwargs)
        finally:
            self._logs_on_all_ranks = False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = _trainer_checkpoints.to_resume(resume_from_checkpoint, self.args.output_dir)
        with contextlib.ExitStack() as stack:
            if folder:
                folder = stack.enter_context(self._reading(folder, "_load_from_checkpoint"))
            return super().train(folder, *args, **kwargs)

    def _reads_own_rows(self, loader: str) -> bool:
        """Whether Shardine reads the weights at a URL, which then are not downloaded."""
        return not (hugging_face.is_peft(self.model) or pretrained.is_overridden(self, loader))

    def _reading(self, folder: str, loader: str) -> contextlib.AbstractContextManager[str]:
        return reading(folder, ["model*.safetensors"] if self._reads_own_rows(loader) else [])

    def _load_weights(self, model: Any, folder: str, loader: str, load: Callable[[], None]) -> None:
        if isinstance(url := origin_of(folder), Url) and self._reads_own_rows(loader):
            self.accelerator._shard(model)
            _checkpoint.load_pretrained(model, url)
            return
        if any(each.is_meta for each in model.parameters()) and not hugging_face.is_peft(model):
            self.accelerator._shard(model)
            _checkpoint.load_pretrained(model, folder, strict=False)
        pretrained.load(model, folder, load)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        original = functools.partial(super()._save_checkpoint, model, trial)
        _trainer_checkpoints.save_checkpoint(self, trial, original)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        with _trainer_checkpoints.removing_atomically():
            result = super()._finalize_training(*args, **kwargs)
        _trainer_checkpoints.keep_only_best(self)
        return result

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        folder = as_meant(self.args.output_dir if output_dir is None else output_dir)
        is_sharded, original = unsharded.is_sharded(model), super().save_model

        def write(*, is_collective: bool = False) -> None:
            # Without the upload, for which the other ranks need not wait.
            if not (is_collective or self.args.should_save):
                if not isinstance(as_path(folder), Url):
                    original(folder, _internal_call=True)
                return
            with pretrained.writing(model, folder, is_collective=is_collective) as written:
                original(os.fspath(written), _internal_call=True)

        if pretrained.is_overridden(self, "_save") or pretrained.is_overridden(
            model, "save_pretrained"
        ):
            with _showing_full_tensors(self.model, "save_model"):
                write(is_collective=is_sharded)
        elif not is_sharded:
            with pretrained.saving_ties_once(model):
                write()
        else:
            unsharded.is_first(_groups.world(), "save_model")
            with pretrained.saving_ties_once(model):
                unsharded.write_unsharded(
                    _groups.world(),
                    model,
                    folder,
                    write if self.args.should_save else None,
                    pretrained.names_in_files(model),
                )
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        model = self.model if model is None else model
        original = functools.partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        self._load_weights(model, resume_from_checkpoint, "_load_from_checkpoint", original)

    def _load_best_model(self) -> None:
        with (
            self._reading(self.state.best_model_checkpoint, "_load_best_model") as folder,
            patch.object(self.state, "best_model_checkpoint", folder),
        ):
            self._load_weights(self.model, folder, "_load_best_model", super()._load_best_model)

    def _optimizer_state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.optimizer, "scheduler": self.lr_scheduler}

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        _checkpoint.save(subfolder_of(output_dir), self._optimizer_state())

    def _load_optimizer_and_scheduler(self, checkpoint: str | os.PathLike[str] | None) -> None:
        if checkpoint is not None and _trainer_checkpoints.has_sharded_optimizer(checkpoint):
            _checkpoint.load(subfolder_of(checkpoint), self._optimizer_state(), random_state=False)
        else:  # one that DDP wrote
            super()._load_optimizer_and_scheduler(checkpoint)
            _integration.follow_sharding(self.optimizer.optimizer)


class Trainer(_ShardedMethods):
    """It adds the options of `shardine.accelerate.Accelerator`.

    To shard a subclass of Hugging Face's, put this first, as in `class Mine(Trainer, Theirs)`, or
    call `sharded(Theirs)`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = (_ShardedMethods, transformers.Trainer)
        before = cls.__mro__[: cls.__mro__.index(transformers.Trainer)]
        if before[-1] is not _ShardedMethods:
            bases = [base for base in cls.__bases__ if base not in own]
            last = max(index for index, base in enumerate(bases) if base in before)
            cls.__bases__ = (*bases[: last + 1], _ShardedMethods, *bases[last + 1 :])
        for name in ("save_model", "_load_from_checkpoint", "_load_best_model"):
            if getattr(cls, name) is not getattr(_ShardedMethods, name):
                setattr(cls, name, _with_full_tensors(getattr(cls, name)))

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
        self.callback_handler.call_event = self._call_event

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.world_size != job_size():
            # The arguments were made before this module was imported, and did not see the job.
            self.args.__dict__.pop("_setup_devices", None)
            self.args._setup_devices  # noqa: B018
        _check_arguments(self.args)
        self._sharding = _accelerate_config.applied_to(self._sharding, _fsdp_config_of(self.args))
        self.args.output_dir = _trainer_checkpoints.local_output(self.args.output_dir)
        with _accelerate_config.hidden(), patch.object(self.args, "fsdp_plugin_args", None):
            super().create_accelerator_and_postprocess()
        # The Trainer has no way to be given another class, but a subclass may have made its own.
        if not isinstance(self.accelerator, Accelerator):
            made = type(self.accelerator)
            is_plain = issubclass(Accelerator, made)
            self.accelerator.__class__ = (
                Accelerator if is_plain else type(made.__name__, (made, Accelerator), {})
            )
            self.accelerator._take_over(self._sharding)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """Hugging Face's, sharded."""


@functools.cache
def sharded(cls: type[Any]) -> type[Any]:
    """A subclass of Hugging Face's Trainer, with the sharding and the options of `Trainer`."""
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise TypeError(
            f"[shardine.transformers] expected a subclass of transformers.Trainer, got {cls!r}."
        )
    if issubclass(cls, Trainer):
        return cls
    members = {"__module__": __name__, "__doc__": cls.__doc__}
    return type(cls.__name__, (Trainer, cls), members)
