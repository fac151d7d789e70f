"""The class that a module gains from `fully_shard`."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar, cast

import torch.distributed.fsdp as torch_fsdp
from torch import Event, Tensor, nn

from shardine import _C, _custom_collectives
from shardine._bitsandbytes import lent_weights
from shardine._compat.dynamo import skip_frame
from shardine._parameters import ShardedParameter, keeping_attributes
from shardine._parts import LOOP, Loop
from shardine._resizing import with_full_embeddings
from shardine._to_empty import Conversion, is_to_empty, materializing
from shardine._unit import UnitState, living_units, state_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _not_compiled(function: _Function) -> _Function:
    """torch.compile leaves this frame alone, and still compiles what it calls."""
    skip_frame(function)
    return function


class _UnshardHandle(torch_fsdp.UnshardHandle):
    def __init__(self, states: list[UnitState]) -> None:
        self._states = states

    def wait(self) -> None:
        """Collective. It does nothing once a forward or `reshard` has come in between."""
        for state in self._states:
            if state.core.awaits_unshard:
                state.core.unshard(state, False)


class _ReductionHandle(getattr(torch_fsdp, "GradientReductionHandle", object)):  # type: ignore[misc]
    def wait(self) -> None:
        """The program's stream has waited already."""


def _units_of(modules: Iterable[nn.Module]) -> list[_C.Unit]:
    modules = list(modules)
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise ValueError(
                f"[shardine.shard] only sharded modules can be prefetched, got a "
                f"{type(module).__name__}."
            )
    return [cast("FSDPModule", module)._shardine.core for module in modules]


