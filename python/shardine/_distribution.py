"""Shards a unit's plain parameters: when the unit is made, and whenever its modules get more."""

import functools

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardine import _C, _buffers
from shardine._compat.dispatch import DisableTorchFunctionSubclass
from shardine._compat.dtensor import DTensorSpec, TensorMeta
from shardine._compat.modules import (
    forward_pre_hooks,
    is_in_functional_call,
    own_parameters,
)
from shardine._deferred import first_value
from shardine._former import FormerParameter, current
from shardine._groups import failing_together, lend_process_groups
from shardine._outline import Outline, outline_of
from shardine._parameters import ShardedParameter, replace_parameter
from shardine._slots import Slot
from shardine._splitting import SPLITS, own_chunk
from shardine._tensor import ShardedTensor, attributes, layout
from shardine._to_empty import watch_to_empty
from shardine._unit import UnitState, state_of

_FROM_FORWARD = "_shardine_from_forward"


def distribute(state: UnitState, outline: Outline) -> None:
    """Collective: the outline's new parameters become shards of rank 0's values."""
    options = state.options
    state.awaits_buffers |= _C.check_model(outline.for_engine)
    lend_process_groups(options.mesh)
    # Each mesh connects now, so that a rank that later uses a shard alone is told so.
    for placed in dict.fromkeys(placed for _, placed in outline.new.values()):
        if placed.outer_mesh is not None:
            lend_process_groups(placed.mesh)

    def take_over(local: Tensor, shard: Tensor, policy: _C.Policy) -> None:
        original, placed = outline.new[id(local)]
        splits = None
        if not policy.holds_values:
            shard, splits = own_chunk(local, policy, options)
        placed = state.layouts.add(placed)
        parameter = replace_parameter(original, shard, policy, placed, options)
        if splits is not None:
            vars(parameter.handle)[SPLITS] = splits
        parameter.core.options.sharded_at = state.group.agreements
        state.parameters.append(parameter)

    _C.distribute_model(
        outline.for_engine, lambda each: first_value(each, state.group.rank == 0), take_over
    )
    for _, module, key, tensor in state.slots(own_parameters):
        if isinstance(tensor, FormerParameter):
            setattr(module, key, current(tensor))


@torch.compiler.disable
def _gather_first_layer(encoder: nn.Module, _: object) -> None:
    """Its inference path, which gives zeros for padding, runs only if those weights are plain."""
    if not encoder.training and (state := state_of(encoder.get_submodule("layers.0"))):
        state.core.gather_on_demand(state)


def mark_modules(state: UnitState) -> None:
    for _, each, _ in state.walk():
        if state.awaits_buffers and state_of(each) is None:
            watch_to_empty(each)
        state.seen_modules.add(each)
        hooks = forward_pre_hooks(each).values()
        if isinstance(each, nn.TransformerEncoder) and _gather_first_layer not in hooks:
            each.register_forward_pre_hook(_gather_first_layer)


def adopt_new_parameters(states: list[UnitState]) -> None:
    """Collective: for units whose modules have got parameters since they were sharded."""
    with failing_together(states[0].group):
        from_forward = [
            f"{slot.name!r} of unit {state.name!r}"
            for state in states
            for slot in state.slots(own_parameters)
            if _check_new(state, slot)
        ]
        if from_forward:
            raise RuntimeError(
                f"[shardine.forward] the parameter {from_forward[0]} was made during a forward, so "
                "its first gradient was not averaged. Make it beforehand, or in a forward under "
                "torch.no_grad()."
            )
    for state in states:
        for slot in state.slots(own_parameters):
            _reshard(slot.tensor, state)
        (group, policy, parameters, buffers), places = outline_of(state)
        new = {slot.name for slot in _buffers.slots(state) if slot.module not in state.seen_modules}
        buffers = [each for each in buffers if each[0] in new]
        distribute(state, Outline((group, policy, parameters, buffers), places))
        mark_modules(state)


def _check_new(state: UnitState, slot: Slot) -> bool:
    """Returns whether it has trained without being sharded, and forgets that."""
    if ShardedParameter.find(slot.tensor) or state.placed_of(slot.tensor):
        return False
    if not isinstance(slot.tensor, nn.Parameter) or is_in_functional_call():
        raise RuntimeError(
            f"[shardine.forward] a plain tensor stands in for the parameter {slot.name!r} of unit "
            f"{state.name!r}, so its gradient would not be averaged. Assign an nn.Parameter, or "
            "give functional_call an unsharded model."
        )
    return vars(slot.tensor).pop(_FROM_FORWARD, False) and slot.tensor.requires_grad


def _reshard(tensor: Tensor, state: UnitState) -> None:
    """One that was computed from shards, as by a parametrization, may be replicated."""
    options = state.options
    if (
        isinstance(tensor, ShardedTensor)
        and tensor.device_mesh == options.mesh
        and state.placed_of(tensor) is None
        and not ((known := ShardedParameter.find(tensor)) and known.is_intact)
    ):
        with DisableTorchFunctionSubclass(), torch.no_grad():
            full = layout.full_of(tensor).contiguous()
            meta = TensorMeta(full.shape, full.stride(), full.dtype)
            spec = DTensorSpec(options.mesh, options.placements_for(tensor), meta)
            attributes.replace(tensor, layout.from_rows(layout.own_rows(full, spec).clone(), spec))


def _note_registration(_: nn.Module, __: str, parameter: nn.Parameter | None) -> None:
    if type(parameter) is nn.Parameter and torch.is_grad_enabled() and _C.is_any_engine_busy():
        vars(parameter)[_FROM_FORWARD] = True


@functools.cache
def watch_registrations() -> None:
    register_module_parameter_registration_hook(_note_registration)
