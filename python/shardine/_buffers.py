"""Finds the buffers of a unit that take rank 0's values."""

import weakref
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardine import _C
from shardine._bitsandbytes import scales_of
from shardine._compat.modules import (
    ignored_by_ddp,
    non_persistent_keys,
    own_buffers,
    own_parameters,
)
from shardine._slots import IGNORED, Slot, joined

if TYPE_CHECKING:
    from shardine._unit import UnitState

#: A buffer's name, module and key. A forward may put another tensor there.
Place = tuple[str, "weakref.ref[nn.Module]", str]


def persistent_places(state: "UnitState") -> list[Place]:
    """Of its tree. A module with an ignored parameter is each rank's own, with its buffers."""
    places = [
        (joined(path, key), weakref.ref(module), key)
        for path, module, owner in (state.walk() if state.has_buffers else ())
        if owner is state and IGNORED not in module.__dict__
        for key, buffer in own_buffers(module).items()
        if key not in non_persistent_keys(module) and not isinstance(buffer, DTensor)
    ]
    places += [place for child in state.children for place in child.buffer_places]
    left_out = {name for module in state.modules for name in ignored_by_ddp(module)}
    return [place for place in places if place[0] not in left_out]


def current_values(places: list[Place]) -> list[tuple[str, Tensor, bool]]:
    """Each with whether its module is training."""
    return [
        (name, tensor, module.training)
        for name, reference, key in places
        if (module := reference()) is not None
        and (tensor := own_buffers(module).get(key)) is not None
    ]


def slots(state: "UnitState") -> list[Slot]:
    """With the scales of quantized weights, which their layers keep as attributes."""
    scales = [
        Slot(joined(slot.name.rpartition(".")[0], key), slot.module, key, tensor)
        for slot in state.slots(own_parameters)
        if slot.key == "weight"
        for key, tensor in scales_of(slot.module).items()
    ]
    return (state.slots(own_buffers) if state.has_buffers else []) + scales


def plain(state: "UnitState") -> list[tuple[str, Tensor]]:
    """Those that take rank 0's values when the unit is sharded."""
    return [
        (each.name, each.tensor) for each in slots(state) if not isinstance(each.tensor, DTensor)
    ]


def share(state: "UnitState") -> None:
    """Collective: every rank takes rank 0's, on the device that the unit computes on."""
    _C.share_buffers(state.group, plain(state), state.options.policy.device)
