"""Parameters from before sharding. They stay in lists and optimizers, and act on their shards.

Optimizers need this module, so it does not import DTensor, which takes a second.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardine import _C
from shardine._compat.dispatch import tree_map_only
from shardine._compat.dynamo import never_compiled

# For each former parameter: the sharded one, and a function from that to what its module shows.
_successors = WeakIdKeyDictionary()


class FormerParameter:
    """Mixed into the class of a parameter that sharding has replaced. It has no values of its own.

    Each use goes to the full tensor while its module shows that, and else to the shard.
    """

    __slots__ = ()

    @classmethod
    @never_compiled
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        _: object,
        args: Any = (),
        kwargs: Any = None,
    ) -> Any:
        # The reduced gradient is the shard's, whatever the module shows.
        is_gradient = getattr(func, "__self__", None) is Tensor.grad
        resolve = current if is_gradient else shown_by
        args, kwargs = tree_map_only(FormerParameter, resolve, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        handle, shown = _successors[self]
        clone = torch.nn.Parameter(torch.empty(0, device="cpu"), requires_grad=False)
        forward_to(clone, copy.deepcopy(handle, memo), shown)
        return clone

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return current(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(shown_by(self))


@functools.cache
def _former_class(cls: type[Tensor]) -> type[Tensor]:
    # The mixin comes second, or Python would not let an object change to this class.
    methods = ("__torch_function__", "__deepcopy__", "__reduce_ex__", "__repr__")
    members = {name: vars(FormerParameter)[name] for name in methods}
    return type(cls.__name__, (cls, FormerParameter), {"__slots__": (), **members})


def forward_to(original: Tensor, handle: Tensor, shown: Callable[[Any], Tensor]) -> None:
    _successors[original] = handle, shown
    original.__dict__ = handle.__dict__
    original.__class__ = _former_class(type(original))


def current(tensor: Any) -> Any:
    """The sharded parameter that has replaced it, or else the thing itself."""
    return _successors[tensor][0] if isinstance(tensor, FormerParameter) else tensor


def _has_former(tensors: list[Tensor]) -> bool:
    return any(issubclass(cls, FormerParameter) for cls in set(map(type, tensors)))


def all_current(tensors: list[Tensor]) -> list[Tensor]:
    return list(map(current, tensors)) if _has_former(tensors) else tensors


def shown_by(former: FormerParameter) -> Any:
    handle, shown = _successors[former]
    return shown(handle)


# torch's optimizers keep these as numbers, even for a parameter that is one. Each rank has all of
# Adafactor's factors.
_SCALAR_STATE = _C.scalar_state_names() | _C.factor_state_names()


def follow_sharding(optimizer: torch.optim.Optimizer) -> None:
    """Points an optimizer from before sharding at the shards, and shards the state that it has."""
    for group in optimizer.param_groups:
        parameters = group["params"]
        for index, old in enumerate(parameters if _has_former(parameters) else ()):
            new = parameters[index] = current(old)
            if new is not old and old in optimizer.state:
                optimizer.state[new] = {
                    key: value if key in _SCALAR_STATE else _sharded_state(value, new)
                    for key, value in optimizer.state.pop(old).items()
                }


def shard_state(optimizer: torch.optim.Optimizer) -> None:
    """Shards the full tensors that were loaded into an optimizer of sharded parameters."""
    from torch.distributed.tensor import DTensor

    for parameter, state in optimizer.state.items():
        for key in state.keys() - _SCALAR_STATE if isinstance(parameter, DTensor) else ():
            state[key] = _sharded_state(state[key], parameter)


def _sharded_state(value: Any, parameter: Any) -> Any:
    from shardine._tensor.layout import shard_like

    is_full = type(value) is Tensor and value.shape == parameter.shape
    return shard_like(value.to_dense(), parameter) if is_full else value
