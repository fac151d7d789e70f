"""Waits for the reductions that a backward has left running, when it was not the last."""

import functools
import weakref

from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardine import _C

#: Any one unit of a group can wait for them all.
units_by_group: "weakref.WeakKeyDictionary[_C.Group, weakref.WeakSet[_C.Unit]]" = (
    weakref.WeakKeyDictionary()
)


def await_reductions(*_: object) -> None:
    """Before gradients are read. It is the accelerator's stream that waits."""
    for units in units_by_group.values():
        if unit := next(iter(units), None):
            unit.await_streams()


@functools.cache
def _await_before_steps() -> None:
    vars(await_reductions)["reads_no_gradient_values"] = True
    register_optimizer_step_pre_hook(await_reductions)


def note_unfinished(group: _C.Group, unit: _C.Unit) -> None:
    """This unit's backward may return while its reductions are still on their stream."""
    _await_before_steps()
    units_by_group.setdefault(group, weakref.WeakSet()).add(unit)
