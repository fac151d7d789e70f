"""What a module computes with, where that is not the engine's plain unsharded parameter.

Note [Presenters]
The engine all-gathers and reduces plain tensors. For a DTensor that is its local tensor. For a
tensor subclass it is the bytes that the subclass hands over (`_extensions`), and beside them a
parameter without values that takes the gradient. Each time the engine acquires such a parameter, a
presenter makes what the module is to show, with an edge in the graph to the engine's leaf.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardine._compat.dispatch import DisableTorchFunctionSubclass
from shardine._compat.distributed import AsyncCollectiveTensor
from shardine._compat.dtensor import DTensorSpec, local_tensor
from shardine._compat.dynamo import never_compiled
from shardine._extensions import Extension
from shardine._placement import Placed
from shardine._tensor.subclasses import plain_values


class Presenter:
    """`ModuleBinding` calls it, and keeps it alive. `adopt` gets each tensor that it makes."""

    def __init__(
        self,
        handle: DTensor,
        placed: Placed,
        extension: Extension | None,
        adopt: Callable[[Tensor], None],
    ) -> None:
        self._placed, self._extension, self._adopt = placed, extension, adopt
        self._spec_in: Callable[[torch.dtype], DTensorSpec | None] = functools.cache(
            functools.partial(placed.outer_spec, handle.shape)
        )

    @never_compiled
    def update_shard(self) -> None:
        """The engine comes here before it looks at the payloads."""
        if self._extension:
            self._extension.update()

    @never_compiled
    def fill(self) -> tuple[list[Tensor], str] | None:
        """Returns the tensors whose memory is to come and go, whenever those are new ones."""
        return self._extension.fill() if self._extension else None

    @never_compiled
    def make(self, unsharded: Tensor) -> Tensor:
        with DisableTorchFunctionSubclass():
            made: Tensor = _Present.apply(unsharded, self)
        self._adopt(made)
        return made

    def values(self, unsharded: Tensor) -> Tensor:
        local = (self._extension.gathered if self._extension else unsharded).detach()
        spec = self._spec_in(local.dtype)
        return DTensor.__new__(DTensor, local, spec, requires_grad=False) if spec else local

    def local_gradient(self, gradient: Tensor) -> Tensor:
        """A partial sum over tensor-parallel ranks is completed here. The engine does the rest."""
        if isinstance(gradient, DTensor):
            placed = self._placed
            wanted = tuple(
                own if index in placed.data_dims and own.is_partial() else expected
                for index, (own, expected) in enumerate(
                    zip(gradient.placements, placed.outer_placements, strict=True)
                )
            )
            if wanted != gradient.placements:
                gradient = gradient.redistribute(placements=wanted)
            gradient = gradient.to_local() if gradient.requires_grad else local_tensor(gradient)
        is_pending = isinstance(gradient, AsyncCollectiveTensor)
        return plain_values(gradient.wait() if is_pending else gradient)  # type: ignore[attr-defined]


class _Present(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, unsharded: Tensor, presenter: Presenter) -> Tensor:
        ctx.presenter = presenter
        ctx.set_materialize_grads(False)
        return presenter.values(unsharded)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:  # type: ignore[override]
        return None if gradient is None else ctx.presenter.local_gradient(gradient), None
