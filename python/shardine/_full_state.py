"""A sharded model's state dict, as full tensors."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardine import _C
from shardine._groups import group_of
from shardine._parameters import ShardedParameter
from shardine._tensor.layout import full_copy
from shardine._unit import state_of


def widest_group(model: nn.Module) -> _C.Group:
    if not isinstance(model, nn.Module):
        raise TypeError(f"[shardine.shard] expected a module, got {model!r:.100}.")
    groups = [state.group for state in map(state_of, model.modules()) if state]
    known = filter(None, map(ShardedParameter.find, model.parameters()))
    groups += [group_of(each.placed.mesh) for each in known if each.is_presented]
    return max(groups, key=lambda group: group.size, default=_C.Group())


def _full_copy(value: Any, group: _C.Group) -> Any:
    if not isinstance(value, Tensor):
        return value
    if isinstance(value, DTensor):
        return full_copy(value)
    return value.detach().clone() if value.is_meta else group.broadcast(value.detach(), 0)


def full_tensors(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Collective at each item: the names of the state dict, each with a copy of its full tensor.

    All ranks get the same, so buffers are rank 0's. Only one is gathered at a time.
    """
    group = widest_group(model)
    return ((name, _full_copy(value, group)) for name, value in model.state_dict().items())


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Collective: on rank 0, the unsharded model's state dict, on the CPU. Elsewhere, empty."""
    group = widest_group(model)
    state = model.state_dict(keep_vars=True)
    copies: dict[int, Any] = {}  # so that tied weights stay one tensor
    for name, value in list(state.items()):
        if id(value) not in copies:
            full = _full_copy(value, group)
            is_moved = isinstance(full, Tensor) and not full.is_meta
            copies[id(value)] = value, None if group.rank else full.cpu() if is_moved else full
        state[name] = copies[id(value)][1]
    return {} if group.rank else state
