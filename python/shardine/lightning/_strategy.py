"""The strategy for Lightning's Trainer.

It keeps DDP's order: Lightning restores the module and the callbacks, the strategy shards where DDP
would wrap, and then come the optimizers and their state.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DDPStrategy, Strategy, StrategyRegistry
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from shardine import _checkpoint, _integration
from shardine._checkpoint.hooks import is_from
from shardine._checkpoint.unsharded import full_tensors_for
from shardine._clip import clip_grad_norm_, clip_grad_value_
from shardine._compat.modules import forward_hooks, forward_pre_hooks, has_forward
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD
from shardine._unit import UnitState, state_of
from shardine.lightning import _common, _environment, _folder, _last, _resuming
from shardine.lightning._checkpoints import Checkpoint, state_to_save
from shardine.lightning._evaluation import UnevenLoops
from shardine.lightning._requeue import Requeue
from shardine.optim._in_backward import any_steps_in_backward

_SETTING_UP = ("setup", "configure_ddp", "_setup_model", "model_to_device")
_HOOKS_OF_DDP = ("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period")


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


def _log_full_tensor(results: Any, hook: str, name: str, value: Any, **options: Any) -> None:
    """Loggers read a value on rank 0 alone, and add it to plain tensors."""
    value = value.full_tensor() if isinstance(value, DTensor) else value
    type(results).log(results, hook, name, value, **options)


@contextlib.contextmanager
def _keeping_forward(module: nn.Module) -> Iterator[None]:
    """Lightning puts a step in the place of `forward`, and leaves it there if the call fails."""
    own = vars(module).get("forward")
    try:
        yield
    finally:
        vars(module).pop("forward", None)
        if own is not None:
            vars(module)["forward"] = own


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if not has_forward(child):
            yield from _callable_parts(child)
        elif next(child.parameters(), None) is not None:
            yield child


class ShardineStrategy(DDPStrategy):
    """Shards the LightningModule, with the options of `shardine.shard`.

    `shards` is the number of ranks that share a replica, by default all. Other keywords are those
    of every parallel strategy, such as `timeout` and `process_group_backend`.

    `weights_only` is the default for that argument of `fit`, for a checkpoint that DDP wrote.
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
        broadcast_buffers: bool = True,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        hooks = {name: kwargs[name] for name in _HOOKS_OF_DDP if kwargs.get(name) is not None}
        _common.refuse_options_of_ddp(self._ddp_kwargs | hooks)
        if self._start_method != "popen":
            raise ValueError(
                "[shardine.lightning] a spawned or forked Trainer hands one rank's weights back, "
                "and each has only a shard. Leave start_method out, or use torchrun."
            )
        self._sharding = _integration.Sharding(
            strategy, shards, reshard_after_forward, mp_policy, offload_policy, broadcast_buffers
        )
        self._weights_only = weights_only
        self._uneven_loops = UnevenLoops(self._roots)
        self._while_saving = contextlib.ExitStack()
        self._requeue: Requeue | None = None

    @property
    def _module(self) -> LightningModule:
        return cast("LightningModule", self.lightning_module)

    @property
    def _callbacks(self) -> list[Callback]:
        return cast("list[Callback]", cast("Any", self._module.trainer).callbacks)

    def _averages(self) -> list[AveragedModel]:
        return [
            each._average_model
            for each in self._callbacks
            if isinstance(each, WeightAveraging) and each._average_model is not None
        ]

    def _roots(self) -> list[nn.Module]:
        return [self._module, *(average.module for average in self._averages())]

    def _has_own(self, hook: str) -> bool:
        """Whether the module, a callback or the precision plugin has the program's code there."""
        methods = (
            getattr(each, hook, None)
            for each in (self._module, self.precision_plugin, *self._callbacks)
        )
        return any(
            not is_from(inspect.unwrap(method), "lightning.")
            for method in methods
            if method is not None
        )

    # Setting up

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {**super().distributed_sampler_kwargs, "num_replicas": self.world_size}

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        _environment.connect_ranks(self)
        super().setup_distributed()

    def setup_environment(self) -> None:
        super().setup_environment()
        _common.check_checkpoint_io(self.checkpoint_io)
        for callback in self._callbacks:
            if isinstance(callback, StochasticWeightAveraging | ModelPruning):
                raise ValueError(
                    f"[shardine.lightning] {type(callback).__name__} replaces parameters, which "
                    "sharding cannot follow. Use WeightAveraging, or prune before fit()."
                )
        plugin = self.precision_plugin
        _common.adapt_scaler(plugin)
        if not isinstance(plugin, _ClipsShards):
            plugin.__class__ = _clipping_shards(type(plugin))  # type: ignore[arg-type]
        self.precision_plugin = plugin

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with _common.building(empty_init), self.precision_plugin.tensor_init_context():
            yield

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            super().setup(trainer)
        else:  # DDP's would broadcast rank 0's shards
            Strategy.setup(self, trainer)
        training = trainer.fit_loop.epoch_loop
        scoring = training.val_loop, trainer.validate_loop, trainer.test_loop
        for loop in (*scoring, trainer.predict_loop):
            self._uneven_loops.watch(loop)
        for results in (each._results for each in (training, *scoring)):
            vars(results)["log"] = functools.partial(_log_full_tensor, results)
        self._requeue = Requeue(trainer)

    def _shard(self) -> None:
        for root in self._roots():
            # A manual step is no forward, so each part that it may call must gather for itself.
            parts = () if self._module.automatic_optimization else _callable_parts(root)
            _common.set_up([*dict.fromkeys(parts), root], self._sharding, self.root_device)

    def model_to_device(self) -> None:
        """Sharding moves each shard there."""

    def _setup_model(self, model: nn.Module) -> Any:
        self._shard()
        is_fitting = self._module.trainer.state.fn == TrainerFn.FITTING
        return _common.Wrapper(model) if is_fitting else model

    def _register_ddp_hooks(self) -> None:
        """There are none."""

    def setup_optimizers(self, trainer: Trainer) -> None:
        if isinstance(self.model, DistributedDataParallel) or state_of(self._module) is None:
            raise TypeError(
                f"[shardine.lightning] the configure_ddp() and _setup_model() of "
                f"{type(self).__name__} are for DDP, and did not shard. Call those of super()."
            )
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            _common.follow_sharding(optimizer)

    def teardown(self) -> None:
        self.model = module = self.lightning_module
        with contextlib.ExitStack() as stack:
            if module is not None and _common.has_meta(module):
                # Moving it would fail, and hide the error that names the weight.
                vars(module)["cpu"] = lambda: module
                stack.callback(vars(module).pop, "cpu")
            super().teardown()

    # Steps

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:  # noqa: ARG002
        cast("Requeue", self._requeue).serve()

    def _as_forward(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._uneven_loops.check_shards()
        if self.model is self._module:
            return cast("UnitState", state_of(self._module)).run(step, args, kwargs)
        with _keeping_forward(self._module):  # behind a wrapper, Lightning calls the module
            return step(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._module.automatic_optimization:
            return self._as_forward(super().training_step, args, kwargs)
        # A backward cannot run inside a unit's forward, so only the module's hooks go around it.
        module = self._module
        hooks = (*forward_pre_hooks(module).values(), *forward_hooks(module).values())
        with self.precision_plugin.train_step_context(), _keeping_forward(module):
            if all(map(_common.is_ours, hooks)):
                return module.training_step(*args, **kwargs)
            call: Any = functools.partial(nn.Module.__call__, module)
            return self._forward_redirection(call, module, "training_step", *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().predict_step, args, kwargs)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        # These hooks read `.grad`, which is each rank's own until it is reduced.
        is_read = self._has_own("on_after_backward") or self._has_own("backward")
        is_read = is_read and not any_steps_in_backward(self._module.parameters())
        with _integration.accumulating(None if is_read else self._module):
            yield

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._uneven_loops.refuse_saving()
        weights = super().lightning_module_state_dict()
        if self._has_own("on_save_checkpoint") and _common.fits_on_a_rank(self._module):
            weights.update(full_tensors_for(weights))
            for average in self._averages():  # the callback puts these in the weights' place
                self._while_saving.enter_context(
                    average.register_state_dict_post_hook(
                        lambda _, state, *__: state.update(full_tensors_for(state))
                    )
                )
        return weights

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        self._while_saving.close()
        path = _folder.path_to_save(filepath, storage_options)
        save = functools.partial(_checkpoint.save, state=state_to_save(checkpoint, self))
        _last.save_over(self._module.trainer, path, save)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            _last.move_links_off(self._module.trainer, _folder.path_of(filepath))
            _folder.remove_checkpoint(filepath)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = self.broadcast(checkpoint_path)
        if _folder.is_ours(path):
            checkpoint: dict[str, Any] = Checkpoint(path)
        else:
            weights_only = self._weights_only if weights_only is None else weights_only
            checkpoint = super().load_checkpoint(path, _common.no_code(path, weights_only))
        if not _common.fits_on_a_rank(self._module):
            self._shard_before_loading()
            if isinstance(checkpoint, Checkpoint) and self._has_own("on_load_checkpoint"):
                checkpoint.read_shards(self._module)
        return checkpoint

    def _folder_if_unread(self, checkpoint: Any, key: str) -> _folder.Folder | None:
        """Collective: None if a hook on any rank has looked at that entry, or replaced it."""
        is_unread = isinstance(checkpoint, Checkpoint) and checkpoint.is_unread(key)
        return checkpoint.folder if self.reduce_boolean_decision(is_unread, all=True) else None

    def _shard_before_loading(self) -> None:
        self.precision_plugin.convert_module(self._module)
        self._shard()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        # Unless some code would notice, shard first, so that each rank reads only its rows.
        expects_plain_module = state_of(self._module) is None and (
            any(is_overridden("on_load_checkpoint", each) for each in self._callbacks)
            or any(is_overridden(name, self, ShardineStrategy) for name in _SETTING_UP)
            or self._layer_sync is not None
        )
        is_watched = expects_plain_module or _common.reacts_to_loading(self._module)
        folder = self._folder_if_unread(checkpoint, "state_dict")
        if folder is None or is_watched or folder.was_edited_unequally("model"):
            super().load_model_state_dict(checkpoint, strict)
        else:
            self._shard_before_loading()
            _checkpoint.load(folder.path, {"model": self._module}, strict=strict)
        _common.share_buffers(self._module)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        names = getattr(checkpoint, "optimizer_items", [])
        folder = self._folder_if_unread(checkpoint, "optimizer_states")
        if folder and names and self.optimizers:
            state = {"optimizer": list(self.optimizers[: len(names)])}
            _checkpoint.load(folder.path, state, random_state=False)  # as under DDP
            return
        # Lightning's own loop would move full tensors to the device before they can be sharded.
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(saved)
            _common.follow_sharding(optimizer)  # a callback may have made it


_environment.find_jobs_for(ShardineStrategy, _AcceleratorConnector, StrategyRegistry)
_resuming.extend_model_checkpoint_for(ShardineStrategy)
