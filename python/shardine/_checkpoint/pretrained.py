"""Runs `save_pretrained`, and the loaders of transformers and peft, on a sharded model."""

import contextlib
import contextvars
import copy
import functools
import glob
import inspect
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardine import _C, _groups
from shardine._checkpoint import framework_folders, transfers, unsharded
from shardine._checkpoint.hugging_face import is_peft, is_pretrained
from shardine._checkpoint.paths import path_of
from shardine._checkpoint.ranks import text_of_first
from shardine._compat.modules import COMPILED_PREFIX
from shardine._fsdp_module import unsharded_class
from shardine._full_state import widest_group

_LIBRARIES = {"accelerate", "diffusers", "peft", "shardine", "transformers"}

#: Set while a library's own `save_pretrained` runs on what Shardine has prepared for it.
is_prepared = contextvars.ContextVar("is_prepared", default=False)


def is_overridden(thing: object, method: str) -> bool:
    """Whether the method is a user's, of which it is unknown what it reads, and on which rank."""
    cls = unsharded_class(thing)
    return _is_users(getattr(cls, method, None))


def _is_users(method: object) -> bool:
    module = getattr(method, "__module__", None) or "shardine"
    return module.partition(".")[0] not in _LIBRARIES


def names_in_files(model: Any) -> set[str] | None:
    """Of a model with adapters, the parameters that peft may save or load. None means all.

    That leaves out the frozen matrices of the base model, apart from its embeddings.
    """
    if not is_peft(model):
        return None
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    prefixes = [PEFT_TYPE_TO_PREFIX_MAPPING.get(c.peft_type) for c in model.peft_config.values()]
    embeddings: set[int] = set()
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):  # it need not have any
            embeddings.update(map(id, getattr(model, getter)().parameters()))
    return {
        name
        for name, each in model.named_parameters()
        if each.requires_grad
        or each.dim() < 2
        or id(each) in embeddings
        or model.peft_config.keys() & name.split(".")
        or any(prefix in name for prefix in prefixes if prefix)
    }


def writing(
    model: Any, folder: str | os.PathLike[str], *, is_collective: bool = False, call: str = "save"
) -> contextlib.AbstractContextManager[Path]:
    """A hidden folder for the model's files: for this rank alone, or for all the job's."""
    adapters = map(glob.escape, model.peft_config if is_peft(model) else ())
    protected = [*framework_folders.WEIGHTS, *(f"{name}/adapter_model.*" for name in adapters)]
    return framework_folders.writing(
        folder, is_collective=is_collective, protected=protected, operation=call
    )


