"""Describes a folder of `torch.distributed.checkpoint` as the items of a checkpoint of ours.

Such a folder does not say what its entries were, and its keys are all strings. So each entry of the
program's state tells how to read the part that has its name.
"""

import copy
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardine import _C
from shardine._checkpoint import dcp_files
from shardine._checkpoint.entries import Entry
from shardine._checkpoint.model import ModelEntry
from shardine._checkpoint.optimizer import OptimizerEntry
from shardine._checkpoint.paths import AnyPath
from shardine._checkpoint.values import Encoder
from shardine._compat.modules import COMPILED_PREFIX


def _nested(leaves: list[tuple[tuple[Any, ...], Any]]) -> Any:
    """Positions in a trail are those of lists."""
    if not leaves[0][0]:
        return leaves[0][1]
    members: dict[Any, list[tuple[tuple[Any, ...], Any]]] = {}
    for trail, value in leaves:
        members.setdefault(trail[0], []).append((trail[1:], value))
    if isinstance(leaves[0][0][0], int):  # an empty dict in it has left no key
        return [_nested(members[i]) if i in members else {} for i in range(max(members) + 1)]
    return {key: _nested(each) for key, each in members.items()}


def _like(saved: Any, present: Any) -> Any:
    """With the keys, the empty members and the class that the program's own value has."""
    if isinstance(saved, list) and isinstance(present, list) and len(saved) == len(present):
        return list(map(_like, saved, present))
    if not (isinstance(saved, dict) and isinstance(present, dict)):
        return saved
    own_keys = {str(key): key for key in present}
    has_numbers = any(isinstance(key, int) for key in present)
    result = copy.copy(present)
    result.clear()
    result |= {key: each for key, each in present.items() if isinstance(each, Mapping) and not each}
    for text, each in saved.items():
        key = own_keys.get(text, int(text) if has_numbers and str(text).isdecimal() else text)
        result[key] = _like(each, present.get(key))
    return result


