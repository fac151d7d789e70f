"""Loads weights through a model's own load hooks. See Note [Load hooks] in mapped_weights.h."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardine import _C, _dtensor
from shardine._checkpoint.entries import Copies
from shardine._checkpoint.meta import leave_meta_device, replace_rows
from shardine._checkpoint.quantized import has_scales, is_subclass
from shardine._compat.dtensor import local_of
from shardine._compat.modules import (
    CHECKPOINT_WRAPPERS,
    OWN_LOADER,
    IncompatibleKeys,
    load_own_state,
    load_post_hooks,
    load_pre_hooks,
    non_persistent_keys,
    own_buffers,
    own_children,
    own_parameters,
)
from shardine._fsdp_module import unsharded_class
from shardine._tensor.subclasses import plain_parts

#: Their pre-hooks only shard a tensor, or take a wrapper's name out of its key.
_PASSIVE = ("shardine.", CHECKPOINT_WRAPPERS)


def is_from(code: object, packages: str | tuple[str, ...]) -> bool:
    return (getattr(code, "__module__", None) or "").startswith(packages)


def overrides(module: nn.Module, method: str, passive: tuple[str, ...] = ()) -> bool:
    """The overrides of torch's norms only add or drop running statistics, as the engine does."""
    own = getattr(unsharded_class(module), method)
    return method in vars(module) or not is_from(own, ("torch.nn.modules.", *passive))


def sees_saved_tensors(module: nn.Module, passive: tuple[str, ...]) -> bool:
    """Whether it has code from outside those packages that runs before the tensors are copied."""
    return overrides(module, OWN_LOADER, passive) or not all(
        is_from(each, passive) for each in load_pre_hooks(module)
    )


def has_early_hook(module: nn.Module, passive: tuple[str, ...] = _PASSIVE) -> bool:
    """The same, but for a quantized layer, where `ModelEntry` does what the hooks would."""
    return not has_scales(module) and sees_saved_tensors(module, passive)


def has_load_hooks(model: nn.Module, passive: tuple[str, ...] = _PASSIVE) -> bool:
    """Whether `load_state_dict` would do more than copy each tensor to the one of its name."""
    return overrides(model, "load_state_dict") or any(
        load_post_hooks(module) or has_early_hook(module, passive) for module in model.modules()
    )


def _visit(
    module: nn.Module, state: dict[str, Any], prefix: str, keys: Any, errors: list[str]
) -> None:
    load_own_state(module, state, prefix, keys, errors)
    by_child: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, value in state.items():
        name, dot, _ = key.removeprefix(prefix).partition(".")
        if dot and key.startswith(prefix):
            by_child[name][key] = value
    for name, child in own_children(module).items():
        if child is not None:
            _visit(child, by_child[name], f"{prefix}{name}.", keys, errors)
    for hook in load_post_hooks(module):
        hook(module, keys)


def load_state_dict(model: nn.Module, state: dict[str, Tensor]) -> Any:
    """As torch's with `strict=False`, in linear time: torch searches all keys for each child."""
    if overrides(model, "load_state_dict"):
        return model.load_state_dict(state, strict=False)
    keys = IncompatibleKeys([], [])
    errors: list[str] = []
    _visit(model, collections.OrderedDict(state), "", keys, errors)
    if errors:
        raise RuntimeError(f"[shardine.load] {errors[0]} Nothing was loaded.")
    return keys


def _rows_of(value: Tensor, own: Tensor) -> Tensor:
    if not isinstance(own, DTensor):
        return value
    if isinstance(value, DTensor):
        return local_of(_dtensor.shard_like(value, own))
    return _dtensor.own_rows(value, own)


def fill_tensor(own: Tensor, value: Tensor) -> None:
    """Gives a tensor, which may be sharded or on the meta device, its part of a full one."""
    if is_subclass(own):
        with torch.no_grad():
            own.copy_(value)  # which quantizes it
        return
    rows = _rows_of(value.detach(), own)
    if own.is_meta:
        leave_meta_device(own, rows)
    else:
        copies = Copies()
        copies.pairs.append((own, rows))
        copies.run()


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, own in (own_parameters(module) | own_buffers(module)).items():
        if own is not None and name not in non_persistent_keys(module):
            yield name, own


def bytes_of(tensor: Tensor, own: Tensor) -> Tensor:
    return tensor.detach().to("cpu", own.dtype).reshape(-1).view(torch.uint8)


