"""Gives each rank its shard of a tensor subclass. Only the subclass knows how to split itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardine import _C
from shardine._options import Options
from shardine._tensor.subclasses import (
    chunks_of,
    has_inner_tensors,
    inner_tensors,
    is_wrapper,
    own_copy,
)

#: In a sharded parameter's `__dict__`: a `Split` for each inner tensor that is divided, by name.
SPLITS = "_shardine_splits"


class Split(NamedTuple):
    dim: int
    full_shape: tuple[int, ...]
    #: Whether the shards have the sizes that `torch.chunk` would give this inner tensor.
    is_chunked: bool


def _splits_of(tensor: Tensor, dim: int, count: int) -> dict[str, Split]:
    """Raises unless the inner tensors of the chunks add up to those of the tensor."""
    chunks = chunks_of(tensor, dim, count)
    plain = chunks_of(torch.empty(tensor.shape, device="meta"), dim, count)
    if [each.shape for each in chunks] != [each.shape for each in plain]:
        raise ValueError(f"it splits into parts of the shapes {[list(e.shape) for e in chunks]}")
    if not hasattr(tensor, "fsdp_post_all_gather") and any(
        repr(each.__tensor_flatten__()[1]) != repr(tensor.__tensor_flatten__()[1])  # type: ignore[attr-defined]
        for each in chunks
    ):
        raise ValueError("its blocks cross the shards")
    splits = {}
    for name, full in inner_tensors(tensor).items():
        parts = [inner_tensors(each)[name] for each in chunks]
        along = next((d for d in range(full.dim()) if parts[-1].size(d) != full.size(d)), None)
        if along is not None:
            if sum(each.size(along) for each in parts) != full.size(along):
                raise ValueError(f"the parts of its {name} do not add up")
            is_chunked = [e.shape for e in parts] == [
                e.shape for e in chunks_of(full, along, count)
            ]
            splits[name] = Split(along, tuple(full.shape), is_chunked)
    return splits


def check_subclass(name: str, tensor: Any, dim: int, options: Options) -> None:
    kind = f"{name!r} is a {type(tensor).__name__}"
    has_hooks = hasattr(tensor, "fsdp_pre_all_gather")
    if has_hooks != hasattr(tensor, "fsdp_post_all_gather"):
        raise ValueError(
            f"[shardine.shard] {kind}. Both fsdp_pre_all_gather and fsdp_post_all_gather should be "
            "defined, or neither."
        )
    if not has_inner_tensors(tensor) or any(map(is_wrapper, inner_tensors(tensor).values())):
        raise ValueError(
            f"[shardine.shard] {kind}, a tensor subclass that does not list plain inner tensors. "
            "Give it __tensor_flatten__, or pass it in ignored_params."
        )
    count = options.shard_count
    try:
        with torch.no_grad():
            _splits_of(tensor.detach(), dim, count)
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        raise ValueError(
            f"[shardine.shard] {kind} of shape {list(tensor.shape)}, which cannot be split into "
            f"{count} shards on dim {dim}: {error}. Shard it on "
            f"{'dim 0' if dim else 'fewer ranks'}, so that each shard has whole blocks of its "
            "format, or pass it in ignored_params."
        ) from error


@torch.no_grad()
def own_chunk(
    tensor: Tensor, policy: _C.Policy, options: Options
) -> tuple[Tensor, dict[str, Split]]:
    """Collective: this rank's shard of rank 0's values, in memory of its own."""
    tensor, count = tensor.detach(), options.shard_count
    _C.share_buffers(options.group, list(inner_tensors(tensor).items()), torch.device("cpu"))
    chunk = chunks_of(tensor, policy.dim, count)[options.shard_index]
    device = tensor.device if tensor.is_meta else policy.home
    own = own_copy(chunk)
    return own if own.device == device else own.to(device), _splits_of(tensor, policy.dim, count)
