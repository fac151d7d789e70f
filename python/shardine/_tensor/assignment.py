"""Refuses `plain.data = sharded`, after which torch would crash at the next use of `plain`.

That setter calls no `__torch_function__` of the value, but it asks one operator whether the two
tensors are compatible. The kernel here is at a key that only subclasses and modes have.
"""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardine._tensor.classes import ShardedTensor

_KEY = torch._C.DispatchKey.PythonTLSSnapshot  # type: ignore[attr-defined]
_BUILTIN = torch._C.DispatchKey.CompositeImplicitAutograd  # type: ignore[attr-defined]
_IS_COMPATIBLE = torch.ops.aten._has_compatible_shallow_copy_type.default


def _is_compatible(tensor: Tensor, value: Tensor) -> bool:
    if isinstance(value, ShardedTensor) and not isinstance(tensor, DTensor):
        raise TypeError(
            "[shardine.tensor] a sharded tensor cannot become the .data of a plain one. Assign its "
            "full_tensor(), or write `plain.data.copy_(sharded)`, on every rank."
        )
    with torch._C.DisableTorchFunction():
        return bool(_IS_COMPATIBLE._op_dk(_BUILTIN, tensor, value))


_library = torch.library.Library("aten", "IMPL")
_library.impl(_IS_COMPATIBLE, _is_compatible, _KEY.name)
