"""`save_state` and `load_state`: Accelerate's own run, and what is sharded goes into a checkpoint.

With a save hook, Accelerate writes the weights that the hooks leave to it, as it does under DDP.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from shardine import _C, _accelerate_folders, _checkpoint, _groups
from shardine._checkpoint.framework_folders import together, upload_written
from shardine._checkpoint.subfolder import subfolder_of
from shardine._checkpoint.unsharded import is_first, unsharded
from shardine._compat.dispatch import tree_leaves


def _named(kind: str, things: list[Any]) -> dict[str, Any]:
    if len(things) == 1:
        return {kind: things[0]}
    return {f"{kind}.{index}": each for index, each in enumerate(things)}


def _has_shards(thing: Any) -> bool:
    return any(isinstance(each, DTensor) for each in tree_leaves(thing.state_dict()))


@contextlib.contextmanager
def _replacing(accelerator: Any, **lists: list[Any]) -> Iterator[None]:
    before = {name: getattr(accelerator, name) for name in lists}
    vars(accelerator).update(lists)
    try:
        yield
    finally:
        vars(accelerator).update(before)


@contextlib.contextmanager
def _setting_aside(accelerator: Any) -> Iterator[dict[str, Any]]:
    """The optimizers, and registered objects with shards, such as an average of the weights."""
    sharded = [each for each in accelerator._custom_objects if _has_shards(each)]
    others = [each for each in accelerator._custom_objects if not _has_shards(each)]
    optimizers = [each.optimizer for each in accelerator._optimizers]
    with _replacing(accelerator, _optimizers=[], _custom_objects=others):
        yield _named("optimizer", optimizers) | _named("registered", sharded)


def _unsharded(models: list[nn.Module]) -> contextlib.AbstractContextManager[None]:
    return unsharded(nn.ModuleList(models))


def save_state(accelerator: Any, output_dir: Any, original: Callable[[str], object]) -> Any:
    is_first(_groups.world(), "save_state")
    models = accelerator._models
    with _accelerate_folders.saving(accelerator, output_dir) as (written, folder):
        with _setting_aside(accelerator) as state, together():
            if accelerator._save_model_state_pre_hook:
                with _unsharded(models):
                    original(os.fspath(written))
            else:
                state = _named("model", models) | state
                with _replacing(accelerator, _models=[]):
                    original(os.fspath(written))
        upload_written(written)
        # Last, and even with nothing to hold, since it marks the folder as complete.
        _checkpoint.save(subfolder_of(written), state or {"complete": True})
    return folder if isinstance(folder, Path) else str(folder)


def load_state(accelerator: Any, original: Callable[[], None], strict: bool) -> None:
    models = _named("model", accelerator._models)

    def load(left_by_hooks: list[nn.Module], folder: str) -> None:
        path = subfolder_of(folder)
        saved = json.loads(_C.inspect_checkpoint(os.fsencode(path)))["items"]
        has_weights = any(name.partition(".")[0] == "model" for name in saved)
        showing.close()
        wanted = {name: each for name, each in models.items() if each in left_by_hooks}
        if targets := (wanted if has_weights else {}) | state:
            _checkpoint.load(path, targets, strict=strict, random_state=False)
        if has_weights:
            left_by_hooks.clear()
        showing.enter_context(_unsharded(left_by_hooks))

    with _setting_aside(accelerator) as state, contextlib.ExitStack() as showing:
        if accelerator._load_model_state_pre_hook:
            showing.enter_context(_unsharded(accelerator._models))
        with accelerator.register_load_state_pre_hook(load):
            original()
