"""Lets Lightning's own `load_from_checkpoint` open a checkpoint in Shardine's format."""

import contextvars
import functools
import inspect
import os
import traceback
from typing import IO, Any, TypeVar

from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.core import datamodule, module, saving

from shardine._compat.tensors import device_for
from shardine._unsharded import keeping_unsharded
from shardine.lightning._checkpoints import Checkpoint
from shardine.lightning._folder import is_ours, path_of
from shardine.lightning._values import MISSING

_Loaded = TypeVar("_Loaded", bound=LightningModule | LightningDataModule)

_opened: contextvars.ContextVar[tuple[Any, Checkpoint] | None]
_opened = contextvars.ContextVar("opened", default=None)
_read_file, _build = saving.pl_load, saving._load_from_checkpoint


def _read(path: Any, *args: Any, **kwargs: Any) -> Any:
    opened = _opened.get()
    return opened[1] if opened and opened[0] is path else _read_file(path, *args, **kwargs)


def _refuse_missing(cls: Any, checkpoint: Checkpoint, given: dict[str, Any]) -> None:
    """Such a hyperparameter would silently take its default."""
    missing = checkpoint.get(MISSING, {}).get(cls.CHECKPOINT_HYPER_PARAMS_KEY, [])
    container = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME)
    signature = inspect.getfullargspec(cls.__init__)
    accepted = {*signature.args, *signature.kwonlyargs}
    if container in accepted:  # they all reach `__init__` in this one argument
        missing, accepted = [container] if missing else [], {container}
    if names := [n for n in missing if n not in given and (signature.varkw or n in accepted)]:
        raise ValueError(
            f"[shardine.lightning] {str(checkpoint.folder.path)!r} has no value for the "
            f"hyperparameters {names}: they needed a pickle, or are Enums of a module that is not "
            "imported. Pass them to load_from_checkpoint."
        )


@functools.wraps(_build)
def _build_from_either(
    cls: Any,
    path: Any,
    map_location: Any = None,
    hparams_file: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not (is_ours(path) and path_of(path).is_dir()):
        with keeping_unsharded():
            return _build(cls, path, map_location, hparams_file, *args, **kwargs)
    checkpoint = Checkpoint(path)
    if hparams_file is None:
        _refuse_missing(cls, checkpoint, kwargs)
    if map_location is not None and issubclass(cls, LightningModule):
        device, weights = device_for(map_location), checkpoint["state_dict"]
        weights.update(move_data_to_device(weights, device))
    token = _opened.set((path, checkpoint))
    try:
        with keeping_unsharded():
            return _build(cls, path, map_location, hparams_file, *args, **kwargs)
    finally:
        _opened.reset(token)


# These functions take no strategy or plugin, and would fail on any folder.
vars(saving)["pl_load"] = _read
vars(module)["_load_from_checkpoint"] = _build_from_either
vars(datamodule)["_load_from_checkpoint"] = _build_from_either


def load_from_checkpoint(
    cls: type[_Loaded],
    path: str | os.PathLike[str] | IO[bytes],
    *,
    strict: bool | None = None,
    **kwargs: Any,
) -> _Loaded:
    """`cls.load_from_checkpoint`, in any one process: a plain module, even if it shards itself.

    `kwargs` are Lightning's own options, and replacements for saved hyperparameters.
    """
    source = os.fspath(path_of(path)) if is_ours(path) else path
    options = kwargs if strict is None else {**kwargs, "strict": strict}
    load: Any = cls.load_from_checkpoint
    code = getattr(load, "__func__", load).__code__
    if any(frame.f_code is code for frame, _ in traceback.walk_stack(None)):
        load = functools.partial(_build_from_either, cls)  # the class's own method has called this
    loaded: _Loaded = load(source, **options)
    return loaded
