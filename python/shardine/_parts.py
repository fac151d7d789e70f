"""Calls of a unit's submodules from outside its forward, and of `generate`.

Each runs as a part: a unit of its own for the engine, with what lies below that module.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from shardine._compat.dynamo import skip_frame
from shardine._compat.modules import CALL_OVERRIDE, call_plainly, own_parameters
from shardine._parameters import ShardedParameter
from shardine._runner import Runner
from shardine._tensor import ShardedTensor
from shardine._tensor.idle import IdleParameter

if TYPE_CHECKING:
    from shardine._unit import UnitState

#: The method whose forwards are one pass, so that ranks may run unequal numbers of them.
LOOP = "generate"


class Part(Runner):
    """It refers to its unit and its module weakly, since they keep it."""

    def __init__(self, owner: "UnitState", module: nn.Module, *, is_loop: bool) -> None:
        super().__init__(owner.group)
        self.this_thread, self.awaited_events = owner.this_thread, owner.awaited_events
        self._owner, self._module = weakref.ref(owner), weakref.ref(module)
        self._is_loop = is_loop
        self._version = -1
        self._slots: list[tuple[dict[str, Any], str]] = []
        self._has_units = False

    def follow(self, owner: "UnitState", module: nn.Module) -> None:
        """Takes what the unit has below the module now."""
        if self._version == owner.version:
            return
        path = owner.module_paths.get(id(module), "")
        below = list(owner.walk([(path, module)]))
        slots = {
            (id(each), key): (own_parameters(each), key, known)
            for _, each, state in below
            if state is owner
            for key, tensor in own_parameters(each).items()
            if (known := ShardedParameter.find(tensor)) and known.group is owner.group
        }.values()
        units = dict.fromkeys(
            state.core for _, _, state in below if state is not owner and state.group is owner.group
        )
        name = path or owner.name
        self.core.bind(
            f"{name}.{LOOP}" if self._is_loop else name,
            1,
            [core for each in dict.fromkeys(known for *_, known in slots) for core in each.cores],
            list(units),
        )
        self.core.be_part_of([owner.core], self._is_loop)
        self.converts_inputs, self.input_dtype = owner.converts_inputs, owner.input_dtype
        self._slots = [(parameters, key) for parameters, key, _ in slots]
        self._has_units = bool(units)
        self._version = owner.version

    def is_needed(self) -> bool:
        """Not if the weights are there, and any units below it would run in one pass anyway."""
        return (self._has_units and not self.core.is_busy) or any(
            isinstance(parameters.get(key), ShardedTensor | IdleParameter)
            for parameters, key in self._slots
        )

    def refresh(self, is_local: bool) -> None:
        if (owner := self._owner()) is not None and (module := self._module()) is not None:
            owner.core.refresh(owner, is_local)
            self.follow(owner, module)

    def persistent_buffers(self) -> list[tuple[str, Tensor, bool]]:
        owner, module = self._owner(), self._module()
        if owner is None or module is None:
            return []
        below = set(map(id, module.buffers()))
        return [entry for entry in owner.persistent_buffers() if id(entry[1]) in below]


class _Entrance:
    """What a submodule has in the place of one of its methods. Its part is made at first use."""

    def __init__(self, owner: "UnitState", module: nn.Module) -> None:
        self.owner, self.module = weakref.ref(owner), weakref.ref(module)
        self._part: Part | None = None

    def part(self, owner: "UnitState", module: nn.Module) -> Part:
        self._part = self._part or Part(owner, module, is_loop=isinstance(self, Loop))
        self._part.follow(owner, module)
        return self._part


class _Call(_Entrance):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        owner, module = self.owner(), self.module()
        if owner is None or owner.this_thread.is_running or not (part := self._needed(owner)):
            return call_plainly(module)(*args, **kwargs)
        return part.run(call_plainly(module), args, kwargs)

    @torch.compiler.disable
    def _needed(self, owner: "UnitState") -> Part | None:
        module = self.module()
        if module is None or owner.is_bypassed:
            return None
        part = self.part(owner, module)
        return part if part.is_needed() else None

    def __reduce__(self) -> Any:
        return type(None), ()


class Loop(_Entrance):
    def run(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        owner, module = self.owner(), self.module()
        loop = functools.partial(method, module, *args, **kwargs)
        if owner is None or module is None or owner.is_bypassed or owner.this_thread.is_running:
            return loop()
        return self.part(owner, module).run_lazily(loop)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(getattr(type(self.module()), LOOP), args, kwargs)

    def __reduce__(self) -> Any:
        return _PlainLoop, (getattr(type(self.module()), LOOP), self.module())


class _PlainLoop(functools.partial[Any]):
    """What a copy of the module has, until its own unit finds it."""


for _method in (_Call.__call__, Loop.run, Loop.__call__):
    skip_frame(_method)


def watch_calls(owner: "UnitState", module: nn.Module) -> None:
    """For a submodule that has weights below it. What the program has put there stays."""
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return  # reading an attribute calls it, and that gives a sharded tensor
    members = vars(module)

    def install(name: str, kind: type[_Entrance]) -> None:
        present = members.get(name)
        if isinstance(present, _Entrance) and present.owner() is owner:
            return
        if present is None or isinstance(present, _Entrance | _PlainLoop):
            members[name] = kind(owner, module)

    install(CALL_OVERRIDE, _Call)
    if inspect.isfunction(inspect.getattr_static(type(module), LOOP, None)):
        install(LOOP, Loop)


def stop_watching_calls(module: nn.Module) -> None:
    for name in (CALL_OVERRIDE, LOOP):
        if isinstance(vars(module).get(name), _Entrance | _PlainLoop):
            del vars(module)[name]
