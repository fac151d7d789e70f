"""Keeps an optimizer from stepping a new parameter that no forward has sharded."""

import functools
import weakref

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardine._compat.modules import own_parameters
from shardine._unit import living_units, state_of

# peft's prompt methods keep their parameters in a wrapper around the model.
_peft_wrappers = weakref.WeakSet[nn.Module]()


def _note_wrapper(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if child is not None and type(parent).__module__.startswith("peft.") and state_of(child):
        _peft_wrappers.add(parent)


@functools.cache
def watch_wrappers() -> None:
    register_module_module_registration_hook(_note_wrapper)


def new_among(plain: list[Tensor]) -> list[tuple[Tensor, str]]:
    """Those that were added to a sharded model, each with what to say if it is stepped."""
    if not plain:
        return []
    remedies = {}
    for wrapper in [each for each in _peft_wrappers if state_of(each) is None]:
        for name, parameter in wrapper.named_parameters():
            if name.startswith("prompt_encoder."):
                remedies[id(parameter)] = (
                    f"{name!r}, which is outside the sharded model",
                    "Call shardine.shard() on the peft model too.",
                )
    for state in list(living_units):
        for slot in state.slots(own_parameters):
            remedies[id(slot.tensor)] = (
                f"{slot.name!r}, which was added to unit {state.name!r} after sharding",
                "Call that unit once before you use it, or shardine.shard() the new module.",
            )
    return [
        (each, "{}, so its gradient was not averaged. {}".format(*remedies[id(each)]))
        for each in plain
        if id(each) in remedies
    ]


def refuse_unaveraged(optimizer: torch.optim.Optimizer, new: list[tuple[Tensor, str]]) -> None:
    for parameter, text in new:
        if parameter.grad is not None:
            raise RuntimeError(f"[shardine.optim] this {type(optimizer).__name__} has {text}")
