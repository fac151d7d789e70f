"""Loads pretrained weights."""

import functools
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardine import _C
from shardine._checkpoint import (
    adapters,
    conversions,
    hooks,
    hugging_face,
    mapped,
    new_adapters,
    pickled,
    quantized,
    ties,
)
from shardine._checkpoint.loading import UnmatchedKeys
from shardine._checkpoint.mapped import Rename
from shardine._checkpoint.model import ModelEntry
from shardine._checkpoint.paths import AnyPath, path_of
from shardine._checkpoint.ranks import group_for
from shardine._checkpoint.state import reshard_models
from shardine._checkpoint.unsharded import sharded_like
from shardine._compat.modules import COMPILED_CHILD, COMPILED_PREFIX, own_children


class _Names:
    """Finds a model's name for each key of full weights, and which names the files may lack."""

    def __init__(
        self, group: _C.Group, wrapped: nn.Module, entry: ModelEntry, rename: Rename | None
    ) -> None:
        model, self._own = entry.model, entry.names
        #: A file may have been saved from the model with or without its wrappers.
        self._is_ddp = any(
            isinstance(each, nn.parallel.DistributedDataParallel)
            for each in (wrapped, own_children(wrapped).get(COMPILED_CHILD))
        )
        self.base, self._prefix = model, ""
        self._now = {name: name for name in entry.names}
        self.empty: set[str] = set()
        self.of_adapters: set[str] = set()
        if hugging_face.is_peft(model):
            self.base, self._prefix = new_adapters.base_of(model)
            self._now = new_adapters.base_names(model, entry.names)
            self.empty = new_adapters.empty_names(group, model)
            self.of_adapters = new_adapters.independent_names(model, self.empty)
        self.importer = None
        if rename is None and hugging_face.is_pretrained(self.base):
            self.importer = conversions.Importer(self.base, self._now)
        self.rename: Rename = functools.cache(rename or self._rename)

    def _rename(self, key: str) -> str | None:
        key = key.replace(COMPILED_PREFIX, "")
        key = key.removeprefix("module.") if self._is_ddp and key not in self._own else key
        name = self.importer.rename(key) if self.importer else key
        return name and self._now.get(name, name)

    def is_unsaved(self, name: str) -> bool:
        return hugging_face.may_lack(self.base)(name.removeprefix(self._prefix))

    def may_lack(self, name: str) -> bool:
        return name in self.of_adapters or self.is_unsaved(name)

    def convert(self, weights: dict[str, Tensor], state: dict[str, Tensor]) -> None:
        """In place. Of each tensor that it makes, it keeps this rank's shard."""
        for name, full in self.importer.converted(weights) if self.importer else ():
            own = self._now.get(name, name)
            weights[own] = sharded_like(full, state.get(own))


