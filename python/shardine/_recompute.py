"""`recompute=True`: torch's checkpoint, whose second run sees what the first saw."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from shardine import _C
from shardine._compat.dynamo import compiled_as_here, skip_frame
from shardine._compat.modules import own_buffers
from shardine._nests import tensors_in

_Run = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _copied(value: Any) -> Any:
    """With copies of what a forward may add to: lists, dicts and transformers' caches."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    caches = sys.modules.get("transformers.cache_utils")
    if caches and isinstance(value, caches.Cache):
        with _SharingTensors():
            return copy.deepcopy(value)
    return value


class _Buffers:
    """A forward may write to a buffer, or assign another tensor to its name."""

    def __init__(self, tables: list[dict[str, Any]]) -> None:
        self._tables = [(table, dict(table)) for table in tables]
        self.values = _C.BufferSnapshot(
            [entry for table in tables for entry in table.items() if entry[1] is not None]
        )

    def restore(self) -> "_Buffers":
        """Returns those that they replace."""
        replaced = copy.copy(self)
        replaced._tables = [(table, dict(table)) for table, _ in self._tables]
        for table, before in self._tables:
            table.update(before)
        replaced.values = self.values.restore()
        return replaced


@torch.compiler.disable
def _checkpointed(run: _Run, module: nn.Module, forward: Callable[..., Any], *call: Any) -> Any:
    kept, first = _copied(call), [call]
    buffers = _Buffers(list(filter(None, map(own_buffers, module.modules()))))

    def each_run(*_: Tensor) -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(*args, **kwargs)
        present = buffers.restore()
        try:
            return run(forward, *_copied(kept))
        finally:
            present.restore()

    # torch takes the devices of random state from the arguments, and sees writes to them.
    output = checkpoint(each_run, *tensors_in(call, in_objects=False), use_reentrant=False)
    buffers.values.drop_unchanged()
    return output


def recomputed(
    run: _Run,
    module: nn.Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Calls `forward`. In the backward, `run` calls it again as a forward of its unit."""
    if getattr(module, "gradient_checkpointing", False) and module.training:
        return forward(*args, **kwargs)  # a layer of transformers that recomputes by itself
    # torch's checkpoint turns the compiler off for all that it calls.
    return _checkpointed(run, module, compiled_as_here(forward), args, kwargs)


skip_frame(recomputed)
skip_frame(compiled_as_here)
