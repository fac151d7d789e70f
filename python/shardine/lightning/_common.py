"""What the Trainer's strategy and Fabric's share."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from shardine import _buffers, _integration
from shardine._checkpoint.hooks import is_from, overrides, sees_saved_tensors
from shardine._checkpoint.meta import leave_meta_device
from shardine._checkpoint.unsharded import keep_own_rows
from shardine._compat.dtensor import local_of
from shardine._compat.modules import (
    ignored_by_ddp,
    load_pre_hooks,
    own_buffers,
    own_parameters,
)
from shardine._compat.optim import add_load_post_hook_once
from shardine._deferred import deferring_weights, fill_unsharded
from shardine._grad_scaler import GradScaler
from shardine._unit import state_of

_BUILT_IN_FULL = "_shardine_was_built_in_full"
#: These tune DDP's buckets, or ask for what Shardine always does.
_HINTS_OF_DDP = {
    "bucket_cap_mb",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "static_graph",
}


class Wrapper(nn.Module):
    """Stands where DDP's wrapper would. Only with one does Lightning run a step, or a method given
    to `mark_forward_method`, as a call of the module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return _integration.accumulating(self.module)


@contextlib.contextmanager
def building(empty_init: bool | None) -> Iterator[None]:
    # Not on an accelerator, which need not hold the unsharded model.
    with torch.device("cpu"), deferring_weights() if empty_init else contextlib.nullcontext():
        yield


def has_meta(model: nn.Module) -> bool:
    return any(each.is_meta for each in (*model.parameters(), *model.buffers()))


def share_buffers(model: nn.Module) -> None:
    """Collective: a load gives each rank its own buffers back, where DDP's gives it rank 0's."""
    for state in dict.fromkeys(filter(None, map(state_of, model.modules()))):
        _buffers.share(state)


def fits_on_a_rank(model: nn.Module) -> bool:
    """Whether each rank has held all its weights, and so can be given them again."""
    if state_of(model) is not None:
        return _BUILT_IN_FULL in vars(model)
    return not has_meta(model) and not any(map(state_of, model.modules()))


def _take_full_tensors(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A pre-hook of `load_state_dict`, which cannot fill a meta tensor by itself either."""
    keep_own_rows(module, state, prefix)
    for key, own in (own_parameters(module) | own_buffers(module)).items():
        if own is None or not isinstance(value := state.get(prefix + key), Tensor):
            continue
        if own.is_meta and not value.is_meta and own.shape == value.shape:
            leave_meta_device(own, local_of(value))


def set_up(roots: list[nn.Module], sharding: _integration.Sharding, device: torch.device) -> None:
    """Collective: shards them, the outermost last, and brings that one to its device."""
    model = roots[-1]
    is_new, fits = state_of(model) is None, fits_on_a_rank(model)
    left_out = set(ignored_by_ddp(model))
    if is_new and (names := sorted(left_out & dict(model.named_parameters()).keys())):
        raise ValueError(
            f"[shardine.lightning] {names} in _ddp_params_and_buffers_to_ignore are for DDP. Call "
            "shardine.shard(module, ignored_params=...) yourself, as in configure_model."
        )
    sharding.apply(roots, device)
    fill_unsharded(model)
    if fits:
        vars(model)[_BUILT_IN_FULL] = True
    if not is_new and not sharding.is_offloaded and device.type != "cpu":
        model.to(device)  # after a teardown
    for module in model.modules():
        if _take_full_tensors not in load_pre_hooks(module):
            module.register_load_state_dict_pre_hook(_take_full_tensors)
        # Metrics keep tensors that are no buffers.
        if next(module.parameters(), None) is None and not any(b.is_meta for b in module.buffers()):
            module.to(device)
        for key, buffer in own_buffers(module).items():
            if buffer is not None and not buffer.is_meta:
                own_buffers(module)[key] = buffer.to(device)
    _update_properties(model, device=device)


def is_ours(hook: object) -> bool:
    return is_from(hook, "shardine.")


def reacts_to_loading(model: nn.Module) -> bool:
    """Whether `load_state_dict` would show the saved tensors to the program's own code."""
    return any(
        overrides(module, "load_state_dict")
        or sees_saved_tensors(module, ("shardine.", "torchmetrics."))
        for module in model.modules()
    )


def follow_sharding(optimizer: torch.optim.Optimizer) -> None:
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        raise ValueError(
            "[shardine.lightning] ZeroRedundancyOptimizer and its options are for DDP. Use the "
            "optimizer that it wraps, whose state is sharded here."
        )
    _integration.follow_sharding(optimizer)
    # So that the program may load full tensors into it.
    add_load_post_hook_once(optimizer, _integration.follow_sharding)


def adapt_scaler(precision: Any) -> None:
    if getattr(precision, "scaler", None) is None:
        return
    scaler = _integration.scaler_for_shards(precision.scaler)
    if not isinstance(scaler, GradScaler):
        raise ValueError(
            f"[shardine.lightning] a {type(scaler).__name__} would see only this rank's part of "
            "an overflow. Derive it from shardine.GradScaler."
        )
    precision.scaler = scaler


def refuse_options_of_ddp(options: Mapping[str, Any]) -> None:
    if names := sorted(options.keys() - _HINTS_OF_DDP):
        raise TypeError(f"[shardine.lightning] {names} are for DDP. Leave them out.")


def check_checkpoint_io(plugin: object) -> None:
    if type(plugin) is not TorchCheckpointIO:
        raise ValueError(
            f"[shardine.lightning] a {type(plugin).__name__} cannot write sharded checkpoints. "
            "Leave the plugin out."
        )


def no_code(path: Any, weights_only: bool | None) -> bool | None:
    """Unless it is told otherwise, Lightning unpickles whatever it downloads."""
    return True if weights_only is None and str(path).startswith("http") else weights_only
