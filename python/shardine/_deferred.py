"""Builds a model without its weights, and gives each one its value when it is sharded.

Building on the meta device would lose whatever `__init__` does to a weight. So the model is built
on the CPU, with every operation recorded, and a parameter moves to the meta device as soon as its
module takes it. Later writes extend its history, and a random one also runs on scratch memory, so
that the generator advances as it would have. Sharding replays one parameter at a time.

Buffers keep their memory. So does a parameter whose history does not reproduce it, such as one that
was read from a file.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardine._compat.dispatch import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    TorchDispatchMode,
    active_dispatch_modes,
    can_assign_data,
    disable_dispatch_modes,
    to_copy,
    tree_leaves,
    tree_map_only,
    written_arguments,
)
from shardine._compat.modules import own_buffers, own_parameters
from shardine._compat.tensors import PARAMETER_FLAG, storage_use_count, swap_contents
from shardine._replay import History, Snapshot, Step, generator_of, run

_aten = torch.ops.aten
_OVERWRITES = {_aten.copy_, _aten.fill_, _aten.normal_, _aten.uniform_, _aten.zero_}
# A replay recurses, so a longer chain of operations is not recorded.
_DEEPEST = 64

_histories = WeakIdKeyDictionary()


def _history_of(tensor: Tensor) -> History | None:
    history: History | None = _histories.get(tensor.untyped_storage())
    return history


def _snapshot(tensor: Tensor) -> Snapshot:
    return Snapshot(tensor, _histories[tensor.untyped_storage()])


def _fills_its_storage(tensor: Tensor) -> bool:
    is_dense: bool = _aten.is_non_overlapping_and_dense(tensor)
    return is_dense and tensor.nbytes == tensor.untyped_storage().nbytes()


def _is_reproducible(tensor: Tensor) -> bool:
    """NumPy and file readers write to memory without an operation."""
    if _history_of(tensor) is None:
        return False
    own, again = (
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(each.untyped_storage())
        for each in (tensor, _snapshot(tensor).value())
    )
    return torch.equal(own, again)


def _is_recordable(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter, _Deferred)
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_meta)
        and not (tensor.is_nested or tensor.is_quantized)
    )


def _targets(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    values = written_arguments(operator, args, kwargs)
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _step(operator: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Step | None:
    """None if an input has no history. A deferred target takes a copy of such an input."""
    is_deferred = any(each.is_meta for each in targets)
    inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    histories = map(_history_of, inputs)
    if not is_deferred and not all(each and each.depth < _DEEPEST for each in histories):
        return None

    def noted(tensor: Tensor) -> Snapshot | Tensor:
        is_known = not is_deferred or tensor.is_meta or _is_reproducible(tensor)
        return _snapshot(tensor) if is_known else tensor.clone()

    args, kwargs = tree_map_only(Tensor, noted, (args, kwargs))
    return Step(operator, args, kwargs, len(targets))


def _run_with_values(operator: Any, args: Any, kwargs: Any) -> Any:
    """Gives the operator the values of deferred tensors, for the time of the call."""
    originals = {}

    def value(tensor: Tensor) -> Tensor:
        result = _snapshot(tensor).value() if tensor.is_meta else tensor
        originals[id(result)] = tensor
        return result

    args, kwargs = tree_map_only(Tensor, value, (args, kwargs))
    result = run(operator, args, kwargs)
    return tree_map_only(Tensor, lambda each: originals.get(id(each), each), result)


def _record(operator: Any, args: Any, kwargs: Any) -> Any:
    inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return operator(*args, **kwargs)
    targets = _targets(operator, args, kwargs)
    if not all(_is_recordable(each) and (each.is_cpu or _history_of(each)) for each in inputs):
        for each in filter(_is_recordable, targets):
            _histories.pop(each.untyped_storage(), None)
        return operator(*args, **kwargs)

    storages = {id(each.untyped_storage()) for each in inputs}
    overwrites = operator.overloadpacket in _OVERWRITES and len(storages) == len(inputs)
    if overwrites and targets[0].is_meta and _fills_its_storage(targets[0]):
        _histories[targets[0].untyped_storage()] = History.of_new_memory(targets[0].nbytes)
    step = _step(operator, args, kwargs, targets)
    is_cast = (  # by `Module.to`
        operator is to_copy
        and type(args[0]) is _Deferred
        and isinstance(args[0], nn.Parameter)
        and kwargs.get("device") in (None, args[0].device)
    )
    writes_nothing_real = targets and all(each.is_meta for each in targets)
    if is_cast or (writes_nothing_real and not generator_of(operator, (args, kwargs))):
        args, kwargs = tree_map_only(Tensor, lambda each: each.to("meta"), (args, kwargs))
        result = operator(*args, **kwargs)
    else:
        result = _run_with_values(operator, args, kwargs)

    for storage in dict.fromkeys(each.untyped_storage() for each in targets):
        if step is None:
            _histories.pop(storage, None)
        elif storage in _histories:
            _histories[storage].append(step)
    is_new = not targets and type(result) is Tensor and _is_recordable(result)
    # torch 2.11 makes the number in `weight[i] = 1` a tensor on the weight's device.
    is_on_meta_for_us = is_cast or operator is _aten.scalar_tensor.default
    if step and is_new and (is_on_meta_for_us or result.is_cpu) and _history_of(result) is None:
        _histories[result.untyped_storage()] = History.starting_with(step)
    return result


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            return _record(func, args, kwargs or {})


def _recording() -> contextlib.AbstractContextManager[Any]:
    is_on = any(isinstance(mode, _Recorder) for mode in active_dispatch_modes())
    return contextlib.nullcontext() if is_on else _Recorder()


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    with disable_dispatch_modes(), DisableTorchFunction(), torch.no_grad():
        yield


def _become(tensor: Tensor, value: Tensor, cls: type[Tensor]) -> None:
    """The object stays the same, so that ties and the program's references hold."""
    is_parameter = isinstance(tensor, nn.Parameter)
    swap_contents(tensor, value.detach().requires_grad_(tensor.requires_grad))
    vars(tensor).pop(PARAMETER_FLAG, None)
    tensor.__class__ = nn.Parameter if is_parameter and cls is Tensor else cls
    if is_parameter and cls is not Tensor:
        vars(tensor)[PARAMETER_FLAG] = True


