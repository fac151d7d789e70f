"""Gradients that reach shards through operations on them, and not through a unit.

A replicated tensor with a gradient is each rank's own: a rank may scale it, index it or mix it with
its batch. So gradients are averaged where such tensors come from, which is an all-gather or a
replicated leaf. Shapes are the same on all ranks there.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardine._compat.dispatch import DisableTorchFunctionSubclass
from shardine._groups import sum_in_place

_IS_AVERAGED = "shardine.is_averaged"


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        total = (tensor.to_dense() / mesh.size()).contiguous()
        sum_in_place(total, mesh)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return mean_over(ctx.mesh, gradient), None


def mean_over(mesh: DeviceMesh, gradient: Tensor) -> Tensor:
    """Collective."""
    return cast("Tensor", _Mean.apply(gradient, mesh)) if mesh.size() > 1 else gradient


def average_at_leaf(leaf: DTensor) -> None:
    """For a replicated one, in the graph that it is in now."""
    mesh, placements = leaf.device_mesh, leaf.placements

    def average(gradients: tuple[Any, ...]) -> Any:
        if gradients[0] is None:
            return None
        with DisableTorchFunctionSubclass():
            mean = mean_over(mesh, gradients[0].to_local())
            return (DTensor.from_local(mean, mesh, placements),)

    with torch.enable_grad():
        node = get_gradient_edge(leaf).node
    if not node.metadata.get(_IS_AVERAGED):  # type: ignore[attr-defined]
        node.metadata[_IS_AVERAGED] = True  # type: ignore[index]
        node.register_prehook(average)
