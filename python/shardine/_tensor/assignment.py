"""Refuses `plain.data = sharded`, after which torch would crash at the next use of `plain`."""

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardine._compat.dispatch import before_data_assignment
from shardine._tensor.classes import ShardedTensor


def _check(tensor: Tensor, value: Tensor) -> None:
    if isinstance(value, ShardedTensor) and not isinstance(tensor, DTensor):
        raise TypeError(
            "[shardine.tensor] a sharded tensor cannot become the .data of a plain one. Assign its "
            "full_tensor(), or write `plain.data.copy_(sharded)`, on every rank."
        )


_registration = before_data_assignment(_check)
