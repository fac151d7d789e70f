"""A `DTensor`'s local tensor and the spec of its layout, and strided shards."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

__all__ = ["DTensorSpec", "TensorMeta", "local_of", "local_tensor", "set_members", "spec_of"]

#: torch 2.11 ignores the `__torch_dispatch__` of a subclass of DTensor.
DISPATCHES_TO_SUBCLASSES = torch.__version__ >= "2.12.0a0"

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


def dispatch_copies_to(subclass: type[DTensor]) -> None:
    """Or `torch.tensor` and `torch.asarray` would return a plain DTensor in torch 2.11."""
    if DISPATCHES_TO_SUBCLASSES:
        return
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers

    def handle(operator: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(args[0], subclass):
            return args[0].__torch_dispatch__(operator, (), args, kwargs)
        try:
            handlers.pop(operator, None)
            return operator(*args, **kwargs)
        finally:
            handlers[operator] = handle

    aten = torch.ops.aten
    for operator in (aten._to_copy.default, aten.clone.default, aten.detach.default):
        handlers[operator] = handle
