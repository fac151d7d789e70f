"""Connects the modules of one unit to the engine."""

import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardine import _C, _buffers
from shardine._compat.dtensor import local_of
from shardine._compat.modules import (
    own_parameters,
)
from shardine._extensions import needs_extension
from shardine._first_weights import check_filled, compute_missing_buffers
from shardine._gradient_options import GradientOptions
from shardine._options import Options
from shardine._parameters import ShardedParameter
from shardine._parts import Loop, watch_calls
from shardine._placement import Layouts, Placed
from shardine._replaced import note_replacements
from shardine._runner import Runner
from shardine._slots import IGNORED, Slot, joined

# Each parameter keeps its unit's name for its errors, so a name must not grow with a list.
_MOST_NAMED_MODULES = 4


def state_of(module: nn.Module) -> "UnitState | None":
    return module.__dict__.get("_shardine")


living_units: "weakref.WeakSet[UnitState]" = weakref.WeakSet()


class UnitState(Runner):
    """A unit, as its modules hold it. It refers to them weakly, so that it makes no cycle."""

    companions: list["UnitState"]
    #: Whether the buffers of its modules are its to broadcast.
    has_buffers = True

    def __init__(self, modules: list[nn.Module], options: Options, ignored: set[Tensor]) -> None:
        super().__init__(options.group)
        self.companions = []
        #: Whether it runs inside a unit of another engine, which its own cannot know.
        self._is_nested = False
        self.outer_group: _C.Group | None = None
        self.layouts = Layouts()
        living_units.add(self)
        #: It grows whenever the unit changes.
        self.version = 0
        self._modules = [weakref.ref(module) for module in modules]
        self._indices = {id(module): index for index, module in enumerate(modules)}
        self.ignored = ignored
        #: Of each module, below the outermost unit; empty for that one.
        self.paths = [""] * len(modules)
        self.group = options.group
        self.set_options(options)
        self.parameters: list[ShardedParameter] = []
        self.children: list[UnitState] = []
        self.buffer_places: list[_buffers.Place] = []
        #: After meta-device initialization, rank 0's buffers are sent at the first forward.
        self.awaits_buffers = False
        #: Whether the modules have a parameter that is yet to be sharded.
        self.has_new_parameters = False
        #: Those whose buffers have had rank 0's values.
        self.seen_modules = weakref.WeakSet[nn.Module]()
        #: By the id of each module and submodule.
        self.module_paths: dict[int, str] = {}
        #: Whether the user has unsharded the units below along with it.
        self.is_unsharded_below = False
        #: By the id of each of its modules that has a `generate`.
        self.loops: dict[int, Loop] = {}
        self.gradient_options = GradientOptions()

    def __deepcopy__(self, memo: dict[int, Any]) -> "UnitState":
        # The copied modules are not filled in yet, so the copy finds its parameters at first use.
        clone = memo[id(self)] = object.__new__(type(self))
        type(self).__init__(clone, copy.deepcopy(self.modules, memo), self.options, set())
        clone.companions = copy.deepcopy(self.companions, memo)
        clone.layouts = self.layouts.copy()
        clone.paths = [path for path, _ in self._named_modules()]
        clone.awaits_buffers = self.awaits_buffers
        clone.gradient_options = self.gradient_options.for_copy()
        clone.set_recomputes(self.recomputes)
        clone.core.set_replicated(clone._is_replicated)
        clone.core.await_listing(self.name)
        return clone

    @property
    def modules(self) -> list[nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    @property
    def name(self) -> str:
        names = [
            path or type(module).__qualname__.rpartition(".")[2]
            for path, module in self._named_modules()
        ]
        if len(names) > _MOST_NAMED_MODULES:
            return f"{names[0]}, {names[1]} and {len(names) - 2} more"
        return ", ".join(names)

    @property
    def _is_replicated(self) -> bool:
        is_settled = not (self.awaits_buffers or self.has_new_parameters)
        return self.options.strategy == "ddp" and is_settled

    def with_companions(self) -> list["UnitState"]:
        return [self, *self.companions]

    def has(self, parameter: Tensor) -> bool:
        """For a parameter of its modules."""
        return not any(each.has(parameter) for each in self.companions)

    def placed_of(self, tensor: Tensor) -> Placed | None:
        """If it is a DTensor that is sharded as this unit shards."""
        return self.layouts.find(tensor, self.options)

    def tree(self) -> list["UnitState"]:
        """This unit and those below it, each once, parents first."""
        states = {self: None}
        for child in self.children:
            states.update(dict.fromkeys(child.tree()))
        return list(states)

    def _named_modules(self) -> list[tuple[str, nn.Module]]:
        return [
            (path, module)
            for path, reference in zip(self.paths, self._modules, strict=True)
            if (module := reference()) is not None
        ]

    def set_options(self, options: Options) -> None:
        self.options = options
        self.version += 1
        # An engine keeps the weights of its outermost unit, unless it is told otherwise.
        frees = self._is_nested and (options.strategy, options.reshard_after_forward) == (
            "full",
            None,
        )
        self.core.set_policy(
            (dataclasses.replace(options, reshard_after_forward=True) if frees else options).policy
        )
        self.core.set_broadcast_buffers(options.broadcast_buffers is True)
        precision = options.mp_policy
        self.input_dtype = precision.param_dtype if precision.cast_forward_inputs else None
        self.converts_inputs = bool(self.input_dtype) or options.mesh.device_type != "cpu"
        self.output_dtype = precision.output_dtype

    def walk(
        self, start: list[tuple[str, nn.Module]] | None = None
    ) -> Iterator[tuple[str, nn.Module, "UnitState"]]:
        """The unit's modules and submodules, and the units right below it, each with its state."""
        seen = set()
        waiting = (start or self._named_modules())[::-1]
        while waiting:
            path, module = waiting.pop()
            if id(module) in seen:
                continue
            seen.add(id(module))
            state = state_of(module) or self
            if self in state.companions:
                state = self
            yield path, module, state
            if state is self:
                waiting.extend(
                    reversed(
                        [(joined(path, name), child) for name, child in module.named_children()]
                    )
                )

    def slots(self, members: Callable[[nn.Module], dict[str, Any]]) -> list[Slot]:
        """The unit's own parameters or buffers, without those that it ignores."""
        return [
            Slot(joined(path, key), module, key, tensor)
            for path, module, state in self.walk()
            if state is self
            for key, tensor in members(module).items()
            if tensor is not None
            and tensor not in self.ignored
            and key not in module.__dict__.get(IGNORED, ())
            and (members is not own_parameters or self.has(tensor))
        ]

    def mark_ignored(self) -> None:
        """From now on a parameter is ignored by its place, since `to_empty` replaces the tensor."""
        for _, module, state in self.walk():
            keys = {key for key, tensor in own_parameters(module).items() if tensor in self.ignored}
            if state is self and keys:
                module.__dict__[IGNORED] = keys
        for each in self.with_companions():
            each.ignored = set()
            each.layouts.chosen_dims.clear()

    def bind(self) -> None:
        """Tells the engine which parameters and units the modules hold now."""
        before = [each for state in self.tree() for each in state.parameters]
        self._bind()
        after = {each for state in self.tree() for each in state.parameters}
        if not after.issuperset(before):
            note_replacements(self.modules, before, after)

    def _bind(self) -> None:
        parameters: dict[ShardedParameter, None] = {}
        name = self.name
        self.has_new_parameters = False
        for slot in self.slots(own_parameters):
            if (parameter := self._parameter_in(slot)) is None:
                self.has_new_parameters = True
                self.core.remember([])
                continue
            parameter.owner = weakref.ref(self)
            if parameter not in parameters:
                parameter.rename(slot.name, name)
            parameters[parameter] = None
            if isinstance(slot.module, nn.Embedding | nn.EmbeddingBag) and slot.module.max_norm:
                parameter.core.options.is_renormed = True
            parameter.add_slot(slot.module, slot.key)
        self.parameters, self.children = list(parameters), self._find_children()
        self.is_tensor_parallel = any(each.placed.outer_mesh is not None for each in parameters)
        for child in self.children:
            child._bind()
        self.version += 1
        self.parameters_by_member = {
            id(module): [
                core
                for known in filter(None, map(ShardedParameter.find, module.parameters()))
                for core in known.cores
            ]
            for module in (self.modules if len(self._modules) > 1 else ())
        }
        self.core.set_replicated(self._is_replicated)
        self.gradient_options.update(self)
        self.buffer_places = _buffers.persistent_places(self)
        self.core.bind(
            name,
            len(self.modules),
            [core for parameter in parameters for core in parameter.cores],
            [child.core for child in self.children],
        )

    def _find_children(self) -> list["UnitState"]:
        """The units right below it that its engine serves. It watches the modules above those."""
        children: dict[UnitState, None] = {}
        self.module_paths = {}
        for path, module, state in self.walk():
            self.module_paths[id(module)] = path
            if state is not self:
                state.paths[state._indices[id(module)]] = path
                if state.group is self.group:
                    children[state] = None
                else:
                    state.note_nested(self.group)
            elif state_of(module) is None and next(module.parameters(), None) is not None:
                watch_calls(self, module)
        for companion in self.companions:
            companion.paths, companion.outer_group = self.paths, self.group
            if companion.group is self.group:
                children[companion] = None
            else:
                companion._bind()
        return list(children)

    def note_nested(self, outer: _C.Group | None = None) -> None:
        self.outer_group = outer
        if not self._is_nested:
            self._is_nested = True
            self.set_options(self.options)

    def persistent_buffers(self) -> list[tuple[str, Tensor, bool]]:
        if self.options.broadcast_buffers is False:
            return []
        return _buffers.current_values(self.buffer_places)

    def _parameter_in(self, slot: Slot) -> ShardedParameter | None:
        known = ShardedParameter.find(slot.tensor)
        if known and slot.tensor is not known.handle:
            return known
        if known and known.is_intact and not known.has_changed_form:
            return known
        if (placed := self.placed_of(slot.tensor)) is None:
            return None
        policy = self.options.policy_for(slot.tensor, slot.module).on_dim(
            placed.dim, slot.name, slot.tensor.shape, not needs_extension(local_of(slot.tensor))
        )
        parameter = ShardedParameter(cast("DTensor", slot.tensor), policy, placed, self.options)
        if known:
            parameter.succeed(known)
        parameter.core.options.may_be_unfilled |= (
            self.awaits_buffers
        )  # a copy of a model built on meta
        return parameter

    def refresh(self, is_local: bool) -> None:
        with torch.inference_mode(False):
            for module in self.modules:
                compute_missing_buffers(module)
            self.bind() if is_local else self.settle()
        check_filled(self)
        if not any(state.has_new_parameters or state._lacking_payloads() for state in self.tree()):
            self._remember()

    def settle(self) -> None:
        """Collective while it awaits rank 0's buffers, or has new parameters."""
        from shardine._distribution import adopt_new_parameters  # it needs this class

        with torch.inference_mode(False):
            self.bind()
            if changed := [state for state in self.tree() if state.has_new_parameters]:
                adopt_new_parameters(changed)
                self.bind()
            if lacking := [each for state in self.tree() for each in state._lacking_payloads()]:
                for parameter in lacking:
                    parameter.make_payload()
                self.bind()
            self._settle()

    def _lacking_payloads(self) -> list[ShardedParameter]:
        return [each for each in self.parameters if each.lacks_payload]

    def _settle(self) -> None:
        # Whatever is still on the meta device is about to be refused, and will be filled in later.
        if self.awaits_buffers and not any(
            parameter.handle.is_meta for parameter in self.parameters
        ):
            _buffers.share(self)
            self.awaits_buffers = False
            self.core.set_replicated(self._is_replicated)
            self.version += 1
        for child in self.children:
            child._settle()

    def _remember(self) -> None:
        for child in self.children:
            child._remember()
        if not self.awaits_buffers:
            self.core.remember(self.modules)