def _call_prepared(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = is_prepared.set(True)
    try:
        return method(*args, **kwargs)
    finally:
        is_prepared.reset(token)


def export_adapters(group: _C.Group, model: Any, folder: str | os.PathLike[str]) -> None:
    """Collective: the first rank writes what peft writes."""
    for name, shard in unsharded.shards_of(model).items():
        if shard.device_mesh.size() > 1 and _groups.group_of(shard.device_mesh) is not group:
            raise ValueError(
                f"[shardine.export] {name!r} is sharded over other ranks than those that export "
                "it. Call export on all of those, with their mesh."
            )

    folder = path_of(folder, "export")

    def write() -> None:
        # transformers writes on the job's rank 0 alone, which need not be among these ranks.
        vars(model)["should_save_on_this_rank"] = bool
        try:
            with writing(model, folder, call="export") as written:
                _call_prepared(type(model).save_pretrained, model, os.fspath(written))
        finally:
            del vars(model)["should_save_on_this_rank"]

    is_first = unsharded.is_first(group, "export")
    unsharded.write_unsharded(
        group, model, folder, write if is_first else None, names_in_files(model)
    )


def _save_given(model: Any, state: Mapping[str, Any], save: Callable[[], object]) -> None:
    """peft computes a prompt from its encoder, whichever state dict it is given."""
    given = {key.replace(COMPILED_PREFIX, ""): each for key, each in state.items()}
    stand_ins = {}
    for name, shard in model.named_parameters():
        if name.startswith("prompt_encoder.") and isinstance(shard, DTensor):
            if name not in given:
                raise ValueError(
                    f"[shardine.save] the state_dict lacks {name!r}, from which peft computes the "
                    "prompt. Leave state_dict out, and call save_pretrained on every rank."
                )
            stand_ins[id(shard)] = nn.Parameter(given[name], shard.requires_grad)
    with unsharded.showing(model, stand_ins):
        save()


def _save_hidden(
    save: Any, model: Any, args: Any, kwargs: Any, is_asked: bool, *, is_collective: bool = False
) -> Any:
    """Calls the model's `save_pretrained` on a hidden folder, and uploads after the commit."""
    method = functools.partial(_call_prepared, save, model)
    given = args[0] if args else kwargs.get("save_directory")
    if not isinstance(given, str | os.PathLike):  # an override with arguments of its own
        return method(*args, **kwargs)
    folder, upload = path_of(given, "save"), None
    writes = model.should_save_on_this_rank(is_asked) if is_pretrained(model) else is_asked
    with contextlib.ExitStack() as stack:
        if is_pretrained(model) and kwargs.get("push_to_hub") and isinstance(folder, Path):
            before = model._get_files_timestamps(folder) if folder.is_dir() else {}
            upload = stack.enter_context(patch.object(model, "_upload_modified_files"))
        if writes or is_collective:
            written = stack.enter_context(writing(model, folder, is_collective=is_collective))
        elif isinstance(folder, Path):
            written = folder
        else:  # the library makes the folder on every rank
            written = stack.enter_context(transfers.standing_in(folder))
        path = written if isinstance(given, Path) else os.fspath(written)
        if args:
            result = method(path, *args[1:], **kwargs)
        else:
            result = method(**kwargs | {"save_directory": path})
    if upload is not None and upload.called:
        repository = upload.call_args.args[1]
        model._upload_modified_files(folder, repository, before, **upload.call_args.kwargs)
    return result


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's own method. It is collective, unless it is given a state dict of full tensors."""
    return save_with(type(model).save_pretrained, model, args, kwargs)


def save_with(method: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    options = inspect.signature(method).bind(model, *args, **kwargs).arguments | kwargs
    state = options.get("state_dict")
    if state is not None and any(isinstance(each, DTensor) for each in state.values()):
        unsharded.is_first(widest_group(model), "save_pretrained")
        shards, state = state, {**state, **unsharded.full_tensors_for(state)}
        args = tuple(state if each is shards else each for each in args)
        kwargs = {key: state if each is shards else each for key, each in kwargs.items()}
    is_asked = options.get("is_main_process", True)
    save = functools.partial(_save_hidden, method, model, args, kwargs, is_asked)
    if not unsharded.is_sharded(model):
        return save()
    if state is not None:
        return _save_given(model, state, save)

    group = widest_group(model)
    is_first = unsharded.is_first(group, "save_pretrained")
    if _is_users(method):
        with unsharded.unsharded(model):
            result = save(is_collective=True)
        unsharded.is_first(group, "save_pretrained")
        return result

    # peft writes on every rank that is not told otherwise. Once is enough for each folder.
    folder = path_of(options["save_directory"], "save")
    destination = f"{socket.gethostname()}:{folder}" if is_asked else ""
    is_elsewhere = destination != text_of_first(group, destination) and is_peft(model)
    writes = is_asked and (is_first or is_elsewhere)
    # To convert an adapter, peft loads its initial one, which may be computed from the base model.
    converts = options.get("path_initial_model_for_weight_conversion")
    names = None if converts else names_in_files(model)
    with contextlib.ExitStack() as stack:
        if is_pretrained(model) and group is not _groups.world():  # its rank 0 may be elsewhere
            stack.enter_context(patch.object(model, "should_save_on_this_rank", bool))
        return unsharded.write_unsharded(group, model, folder, save if writes else None, names)


@contextlib.contextmanager
def saving_ties_once(model: nn.Module) -> Iterator[None]:
    """safetensors refuses tied weights, which only a model of transformers leaves out itself."""
    later = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(
        model.named_parameters()
    )

    def drop(_: object, state: dict[str, Any], prefix: str, __: object) -> None:
        for name in later:
            state.pop(prefix + name, None)

    with contextlib.ExitStack() as hooks:
        if not hasattr(model, "save_pretrained"):
            hooks.enter_context(model.register_state_dict_post_hook(drop))
        yield


def _load_adapter_in_place(model: Any, folder: str) -> None:
    import peft

    name = model.active_adapters()[0]
    result = peft.set_peft_model_state_dict(model, peft.load_peft_weights(folder, "cpu"), name)
    missing = [key for key in result.missing_keys if name in key.split(".")]
    if wrong := [*result.unexpected_keys, *missing]:
        raise RuntimeError(f"[shardine.load] {folder} is of another adapter: see {wrong[0]!r}.")


def _load_renamed(model: Any, folder: str, loaded: set[str]) -> None:
    cls = unsharded_class(model)
    with torch.random.fork_rng(devices=[]):
        opened, report = cls.from_pretrained(
            folder, config=copy.deepcopy(model.config), dtype=model.dtype, output_loading_info=True
        )
    state = opened.state_dict()
    found = state.keys() - loaded - set(report["missing_keys"])
    model.load_state_dict({key: state[key] for key in found}, strict=False)


def load(model: Any, folder: str, original: Callable[[], None]) -> None:
    """Collective: runs the Trainer's own loader on a folder that `save_pretrained` wrote.

    That loader misses two things, which are loaded here: an adapter that was added in place, and
    the weights that transformers saves under other names than the model's.
    """
    if is_peft(model):
        names = names_in_files(model)
        with unsharded.unsharded(model, names), unsharded.loading_full_tensors(model):
            if is_pretrained(model):
                _load_adapter_in_place(model, os.fspath(folder))
            else:
                original()
        return

    ties: dict[int, list[str]] = {}
    for name, each in model.named_parameters(remove_duplicate=False):
        ties.setdefault(id(each), []).append(name)
    given: set[str] = set()

    def add_ties(_: object, state: dict[str, Any], *__: object) -> None:
        for names in ties.values():
            if saved := next((name for name in names if name in state), None):
                state.update({name: state[saved] for name in names if name not in state})
        given.update(state)

    with model.register_load_state_dict_pre_hook(add_ties), unsharded.loading_full_tensors(model):
        original()
        own = set(model.state_dict()) if is_pretrained(model) else given
        if given - own and own - given:
            _load_renamed(model, folder, set(given))