def _with_own_keys(entry: ModelEntry, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the names that `torch.compile` has put between modules."""
    paths = (f"{path}." for path, _ in entry.model.named_modules(remove_duplicate=False))
    compiled = {
        path.replace(COMPILED_PREFIX, ""): path for path in paths if COMPILED_PREFIX in path
    }

    def own_key(name: str) -> str:
        ends = (end + 1 for end in reversed(range(len(name))) if name[end] == ".")
        end = next((end for end in ends if name[:end] in compiled), 0) if compiled else 0
        return entry.names.get(name) or compiled.get(name[:end], "") + name[end:]

    return {own_key(name): tensor for name, tensor in weights.items()}


def _load_in_place(
    group: _C.Group, path: AnyPath, entry: ModelEntry, strict: bool, names: _Names
) -> UnmatchedKeys:
    return UnmatchedKeys(
        *_C.load_weights(
            group,
            os.fsencode(path),
            lambda: [entry.load_target()],
            strict,
            names.rename,
            names.may_lack,
        )
    )


_Results = list[tuple[list[str], list[str]]]


def _load_through_hooks(
    entry: ModelEntry,
    load: Callable[[list[dict[str, Tensor]], hooks.HookedLoad], _Results],
    open_files: Callable[..., None],
) -> UnmatchedKeys:
    """`open_files` is `mapped.load` without its `fill`."""
    unmatched = UnmatchedKeys([], [])

    def fill_model(
        weights: list[dict[str, Tensor]], transaction: "_C.LoadTransaction"
    ) -> "_C.ModelFit":
        backup = hooks.Backup(entry.model)
        transaction.on_undo(backup.restore)
        transaction.on_commit(entry.commit)
        hooked = hooks.HookedLoad(entry.model, backup)
        for missing, unexpected in load(weights, hooked):
            unmatched.missing_keys.extend(key.replace(COMPILED_PREFIX, "") for key in missing)
            unmatched.unexpected_keys.extend(key.replace(COMPILED_PREFIX, "") for key in unexpected)
        return _C.ModelFit(*unmatched, hooked.widened, hooked.fills_any)

    open_files(fill=fill_model)
    return unmatched


def _load_adapters(
    group: _C.Group, path: AnyPath, entry: ModelEntry, strict: bool, rename: Rename
) -> UnmatchedKeys:
    model, files = entry.model, adapters.files_at(path, entry.model)

    def load(weights: list[dict[str, Tensor]], hooked: hooks.HookedLoad) -> _Results:
        pairs = zip(files.items(), weights, strict=True)
        return [adapters.load(model, name, file, state, hooked) for (name, file), state in pairs]

    opening = functools.partial(mapped.load, group, path, list(files.values()))
    options = {"strict": strict, "rename": rename, "may_lack": hugging_face.may_lack(model)}
    unmatched = _load_through_hooks(entry, load, functools.partial(opening, **options))
    vars(model).setdefault(new_adapters.LOADED, set()).update(files)
    return unmatched


def _load_full_tensors(
    group: _C.Group, path: AnyPath, entry: ModelEntry, strict: bool, names: _Names
) -> UnmatchedKeys:
    model = entry.model

    def load(weights: list[dict[str, Tensor]], hooked: hooks.HookedLoad) -> _Results:
        hooked.prepare_for_all(str(path), group.rank == 0)
        names.convert(weights[0], entry.state())
        state = _with_own_keys(entry, weights[0])
        return [hooked.run(lambda: hooks.load_state_dict(model, state), set(state))]

    options: dict[str, Any] = {"strict": strict, "rename": names.rename, "may_lack": names.may_lack}
    return _load_through_hooks(
        entry, load, functools.partial(mapped.load, group, path, [path], **options)
    )


def _needs_full_tensors(group: _C.Group, path: AnyPath, entry: ModelEntry, names: _Names) -> bool:
    """Collective."""
    state = entry.state()
    if (
        not entry.is_own_tensors(state)
        or hooks.has_load_hooks(entry.model)
        or any(map(quantized.is_quantized, state.values()))
        or pickled.find(path)
    ):
        return True
    if names.importer is None or not names.importer.may_convert:
        return False
    for key in _C.keys_of_weights(group, os.fsencode(path)):
        names.rename(key)
    return names.importer.converts


def _fill_the_rest(group: _C.Group, entry: ModelEntry, names: _Names, missing: list[str]) -> None:
    """Computes what no file is expected to hold, and takes that out of `missing`."""
    if unsaved_names := list(filter(names.is_unsaved, missing)):
        state = entry.state()
        unsaved = {x: state[x] for x in unsaved_names if isinstance(state.get(x), Tensor)}
        for name, value in hugging_face.computed_values(names.base, unsaved).items():
            hooks.fill_tensor(unsaved[name], value)
        missing[:] = [name for name in missing if name not in unsaved or unsaved[name].is_meta]
    if not names.of_adapters.isdisjoint(missing):
        settled = names.of_adapters - new_adapters.start(
            group, entry.model, names.empty & {*missing}
        )
        missing[:] = [name for name in missing if name not in settled]


def load_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    rename: Callable[[str], str | None] | None = None,
    mesh: DeviceMesh | None = None,
    alone: bool = False,
) -> UnmatchedKeys:
    """Collective: fills a model from a file of weights, an index, or a folder with either.

    The model may be sharded, and on the meta device. Each rank reads only its rows. Tensors are
    cast, and the modules' load hooks run, as in `load_state_dict`. A PEFT model takes a folder of
    adapters, or its base model's weights, after which its empty adapters start as peft starts them.
    If anything does not fit, or nothing is filled, all ranks raise.

    `rename` gives the model's name for a key of the files, or None to pass it over. The default
    follows the rules of transformers for prefixes, old names, fused layouts and keys to ignore.
    """
    reshard_models([model])
    group, entry = group_for(mesh, alone), ModelEntry("model", model, is_pretrained=True)
    entry.state()
    path = path_of(path, "load")
    if adapters.files_at(path, entry.model):
        return _load_adapters(group, path, entry, strict, rename or str)

    adapters.check_none_is_dropped(path)
    names = _Names(group, model, entry, rename)
    generation_config = hugging_face.published_generation_config(names.base, path)
    path = hugging_face.weights_at(names.base, path)
    load = _load_full_tensors if _needs_full_tensors(group, path, entry, names) else _load_in_place
    with ties.untying(group, path, entry.model, names.rename):
        unmatched = load(group, path, entry, strict, names)
    _fill_the_rest(group, entry, names, unmatched.missing_keys)
    if names.importer:
        names.importer.remember()
    if generation_config is not None:
        names.base.generation_config = generation_config
    return unmatched
