"""The strategy for Lightning's Fabric."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.fabric.connector import _Connector
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy
from lightning.fabric.strategies.strategy import (
    _BackwardSyncControl,
    _validate_keys_for_strict_loading,
)
from lightning.fabric.utilities.types import _Stateful
from lightning_utilities import apply_to_collection
from lightning_utilities.core.overrides import is_overridden
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardine import _checkpoint, _integration
from shardine._clip import clip_grad_norm_, clip_grad_value_
from shardine._compat.dispatch import tree_leaves
from shardine._fsdp_module import register_fsdp_forward_method
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD
from shardine._unit import state_of
from shardine.lightning import _checkpoints, _common, _environment, _folder, _values
from shardine.lightning._common import Wrapper

__all__ = ["ShardineStrategy"]

_STEPS = ("training_step", "validation_step", "test_step", "predict_step", "generate")
_FILLED_IN_PLACE = (DTensor, torch.Generator, _Stateful)


def _unwrapped(nest: Any) -> Any:
    return apply_to_collection(nest, Wrapper, lambda wrapper: wrapper.module)


def _holds(nest: Any, kind: Any) -> bool:
    return any(isinstance(each, kind) for each in tree_leaves(nest))


class _SyncControl(_BackwardSyncControl):
    def no_backward_sync(self, module: Any, enabled: bool) -> Any:
        return module.no_sync() if enabled else contextlib.nullcontext()


class _Opened(TorchCheckpointIO):
    """Hands Lightning's own load what was read from a folder."""

    def __init__(self, checkpoint: Any) -> None:
        self._checkpoint = checkpoint

    def load_checkpoint(self, *_: Any, **__: Any) -> Any:
        return self._checkpoint


