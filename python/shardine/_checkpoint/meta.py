"""Moves a tensor off the meta device, or back."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardine import _dtensor
from shardine._checkpoint.entries import local_of
from shardine._parameters import ShardedParameter
from shardine._tensor.attributes import keep_hooks


def replace_rows(target: Tensor, rows: Tensor) -> None:
    """The tensor stays the same object, so that ties hold."""
    new = _dtensor.wrap_like(rows, target) if isinstance(target, DTensor) else rows.detach()
    # swap_tensors refuses a tensor with a weak reference, such as each weight of an LSTM.
    torch._C._swap_tensor_impl(target, new.requires_grad_(target.requires_grad))
    keep_hooks(target)
    if isinstance(target, DTensor):
        target._local_tensor = rows


def leave_meta_device(target: Tensor, rows: Tensor) -> None:
    device = torch.get_default_device()
    if known := ShardedParameter.find(target):
        device = known.policy.home
    elif isinstance(target, DTensor):
        device = torch.device(target.device_mesh.device_type)
    device = torch.device("cpu") if device.type == "meta" else device
    local = local_of(target)
    real = torch.empty_strided(local.shape, local.stride(), dtype=local.dtype, device=device)
    replace_rows(target, real.copy_(rows))
