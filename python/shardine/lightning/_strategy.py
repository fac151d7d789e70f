"""The strategy for Lightning's Trainer."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

from shardine import _checkpoint, _integration
from shardine._clip import clip_grad_norm_, clip_grad_value_
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD
from shardine._unit import UnitState, state_of
from shardine.lightning import _checkpoints, _common
from shardine.lightning._requeue import Requeue


class _ClipsShards(Precision):
    def clip_grad_by_norm(self, optimizer: torch.optim.Optimizer, clip_val: float) -> None:
        clip_grad_norm_(self.main_params(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: torch.optim.Optimizer, clip_val: float) -> None:
        clip_grad_value_(self.main_params(optimizer), clip_val)


@functools.cache
def _clipping_shards(cls: type[Precision]) -> type[Precision]:
    """The plugin's own methods come first. Its name is its key in a checkpoint."""
    bases = (_ClipsShards,) if cls is Precision else (cls, _ClipsShards)
    return type(cls.__name__, bases, {"__qualname__": cls.__qualname__})


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _callable_parts(child)
        elif next(child.parameters(), None) is not None:
            yield child


class ShardineStrategy(DDPStrategy):
    """Shards the LightningModule, with the options of `shardine.shard`.

    `shards` cuts each replica over that many ranks, and not over all. The other keywords are those
    of every parallel strategy, such as `timeout` and `process_group_backend`.

    `weights_only` is for a checkpoint that DDP wrote. Lightning passes on no such argument of `fit`
    to a strategy that restores after set-up.
    """

    strategy_name = "shardine"

    def __init__(
        self,
        strategy: str = "full",
        *,
        shards: int | None = None,
        reshard_after_forward: bool | int | None = None,
        mp_policy: MixedPrecisionPolicy = NO_MIXED_PRECISION,
        offload_policy: OffloadPolicy = NO_OFFLOAD,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if self._ddp_kwargs or self._ddp_comm_hook or self._model_averaging_period:
            raise TypeError(
                f"[shardine.lightning] {sorted(self._ddp_kwargs) or 'hooks'} are for DDP. Leave "
                "them out: unused parameters need no option here."
            )
        if self._start_method != "popen":
            raise ValueError(
                "[shardine.lightning] a spawned or forked Trainer hands one rank's weights back, "
                "and each has only a shard. Leave start_method out, or use torchrun."
            )
        self._sharding = _integration.Sharding(
            strategy, shards, reshard_after_forward, mp_policy, offload_policy
        )
        self._weights_only = weights_only
        self._while_gathered = contextlib.ExitStack()
        self._loaded_from: Path | None = None
        self._requeue: Requeue | None = None

    @property
    def _module(self) -> LightningModule:
        return cast("LightningModule", self.lightning_module)

    def _roots(self) -> list[nn.Module]:
        """The module, and the averages that callbacks keep of it."""
        averages = [
            each._average_model.module
            for each in cast("Any", self._module.trainer).callbacks
            if isinstance(each, WeightAveraging) and each._average_model is not None
        ]
        return [self._module, *averages]

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Not on an accelerator, which need not hold the whole.
        with (
            torch.device("meta" if empty_init else "cpu"),
            self.precision_plugin.tensor_init_context(),
        ):
            yield

    def setup(self, trainer: Trainer) -> None:
        _common.check_checkpoint_io(self.checkpoint_io)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, StochasticWeightAveraging | ModelPruning):
                raise ValueError(
                    f"[shardine.lightning] {type(callback).__name__} replaces parameters, which "
                    "sharding cannot follow. Use WeightAveraging, or prune before fit()."
                )
        cast("Any", self.accelerator).setup(trainer)
        plugin, module = self.precision_plugin, self._module
        if not isinstance(plugin, _ClipsShards):
            plugin.__class__ = _clipping_shards(type(plugin))  # type: ignore[arg-type]
        if hasattr(plugin, "scaler"):
            plugin.scaler = _integration.scaler_for_shards(plugin.scaler)
        self.precision_plugin = plugin
        if self._layer_sync and state_of(module) is None:
            self._layer_sync.apply(module)
        for root in self._roots():
            plugin.convert_module(root)
            # A manual step is no forward, so each part that it may call must gather for itself.
            parts = () if module.automatic_optimization else _callable_parts(root)
            _common.set_up([*dict.fromkeys(parts), root], self._sharding, self.root_device)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                _integration.follow_sharding(optimizer)
        self.setup_precision_plugin()
        self._requeue = Requeue(trainer)

    def teardown(self) -> None:
        self._while_gathered.close()
        super(DDPStrategy, self).teardown()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:  # noqa: ARG002
        cast("Requeue", self._requeue).serve()

    def _as_forward(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return cast("UnitState", state_of(self._module)).run(step, args, kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._module.automatic_optimization:
            return super().training_step(*args, **kwargs)
        return self._as_forward(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().predict_step, args, kwargs)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._sharding.accumulating(self._module):
            yield

    def _gather_if_uneven(self, counts: list[Any]) -> None:
        """A sharded forward needs every rank, and Lightning splits predictions unevenly."""
        theirs: list[Any] = [None] * self.world_size
        with torch.inference_mode(False):
            dist.all_gather_object(theirs, list(counts))
            if theirs.count(theirs[0]) < len(theirs) or math.inf in counts:
                for root in self._roots():  # an average swaps its weights with the module's
                    self._while_gathered.enter_context(_integration.gathered(root))

    def on_validation_start(self) -> None:
        trainer = self._module.trainer
        is_sanity = trainer.sanity_checking
        self._gather_if_uneven(
            trainer.num_sanity_val_batches if is_sanity else trainer.num_val_batches
        )

    def on_test_start(self) -> None:
        self._gather_if_uneven(self._module.trainer.num_test_batches)

    def on_predict_start(self) -> None:
        self._gather_if_uneven(self._module.trainer.num_predict_batches)

    def on_validation_end(self) -> None:
        self._while_gathered.close()

    def on_exception(self, exception: BaseException) -> None:  # noqa: ARG002
        self._while_gathered.close()

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._while_gathered.close()
        return super().lightning_module_state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        state = _checkpoints.state_to_save(checkpoint, self._module, self.optimizers)
        # A name may hold a metric, which differs by rank.
        _checkpoint.save(_common.local_path(self.broadcast(filepath), storage_options), state)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            _common.remove_checkpoint(filepath)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint_path = self.broadcast(checkpoint_path)
        self._loaded_from = None
        if _common.is_ours(checkpoint_path):
            checkpoint = self._load_ours(checkpoint_path)
        else:
            weights_only = self._weights_only if weights_only is None else weights_only
            checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        if "current_model_state" in checkpoint:  # WeightAveraging loads these by itself
            for key in ("state_dict", "current_model_state"):
                checkpoint[key] = _integration.cut_state(checkpoint[key], self._module)
        return checkpoint

    def _load_ours(self, checkpoint_path: Any) -> dict[str, Any]:
        module, path = self._module, _common.local_path(checkpoint_path)
        self._loaded_from = path
        state: dict[str, Any] = {"model": module, "lightning": None}
        # A hook may still add keys, so with one the check waits for load_model_state_dict.
        strict = module.strict_loading and not is_overridden("on_load_checkpoint", module)
        missing, unexpected = _checkpoint.load(path, state, strict=strict)
        weights = {key: each for key, each in module.state_dict().items() if key not in missing}
        if unexpected:
            _checkpoint.load(path, saved := {"model": None})
            weights |= {key: cast("Any", saved["model"])[key] for key in unexpected}
        return {**state["lightning"], "state_dict": weights}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._loaded_from is None or is_overridden("on_load_checkpoint", self._module):
            weights = _integration.cut_state(checkpoint["state_dict"], self._module)
            self._module.load_state_dict(weights, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        trainer: Any = self._module.trainer
        for callback in trainer.callbacks:
            if isinstance(callback, BaseFinetuning):  # it had no state yet to make its groups from
                callback.on_fit_start(trainer, self._module)
        if self._loaded_from is not None and self.optimizers:
            _checkpoint.load(self._loaded_from, {"optimizer": list(self.optimizers)})
            return
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)
            _integration.follow_sharding(optimizer)
