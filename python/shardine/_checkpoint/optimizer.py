"""An optimizer in a checkpoint: Shardine's, torch's, or any that keeps its state as they do."""

import functools
import json
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from shardine import _C, _dtensor
from shardine._checkpoint.entries import Entry, class_name, take_shaped
from shardine._checkpoint.quantized import as_master, stand_in
from shardine._checkpoint.values import Encoder, decode
from shardine._compat.dtensor import local_of
from shardine._former import follow_sharding
from shardine._tensor.subclasses import is_wrapper
from shardine.optim import _small_state
from shardine.optim._base import Optimizer, parameters_of

_NOT_OPTIONS = ("params", "param_names")


def _dense(value: Any) -> Any:
    return value.to_dense() if isinstance(value, Tensor) and value.is_sparse else value


def _beside(value: Any, parameter: Tensor) -> Any:
    """State of another shape than its DTensor, such as Adafactor's, is replicated on every rank."""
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


def _encoded_state(encoder: Encoder, state: dict[Any, Any], local: set[Any], where: str) -> Any:
    members = {key: local_of(each) if key in local else _dense(each) for key, each in state.items()}
    encoded = _encoded(encoder, members, where)
    if local and "$dict" in encoded:
        raise TypeError(
            f"[shardine.checkpoint] {where!r} holds a tensor subclass, and keys that are not "
            "plain names. Rename them."
        )
    return encoded


def _from_local(rows: Tensor, parameter: Tensor) -> Tensor:
    rows = rows.to(local_of(parameter).device)
    return _dtensor.wrap_like(rows, parameter) if isinstance(parameter, DTensor) else rows


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_OPTIONS}


class OptimizerEntry(Entry):
    kind = "optimizer"

    def __init__(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(name)
        follow_sharding(optimizer)
        self.type = class_name(optimizer)
        self._optimizer = optimizer

    def parameters(self) -> list[Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]

    def groups(self) -> list[list[Tensor]]:
        return [parameters_of([group]) for group in self._optimizer.param_groups]

    def options(self) -> list[dict[str, Any]]:
        return list(map(_options_of, self._optimizer.param_groups))

    def _state_to_replace(self) -> dict[str, Any]:
        if not isinstance(self._optimizer, Optimizer):
            return self._optimizer.state_dict()
        with self._optimizer._to_be_replaced():
            return self._optimizer.state_dict()

    def describe(self, encoder: Encoder, is_load: bool) -> Any:
        saved = self._state_to_replace() if is_load else self._optimizer.state_dict()
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        if others := (saved.keys() - {"state", "param_groups"}) | (saved["state"].keys() - indices):
            raise TypeError(
                f"[shardine.checkpoint] the optimizer {self.name!r} keeps "
                f"{sorted(map(str, others))} beside its parameters' state. "
                "Pass its state_dict() as a value."
            )
        parameters = parameters_of(self._optimizer.param_groups)
        encoder.tensors += map(stand_in, parameters)
        groups = saved["param_groups"]
        options, states, local_names = [], [], {}
        if not is_load:
            options = [_encoded(encoder, _options_of(group), self.name) for group in groups]
            for position, (index, parameter) in enumerate(zip(indices, parameters, strict=True)):
                state = _small_state.flat(saved["state"].get(index, {}))
                where = f"{self.name}.state.{index}"
                if is_wrapper(local_of(parameter)):  # `zeros_like` gives its state its class
                    state = {key: as_master(each) for key, each in state.items()}
                if local := {key for key, each in state.items() if _is_local(each, parameter)}:
                    local_names[position] = local
                states.append(_encoded_state(encoder, state, local, where))
        sizes = [len(group["params"]) for group in groups]
        return sizes, options, states, local_names

    def new_item(self, value: Any, shards: list["_C.Shard"]) -> "_C.Item":
        sizes, options, states, local_names = value
        state = _C.OptimizerState(sizes, json.dumps(options), json.dumps(states), local_names)
        return _C.Item(self.name, self.type, state, shards)

    def prepare(self, loaded: "_C.Loaded", transaction: "_C.LoadTransaction") -> None:
        optimizer, saved = self._optimizer, loaded.optimizer
        parameters = parameters_of(optimizer.param_groups)
        tensors, local_names = take_shaped(loaded, self.tensors), saved.local_names
        states = {
            index: {
                key: _from_local(value, parameters[index])
                if key in local_names.get(index, ())
                else value
                if isinstance(optimizer, Optimizer)
                else _beside(value, parameters[index])
                for key, value in state.items()
            }
            for index, state in enumerate(decode(json.loads(saved.states), tensors))
            if state
        }
        options = decode(json.loads(saved.options), tensors)
        groups = [
            _C.loaded_group(present, present | _options_of(each))
            for present, each in zip(self._state_to_replace()["param_groups"], options, strict=True)
        ]

        transaction.on_undo(
            functools.partial(self._restore, optimizer.state, optimizer.param_groups)
        )
        if isinstance(optimizer, Optimizer):
            transaction.on_commit(optimizer._forget_half_step)
            with optimizer._keeping_loaded_tensors(), optimizer._to_be_replaced():
                optimizer.load_state_dict({"state": states, "param_groups": groups})
            return
        states = {index: _small_state.decoded(state) for index, state in states.items()}
        optimizer.load_state_dict({"state": states, "param_groups": groups})
        if any(each.get("state_dtype") for each in options):
            return
        has_masters = any(each.get("master_weights") for each in options)
        has_saved_dtype = saved.has_saved_dtype
        # torch has cast all state to its parameter's dtype.
        for index, state in states.items():
            own = optimizer.state[parameters[index]]
            had_master = has_masters and own.pop("master", None) is not None
            for key, value in state.items() if has_saved_dtype[index] and not had_master else ():
                if isinstance(value, Tensor) and key in own and own[key].dtype != value.dtype:
                    own[key] = value.to(own[key].device)

    def _restore(self, state: Any, groups: Any) -> None:
        self._optimizer.state, self._optimizer.param_groups = state, groups
