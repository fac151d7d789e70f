"""Keeps an optimizer from going on with a parameter that the model has replaced."""

import itertools
import weakref
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from shardine._former import current
from shardine._parameters import ShardedParameter, title_of

_RECORD = "_shardine_replaced"
_counter = itertools.count(1)
#: It changes with each replacement, after which optimizers must be checked again.
latest = 0


class _Replacement:
    def __init__(self, modules: list[nn.Module], old: set[int]) -> None:
        self._modules = [weakref.ref(module) for module in modules]
        self._new = {
            name
            for module in modules
            for name, each in module.named_parameters()
            if id(each) not in old
        }

    def lacking(self, stale: Tensor, optimized: set[int]) -> str | None:
        """A parameter that has come in the place of `stale`, and is not among the `optimized`."""
        modules = [module for reference in self._modules if (module := reference()) is not None]
        named = [pair for module in modules for pair in module.named_parameters()]
        if any(each is stale for _, each in named):
            return None
        new = (name for name, each in named if each.requires_grad and id(each) not in optimized)
        return next(filter(self._new.__contains__, new), None)

    def __reduce__(self) -> Any:
        return type(None), ()


def note_replacements(
    modules: list[nn.Module], before: list[ShardedParameter], after: Container[ShardedParameter]
) -> None:
    global latest
    old = {id(tensor) for each in before for tensor in (each.handle, each.unsharded)}
    dropped = [each.handle for each in before if each not in after]
    record = _Replacement(modules, old)
    for handle in dropped:
        vars(handle)[_RECORD] = title_of(handle), record
    latest = next(_counter)


def refuse_replaced(optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor]) -> None:
    listed = list(map(current, parameters))
    for parameter in listed:
        title, record = vars(parameter).get(_RECORD, ("", None))
        if record and (name := record.lacking(parameter, set(map(id, listed)))):
            raise RuntimeError(
                f"[shardine.optim] this {type(optimizer).__name__} has {title}, which the model "
                f"has replaced, and would never update the new {name!r}. Make a new optimizer."
            )
