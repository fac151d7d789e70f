"""What the Trainer's strategy and Fabric's share."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.cloud_io import _is_local_file_protocol
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from torch import nn

from shardine import _C
from shardine._integration import Sharding
from shardine._meta_init import initialize
from shardine._unit import state_of


def set_up(roots: list[nn.Module], sharding: Sharding, device: torch.device) -> None:
    """Collective: shards them, the outermost last, and brings that one to its device."""
    model = roots[-1]
    is_new = state_of(model) is None
    sharding.apply(roots, device)
    initialize(model)
    if not is_new and not sharding.is_offloaded and device.type != "cpu":
        model.to(device)  # after a teardown
    for module in model.modules():
        # Metrics keep tensors that are no buffers.
        if next(module.parameters(), None) is None and not any(b.is_meta for b in module.buffers()):
            module.to(device)
        for key, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                module._buffers[key] = buffer.to(device)
    _update_properties(model, device=device)


def check_checkpoint_io(plugin: object) -> None:
    if type(plugin) is not TorchCheckpointIO:
        raise ValueError(
            f"[shardine.lightning] a {type(plugin).__name__} cannot write sharded checkpoints. "
            "Leave the plugin out."
        )


def local_path(path: Any, storage_options: Any = None) -> Path:
    if storage_options is not None or not _is_local_file_protocol(path):
        raise ValueError(
            f"[shardine.lightning] checkpoints go to a folder that all ranks see, with no "
            f"storage_options, got '{path}'. Save there, and upload the folder."
        )
    return Path(os.fspath(path).removeprefix("file://")).expanduser()


def is_ours(path: Any) -> bool:
    """Lightning's own checkpoints are files."""
    return _is_local_file_protocol(path) and not local_path(path).is_file()


def remove_checkpoint(path: Any) -> None:
    own = local_path(path)
    if own.is_symlink() or own.is_file():
        own.unlink()
    else:
        _C.remove_checkpoint(os.fsencode(own))
