"""Quantized weights in a checkpoint.

A tensor subclass is stored as its inner tensors, so its bits are kept and it reshards. One that is
quantized only on its way, as for float8 training, is stored as the plain weight that it holds.
bitsandbytes' layers list their scales in their state dicts, and cannot load those themselves.
"""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardine import _bitsandbytes, _dtensor
from shardine._compat.dtensor import local_of, spec_of
from shardine._former import current
from shardine._splitting import SPLITS
from shardine._tensor.classes import shard_count
from shardine._tensor.subclasses import (
    CACHED_SCALE,
    has_inner_tensors,
    has_plain_values,
    inner_tensors,
    master_of,
    plain_values,
)


def is_subclass(value: Any) -> bool:
    return isinstance(value, Tensor) and has_inner_tensors(local_of(current(value)))


def _like(local: Tensor, model: Tensor) -> Tensor:
    return _dtensor.wrap_like(local, model) if isinstance(model, DTensor) else local


def as_master(value: Any) -> Any:
    """The plain tensor that has a subclass's values, sharded as that is, or else the value."""
    master = master_of(local_of(value)) if is_subclass(value) else None
    return value if master is None else _like(master, value)


def is_quantized(value: Any) -> bool:
    return is_subclass(value) and master_of(local_of(value)) is None


def forget_cached_scale(parameter: Tensor) -> None:
    """It is of the values from before a load."""
    if getattr(local_of(parameter), CACHED_SCALE, None) is not None:
        setattr(local_of(parameter), CACHED_SCALE, None)


def _sharded_inner(name: str, key: str, inner: Tensor, weight: Tensor) -> Tensor:
    if not isinstance(weight, DTensor) or inner.shape == local_of(weight).shape:
        return _like(inner, weight)
    mesh, splits = weight.device_mesh, vars(weight).get(SPLITS)
    is_simple = all(each.is_replicate() for each in weight.placements[:-1])
    split = splits.get(key) if splits is not None and is_simple else None
    if shard_count(spec_of(weight)) > 1 and not (
        splits and is_simple and (not split or split.is_chunked)
    ):
        raise NotImplementedError(
            f"[shardine.checkpoint] the {key} of {name!r} is not split in a way that a checkpoint "
            "can state. Save it without tensor parallelism, and in even shards."
        )
    placements = (*[Replicate()] * (mesh.ndim - 1), Shard(split.dim) if split else Replicate())
    return _dtensor.wrap(
        inner, torch.Size(split.full_shape if split else inner.shape), mesh, placements
    )


def parts_of(name: str, weight: Tensor) -> dict[str, Tensor]:
    """The plain tensors that stand for a subclass, by their names in the checkpoint."""
    if (master := as_master(weight)) is not weight:
        return {name: master}
    return {
        f"{name}.{key}": _sharded_inner(name, key, inner, weight)
        for key, inner in inner_tensors(local_of(weight)).items()
    }


def stand_in(parameter: Tensor) -> Tensor:
    """The tensor that names a parameter in an optimizer's state, with its shape if one has that."""
    if not is_subclass(parameter):
        return parameter
    parts = list(parts_of("a parameter", parameter).values())
    return next((each for each in parts if each.shape == parameter.shape), parts[0])


class LateValues:
    """For an export, which dequantizes one weight at a time."""

    def __init__(self) -> None:
        self._weights: dict[int, tuple[Tensor, Tensor]] = {}
        self._placeholders: dict[int, Tensor] = {}

    def entries(self, name: str, value: Any) -> dict[str, Any]:
        """What stands for a member of a state dict."""
        if not is_subclass(value):
            return {name: value}
        if has_plain_values(local_of(value)):
            return {name: self._placeholder(value)}
        return parts_of(name, value)

    def _placeholder(self, weight: Tensor) -> Tensor:
        if id(weight) not in self._placeholders:
            local = local_of(weight)
            blank = torch.empty((), dtype=local.dtype, device=local.device).expand(local.shape)
            made = self._placeholders[id(weight)] = _like(blank, weight)
            self._weights[id(made)] = made, weight
        return self._placeholders[id(weight)]

    def of(self, placeholder: Tensor) -> Tensor | None:
        _, weight = self._weights.get(id(placeholder), (None, None))
        with torch.no_grad():
            return None if weight is None else plain_values(local_of(weight).detach())


def has_scales(module: nn.Module) -> bool:
    return _bitsandbytes.is_4bit(module) or _bitsandbytes.is_8bit(module)


def scale_names(model: nn.Module, state: dict[str, Any]) -> tuple[set[str], dict[str, nn.Module]]:
    """The keys of 8-bit layers' scales, which can be filled in place, and of 4-bit layers'."""
    in_place, rebuilt = set(), {}
    modules = {n: m for n, m in model.named_modules(remove_duplicate=False) if has_scales(m)}
    for key in state if modules else ():
        path, _, last = key.rpartition(".")
        if path in modules and last in {"SCB", "weight_format"}:
            in_place.add(key)
        path, found, _ = f".{key}".rpartition(".weight.")
        if found and path[1:] in modules:
            rebuilt[key] = modules[path[1:]]
    return in_place, rebuilt


def check_scales_come_along(names: Iterable[str], loaded: Container[str]) -> None:
    """`names` are those of scales."""
    for name in names:
        path = (
            f".{name}".rpartition(".weight.")[0][1:]
            if ".weight." in f".{name}"
            else name.rpartition(".")[0]
        )
        weight = f"{path}.weight".removeprefix(".")
        if weight in loaded and name not in loaded and not name.endswith("weight_format"):
            raise RuntimeError(
                f"[shardine.load] {weight!r} is quantized here, and the file lacks its scale "
                f"{name!r}. Quantize the model as the file is, or use from_pretrained. Nothing was "
                "loaded."
            )


def new_quant_states(saved: dict[str, Tensor], layers: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each 4-bit layer with the state that was saved for it. It raises if that does not fit."""
    by_layer: dict[Any, dict[str, Tensor]] = {}
    for key, tensor in saved.items():
        by_layer.setdefault(layers[key], {})[f".{key}".rpartition(".weight.")[2]] = tensor
    states = []
    for layer, members in by_layer.items():
        own = layer.weight.quant_state
        state = type(own).from_dict(members, own.absmax.device)
        if state.shape != own.shape:
            raise RuntimeError(
                f"[shardine.load] a 4-bit weight has the shape {list(state.shape)} there, and "
                f"{list(own.shape)} here. Nothing was loaded."
            )
        states.append((layer, state))
    return states
