"""Loads pretrained weights."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardine import _C
from shardine._checkpoint import adapters, hooks, hugging_face, quantized, ties
from shardine._checkpoint.loading import UnmatchedKeys
from shardine._checkpoint.model import COMPILED, ModelEntry
from shardine._checkpoint.ranks import group_for, local_path
from shardine._checkpoint.state import reshard_models
from shardine._compat.modules import COMPILED_CHILD, own_children

_Rename = Callable[[str], str | None]


def _default_rename(wrapped: nn.Module, entry: ModelEntry) -> _Rename:
    """A file may have been saved from the model with or without its wrappers."""
    is_ddp = any(
        isinstance(each, nn.parallel.DistributedDataParallel)
        for each in (wrapped, own_children(wrapped).get(COMPILED_CHILD))
    )
    published = hugging_face.renaming(entry.model, entry.names)

    def rename(key: str) -> str | None:
        key = key.replace(COMPILED, "")
        return published(key.removeprefix("module.") if is_ddp and key not in entry.names else key)

    return rename


def _with_own_keys(entry: ModelEntry, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the names that `torch.compile` has put between modules."""
    paths = (f"{path}." for path, _ in entry.model.named_modules(remove_duplicate=False))
    compiled = {path.replace(COMPILED, ""): path for path in paths if COMPILED in path}

    def own_key(name: str) -> str:
        ends = (end + 1 for end in reversed(range(len(name))) if name[end] == ".")
        end = next((end for end in ends if name[:end] in compiled), 0) if compiled else 0
        return entry.names.get(name) or compiled.get(name[:end], "") + name[end:]

    return {own_key(name): tensor for name, tensor in weights.items()}


def _load_in_place(
    group: _C.Group, path: Path, entry: ModelEntry, strict: bool, rename: _Rename
) -> UnmatchedKeys:
    may_lack = hugging_face.may_lack(entry.model)
    missing, unexpected = _C.load_weights(
        group, os.fsencode(path), lambda: [entry.load_target()], strict, rename, may_lack
    )
    return UnmatchedKeys(missing, unexpected)


def _load_through_hooks(
    group: _C.Group,
    path: Path,
    entry: ModelEntry,
    adapter_files: dict[str, Path],
    strict: bool,
    rename: _Rename,
) -> UnmatchedKeys:
    model, unmatched = entry.model, UnmatchedKeys([], [])

    def fill_model(
        weights: list[dict[str, Tensor]], transaction: "_C.LoadTransaction"
    ) -> "_C.ModelFit":
        backup = hooks.Backup(model)
        transaction.on_undo(backup.restore)
        transaction.on_commit(entry.commit)
        hooked = hooks.HookedLoad(model, backup)
        if adapter_files:
            results = [
                adapters.load(model, name, file, state, hooked)
                for (name, file), state in zip(adapter_files.items(), weights, strict=True)
            ]
        else:
            for tensor in (*model.parameters(), *model.buffers()):  # a hook may write to any
                backup.add(tensor)
            state = _with_own_keys(entry, weights[0])
            results = [hooked.run(lambda: hooks.load_state_dict(model, state), set(state))]
        for missing, unexpected in results:
            unmatched.missing_keys.extend(key.replace(COMPILED, "") for key in missing)
            unmatched.unexpected_keys.extend(key.replace(COMPILED, "") for key in unexpected)
        return _C.ModelFit(*unmatched, hooked.widened, hooked.fills_any)

    files = [os.fsencode(each) for each in adapter_files.values() or [path]]
    may_lack = hugging_face.may_lack(model)
    _C.load_mapped(group, os.fsencode(path), files, fill_model, strict, rename, may_lack)
    return unmatched


def _compute_unsaved(entry: ModelEntry, missing: list[str]) -> None:
    """Takes out of `missing` what a model of transformers expects no file to hold."""
    if not (names := list(filter(hugging_face.may_lack(entry.model), missing))):
        return
    state = entry.state()
    unsaved = {name: state[name] for name in names if isinstance(state.get(name), Tensor)}
    for name, value in hugging_face.computed_values(entry.model, unsaved).items():
        hooks.fill_tensor(unsaved[name], value)
    missing[:] = [name for name in missing if name not in unsaved or unsaved[name].is_meta]


def load_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    rename: Callable[[str], str | None] | None = None,
    mesh: DeviceMesh | None = None,
    alone: bool = False,
) -> UnmatchedKeys:
    """Collective: fills a model from a safetensors file, an index, or a folder with either.

    The model may be sharded, and on the meta device. Each rank reads only its rows. Tensors are
    cast, and the modules' load hooks run, as in `load_state_dict`. A PEFT model also takes a folder
    of adapters. If anything does not fit, or nothing is filled, all ranks raise.

    `rename` gives the model's name for a key of the files, or None to pass it over. The default
    follows Hugging Face's rules for a base model's prefix, old names, and keys to ignore.
    """
    reshard_models([model])
    group, entry = group_for(mesh, alone), ModelEntry("model", model, is_pretrained=True)
    state = entry.state()
    is_plain = entry.is_own_tensors(state) and not (
        hooks.has_load_hooks(entry.model) or any(map(quantized.is_quantized, state.values()))
    )
    path = local_path(path, "load")
    if adapter_files := adapters.files_at(path, entry.model):
        return _load_through_hooks(group, path, entry, adapter_files, strict, rename or str)

    adapters.check_none_is_dropped(path)
    generation_config = hugging_face.published_generation_config(entry.model, path)
    path = hugging_face.weights_at(entry.model, path)
    renamed = functools.cache(rename or _default_rename(model, entry))
    with ties.untying(group, path, entry.model, renamed):
        if is_plain:
            unmatched = _load_in_place(group, path, entry, strict, renamed)
        else:
            unmatched = _load_through_hooks(group, path, entry, {}, strict, renamed)
    _compute_unsaved(entry, unmatched.missing_keys)
    if generation_config is not None:
        entry.model.generation_config = generation_config
    return unmatched
