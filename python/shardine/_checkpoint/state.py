"""Sorts what the user names into entries."""

import enum
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardine._checkpoint import classes
from shardine._checkpoint.entries import Entry, ObjectEntry, ValueEntry, class_name
from shardine._checkpoint.generators import generator_entry, is_generator, python_random_entry
from shardine._checkpoint.model import ModelEntry
from shardine._checkpoint.optimizer import OptimizerEntry
from shardine._checkpoint.survey import Survey, check_count
from shardine._checkpoint.values import Encoder
from shardine._grad_scaler import GradScaler


def _is_stateful(thing: object) -> bool:
    if type(thing) in (list, tuple, dict):
        return False
    return is_generator(thing) or (
        hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
    )


def reshard_models(state: Any) -> None:
    """Collective after `unshard`."""
    survey = Survey(_is_stateful)
    survey.size_of(state)
    for thing in survey.found:
        for module in thing.modules() if isinstance(thing, nn.Module) else ():
            if isinstance(module, FSDPModule):
                module.reshard()


def _stateful_entry(name: str, thing: Any) -> Entry:
    if isinstance(thing, nn.Module):
        return ModelEntry(name, thing)
    if isinstance(thing, torch.optim.Optimizer):
        return OptimizerEntry(name, thing)
    if is_generator(thing):
        return generator_entry(name, thing)
    kind = "object"
    if isinstance(thing, torch.optim.lr_scheduler.LRScheduler):
        kind = "schedule"
    elif isinstance(thing, GradScaler | torch.amp.GradScaler):
        kind = "scaler"
    entry = ObjectEntry(name, kind, thing.state_dict, thing.load_state_dict)
    entry.type = class_name(thing)
    return entry


def _name_of(key: Any, prefix: str) -> str:
    """The same in every process, as the text of a set or of any object is not."""
    if isinstance(key, str | int | enum.Enum):
        return f"{prefix}{key}"
    encoder = Encoder()
    text = json.dumps(encoder.encode(key, f"{prefix}keys()"))
    if encoder.tensors:
        raise TypeError(
            f"[shardine.checkpoint] {prefix[:-1]!r} holds modules, optimizers or the like, and a "
            "tensor as a key. Pass names for keys."
        )
    return f"{prefix}{text if '$set' in text else key}"


class _Sorter:
    def __init__(self) -> None:
        self._survey = Survey(_is_stateful)
        self._values = 0

    def entries_in(self, container: Any, prefix: str, above: frozenset[int]) -> Iterator[Entry]:
        for key in container if isinstance(container, Mapping) else range(len(container)):
            name, thing = _name_of(key, prefix), container[key]
            size = self._survey.size_of(thing)
            check_count(self._values + size.values, name)
            has_keys = isinstance(thing, list | tuple | Mapping)
            if _is_stateful(thing):
                yield _stateful_entry(name, thing)
            elif size.has_found and has_keys and id(thing) not in above:
                yield from self.entries_in(thing, f"{name}.", above | {id(thing)})
            else:
                self._values += size.values
                yield ValueEntry(name, container, key)


def entries_of(state: Any) -> list[Entry]:
    """A list or dict with modules or optimizers in it gives an entry for each of its members."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise TypeError(
            "[shardine.checkpoint] expected a dict with names for keys, such as "
            f"{{'model': model}}, got {state!r:.100}."
        )
    classes.named_tuple.cache_clear()  # the program may have defined others since
    return [*_Sorter().entries_in(state, "", frozenset({id(state)})), python_random_entry()]
