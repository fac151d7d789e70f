"""Casts and moves what a unit takes and returns, and brings its writes back to the caller."""

import operator
from collections import deque
from typing import Any, cast

import torch
from torch import Tensor

from shardine import _C
from shardine._compat.distributed import AsyncCollectiveTensor
from shardine._nests import attributes_of, members_of, replace_members, tensors_in


def _copy_of(tensor: Tensor, dtype: torch.dtype | None, device: torch.device | None) -> Tensor:
    return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)


def cast_output(output: Any, dtype: torch.dtype) -> Any:
    copies = {
        id(tensor): copy
        for tensor in tensors_in(output, in_objects=False)
        if (copy := _copy_of(tensor, dtype, None)) is not tensor
    }
    return replace_members(output, copies, in_objects=False) if copies else output


class _Awaited(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, pending: Any) -> Tensor:
        return cast("Tensor", pending.wait().detach())

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


@torch.compiler.disable
def awaited(arguments: Any) -> Any:
    """Waits for the results of tensor parallelism's collectives among a unit's arguments.

    A compiled unit would wait for them itself, and then send its gradient to the wrong node.
    """
    results = {
        id(each): _Awaited.apply(each)
        for each in tensors_in(arguments, in_objects=False)
        if isinstance(each, AsyncCollectiveTensor)
    }
    return replace_members(arguments, results, in_objects=False) if results else arguments


def _contents(container: Any) -> list[Any]:
    """All that a write to it can change."""
    pairs = [*attributes_of(container, in_objects=False).items()]
    if isinstance(container, dict):
        pairs += container.items()
    items = container if isinstance(container, list | deque) else ()
    return [*items, *(part for pair in pairs for part in pair)]


class CastInputs:
    """The arguments of one call, with floating-point tensors cast and all tensors moved.

    A container that holds such a tensor is copied, since activation checkpointing keeps what the
    unit got. Plain objects, such as a cache, are passed as they are.
    """

    def __init__(self, nest: Any, dtype: torch.dtype | None, device: torch.device | None) -> None:
        self.nest = nest
        self._tensors: list[_C.InputCopy] = []
        self._containers: list[tuple[Any, Any, list[Any]]] = []
        self._originals: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}
        members = list(members_of(nest, in_objects=False))
        if torch.is_inference_mode_enabled():  # whose tensors do not show that they were written
            with torch.inference_mode(False), torch.no_grad():
                self._copy_tensors(members, dtype, device)
        else:
            self._copy_tensors(members, dtype, device)
        if not self._copies:
            return
        self.nest = replace_members(nest, self._copies, in_objects=False)
        for original in members:
            if (copy := self._copies.get(id(original))) is not None:
                self._originals[id(copy)] = original
                if not isinstance(copy, Tensor):
                    self._containers.append((original, copy, _contents(copy)))

    def _copy_tensors(
        self, members: list[Any], dtype: torch.dtype | None, device: torch.device | None
    ) -> None:
        for tensor in members:
            if (
                isinstance(tensor, Tensor)
                and (copy := _copy_of(tensor, dtype, device)) is not tensor
            ):
                self._copies[id(tensor)] = copy
                self._tensors.append(_C.InputCopy(tensor, copy))

    def write_back(self, output: Any) -> Any:
        """Makes the unit's edits in the caller's own objects, and returns the output with those."""
        for tensor in self._tensors:
            tensor.write_back()
        for original, copy, before in self._containers:
            after = _contents(copy)
            if len(after) != len(before) or not all(map(operator.is_, after, before)):
                self._refill(original, copy)
        returned = {id(copy): original for original, copy, _ in self._containers}
        return replace_members(output, returned, in_objects=False) if returned else output

    def _refill(self, original: Any, copy: Any) -> None:
        def restored(part: Any) -> Any:
            if isinstance(part, tuple | set | frozenset):  # it was rebuilt around the copies
                return replace_members(part, dict(self._originals), in_objects=False)
            return self._originals.get(id(part), part)

        if isinstance(copy, dict):
            for key in original.keys() - copy.keys():
                del original[key]
            for key, part in copy.items():
                original[key] = restored(part)
        elif isinstance(copy, list | deque):
            original.clear()
            original.extend(map(restored, copy))
        for name, part in attributes_of(copy, in_objects=False).items():
            object.__setattr__(original, name, restored(part))