class Backup:
    """What a load may change of a model: its tensors, where they are, and its extra state."""

    def __init__(self, model: nn.Module) -> None:
        self._rows: dict[int, tuple[Tensor, Tensor]] = {}
        self._lazy: list[tuple[Tensor, type[Tensor], Tensor]] = []
        self._slots: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (slots, dict(slots))
            for module in model.modules()
            for slots in (own_parameters(module), own_buffers(module), own_children(module))
        ]
        self._extra = [
            (module, copy.deepcopy(module.get_extra_state()))
            for module in model.modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and type(module).set_extra_state is not nn.Module.set_extra_state
        ]

    def add(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self._lazy.append((tensor, type(tensor), tensor.data))
        elif is_subclass(tensor):
            for each in plain_parts(local_of(tensor)):
                self.add(each)
        elif id(tensor) not in self._rows:
            rows = local_of(tensor).detach()
            self._rows[id(tensor)] = tensor, rows.to("meta" if rows.is_meta else "cpu", copy=True)

    def restore(self) -> None:
        for slots, before in self._slots:
            slots.clear()
            slots.update(before)
        copies = Copies()
        for tensor, rows in self._rows.values():
            if rows.is_meta:
                if not tensor.is_meta:
                    replace_rows(tensor, rows)
            elif (local_of(tensor).shape, tensor.dtype) == (rows.shape, rows.dtype):
                copies.pairs.append((tensor, rows))
            else:
                tensor.data = rows.to(tensor.device)
        copies.run()
        for tensor, cls, empty in self._lazy:
            tensor.data, tensor.__class__ = empty, cls
        for module, state in self._extra:
            module.set_extra_state(state)


class HookedLoad:
    """Lets `load_state_dict` fill shards and meta tensors from full ones, and notes what it did."""

    def __init__(self, model: nn.Module, backup: Backup) -> None:
        self._model, self._backup = model, backup
        #: By the id of the model's tensor: the key that filled it, and the rows.
        self._filled: dict[int, tuple[str, Tensor]] = {}
        self._tensors: dict[str, Tensor] = {}
        self._visited: set[nn.Module] = set()
        self._keys: Any = IncompatibleKeys([], [])
        self.widened: list[str] = []
        self.fills_any = False
        self._source = ""
        self._progress = _C.ByteProgress("load", 0, False)

    def prepare_for_all(self, source: str, shows_progress: bool) -> None:
        """For a load of the whole model from those files. A hook may write to any tensor."""
        tensors = [*self._model.parameters(), *self._model.buffers()]
        for tensor in tensors:
            self._backup.add(tensor)
        sizes = (0 if nn.parameter.is_lazy(each) else local_of(each).nbytes for each in tensors)
        self._source, self._progress = (
            f"{source}: ",
            _C.ByteProgress("load", sum(sizes), shows_progress),
        )

    def run(self, load: Callable[[], Any], offered: set[str]) -> tuple[list[str], list[str]]:
        """The missing and the unexpected keys of `load`, which was `offered` those."""
        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                hooks.enter_context(module.register_load_state_dict_pre_hook(self._last_hook))
            result = load()
        keys = result if hasattr(result, "missing_keys") else self._keys
        # One name of a tie is enough.
        missing = [
            key for key in keys.missing_keys if id(self._tensors.get(key)) not in self._filled
        ]
        reported = {id(self._tensors.get(key)) for key in missing}
        for prefix, module in self._model.named_modules():
            for name, own in _own_tensors(module):
                if own.is_meta and id(own) not in reported:  # a copy into it did nothing
                    missing.append(f"{prefix}.{name}".removeprefix("."))
                    reported.add(id(own))
                if module not in self._visited and not self.fills_any:  # it copies by itself
                    self.fills_any = not offered.issubset(keys.unexpected_keys)
        return missing, list(keys.unexpected_keys)

    def _last_hook(self, module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._visited.add(module)
        self._keys = IncompatibleKeys(*rest[2:4])
        if has_scales(module) and f"{prefix}weight" in state:
            raise self._refusal(
                f"{prefix}weight",
                "is quantized by bitsandbytes, and the load needs full tensors. Use "
                "shardine.from_pretrained",
            )
        for name, own in _own_tensors(module):
            self._tensors[key := prefix + name] = own
            if isinstance(state.get(key), Tensor) and state[key] is not own:
                state[key] = self._take(key, state[key], own)
        if isinstance(extra := state.get(f"{prefix}_extra_state"), Tensor):
            state[f"{prefix}_extra_state"] = extra.clone()  # which outlives the file
            self.fills_any |= type(module).set_extra_state is not nn.Module.set_extra_state

    def _take(self, key: str, saved: Tensor, own: Tensor) -> Tensor:
        """What is left for torch to copy."""
        if saved.dtype == torch.bits8:
            raise self._refusal(key, "has a dtype that is not supported. Dequantize the weights")
        is_shard = isinstance(saved, DTensor) and saved.shape == own.shape
        value = saved if is_shard else _C.weight_for(saved, own.dtype, own.shape)
        if value is None:
            raise self._refusal(
                key, f"has the shape {list(saved.shape)}, and {list(own.shape)} here"
            )
        if value.is_meta:
            return own
        rows = _rows_of(value, own)
        other, before = self._filled.setdefault(id(own), (key, rows))
        if other != key and not torch.equal(bytes_of(rows, own), bytes_of(before, own)):
            raise self._refusal(key, f"differs from {other!r}, and they are tied here. Untie them")
        if _C.is_widened(value.dtype, own.dtype):
            self.widened.append(key)
        self.fills_any |= not key.endswith("num_batches_tracked")  # a batch norm makes one up
        self._backup.add(own)
        self._progress.advance(rows.numel() * own.element_size())
        if not (own.is_meta or isinstance(own, DTensor)):
            return value
        fill_tensor(own, value)
        return own

    def _refusal(self, key: str, fault: str) -> RuntimeError:
        return RuntimeError(
            f"[shardine.load] {self._source}the weight {key!r} {fault}. Nothing was loaded."
        )
