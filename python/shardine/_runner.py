"""Runs Python code as a call of a unit."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardine import _C
from shardine._casts import CastInputs, awaited, cast_output
from shardine._compat.dynamo import skip_frame
from shardine._nests import replace_members, tensors_in
from shardine._recompute import recomputed


class _UnitThread(threading.local):
    def __init__(self) -> None:
        #: Whether this thread is in a forward of the unit. torch 2.11's compiler would read a
        #: default in the class in its place.
        self.is_running = False


class _LoopThread(threading.local):
    #: Whether this thread is in `run_lazily`, and the call that has yet to be entered there.
    is_inside = False
    waiting: "tuple[Runner, _C.Call] | None" = None


_loop = _LoopThread()


class Runner:
    """The engine's unit calls `refresh` and `persistent_buffers`, and reads `modules`."""

    def __init__(self, group: _C.Group) -> None:
        self.core = _C.Unit(group, self)
        self.this_thread = _UnitThread()
        #: While the modules hold unsharded copies of the weights, a forward is not the engine's.
        self.is_bypassed = False
        #: For a list of modules, by the id of each.
        self.parameters_by_member: dict[int, list[_C.Parameter]] = {}
        #: Units of other meshes that run around each forward. See Note [Companions].
        self.companions: Sequence[Runner] = ()
        self.is_tensor_parallel = False
        self.recomputes = False
        self.converts_inputs = False
        self.input_dtype: torch.dtype | None = None
        self.output_dtype: torch.dtype | None = None
        #: What the stream of the next forward waits for. A unit shares it with its parts.
        self.awaited_events: list[torch.Event] = []

    def refresh(self, is_local: bool) -> None:
        """The engine calls this before the first forward, and when it finds the modules changed."""

    def set_recomputes(self, on: bool) -> None:
        self.recomputes = on
        self.core.set_recomputes(on)

    def persistent_buffers(self) -> list[tuple[str, Tensor, bool]]:
        """Those that may take rank 0's values, each with its module's mode."""
        return []

    @torch.compiler.disable
    def _enter(self, call: _C.Call, member: object) -> None:
        while self.awaited_events:
            self.awaited_events.pop().wait()
        if _loop.waiting:
            (runner, outer), _loop.waiting = _loop.waiting, None
            outer.enter(runner)
        call.enter(self)
        if self.parameters_by_member and member is not None:
            call.wake(self.parameters_by_member[id(member)])

    @torch.compiler.disable
    def _leave(self, call: _C.Call, output: Any) -> Any:
        if isinstance(output, Tensor):
            return call.leave([output])[0]
        before = tensors_in(output)
        after = call.leave(before)
        copies = {id(old): new for old, new in zip(before, after, strict=True) if old is not new}
        return replace_members(output, copies) if copies else output

    @torch.compiler.disable
    def _cast_inputs(self, nest: Any, call: _C.Call | None) -> tuple[CastInputs, Any]:
        inputs = CastInputs(nest, self.input_dtype, call.device_for_inputs if call else None)
        return inputs, inputs.nest

    @torch.compiler.disable
    def _cast_output(self, output: Any, inputs: CastInputs | None) -> Any:
        output = inputs.write_back(output) if inputs else output
        return cast_output(output, self.output_dtype) if self.output_dtype else output

    def run(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        member: Any = None,
        *,
        is_recomputation: bool = False,
    ) -> Any:
        """Calls `forward` as a forward of this unit, or of that member of its list."""
        if self.is_bypassed:
            casts, (args, kwargs) = self._cast_inputs((args, kwargs), None)
            return self._cast_output(forward(*args, **kwargs), casts)
        # Ctrl-C may come at any line, so all that must be undone is inside the `try`.
        call, was_running = _C.Call(self.core), self.this_thread.is_running
        try:
            self._enter(call, member)
            self.this_thread.is_running = True
            inputs = None
            if self.converts_inputs:
                inputs, (args, kwargs) = self._cast_inputs((args, kwargs), call)
            if self.is_tensor_parallel:
                args, kwargs = awaited((args, kwargs))
            if self.recomputes and not is_recomputation and torch.is_grad_enabled():
                again = functools.partial(self.run, member=member, is_recomputation=True)
                forward, args, kwargs = recomputed, (again, member, forward, args, kwargs), {}
            for companion in self.companions:
                forward, args, kwargs = companion.run, (forward, args, kwargs, member), {}
            output = forward(*args, **kwargs)
            if inputs or self.output_dtype:
                output = self._cast_output(output, inputs)
            self.this_thread.is_running = was_running
            return self._leave(call, output)
        except BaseException as error:
            self.this_thread.is_running = was_running
            call.leave_by_error(error)
            raise

    def run_lazily(self, loop: Callable[[], Any]) -> Any:
        """Calls `loop`, with one call of this unit around all the forwards in it.

        That begins with the first of them, whose grad mode decides whether it is local.
        """
        if _loop.is_inside:
            return loop()
        call = _C.Call(self.core)
        try:
            _loop.is_inside, _loop.waiting = True, (self, call)
            output = loop()
            _loop.is_inside, _loop.waiting = False, None
            return self._leave(call, output) if call.is_running else output
        except BaseException as error:
            _loop.is_inside, _loop.waiting = False, None
            call.leave_by_error(error)
            raise


skip_frame(Runner.run)
skip_frame(Runner.run_lazily)
