"""`__torch_function__`, `__torch_dispatch__` and the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
EnableTorchFunction = torch._C._EnableTorchFunction

TorchDispatchMode = _python_dispatch.TorchDispatchMode
active_dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
disable_dispatch_modes = _python_dispatch._disable_current_modes

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

#: The operator to which `Tensor.to` dispatches when it copies.
to_copy = torch.ops.aten._to_copy.default
#: `Module.to` asks this whether it can assign a parameter's `.data`, or must replace the parameter.
can_assign_data = torch._has_compatible_shallow_copy_type


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments of this call that the operator's schema marks as written."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def before_data_assignment(check: Callable[[Tensor, Tensor], None]) -> torch.library.Library:
    """Calls `check(tensor, value)` in `tensor.data = value`, for as long as the result lives.

    That setter calls no `__torch_function__` of the value, but it asks one operator whether the two
    tensors are compatible. The kernel here is at a key that only subclasses and modes have.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default
    keys: Any = torch._C.DispatchKey

    def kernel(tensor: Tensor, value: Tensor) -> bool:
        check(tensor, value)
        with DisableTorchFunction():
            return bool(operator._op_dk(keys.CompositeImplicitAutograd, tensor, value))

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, kernel, keys.PythonTLSSnapshot.name)
    return library
