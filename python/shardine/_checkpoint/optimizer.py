"""An optimizer in a checkpoint: Shardine's, torch's, or any that keeps its state as they do."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from shardine import _C, _dtensor
from shardine._checkpoint.entries import Entry, class_name, take_shaped
from shardine._checkpoint.values import Encoder, decode, is_wrapper
from shardine._compat.dtensor import local_of
from shardine._former import follow_sharding
from shardine.optim._base import EXECUTION, Optimizer, parameters_of

_NOT_OPTIONS = ("params", "param_names")
_ONLY_OURS = ("max_grad_norm", "master_weights")


def _dense(value: Any) -> Any:
    return value.to_dense() if isinstance(value, Tensor) and value.is_sparse else value


def _beside(value: Any, parameter: Tensor) -> Any:
    """State of another shape than its DTensor, such as Adafactor's, is whole on every rank."""
    is_matrix = type(value) is Tensor and value.dim() == parameter.dim() > 0
    if not (is_matrix and isinstance(parameter, DTensor)):
        return value
    mesh = parameter.device_mesh
    return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _is_local(value: Any, parameter: Tensor) -> bool:
    """Whether it is a subclass that holds this rank's rows. See Note [Local state]."""
    return (
        isinstance(value, Tensor)
        and is_wrapper(local_of(value))
        and not local_of(value).is_nested
        and value.shape == parameter.shape
        and getattr(value, "placements", None) == getattr(parameter, "placements", None)
    )


def _encoded(encoder: Encoder, members: dict[Any, Any], where: str) -> Any:
    """Sorted, since their order means nothing to an optimizer."""
    return encoder.encode(dict(sorted(members.items(), key=lambda pair: str(pair[0]))), where)


def _encoded_state(encoder: Encoder, state: dict[Any, Any], parameter: Tensor, where: str) -> Any:
    local = {key for key, value in state.items() if _is_local(value, parameter)}
    members = {key: local_of(each) if key in local else _dense(each) for key, each in state.items()}
    encoded = _encoded(encoder, members, where)
    if local and "$dict" in encoded:
        raise TypeError(
            f"[shardine.checkpoint] {where!r} holds a tensor subclass, and keys that are not "
            "plain names. Rename them."
        )
    return encoded | {key: {"$local": {"value": encoded[key]}} for key in local}


def _placed(value: Any, parameter: Tensor) -> Any:
    if not (type(value) is dict and value.keys() == {"$local"}):
        return _beside(value, parameter)
    rows = value["$local"]["value"].to(local_of(parameter).device)
    return _dtensor.wrap_like(rows, parameter) if isinstance(parameter, DTensor) else rows


class OptimizerEntry(Entry):
    kind = "optimizer"

    def __init__(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(name)
        follow_sharding(optimizer)
        self.type = class_name(optimizer)
        self._optimizer = optimizer
        self._before = optimizer.state, optimizer.param_groups

    def parameters(self) -> list[Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]

    def describe(self, encoder: Encoder, is_load: bool) -> Any:
        saved = self._optimizer.state_dict()
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        if others := (saved.keys() - {"state", "param_groups"}) | (saved["state"].keys() - indices):
            raise TypeError(
                f"[shardine.checkpoint] the optimizer {self.name!r} keeps "
                f"{sorted(map(str, others))} beside its parameters' state. "
                "Pass its state_dict() as a value."
            )
        parameters = parameters_of(self._optimizer.param_groups)
        encoder.tensors += parameters
        groups, states = [], []
        for group in saved["param_groups"]:
            options = {} if is_load else {k: v for k, v in group.items() if k not in _NOT_OPTIONS}
            groups.append(
                {"size": len(group["params"]), "options": _encoded(encoder, options, self.name)}
            )
        for index, parameter in () if is_load else zip(indices, parameters, strict=True):
            state, where = saved["state"].get(index, {}), f"{self.name}.state.{index}"
            states.append(_encoded_state(encoder, state, parameter, where))
        return {"param_groups": groups, "state": states}

    def prepare(self, loaded: "_C.Loaded") -> None:
        optimizer = self._optimizer
        parameters = parameters_of(optimizer.param_groups)
        saved = decode(json.loads(loaded.value), take_shaped(loaded, parameters))
        states = {
            index: {key: _placed(value, parameters[index]) for key, value in state.items()}
            for index, state in enumerate(saved["state"])
            if state
        }
        groups = optimizer.state_dict()["param_groups"]
        for present, group in zip(groups, saved["param_groups"], strict=True):
            present.update(
                (key, value)
                for key, value in group["options"].items()
                if key not in (*EXECUTION, *_NOT_OPTIONS)
                and (key in present or key not in _ONLY_OURS)
            )
        if isinstance(optimizer, Optimizer):
            with optimizer._keeping_loaded_tensors():
                optimizer.load_state_dict({"state": states, "param_groups": groups})
            return
        optimizer.load_state_dict({"state": states, "param_groups": groups})
        has_masters = any(group["options"].get("master_weights") for group in saved["param_groups"])
        # torch has cast all state to its parameter's dtype.
        for index, state in states.items():
            own = optimizer.state[parameters[index]]
            had_master = has_masters and own.pop("master", None) is not None
            is_as_saved = saved["dtypes_match"][index] and not had_master
            for key, value in state.items() if is_as_saved else ():
                if isinstance(value, Tensor) and key in own and own[key].dtype != value.dtype:
                    own[key] = value.to(own[key].device)

    def undo(self) -> None:
        self._optimizer.state, self._optimizer.param_groups = self._before
