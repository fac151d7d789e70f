"""8-bit state in a state dict.

An optimizer keeps `exp_avg.codes` and `exp_avg.scales`. A state dict has them as one dict under
`exp_avg`, since torch.distributed.checkpoint joins keys with dots. torch's own optimizers, which
could not read that, get the values.
"""

import functools
from typing import Any

import torch

from shardine import _C

_PARTS = ("codes", "scales")


def _is_coded(value: Any) -> bool:
    return type(value) is dict and value.keys() == set(_PARTS)


def nested(state: dict[Any, Any]) -> dict[Any, Any]:
    names = [str(key)[: -len(".codes")] for key in state if str(key).endswith(".codes")]
    result = dict(state) if names else state
    for name in names:
        result[name] = {part: result.pop(f"{name}.{part}") for part in _PARTS}
    return result


def flat(state: dict[Any, Any]) -> dict[Any, Any]:
    result: dict[Any, Any] = {}
    for key, value in state.items():
        result |= {f"{key}.{x}": value[x] for x in _PARTS} if _is_coded(value) else {key: value}
    return result


def decoded(state: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: _C.decoded_state(value["codes"], value["scales"]) if _is_coded(value) else value
        for key, value in nested(state).items()
    }


def let_torch_load_it() -> None:
    load = torch.optim.Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Any, state_dict: Any) -> None:
        states = state_dict.get("state", {}) if isinstance(state_dict, dict) else {}
        coded = [
            key
            for key, state in states.items()
            if isinstance(state, dict) and any(map(_is_coded, state.values()))
        ]
        if coded and not hasattr(self, "_rule"):
            state_dict = state_dict | {"state": states | {x: decoded(states[x]) for x in coded}}
        load(self, state_dict)

    torch.optim.Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]
