"""Hugging Face's `Accelerator`, which shards the models that it prepares."""

import contextlib
import dataclasses
import functools
import os
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

from shardine import (
    _accelerate_config,
    _accelerate_folders,
    _accelerate_state,
    _groups,
    _integration,
)
from shardine._checkpoint import framework_folders, hugging_face, pretrained, unsharded
from shardine._checkpoint.paths import path_of
from shardine._clip import clip_grad_norm_, clip_grad_value_
from shardine._fsdp_module import register_fsdp_forward_method
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD

try:
    import accelerate

    from shardine import _accelerate_job
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "[shardine.accelerate] this needs Accelerate: pip install 'shardine[huggingface]'."
    ) from error

hugging_face.require_recent("accelerate")
_accelerate_job.install()

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """It adds the options of `shardine.shard`. `shards` is the number of ranks in each replica."""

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
        sharding = _integration.Sharding(
            strategy, shards, reshard_after_forward, mp_policy, offload_policy
        )
        if kwargs.get("fsdp_plugin") is not None:
            raise ValueError(
                "[shardine.accelerate] leave fsdp_plugin out: Shardine does the sharding. Pass "
                "strategy=, reshard_after_forward= or offload_policy=, or use a launch config."
            )
        sharding = _accelerate_config.applied_to(sharding)
        if _accelerate_job.job_size() > 1 and not torch.accelerator.is_available():
            kwargs.setdefault("cpu", True)  # or each process would train alone
        with _accelerate_config.hidden():
            super().__init__(*args, **kwargs)
        self._take_over(sharding)

    def _take_over(self, sharding: _integration.Sharding) -> None:
        kind = self.distributed_type.value
        if not (kind == "NO" or kind.startswith("MULTI_")) or self.parallelism_config:
            raise ValueError(
                f"[shardine.accelerate] Shardine does the sharding, so {kind} or a "
                "parallelism_config cannot. Take it out of the arguments and of Accelerate's "
                "configuration, or launch with torchrun."
            )
        if self.num_processes != (size := _accelerate_job.job_size()):
            raise ValueError(
                f"[shardine.accelerate] the job has {size} processes, and each would train "
                "alone. Pass use_cpu=True to TrainingArguments, or cpu=True to Accelerator. If you "
                "start the processes yourself, set RANK, LOCAL_RANK and WORLD_SIZE in each."
            )
        ddp = self.ddp_handler or accelerate.DistributedDataParallelKwargs()
        if ddp.comm_hook.value != "no":
            raise ValueError(
                "[shardine.accelerate] leave comm_hook out: it is a hook of DDP's all-reduce. To "
                "reduce in 16 bits, pass mp_policy=MixedPrecisionPolicy(reduce_dtype=...)."
            )
        self._sharding = dataclasses.replace(sharding, broadcast_buffers=ddp.broadcast_buffers)
        self.scaler: Any = _integration.scaler_for_shards(self.scaler)

    def _shard(self, model: nn.Module) -> None:
        method = getattr(model, "quantization_method", None)
        if getattr(model, "is_quantized", False) and method not in ("bitsandbytes", "torchao"):
            raise ValueError(
                f"[shardine.accelerate] a model that is quantized by {method} cannot be sharded. "
                "Load it in bf16, or with bitsandbytes or torchao."
            )
        self._sharding.apply([model], self.device)
        if hasattr(model, "generate") and "generate" not in vars(model):
            register_fsdp_forward_method(model, "generate")
        for each in model.modules():  # a wrapper's parts are saved by themselves too
            if hasattr(type(each), "save_pretrained"):
                vars(each)["save_pretrained"] = types.MethodType(pretrained.save_pretrained, each)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for model in args:  # first, for the optimizers' sake
            if isinstance(model, nn.Module):
                self._shard(model)
        return super().prepare(*args, **kwargs)

    def prepare_model(self, model: nn.Module, *_: Any, **__: Any) -> Any:
        self._shard(model)
        for optimizer in self._optimizers:
            _integration.follow_sharding(optimizer.optimizer)
        if model not in self._models and "_original_forward" not in vars(model):
            # Another Accelerator has marked it, as it marks DDP's wrapper. This one may autocast.
            vars(model).pop("_is_accelerate_prepared", None)
        # The mode for evaluation is all but the DDP wrapper.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, *_: Any, **__: Any) -> Any:
        _integration.follow_sharding(getattr(optimizer, "optimizer", optimizer))
        return super().prepare_optimizer(optimizer, device_placement=False)

    def no_sync(self, model: nn.Module) -> Any:
        return _integration.accumulating(model)

    @staticmethod
    def trigger_sync_in_backward(model: nn.Module) -> Any:
        return _integration.syncing_gradients(model, True)

    def join_uneven_inputs(self, joinables: list[Any], even_batches: bool | None = None) -> Any:
        if self.multi_device:
            raise ValueError(
                "[shardine.accelerate] leave join_uneven_inputs out: every rank must run every "
                "forward. Keep even_batches on."
            )
        return super().join_uneven_inputs(joinables, even_batches)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        self.unscale_gradients()
        clip_grad_value_(parameters, clip_value)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Collective: every rank gets the full tensors, on its host."""
        if not unsharded.is_sharded(model):
            return super().get_state_dict(model, unwrap)
        unsharded.is_first(_groups.world(), "get_state_dict")
        with unsharded.unsharded(model):
            return super().get_state_dict(model, unwrap)

    def save_model(
        self, model: nn.Module, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> None:
        """Collective. It adds the files with which `from_pretrained` opens the folder."""
        original, folder = super().save_model, path_of(save_directory, "save")
        inner = self.unwrap_model(model, keep_torch_compile=False)

        def write() -> None:
            with pretrained.writing(inner, folder) as written:
                original(model, os.fspath(written), *args, **kwargs)
                if hugging_face.is_peft(inner):
                    inner.save_pretrained(os.fspath(written))
                for name, text in hugging_face.configuration(inner, type(inner).__name__).items():
                    (written / name).write_text(text, "utf-8")

        on_each_node = self.project_configuration.save_on_each_node
        writes = self.is_local_main_process if on_each_node else self.is_main_process
        if not unsharded.is_sharded(model):
            if writes:
                write()
            elif isinstance(folder, Path):
                original(model, os.fspath(folder), *args, **kwargs)
            return
        unsharded.is_first(_groups.world(), "save_model")
        unsharded.write_unsharded(_groups.world(), model, folder, write if writes else None)

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Collective. Its hooks see full tensors on every rank, and write to a hidden folder."""
        method = super().save_state
        return _accelerate_state.save_state(
            self, output_dir, lambda folder: method(folder, *args, **kwargs)
        )

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Collective. Its hooks see full tensors on every rank, and their writes are kept."""
        with contextlib.ExitStack() as stack:
            if folder := _accelerate_folders.to_load(self, input_dir):
                folder = stack.enter_context(framework_folders.reading(folder))
            original = functools.partial(super().load_state, folder, *args, **kwargs)
            _accelerate_state.load_state(self, original, kwargs.get("strict", True))
