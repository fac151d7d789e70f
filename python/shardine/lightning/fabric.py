"""The strategy for Lightning's Fabric."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy
from torch.optim import Optimizer

from shardine import _C, _checkpoint, _integration
from shardine._clip import clip_grad_norm_, clip_grad_value_
from shardine._fsdp_module import register_fsdp_forward_method
from shardine._options import NO_MIXED_PRECISION, NO_OFFLOAD
from shardine._unit import state_of
from shardine.lightning import _common

__all__ = ["ShardineStrategy"]

_STEPS = ("training_step", "validation_step", "test_step", "predict_step", "generate")


class _Wrapper(nn.Module):
    """Only if a strategy wraps a module does Fabric run its steps, and the methods given to
    `mark_forward_method`, through its forward and in Fabric's precision."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _unwrapped(nest: Any) -> Any:
    return apply_to_collection(nest, _Wrapper, lambda wrapper: wrapper.module)


class _SyncControl(_BackwardSyncControl):
    def __init__(self, sharding: _integration.Sharding) -> None:
        self._sharding = sharding

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Any:
        return self._sharding.accumulating(_unwrapped(module) if enabled else None)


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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if self._ddp_kwargs:
            raise TypeError(
                f"[shardine.lightning] {sorted(self._ddp_kwargs)} are for DDP. Leave them out: "
                "unused parameters need no option here."
            )
        self._sharding = _integration.Sharding(
            strategy, shards, reshard_after_forward, mp_policy, offload_policy
        )
        self._backward_sync_control = _SyncControl(self._sharding)  # type: ignore[assignment]

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with torch.device("meta" if empty_init else "cpu"), self.precision.module_init_context():
            yield

    def module_to_device(self, module: nn.Module) -> None:
        if not any(each.is_meta for each in module.parameters()) and state_of(module) is None:
            super().module_to_device(module)

    def setup_module(self, module: nn.Module) -> Any:
        _common.check_checkpoint_io(self.checkpoint_io)
        if hasattr(self.precision, "scaler"):
            self.precision.scaler = _integration.scaler_for_shards(self.precision.scaler)
        _common.set_up([module], self._sharding, self.root_device)
        for name in _STEPS:
            if hasattr(module, name):
                register_fsdp_forward_method(module, name)
        return _Wrapper(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        _integration.follow_sharding(optimizer)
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
        state = dict(_unwrapped(state))
        for name, keeps in (filter or {}).items():
            members = (
                state[name].state_dict() if hasattr(state[name], "state_dict") else state[name]
            )
            state[name] = {key: each for key, each in members.items() if keeps(key, each)}
        _checkpoint.save(_common.local_path(self.broadcast(path), storage_options), state)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """Returns the plain values that `state` does not ask for; with no state, everything."""
        path = self.broadcast(path)
        if isinstance(state, dict):
            state.update(_unwrapped(state))  # in place, since Fabric reads the plain values there
        else:
            state = _unwrapped(state)
        if not _common.is_ours(path):
            rest = super().load_checkpoint(path, state, strict, *args, **kwargs)
            for each in state.values() if isinstance(state, dict) else [state]:
                if isinstance(each, Optimizer):
                    _integration.follow_sharding(each)
            return rest
        path = _common.local_path(path)
        if state:
            named = state if isinstance(state, dict) else {"model": state}
            _checkpoint.load(path, named, strict=strict)
        items = json.loads(_C.inspect_checkpoint(os.fsencode(path)))["items"]
        rest = {
            name: None
            for name, item in items.items()
            if (
                item["kind"] == "value" and name not in named if state else item["kind"] != "random"
            )
        }
        if rest:
            _checkpoint.load(path, rest)
        return rest

    def load_module_state_dict(
        self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True
    ) -> None:
        module.load_state_dict(_integration.cut_state(state_dict, module), strict)


STRATEGY_REGISTRY.register("shardine", ShardineStrategy, "Sharded training", override=True)
