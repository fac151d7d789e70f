"""A tensor's version counter, storage and hooks."""

import collections

import torch
from torch import Tensor

#: In the `__dict__` of a subclass's instance, this makes `isinstance(tensor, nn.Parameter)` true.
PARAMETER_FLAG = "_is_param"

increment_versions = torch._C._increment_version
is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
#: A context after which these tensors have the versions that they had.
keeping_versions = torch.autograd._unsafe_preserve_version_counter  # type: ignore[attr-defined]
negative_view = torch._neg_view
foreach_norm = torch._foreach_norm
#: Unlike `torch.utils.swap_tensors`, it takes a DTensor, and a tensor that has a weak reference.
swap_contents = torch._C._swap_tensor_impl


def version_of(tensor: Tensor) -> int:
    """Each write in place increases it. An inference tensor has no counter, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """One for each tensor in this memory, and one for the Python object `storage`."""
    return torch._C._storage_Use_Count(storage._cdata)


def keep_hooks(tensor: Tensor) -> None:
    """Registers a tensor's hooks again after `swap_contents`, which makes autograd forget them."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def move_hooks(source: Tensor, *, backward_to: Tensor, post_accumulate_to: Tensor) -> None:
    """The dictionaries themselves move, so that each hook's handle can still remove it."""
    if source._backward_hooks:
        backward_to._backward_hooks = source._backward_hooks
        source._backward_hooks = collections.OrderedDict()
    if source._post_accumulate_grad_hooks:
        post_accumulate_to._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks
        source._post_accumulate_grad_hooks = collections.OrderedDict()


def device_for(map_location: object) -> torch.device:
    """Where `torch.load` with this argument puts a tensor that was saved from the CPU."""
    restore = torch.serialization._get_restore_location(map_location)
    return restore(torch.UntypedStorage(), "cpu").device  # type: ignore[no-any-return]
