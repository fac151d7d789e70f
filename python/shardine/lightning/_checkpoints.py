"""Lightning's checkpoint dictionary in Shardine's format.

The model is the item "model", the optimizers are "optimizer.0" and so on, and the rest is the value
"lightning".
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint

from shardine import _checkpoint
from shardine._checkpoint.entries import local_of
from shardine._checkpoint.values import Encoder

_Module = TypeVar("_Module", bound=LightningModule)


def _is_unedited(saved: Mapping[str, Any], module: LightningModule) -> bool:
    """`on_save_checkpoint` may have dropped or replaced tensors."""
    own = module.state_dict()
    return saved.keys() == own.keys() and all(
        local_of(own[key]).untyped_storage() is local_of(tensor).untyped_storage()
        for key, tensor in saved.items()
        if isinstance(tensor, torch.Tensor)
    )


def _storable(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in hyperparameters.items():
        try:
            Encoder().encode(value, name)
            kept[name] = value
        except TypeError:
            warnings.warn(
                f"[shardine.lightning] the hyperparameter '{name}' is not saved, since it would "
                "need a pickle. Pass it to load_from_checkpoint, and name it in "
                "save_hyperparameters(ignore=...).",
                stacklevel=2,
            )
    return kept


def state_to_save(
    checkpoint: Mapping[str, Any], module: LightningModule, optimizers: Sequence[Any]
) -> dict[str, Any]:
    rest = dict(checkpoint)
    weights = rest.pop("state_dict")
    state = {"model": module if _is_unedited(weights, module) else weights, "lightning": rest}
    if rest.get("optimizer_states"):
        rest["optimizer_states"] = []  # its presence tells Lightning that a fit can resume
        state["optimizer"] = list(optimizers)
    for prefix in ("", "datamodule_"):
        rest.pop(f"{prefix}hparams_type", None)
        if (key := f"{prefix}hyper_parameters") in rest:
            rest[key] = _storable(rest[key])
    return state


def load_from_checkpoint(
    cls: type[_Module], path: str | os.PathLike[str], *, strict: bool | None = None, **kwargs: Any
) -> _Module:
    """`cls.load_from_checkpoint` for Shardine's format: a whole module on the CPU, in one process.

    `kwargs` replace saved hyperparameters.
    """
    state: dict[str, Any] = {"model": None, "lightning": None}
    _checkpoint.load(path, state, alone=True)
    checkpoint = _pl_migrate_checkpoint(state["lightning"] | {"state_dict": state["model"]})
    checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}).update(kwargs)
    return _load_state(cls, checkpoint, strict=strict, **kwargs)  # type: ignore[return-value]
