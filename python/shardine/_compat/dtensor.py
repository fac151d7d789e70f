"""A `DTensor`'s local tensor and the spec of its layout, and strided shards."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

__all__ = ["DTensorSpec", "TensorMeta", "local_of", "local_tensor", "set_members", "spec_of"]

#: The same object each time, outside autograd. `to_local()` may make a view.
local_tensor: Callable[[Any], Tensor] = attrgetter("_local_tensor")
spec_of: Callable[[Any], DTensorSpec] = attrgetter("_spec")


def local_of(tensor: Tensor) -> Tensor:
    """A DTensor's local tensor, or a plain tensor itself."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def set_members(tensor: DTensor, local: Tensor, spec: DTensorSpec) -> None:
    tensor._local_tensor, tensor._spec = local, spec


def shard_placement(dim: int, split_factor: int) -> Placement:
    """One that divides each of the `split_factor` parts that later mesh dimensions make."""
    return _StridedShard(dim, split_factor=split_factor) if split_factor > 1 else Shard(dim)


def split_of(placement: Placement) -> tuple[int, int] | None:
    """The reverse, or None if it does not shard."""
    if isinstance(placement, _StridedShard):
        return placement.dim, int(placement.split_factor)
    return (placement.dim, 1) if type(placement) is Shard else None
