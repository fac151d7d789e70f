"""Sorts what the user names into entries."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardine._checkpoint.entries import (
    Entry,
    ObjectEntry,
    ValueEntry,
    class_name,
    python_random_entry,
)
from shardine._checkpoint.model import ModelEntry
from shardine._checkpoint.optimizer import OptimizerEntry
from shardine._checkpoint.values import MOST_NESTING
from shardine._grad_scaler import GradScaler


def _is_stateful(thing: object) -> bool:
    return isinstance(thing, torch.Generator) or (
        hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
    )


def _keys_of(thing: Any) -> Any:
    if isinstance(thing, list | tuple):
        return range(len(thing))
    return thing.keys() if isinstance(thing, Mapping) else ()


def _statefuls_in(thing: Any, seen: set[int], depth: int = 0) -> Iterator[Any]:
    if _is_stateful(thing):
        yield thing
    elif depth < MOST_NESTING and id(thing) not in seen:
        seen.add(id(thing))
        for key in _keys_of(thing):
            yield from _statefuls_in(thing[key], seen, depth + 1)


def reshard_models(state: Any) -> None:
    """Collective after `unshard`."""
    for thing in _statefuls_in(state, set()):
        for module in thing.modules() if isinstance(thing, nn.Module) else ():
            if isinstance(module, FSDPModule):
                module.reshard()


def _stateful_entry(name: str, thing: Any) -> Entry:
    if isinstance(thing, nn.Module):
        return ModelEntry(name, thing)
    if isinstance(thing, torch.optim.Optimizer):
        return OptimizerEntry(name, thing)
    if isinstance(thing, torch.Generator):
        return ObjectEntry(name, "object", thing.get_state, thing.set_state)
    kind = "object"
    if isinstance(thing, torch.optim.lr_scheduler.LRScheduler):
        kind = "schedule"
    elif isinstance(thing, GradScaler | torch.amp.GradScaler):
        kind = "scaler"
    entry = ObjectEntry(name, kind, thing.state_dict, thing.load_state_dict)
    entry.type = class_name(thing)
    return entry


def _entries_in(container: Any, prefix: str, above: frozenset[int]) -> Iterator[Entry]:
    for key in _keys_of(container):
        name, thing = f"{prefix}{key}", container[key]
        if _is_stateful(thing):
            yield _stateful_entry(name, thing)
        elif id(thing) not in above and any(True for _ in _statefuls_in(thing, set())):
            yield from _entries_in(thing, f"{name}.", above | {id(thing)})
        else:
            yield ValueEntry(name, container, key)


def entries_of(state: Any) -> list[Entry]:
    """A list or dict with modules or optimizers in it gives an entry for each of its members."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise TypeError(
            "[shardine.checkpoint] expected a dict with names for keys, such as "
            f"{{'model': model}}, got {state!r:.100}."
        )
    return [*_entries_in(state, "", frozenset({id(state)})), python_random_entry()]
