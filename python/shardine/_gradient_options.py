"""How a unit's gradients are reduced, as FSDP2's methods set it."""

from typing import TYPE_CHECKING, Any

from shardine import _C
from shardine._reductions import note_unfinished
from shardine._unreduced import watch_steps

if TYPE_CHECKING:
    from shardine._unit import UnitState


class GradientOptions:
    """The unit keeps them, since its parameters may be replaced."""

    def __init__(self) -> None:
        self._options: dict[str, Any] = {
            "syncs_gradient": True,
            "requires_all_reduce": True,
            "is_last_backward": True,
            "gradient_divisor": None,
            "custom": None,
        }
        self._collectives: dict[str, Any] = {}

    def for_copy(self) -> "GradientOptions":
        """A copy of the model has no backward under way."""
        copy = GradientOptions()
        copy._options = self._options | {"is_last_backward": True}
        copy._collectives = dict(self._collectives)
        return copy

    def update(self, state: "UnitState", **changes: Any) -> None:
        """Gives all of them to the unit's parameters."""
        self._options.update(changes)
        if not (self._options["syncs_gradient"] and self._options["requires_all_reduce"]):
            watch_steps()
        if not self._options["is_last_backward"]:
            note_unfinished(state.group, state.core)
        for parameter in state.parameters:
            for name, value in self._options.items():
                setattr(parameter.core.options, name, value)

    def add_collectives(self, state: "UnitState", functions: dict[str, Any]) -> None:
        self._collectives.update(functions)
        self.update(state, custom=_C.CustomCollectives(**self._collectives))
