"""The history of a storage: the operations that gave it its values, which can be run again."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardine import _C
from shardine._compat.dispatch import tree_leaves, tree_map_only

_aten = torch.ops.aten
_ALLOCATIONS = {
    _aten.empty,
    _aten.empty_like,
    _aten.empty_permuted,
    _aten.empty_strided,
    _aten.new_empty,
    _aten.new_empty_strided,
}

_Storages = dict[tuple["History", int], torch.UntypedStorage]


class _Heap:
    """glibc keeps freed blocks between small live ones: here, as much as the model."""

    _TRIM_AFTER = 64 << 20  # bytes; often enough to bound that, and seldom enough to cost little

    def __init__(self) -> None:
        self._allocated = 0

    def count(self, size: int) -> None:
        self._allocated += size
        if self._allocated > self._TRIM_AFTER:
            self._allocated = 0
            _C.return_freed_memory()


_heap = _Heap()


def run(operator: Any, args: Any, kwargs: Any) -> Any:
    """Calls an ATen operator. New memory holds NaN, so that a weight which nothing fills shows."""
    result = operator(*args, **kwargs)
    if type(result) is Tensor and result.is_cpu and result.layout == torch.strided:
        _heap.count(result.nbytes)
        if operator.overloadpacket in _ALLOCATIONS:
            result.fill_(torch.nan if result.is_floating_point() else 0)
    return result


def generator_of(operator: Any, arguments: Any) -> torch.Generator | None:
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return None
    given = (each for each in tree_leaves(arguments) if isinstance(each, torch.Generator))
    return next(given, torch.default_generator)


class Snapshot:
    """A tensor at one point in the history of its storage."""

    def __init__(self, tensor: Tensor, history: "History") -> None:
        self.history, self.length = history, len(history.steps)
        self._dtype = tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def view_of(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, *self._layout)

    def value(self, known: _Storages | None = None) -> Tensor:
        """A new tensor on the CPU."""
        return self.view_of(self.history.replay(self.length, {} if known is None else known))


class Step:
    """One call, with snapshots for the tensors that have a history. Make it before the call."""

    def __init__(self, operator: Any, args: Any, kwargs: Any, targets: int = 0) -> None:
        if kwargs.get("device") == torch.device("meta"):
            kwargs = {**kwargs, "device": torch.device("cpu")}
        self.operator, self.arguments, self.targets = operator, (args, kwargs), targets
        self.inputs = [each for each in tree_leaves(self.arguments) if isinstance(each, Snapshot)]
        self._default_dtype = torch.get_default_dtype()
        self._generator = generator_of(operator, self.arguments)
        self._random_state = self._generator.get_state() if self._generator else None

    @contextlib.contextmanager
    def conditions(self) -> Iterator[None]:
        """Meanwhile the default dtype and the random state are those of the first call."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast("cpu", enabled=False))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._default_dtype)
            if self._generator is not None and self._random_state is not None:
                stack.callback(self._generator.set_state, self._generator.get_state())
                self._generator.set_state(self._random_state)
            yield


@dataclasses.dataclass(eq=False)
class History:
    """The first step makes the storage, and the others write to it."""

    steps: list[Step] = dataclasses.field(default_factory=list)
    #: The longest chain of other histories that a replay goes through.
    depth: int = 0

    @classmethod
    def starting_with(cls, step: Step) -> "History":
        history = cls()
        history.append(step)
        return history

    @classmethod
    def of_new_memory(cls, size: int) -> "History":
        options = {"dtype": torch.uint8, "device": torch.device("cpu")}
        return cls.starting_with(Step(_aten.empty.memory_format, ([size],), options))

    @property
    def is_unwritten(self) -> bool:
        return len(self.steps) == 1 and self.steps[0].operator.overloadpacket in _ALLOCATIONS

    def append(self, step: Step) -> None:
        self.steps.append(step)
        depths = (each.history.depth + 1 for each in step.inputs if each.history is not self)
        self.depth = max([self.depth, *depths])

    def replay(self, length: int, known: _Storages) -> torch.UntypedStorage:
        """The storage after that many steps. `known` keeps what has been replayed already."""
        if (self, length) not in known:
            storage = self._rerun(self.steps[0], None, known).untyped_storage()
            for step in self.steps[1:length]:
                # A step with several targets would also write to storages that others share.
                self._rerun(step, storage, known if step.targets == 1 else {})
            known[self, length] = storage
        return known[self, length]

    def _rerun(self, step: Step, storage: Any, known: _Storages) -> Any:
        def value(each: Snapshot) -> Tensor:
            return each.view_of(storage) if each.history is self else each.value(known)

        args, kwargs = tree_map_only(Snapshot, value, step.arguments)
        with step.conditions():
            return run(step.operator, args, kwargs)