class FSDPModule(torch_fsdp.FSDPModule):
    """`torch.distributed.fsdp.FSDPModule`, on Shardine's engine.

    A method of torch's class that is neither defined here nor a hint raises `NotImplementedError`.
    """

    _shardine: UnitState
    _unsharded_class: type[nn.Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Code that builds `type(module)(...)`, as slicing a Sequential does, gets a plain module.
        return cls._unsharded_class(*args, **kwargs)

    def unshard(
        self, async_op: bool = False, *, recurse: bool = False
    ) -> torch_fsdp.UnshardHandle | None:
        """Collective: all-gathers this unit's parameters, until `reshard` or its next training.

        With `async_op` it only starts that, and the handle or the unit's forward waits for it.
        With `recurse` it takes the units below too. A forward without gradients is then local.
        """
        if async_op and recurse:
            raise ValueError("[shardine.shard] an asynchronous unshard must be of one unit.")
        if async_op:
            states = self._states(recurse=False)
            for state in states:
                state.core.start_unshard(state)
            return _UnshardHandle(states)
        if recurse:
            self._shardine.bind()
        for state in self._roots(recurse):
            state.core.unshard(state, recurse)
        self._shardine.is_unsharded_below |= bool(recurse)
        return None

    def reshard(self) -> None:
        """Undoes `unshard`, and is collective after one."""
        recurse = self._shardine.is_unsharded_below
        for state in self._roots(recurse):
            state.core.reshard(recurse)
        self._shardine.is_unsharded_below = False

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """It has no effect: each backward leaves only the gradients whose sync is off."""

    def finalize_backward(self, *, async_op: bool = False) -> Any:
        """Collective: reduces the gradients that earlier backwards have left, if sync is on now."""
        states = self._states(recurse=True)
        for state in {each.group: each for each in states}.values():
            state.core.finalize_backward()
        for state in states:
            if state.core.controls.reshards_after_backward:
                state.core.reshard(False)
        return _ReductionHandle() if async_op else None

    def set_post_optim_event(self, event: Event | None) -> None:
        """The next forward waits for this event, as well as for its own stream."""
        for state in self._states(recurse=True):
            state.awaited_events[:] = [] if event is None else [event]

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """While off, backward adds to full gradients on each rank and nothing travels.

        Under the strategy "zero2" it has no effect.
        """
        is_on = bool(requires_gradient_sync)
        for state in self._states(recurse):
            state.gradient_options.update(state, syncs_gradient=is_on, requires_all_reduce=True)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """While off, backward reduce-scatters, and each replica adds up its own shards."""
        for state in self._states(recurse):
            state.gradient_options.update(state, requires_all_reduce=bool(requires_all_reduce))

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """While off, an accelerator goes on to the next forward while it still reduces."""
        for state in self._states(recurse=True):
            state.gradient_options.update(state, is_last_backward=bool(is_last_backward))

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """While off, the next forward reuses the backward's all-gather, unless a shard changed."""
        for state in self._states(recurse):
            state.core.controls.reshards_after_backward = bool(reshard_after_backward)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """Turn it off for a unit whose backward does not read its weights, as an embedding's."""
        for state in self._states(recurse=False):
            state.core.controls.unshards_in_backward = bool(unshard_in_backward)

    def set_modules_to_forward_prefetch(self, modules: list[Any]) -> None:
        """All-gathers these when this unit's forward begins, in the place of the next unit."""
        self._shardine.core.controls.prefetch_in_forward(_units_of(modules))

    def set_modules_to_backward_prefetch(self, modules: list[Any]) -> None:
        """All-gathers these when this unit's backward begins, in the place of the one before."""
        self._shardine.core.controls.prefetch_in_backward(_units_of(modules))

    def set_custom_all_gather(self, comm: Any) -> None:
        """Replaces this unit's all-gather. Its weights are then not kept in shared memory."""
        state = self._shardine
        state.gradient_options.add_collectives(
            state, _custom_collectives.all_gather_with(comm, state.options)
        )

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """Replaces this unit's reduce-scatter. Its `op` is always a sum."""
        state = self._shardine
        state.gradient_options.add_collectives(
            state, _custom_collectives.reduce_scatter_with(comm, state.options)
        )

    def set_custom_all_reduce(self, comm: Any) -> None:
        """Replaces this unit's all-reduce among replicas; None restores it."""
        state = self._shardine
        state.gradient_options.add_collectives(
            state, _custom_collectives.all_reduce_with(comm, state.options)
        )

    def set_all_reduce_hook(self, hook: Callable[[Tensor], None], *, stream: Any = None) -> None:
        """Calls `hook` with this unit's reduced gradients, as one flat shard that it may change."""
        state = self._shardine
        state.gradient_options.add_collectives(
            state, _custom_collectives.hook_with(hook, stream, state.options)
        )

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Whether gathered weights are freed between the forward and the backward."""
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(
                f"reshard_after_forward should be a bool, got {type(reshard_after_forward)}"
            )
        changed = {
            state: dataclasses.replace(state.options, reshard_after_forward=reshard_after_forward)
            for state in self._states(recurse)
        }
        for state, options in changed.items():
            state.set_options(options)

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divides the sum of this unit's gradients by `factor`, and not by the number of ranks."""
        if not (math.isfinite(factor) and factor > 0):
            raise ValueError(f"[shardine.shard] the divide factor must be positive, got {factor}.")
        for state in self._states(recurse=False):
            state.gradient_options.update(state, gradient_divisor=float(factor))

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        """The old name of `set_gradient_divide_factor`."""
        self.set_gradient_divide_factor(factor)

    def reset_iter_state(self) -> None:
        """Drops gradients that are not reduced yet. The engine recovers from an error by itself."""
        for state in self._roots(recurse=True):
            state.core.discard_unreduced()

    def _states(self, recurse: bool) -> list[UnitState]:
        module = cast("nn.Module", self)
        states = dict.fromkeys(
            filter(None, map(state_of, module.modules() if recurse else [module]))
        )
        return [each for state in states for each in state.with_companions()]

    def _roots(self, recurse: bool) -> list[UnitState]:
        """With `recurse`, those of `_states` that their engine does not find below another."""
        states = self._states(recurse)
        below = {child for state in states for child in state.children} if recurse else ()
        return [state for state in states if state not in below]

    def _as_plain_module(self) -> Any:
        return super(torch_fsdp.FSDPModule, self)

    @_not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Around the module's hooks, which may need its weights, and unlike a hook it sees Ctrl-C.
        return self._shardine.run(super(torch_fsdp.FSDPModule, self).__call__, args, kwargs, self)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        # torch's register_fsdp_forward_method installs a wrapper that needs torch's own engine.
        if (
            isinstance(value, types.MethodType)
            and getattr(value.__func__, "__globals__", None) is _TORCH_GLOBALS
        ):
            value = _as_forward(self, value.__func__.__wrapped__)  # type: ignore[attr-defined]
        super().__setattr__(name, value)

    def _apply(self, fn: Conversion, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        self._shardine.core.await_streams()
        module = cast("nn.Module", self)
        # Not the unit's, or each module of a list would go over those of all.
        parameters = list(filter(None, map(ShardedParameter.find, module.parameters())))
        cores = [core for parameter in parameters for core in parameter.cores]
        with contextlib.ExitStack() as stack:
            stack.enter_context(keeping_attributes(parameters))
            if is_to_empty(fn):
                recurse = args[0] if args else kwargs.get("recurse", True)
                fn = stack.enter_context(materializing(module, fn, recurse))
                self._shardine.core.remember([])  # so the next forward checks what is unfilled
            _C.with_reduced_gradients(
                cores, lambda: self._as_plain_module()._apply(fn, *args, **kwargs)
            )
        _C.free_device_memory(cores)
        if any(parameter.extension for parameter in parameters):
            for state in list(living_units):  # the next forward looks at what they all-gather
                state.core.remember([])
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.reshard()
        self._shardine.core.check_edits()
        self._as_plain_module()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.reshard()
        self._as_plain_module()._load_from_state_dict(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FSDPModule":
        module = cast("nn.Module", self)
        self.reshard()
        for parameter in module.parameters():
            if known := ShardedParameter.find(parameter):  # a unit below may show its full tensors
                memo[id(parameter)] = copy.deepcopy(known.handle, memo)
        memo.update(dict.fromkeys(map(id, lent_weights(module))))
        clone = memo[id(self)] = object.__new__(type(self))
        cast("nn.Module", clone).__setstate__(copy.deepcopy(module.__getstate__(), memo))
        return clone

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "[shardine.shard] a sharded module cannot be pickled. Call shardine.save on every "
            "rank, or use copy.deepcopy()."
        )

    def _get_fsdp_state(self) -> NoReturn:
        raise NotImplementedError(
            "[shardine.shard] this needs the inner state of torch's FSDP2, which a Shardine "
            "module does not have."
        )


_TORCH_GLOBALS = torch_fsdp.register_fsdp_forward_method.__globals__

# These tune how FSDP2 allocates or uses streams, or ask for what Shardine always does.
_HINTS = {
    "set_allocate_memory_from_process_group_for_comm",
    "set_force_sum_reduction_for_comms",
    "set_reduce_scatter_max_input_buffers",
    "set_reduce_scatter_unused_params",
    "set_separate_reduce_scatter_group",
    "set_unshard_in_current_stream",
    "_set_unshard_async_op",
}


def _stand_in(method: Callable[..., Any]) -> Callable[..., None]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def stand_in(*args: Any, **kwargs: Any) -> None:
        signature.bind(*args, **kwargs)
        if method.__name__ not in _HINTS:
            raise NotImplementedError(
                f"[shardine.shard] FSDPModule.{method.__name__}() is not supported. Remove the "
                "call, or use torch's fully_shard."
            )

    stand_in.__doc__ = "A hint with no effect." if method.__name__ in _HINTS else "Not supported."
    return stand_in


for _name, _method in vars(torch_fsdp.FSDPModule).items():
    if (
        inspect.isfunction(_method)
        and _name not in vars(FSDPModule)
        and (_name in _HINTS or not _name.startswith("_"))
    ):
        setattr(FSDPModule, _name, _stand_in(_method))


def _as_forward(module: object, method: Callable[..., Any]) -> Callable[..., Any]:
    # Bound anew, so that a deep copy of the module calls its own method.
    function = (
        getattr(method, "__func__", None) if getattr(method, "__self__", None) is module else None
    )

    @functools.wraps(function or method)
    @_not_compiled
    def forward(self: FSDPModule, *args: Any, **kwargs: Any) -> Any:
        return self._shardine.run(
            function or method, (self, *args) if function else args, kwargs, self
        )

    return types.MethodType(forward, module)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Makes a method a forward of this unit: one pass, with its weights gathered at the start.

    It does nothing if the module is not sharded.
    """
    if not isinstance(module, FSDPModule):
        return
    if not callable(getattr(module, method_name, None)):
        raise ValueError(f"{type(module)} does not have a method {method_name}")
    setattr(module, method_name, _as_forward(module, getattr(module, method_name)))


def _entering(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `module.forward(...)` work as `module(...)` does."""

    @functools.wraps(forward)
    def entering(self: FSDPModule, *args: Any, **kwargs: Any) -> Any:
        if self._shardine.this_thread.is_running:
            return forward(self, *args, **kwargs)
        return self._shardine.run(forward, (self, *args), kwargs, self)

    # torch.compile keeps its graphs by code object, and allows each only a few.
    function = cast("types.FunctionType", entering)
    function.__code__ = function.__code__.replace()
    return entering


def _looping(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    @_not_compiled
    def looping(self: Any, *args: Any, **kwargs: Any) -> Any:
        loops = self._shardine.loops
        if id(self) not in loops:
            loops[id(self)] = Loop(self._shardine, self)
        return loops[id(self)].run(method, args, kwargs)

    return looping


_WRAPPERS = {"forward": _entering, LOOP: _looping, "resize_token_embeddings": with_full_embeddings}


def sharded_class(module: nn.Module) -> type[nn.Module]:
    cls: Any = type(module)
    if not nn.utils.parametrize.is_parametrized(module):
        return _sharded_class(cls)
    # torch has made a class for this one module, and removes it with the last parametrization.
    members = {name: each for name, each in vars(cls).items() if isinstance(each, property)}
    return type(cls.__name__, (_sharded_class(cls.__bases__[0]),), members)


@functools.cache
def _sharded_class(cls: type[nn.Module]) -> type[nn.Module]:
    # Libraries branch on the name of a model's class, and look it up by module and qualified name.
    members: dict[str, Any] = {
        "_unsharded_class": cls,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
    }
    for name, wrap in _WRAPPERS.items():
        if inspect.isfunction(method := inspect.getattr_static(cls, name, None)):
            members[name] = wrap(method)
    return type(cls.__name__, (FSDPModule, cls), members)


def unsharded_class(module: object) -> Any:
    """The class that it had before it was sharded."""
    return getattr(module, "_unsharded_class", type(module))
