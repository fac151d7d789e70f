"""Hugging Face's `Accelerator`, which shards the models that it prepares."""

import contextlib
import os
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

from shardine import _checkpoint, _integration
from shardine._clip import clip_grad_norm_, clip_grad_value_
from shardine._fsdp_module import register_fsdp_forward_method
from shardine._meta_init import initialize
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD

try:
    import accelerate
    from accelerate.utils import convert_file_size_to_int
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "[shardine.accelerate] this needs Accelerate: pip install 'shardine[huggingface]'."
    ) from error

__all__ = ["Accelerator"]

#: In a folder of `save_state` or of the Trainer, the checkpoint of what is sharded.
_SUBFOLDER = "shardine"


def _is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """Collective, unless it is given a whole state dict."""
    if kwargs.get("state_dict") is not None:
        type(model).save_pretrained(model, save_directory, *args, **kwargs)
        return
    for name in ("push_to_hub", "variant", "selected_adapters"):
        if kwargs.get(name):
            raise ValueError(
                f"[shardine.accelerate] save_pretrained takes {name} only with a whole model. "
                "Leave it out, or pass state_dict=accelerator.get_state_dict(model)."
            )
    most = convert_file_size_to_int(kwargs.get("max_shard_size", "5GB"))
    _checkpoint.export(model, save_directory, max_file_bytes=most)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """It adds the options of `shardine.shard`. `shards` cuts each replica over that many ranks."""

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
        if _is_launched() and not torch.accelerator.is_available():
            kwargs.setdefault("cpu", True)  # or each process would train alone
        super().__init__(*args, **kwargs)
        self._take_over(sharding)

    def _take_over(self, sharding: _integration.Sharding) -> None:
        kind = self.distributed_type.value
        if not (kind == "NO" or kind.startswith("MULTI_")) or getattr(
            self, "parallelism_config", None
        ):
            raise ValueError(
                f"[shardine.accelerate] Shardine does the sharding, so {kind} or a "
                "parallelism_config cannot. Take it out of the arguments and of Accelerate's "
                "configuration, or launch with torchrun."
            )
        if kind == "NO" and _is_launched():
            raise ValueError(
                "[shardine.accelerate] several processes were launched, and each would train "
                "alone. Pass use_cpu=True to TrainingArguments, or cpu=True to Accelerator."
            )
        self._sharding = sharding
        self.scaler: Any = _integration.scaler_for_shards(self.scaler)

    def _shard(self, model: nn.Module) -> None:
        if getattr(model, "is_quantized", False):
            raise ValueError(
                "[shardine.accelerate] a quantized model cannot be sharded. Load it in bf16."
            )
        self._sharding.apply([model], self.device)
        initialize(model)
        if hasattr(model, "generate") and "generate" not in vars(model):
            register_fsdp_forward_method(model, "generate")
        if hasattr(model, "save_pretrained"):
            vars(model)["save_pretrained"] = types.MethodType(_save_pretrained, model)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for model in args:  # first, for the optimizers' sake
            if isinstance(model, nn.Module):
                self._shard(model)
        return super().prepare(*args, **kwargs)

    def prepare_model(self, model: nn.Module, *_: Any, **__: Any) -> Any:
        self._shard(model)
        for optimizer in self._optimizers:
            _integration.follow_sharding(optimizer.optimizer)
        # The mode for evaluation is all but the DDP wrapper.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, *_: Any, **__: Any) -> Any:
        _integration.follow_sharding(getattr(optimizer, "optimizer", optimizer))
        return super().prepare_optimizer(optimizer, device_placement=False)

    def no_sync(self, model: nn.Module) -> Any:
        return self._sharding.accumulating(model)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        self.unscale_gradients()
        clip_grad_value_(parameters, clip_value)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Collective: whole tensors on the main process's host, and nothing on the others."""
        state = (self.unwrap_model(model) if unwrap else model).state_dict(keep_vars=True)
        wholes: dict[int, Any] = {}
        for value in state.values():
            if id(value) not in wholes:
                whole = _integration.whole_of(value)
                whole = whole.detach().cpu() if isinstance(whole, Tensor) else whole
                wholes[id(value)] = whole if self.is_main_process else None
        return {key: wholes[id(value)] for key, value in state.items() if self.is_main_process}

    def save_model(
        self,
        model: nn.Module,
        save_directory: str | os.PathLike[str],
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Collective: `shardine.export`."""
        if not safe_serialization:
            raise ValueError(
                "[shardine.accelerate] only safetensors are written. Leave the option out."
            )
        most = convert_file_size_to_int(max_shard_size)
        _checkpoint.export(model, save_directory, max_file_bytes=most)

    @contextlib.contextmanager
    def _setting_aside(self) -> Iterator[dict[str, Any]]:
        """Accelerate saves the rest: schedulers, loaders, the scaler and random state."""
        if self._save_model_state_pre_hook or self._load_model_state_pre_hook:
            raise ValueError(
                "[shardine.accelerate] a hook of save_state or load_state would see no whole "
                "model. Leave the hooks out, and call save_model."
            )
        models, optimizers = self._models, self._optimizers
        self._models: list[Any] = []
        self._optimizers: list[Any] = []
        state = {"model": models, "optimizer": [each.optimizer for each in optimizers]}
        try:
            yield {
                name: each[0] if len(each) == 1 else each for name, each in state.items() if each
            }
        finally:
            self._models, self._optimizers = models, optimizers

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with self._setting_aside() as state:
            folder = super().save_state(*args, **kwargs)
        _checkpoint.save(Path(folder, _SUBFOLDER), state)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        def load(_: object, folder: str) -> None:
            _checkpoint.load(Path(folder, _SUBFOLDER), state, random_state=False)

        with self._setting_aside() as state, self.register_load_state_pre_hook(load):
            super().load_state(*args, **kwargs)
