"""Parameters to which `shard_placement_fn` gives a mesh of their own.

Note [Companions]
An engine serves one set of ranks. So these parameters form a second unit on the same modules, a
companion, which runs inside each forward of the first. That one keeps the buffers, the casts and
the units below.
"""

import dataclasses

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardine._former import current
from shardine._options import Options
from shardine._parameters import ShardedParameter
from shardine._unit import UnitState


class Companion(UnitState):
    has_buffers = False

    def __init__(self, modules: list[nn.Module], options: Options, ignored: set[Tensor]) -> None:
        super().__init__(modules, options, ignored)
        self.note_nested()

    def has(self, parameter: Tensor) -> bool:
        if known := ShardedParameter.find(current(parameter)):
            return known.mesh == self.options.mesh
        return id(parameter) in self.layouts.chosen_dims or self.placed_of(parameter) is not None

    def set_options(self, options: Options) -> None:
        super().set_options(options)
        self.converts_inputs, self.input_dtype, self.output_dtype = False, None, None

    def _find_children(self) -> list[UnitState]:
        return []


def add_companion(state: UnitState, mesh: DeviceMesh, parameters: list[Tensor]) -> None:
    """Collective over that mesh."""
    reshards = state.options.reshard_after_forward
    options = dataclasses.replace(
        state.options,
        mesh=mesh,
        spmd=None,
        reshard_after_forward=None if reshards is None else bool(reshards),
    )
    companion = Companion(state.modules, options, state.ignored)
    companion.paths = state.paths
    companion.layouts.chosen_dims = {id(e): state.layouts.chosen_dims[id(e)] for e in parameters}
    state.companions.append(companion)
