"""Adapters on a sharded base model start as peft starts them, whichever of the two came first."""

import contextlib
import copy
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardine import _C, _groups
from shardine._checkpoint import hooks, unsharded
from shardine._checkpoint.adapter_settings import changes_base_weights
from shardine._compat.dtensor import local_of
from shardine._compat.modules import own_buffers, own_children, own_parameters, shallow_copy
from shardine._first_weights import is_unfilled
from shardine._fsdp_module import unsharded_class
from shardine._parameters import ShardedParameter
from shardine._tensor import ShardedTensor

#: The members in which peft's layers keep the module that they wrap.
_WRAPPED = ("base_layer", "original_module")
_WRAPPER_IN_NAME = re.compile(r"\.(token_adapter|base_layer|original_module)(?=\.)")
#: In a model's `__dict__`: the names of the adapters that were loaded from files.
LOADED = "_shardine_loaded_adapters"


@contextlib.contextmanager
def _drawing_as_first(group: _C.Group) -> Iterator[None]:
    """Collective: a rank with another seed borrows the first rank's generator."""
    first = group.broadcast(torch.get_rng_state())
    with torch.random.fork_rng(devices=[], enabled=not torch.equal(first, torch.get_rng_state())):
        torch.set_rng_state(first)
        yield


@contextlib.contextmanager
def showing_base(config: Any, layer: nn.Module) -> Iterator[None]:
    """Collective for a method that computes an adapter from its layer, such as DoRA or PiSSA."""
    shard = next((each for each in layer.parameters() if isinstance(each, ShardedTensor)), None)
    is_read = changes_base_weights(config) or getattr(config, "use_dora", False)
    if shard is None or shard.is_meta or not is_read:
        yield
        return
    with (
        _drawing_as_first(_groups.group_of(shard.device_mesh)),
        unsharded.unsharded(layer, on_host=False),
    ):
        yield


def base_of(model: Any) -> tuple[Any, str]:
    """The model that the adapters were added to, and what its names start with."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    path = next(path for path, each in model.named_modules() if each is base)
    return base, path and f"{path}."


def _adapter_in(model: Any, name: str) -> str | None:
    return next((part for part in name.split(".") if part in model.peft_config), None)


def base_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Each name that the base model had before it got adapters, with the name that it has now."""
    prefix = base_of(model)[1]
    return {
        _WRAPPER_IN_NAME.sub("", name.removeprefix(prefix)): name
        for name in names
        if name.startswith(prefix) and not _adapter_in(model, name)
    }


def _adapters_tensors(model: Any) -> Iterator[tuple[str, str, Tensor]]:
    """Each with its name and its adapter's."""
    for path, module in model.named_modules(remove_duplicate=False):
        for key, each in (own_parameters(module) | own_buffers(module)).items():
            if each is not None and (adapter := _adapter_in(model, name := f"{path}.{key}")):
                yield name, adapter, each


def _is_empty(model: Any, name: str, tensor: Tensor) -> bool:
    if tensor.is_meta:
        return True
    if known := ShardedParameter.find(tensor):
        return known.core.options.may_be_unfilled and _C.is_unfilled(local_of(tensor))
    path, _, key = name.rpartition(".")
    return is_unfilled(model.get_submodule(path), key, tensor)


def empty_names(group: _C.Group, model: Any) -> set[str]:
    """Collective, since a rank may have no rows: the adapters' tensors that have no values."""
    own = [name for name, _, each in _adapters_tensors(model) if _is_empty(model, name, each)]
    reports = group.agree("load", "the adapters of a model", json.dumps(own).encode())
    return {name for each in reports for name in json.loads(each or b"[]")}


def independent_names(model: Any, empty: set[str]) -> set[str]:
    """The adapters' tensors that a load of the base weights need not fill.

    `start` fills the empty ones. One with values can stay unless it was made from other weights.
    """
    names = set()
    for name, adapter, _ in _adapters_tensors(model):
        is_derived = any(part in name for part in ("modules_to_save", "magnitude", "tokens_"))
        can_stay = not changes_base_weights(model.peft_config[adapter]) and (
            not is_derived or adapter in vars(model).get(LOADED, ())
        )
        if not name.startswith("prompt_encoder.") if name in empty else can_stay:
            names.add(name)
    return names


def _without_adapters(module: Any, twins: dict[nn.Module, Any]) -> Any:
    """A copy of the modules that shares their tensors."""
    if module is None or module in twins:
        return twins.get(module)
    if inner := next((key for key in _WRAPPED if key in own_children(module)), None):
        return _without_adapters(own_children(module)[inner], twins)
    twin = twins[module] = shallow_copy(module, unsharded_class(module))
    for key in ("_shardine", "peft_config"):
        vars(twin).pop(key, None)
    children = own_children(twin)
    children.update({key: _without_adapters(each, twins) for key, each in children.items()})
    return twin


def start(group: _C.Group, model: Any, names: set[str]) -> set[str]:
    """Collective, once the base weights are there: peft makes each empty adapter again, on a copy
    of the modules, and this one takes its values. Returns the names that are still empty."""
    import peft

    base, prefix = base_of(model)
    empty = [each for each in _adapters_tensors(model) if each[0] in names]
    flags = [(each, each.requires_grad) for each in model.parameters()]
    left = set()
    for adapter in dict.fromkeys(adapter for _, adapter, _ in empty):
        config = copy.deepcopy(model.peft_config[adapter])
        made: dict[str, Tensor] = {}
        if not config.is_prompt_learning:
            with _drawing_as_first(group), torch.device("cpu"):
                twin = peft.inject_adapter_in_model(config, _without_adapters(base, {}), adapter)
            made = dict(twin.named_parameters(remove_duplicate=False)) | dict(twin.named_buffers())
        for name, _, own in (each for each in empty if each[1] == adapter):
            value = made.get(name.removeprefix(prefix))
            if value is None or value.is_meta:
                left.add(name)
            else:
                hooks.fill_tensor(own, value)
    for parameter, requires_grad in flags:
        parameter.requires_grad_(requires_grad)
    return left