def _fill(tensor: Any) -> None:
    if type(tensor) is _Deferred:
        with _unrecorded():
            if _history_of(tensor):
                _become(tensor, _snapshot(tensor).value(), Tensor)


class _Deferred(Tensor):
    """A tensor on the meta device that has a history, and goes on recording it anywhere."""

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.is_meta.__get__ and _is_asked_by_initializer():  # type: ignore[attr-defined]
            return False
        if func is can_assign_data:
            return True  # or `Module.to` would replace the parameter, and lose its ties
        with DisableTorchFunctionSubclass():
            is_assignment = func in (Tensor.data.__set__, Tensor.set_)  # type: ignore[attr-defined]
            if is_assignment and len(args) == 2 and args[0].device != args[1].device:
                for each in args:
                    _fill(each)
            with _recording():
                return _watched(func(*args, **kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with _unrecorded():
            clone = self.detach().clone().requires_grad_(self.requires_grad)
            if _history_of(self):
                step = Step(_aten.clone.default, (_snapshot(self),), {})
                _histories[clone.untyped_storage()] = History.starting_with(step)
        clone.__class__, memo[id(self)] = _Deferred, clone
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone


def _is_asked_by_initializer() -> bool:
    """`trunc_normal_`, `orthogonal_` and others of torch's pass over a meta tensor."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__":  # of a mode, such as `torch.device`
        frame = frame.f_back
    return frame.f_globals is vars(nn.init)


def _watched(result: Any) -> Any:
    if type(result) in (list, tuple):
        return type(result)(map(_watched, result))
    if type(result) is Tensor and result.is_meta and _history_of(result):
        result.__class__ = _Deferred
    return result


def _defer(_module: nn.Module, _name: str, parameter: Tensor) -> None:
    with _unrecorded():
        if not (type(parameter) is nn.Parameter and _is_recordable(parameter) and parameter.is_cpu):
            return
        storage = parameter.untyped_storage()
        # A write through another tensor of this memory would be lost. One user is `storage`.
        is_alone = storage_use_count(storage) == 2
        if is_alone and _fills_its_storage(parameter) and _is_reproducible(parameter):
            meta = torch.empty_like(parameter, device="meta")
            _histories[meta.untyped_storage()] = _histories[storage]
            _become(parameter, meta, _Deferred)


@contextlib.contextmanager
def deferring_weights() -> Iterator[None]:
    """The parameters that modules take meanwhile hold no memory until they are sharded."""
    with nn.modules.module.register_module_parameter_registration_hook(_defer), _recording():
        yield


def first_value(parameter: Tensor, is_wanted: bool = True) -> Tensor:
    """For sharding: the parameter itself, or the value of a deferred one, which then is no more.

    The result is on the meta device if it is not wanted, or if the program never filled it.
    """
    if type(parameter) is not _Deferred:
        return parameter
    with _unrecorded():
        # A second parameter in this memory could not stay tied to it, so that one gets no value.
        history = _histories.pop(parameter.untyped_storage(), None)
        vars(parameter).pop(PARAMETER_FLAG, None)
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]
        if not is_wanted or history is None or history.is_unwritten:
            return parameter
        value = Snapshot(parameter, history).value()
        return parameter if value.isnan().any() else value


def fill_unsharded(model: nn.Module) -> None:
    """Gives their values to the deferred tensors that sharding will not reach, or has not."""
    for module in model.modules():
        members = (
            *own_parameters(module).values(),
            *own_buffers(module).values(),
            *vars(module).values(),
        )
        for each in members:
            _fill(each)