class ShardineStrategy(DDPStrategy):
    """Shards each module that is set up. The options are those of the Trainer's strategy."""

    def __init__(
        self,
        strategy: str = "full",
        *,
        shards: int | None = None,
        reshard_after_forward: bool | int | None = None,
        mp_policy: MixedPrecisionPolicy = NO_MIXED_PRECISION,
        offload_policy: OffloadPolicy = NO_OFFLOAD,
        broadcast_buffers: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        _common.refuse_options_of_ddp(self._ddp_kwargs)
        self._sharding = _integration.Sharding(
            strategy, shards, reshard_after_forward, mp_policy, offload_policy, broadcast_buffers
        )
        self._backward_sync_control = _SyncControl()  # type: ignore[assignment]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {**super().distributed_sampler_kwargs, "num_replicas": self.world_size}

    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        _environment.connect_ranks(self)
        super()._setup_distributed()
        _common.check_checkpoint_io(self.checkpoint_io)

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with _common.building(empty_init), self.precision.module_init_context():
            yield

    def module_to_device(self, module: nn.Module) -> None:
        if not any(each.is_meta for each in module.parameters()) and state_of(module) is None:
            super().module_to_device(module)

    def setup_module(self, module: nn.Module) -> Any:
        _common.adapt_scaler(self.precision)
        _common.set_up([module], self._sharding, self.root_device)
        for name in _STEPS:
            if hasattr(module, name):
                register_fsdp_forward_method(module, name)
        return Wrapper(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        _common.follow_sharding(optimizer)
        return optimizer

    def clip_gradients_norm(
        self,
        module: nn.Module,  # noqa: ARG002
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        self.precision.unscale_gradients(optimizer)
        parameters = self.precision.main_params(optimizer)
        return clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)

    def clip_gradients_value(
        self,
        module: nn.Module,  # noqa: ARG002
        optimizer: Optimizer,
        clip_val: float,
    ) -> None:
        self.precision.unscale_gradients(optimizer)
        clip_grad_value_(self.precision.main_params(optimizer), clip_val)

    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,  # noqa: A002
    ) -> None:
        path = _folder.path_to_save(path, storage_options)
        state = _unwrapped(state)
        items = self._convert_stateful_objects_in_state(state, filter or {})
        for name, converted in items.items():
            thing = state.get(name)
            if isinstance(thing, nn.Module):
                items[name] = _checkpoints.model_item(converted, thing)
            elif isinstance(thing, Optimizer) and _checkpoints.is_stored_as_is(converted, thing):
                items[name] = thing
            elif not _holds(converted, _FILLED_IN_PLACE):
                items[name] = _values.plain(converted)
        _checkpoint.save(path, items)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = self.broadcast(path)
        if isinstance(state, dict):
            state.update(_unwrapped(state))  # in place, since Fabric reads the plain values there
        else:
            state = _unwrapped(state)
        if not _folder.is_ours(path):
            rest = super().load_checkpoint(path, state, strict, _common.no_code(path, weights_only))
        elif isinstance(state, nn.Module | Optimizer):
            name = "model" if isinstance(state, nn.Module) else "optimizer"
            self._load_folder(_folder.Folder(path), {name: state}, strict)
            rest = {}
        else:
            rest = self._load_folder(_folder.Folder(path), state or {}, strict)
        for each in state.values() if isinstance(state, dict) else [state]:
            if isinstance(each, Optimizer):
                _common.follow_sharding(each)
        return rest

    def _loads_by_shards(self, thing: Any, kind: str | None) -> bool:
        """Whether Shardine fills it, each rank its rows. Lightning loads the rest in full."""
        if isinstance(thing, nn.Module):
            is_watched = is_overridden("load_module_state_dict", self, ShardineStrategy)
            return kind is not None and not is_watched and not _common.reacts_to_loading(thing)
        if isinstance(thing, Optimizer):
            return kind == "optimizer"
        if isinstance(thing, _Stateful):
            return kind is not None and _holds(thing.state_dict(), DTensor)
        return _holds(thing, _FILLED_IN_PLACE)

    def _load_folder(self, folder: _folder.Folder, state: Any, strict: bool) -> dict[str, Any]:
        # A list or dict with modules or optimizers in it has an item for each member.
        kinds = {name.partition(".")[0]: None for name in folder.kinds} | folder.kinds
        _validate_keys_for_strict_loading(state, kinds, strict)
        ours = {
            name: thing
            for name, thing in state.items()
            if name in kinds and self._loads_by_shards(thing, kinds[name])
        }
        checkpoint = _folder.LazyDict()
        for name, kind in folder.kinds.items():
            if name not in ours and name.partition(".")[0] not in ours:
                read = functools.partial(folder.read, name)
                is_unasked = state and name not in state and kind in ("model", "optimizer")
                checkpoint[name] = _folder.Unread(read) if is_unasked else read()
        # An optimizer cannot take its state while its parameters are on the meta device.
        others = {name: thing for name, thing in state.items() if name not in ours}
        waiting = {name: ours.pop(name) for name in list(ours) if _is_on_meta(ours[name])}
        if ours:
            _checkpoint.load(folder.path, ours, strict=strict, random_state=False)  # as under DDP
        for module in ours.values():
            if isinstance(module, nn.Module):
                _common.share_buffers(module)
        plugin, self.checkpoint_io = self.checkpoint_io, _Opened(checkpoint)
        try:
            rest = super().load_checkpoint(os.fspath(folder.path), others, strict)
        finally:
            self.checkpoint_io = plugin
        if waiting:
            _checkpoint.load(folder.path, waiting, random_state=False)
        state.update(ours | others)
        return rest


def _is_on_meta(thing: Any) -> bool:
    groups = thing.param_groups if isinstance(thing, Optimizer) else ()
    return any(each.is_meta for group in groups for each in group["params"])


STRATEGY_REGISTRY.register("shardine", ShardineStrategy, "Sharded training", override=True)
_environment.find_jobs_for(ShardineStrategy, _Connector, STRATEGY_REGISTRY)
