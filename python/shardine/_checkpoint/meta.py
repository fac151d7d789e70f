"""Moves a tensor off the meta device, or back."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardine import _C, _dtensor
from shardine._compat.dtensor import local_of, set_members, spec_of
from shardine._compat.tensors import keep_hooks, swap_contents
from shardine._parameters import ShardedParameter


def replace_rows(target: Tensor, rows: Tensor) -> None:
    """The tensor stays the same object, so that ties hold."""
    new = _dtensor.wrap_like(rows, target) if isinstance(target, DTensor) else rows.detach()
    swap_contents(target, new.requires_grad_(target.requires_grad))
    keep_hooks(target)
    if isinstance(target, DTensor):
        set_members(target, rows, spec_of(target))


def leave_meta_device(target: Tensor, rows: Tensor, may_keep: bool = False) -> None:
    """With `may_keep`, nothing else uses the memory of `rows`."""
    device = torch.get_default_device()
    if known := ShardedParameter.find(target):
        device = known.policy.home
    elif isinstance(target, DTensor):
        device = torch.device(target.device_mesh.device_type)
    device = torch.device("cpu") if device.type == "meta" else device
    local = local_of(target)
    if may_keep and (rows.device, rows.dtype, rows.stride()) == (
        device,
        local.dtype,
        local.stride(),
    ):
        replace_rows(target, rows)
        return
    real = torch.empty_strided(local.shape, local.stride(), dtype=local.dtype, device=device)
    _C.prefer_huge_pages(real)
    replace_rows(target, real.copy_(rows))
