"""Sharded data-parallel training and one-pass optimizers."""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import TYPE_CHECKING

from shardine import _version_check  # noqa: F401  # before anything loads the extension

# isort: split

from shardine import optim
from shardine._build import VERSION as __version__  # noqa: N811
from shardine._C import PeerError, Summary, summary
from shardine._clip import clip_grad_norm_, clip_grad_value_
from shardine._grad_scaler import GradScaler

if TYPE_CHECKING:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

    from shardine import testing
    from shardine._checkpoint import (
        Saving,
        UnmatchedKeys,
        async_save,
        export,
        latest_checkpoint,
        load,
        load_pretrained,
        save,
    )
    from shardine._fsdp_module import FSDPModule, register_fsdp_forward_method
    from shardine._full_state import full_state_dict, full_tensors
    from shardine._fully_shard import fully_shard
    from shardine._pretrained import from_pretrained
    from shardine._shard import describe, shard

#: For CMake's `CMAKE_PREFIX_PATH`: where `find_package(shardine)` finds the C++ library.
cmake_prefix_path = str(_Path(__file__).parent)

# These import torch's distributed tensors, which takes a second that optimizers alone do not need.
_LAZY = {
    "CPUOffloadPolicy": "torch.distributed.fsdp",
    "MixedPrecisionPolicy": "torch.distributed.fsdp",
    "OffloadPolicy": "torch.distributed.fsdp",
    "FSDPModule": "shardine._fsdp_module",
    "register_fsdp_forward_method": "shardine._fsdp_module",
    "full_state_dict": "shardine._full_state",
    "full_tensors": "shardine._full_state",
    "fully_shard": "shardine._fully_shard",
    "from_pretrained": "shardine._pretrained",
    "describe": "shardine._shard",
    "shard": "shardine._shard",
    "Saving": "shardine._checkpoint",
    "UnmatchedKeys": "shardine._checkpoint",
    "async_save": "shardine._checkpoint",
    "export": "shardine._checkpoint",
    "latest_checkpoint": "shardine._checkpoint",
    "load": "shardine._checkpoint",
    "load_pretrained": "shardine._checkpoint",
    "save": "shardine._checkpoint",
}

_LAZY_MODULES = {"accelerate", "lightning", "testing", "transformers", "trl"}

__all__ = [
    "CPUOffloadPolicy",
    "FSDPModule",
    "GradScaler",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "PeerError",
    "Saving",
    "Summary",
    "UnmatchedKeys",
    "__version__",
    "async_save",
    "clip_grad_norm_",
    "clip_grad_value_",
    "cmake_prefix_path",
    "describe",
    "export",
    "from_pretrained",
    "full_state_dict",
    "full_tensors",
    "fully_shard",
    "latest_checkpoint",
    "load",
    "load_pretrained",
    "optim",
    "register_fsdp_forward_method",
    "save",
    "shard",
    "summary",
    "testing",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return _import_module(f"shardine.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'shardine' has no attribute '{name}'")
        return getattr(_import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return __all__


del TYPE_CHECKING