def _unflattened(saved: dict[str, Any], names: list[list[str]]) -> dict[str, Any]:
    """For `flatten_optimizer_state_dict`, which repeats a group's options for each parameter."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in saved.items():
        kind, _, rest = key.partition(".")
        name, _, member = rest.rpartition(".")
        parts.setdefault(kind, {}).setdefault(name, {})[member] = value
    options = parts["param_groups"]
    members = [[name for name in group if name in options] for group in names]
    groups = [options[group[0]] | {"params": group} for group in members if group]
    return {"state": parts["state"], "param_groups": groups}


def _telling_options() -> set[str]:
    """Those by which optimizers differ. Old versions of torch lack `decoupled_weight_decay`."""
    options = [_C.Rule(name).defaults().keys() for name in _C.rule_names()]
    shared = set(options[0]).intersection(*options)
    return set().union(*options) - shared - {"decoupled_weight_decay"}


class _Items(Encoder):
    """As an encoder, it gives a tensor's key in place of its index."""

    def __init__(self, path: AnyPath, entries: list[Entry], shows_progress: bool) -> None:
        super().__init__()
        self._path, self._folder = path, dcp_files.Folder(path, shows_progress)
        self._names: dict[int, list[str]] = {}
        for entry in entries:
            for name, each in entry.state().items() if isinstance(entry, ModelEntry) else ():
                self._names.setdefault(id(each), []).append(name)
        #: On the meta device, but for those that were inside a pickled value.
        self.examples: dict[str, Tensor] = {}
        self._keys: dict[int, str] = {}

    def _tensor(self, tensor: Tensor, trail: Any) -> Any:  # noqa: ARG002
        key = self._keys.setdefault(id(tensor), f"#{len(self._keys)}")
        self.examples[key] = tensor
        return {"$tensor": key}

    def _misfit(self, fault: str) -> RuntimeError:
        return RuntimeError(f"[shardine.load] {self._path}: {fault}. Nothing was loaded.")

    def _saved(self, entry: Entry) -> Any:
        trails, leaves = self._folder.trails, {}
        for key, trail in trails.items():
            for end in range(1, len(trail) + 1) if key.startswith(entry.name) else ():
                if ".".join(map(str, trail[:end])) == entry.name:
                    leaves[key] = trail[end:]
        if not leaves and isinstance(entry, ModelEntry):  # torchtitan saves it without a name
            leaves = {key: trail for key, trail in trails.items() if key in entry.names}
        if not leaves:
            names = list(
                dict.fromkeys(
                    ".".join(map(str, each[:-1][:2])) or each[0] for each in trails.values()
                )
            )
            raise self._misfit(f"it holds no {entry.name!r}, only {names!s:.300}")
        values = {key: self._folder.example_of(key) for key in leaves}
        for key, example in values.items():
            if example is not None:
                self.examples[key], self._keys[id(example)] = example, key
        values |= self._folder.values([key for key, each in values.items() if each is None])
        return _nested([(trail, values[key]) for key, trail in leaves.items()])

    def _optimizer(self, entry: OptimizerEntry, saved: Any) -> Any:
        """Its parameters are put in the order of the program's, by name where both have one."""
        own = entry.groups()
        if isinstance(saved, dict) and "param_groups" not in saved:
            by_group = [
                [name for x in group for name in self._names.get(id(x), ())] for group in own
            ]
            saved = _unflattened(saved, by_group)
        groups = saved["param_groups"] if isinstance(saved, dict) else []
        sizes = [len(group["params"]) for group in groups]
        if sizes != list(map(len, own)):
            raise self._misfit(
                f"the parameter groups of {entry.name!r} have the sizes {sizes}, and those of the "
                f"optimizer here {list(map(len, own))}"
            )
        telling = _telling_options()
        for there, here in zip(groups, entry.options(), strict=True):
            if odd := sorted((there.keys() ^ here.keys()) & telling):
                raise self._misfit(
                    f"{entry.name!r} is of another optimizer than {entry.type}: only one of the "
                    f"two has {', '.join(odd)}"
                )
        stored: dict[str, Any] = {"param_groups": [], "parameters": [], "state": {}}
        for group, parameters in zip(groups, own, strict=True):
            listed = {
                str(each).replace(COMPILED_PREFIX, ""): str(each) for each in group.pop("params")
            }
            stored["param_groups"].append(
                {"size": len(listed), "options": self.encode(group, entry.name)}
            )
            for by_position, parameter in zip(listed, parameters, strict=True):
                names = [] if by_position.isdecimal() else self._names.get(id(parameter), [])
                name = next(
                    (each for each in names if each in listed), None if names else by_position
                )
                if name is None:
                    raise self._misfit(
                        f"{entry.name!r} does not have {names[0]!r} in the same group"
                    )
                state = saved.get("state", {}).get(listed[name], {})
                shapes = {x.shape for x in state.values() if isinstance(x, Tensor) and x.dim()}
                shape = shapes.pop() if len(shapes) == 1 else parameter.shape
                stored["state"][f"#{len(stored['parameters'])}"] = self.encode(state, entry.name)
                stored["parameters"].append(json.loads(_C.tensor_type(parameter.dtype, shape)))
        return stored

    def item_for(self, entry: Entry) -> dict[str, Any]:
        saved = self._saved(entry)
        if isinstance(entry, OptimizerEntry):
            value = self._optimizer(entry, saved)
        elif isinstance(entry, ModelEntry) and isinstance(saved, dict):
            value = self.members(
                {k.replace(COMPILED_PREFIX, ""): v for k, v in saved.items()}, entry.name
            )
        else:
            value = self.encode(_like(saved, entry.present()), entry.name)
        return {"kind": entry.kind, "type": entry.type, "value": value}

    def read(self, boxes: list[dcp_files.Box]) -> list[Tensor]:
        stored = iter(self._folder.boxes([x for x in boxes if self.examples[x[0]].is_meta]))

        def part(tensor: Tensor, offsets: Any, sizes: Any) -> Tensor:
            where = tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
            return tensor[where].clone(memory_format=torch.contiguous_format)

        return [
            next(stored) if self.examples[key].is_meta else part(self.examples[key], *box)
            for key, *box in boxes
        ]


def described(
    path: AnyPath, entries: list[Entry], shows_progress: bool
) -> tuple[str, dict[str, Tensor], Callable[[list[dcp_files.Box]], list[Tensor]]]:
    """For `_C.load`: the JSON of the items, an example of each tensor, and what reads boxes."""
    items = _Items(path, entries, shows_progress)
    found = {each.name: items.item_for(each) for each in entries if each.kind != "random"}
    return json.dumps(found), items.examples, items.read
