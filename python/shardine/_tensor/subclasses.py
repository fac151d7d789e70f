"""Tensor subclasses that compute their values from inner tensors, as quantized weights do."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: What torchao's float8 weight may have computed ahead from its values.
CACHED_SCALE = "_precomputed_scale"


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class computes its values, as a quantized or a fake tensor's does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_inner_tensors(tensor: Tensor) -> bool:
    return is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that have its memory."""
    return list(inner_tensors(tensor).values()) if has_inner_tensors(tensor) else [tensor]


def with_inner(model: Any, change: Callable[[str, Tensor], Tensor], like: Tensor) -> Tensor:
    """A tensor of the same kind, with other inner tensors, and the shape and strides of `like`."""
    inner = {name: change(name, each) for name, each in inner_tensors(model).items()}
    context = model.__tensor_flatten__()[1]
    made: Tensor = type(model).__tensor_unflatten__(inner, context, like.shape, like.stride())
    return made


def _dequantizer(tensor: Any) -> Callable[[], Tensor] | None:
    if is_nf4(tensor):  # whose `dequantize` has another meaning
        return tensor.get_original_weight  # type: ignore[no-any-return]
    return tensor.dequantize if type(tensor).dequantize is not Tensor.dequantize else None


def is_nf4(tensor: Tensor) -> bool:
    return hasattr(tensor, "get_original_weight")


def master_of(tensor: Tensor) -> Tensor | None:
    """The inner tensor that has its values, if it is quantized only on its way, as for float8."""
    inner = [each for name, each in inner_tensors(tensor).items() if name != CACHED_SCALE]
    is_alike = len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype)
    return inner[0] if is_alike and _dequantizer(tensor) is None else None


def has_plain_values(tensor: Tensor) -> bool:
    """If not, only its own operations can compute with it."""
    return (
        not has_inner_tensors(tensor) or bool(_dequantizer(tensor)) or master_of(tensor) is not None
    )


def plain_values(tensor: Tensor) -> Tensor:
    """The tensor itself if it is plain, and else its values in its own dtype."""
    if not has_inner_tensors(tensor):
        return tensor
    if dequantize := _dequantizer(tensor):
        return dequantize().to(tensor.dtype)
    if (master := master_of(tensor)) is not None:
        return master
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    values.copy_(tensor)
    return values


def chunks_of(tensor: Tensor, dim: int, count: int) -> list[Tensor]:
    """With empty ones at the end. Formats implement `chunk`, or `slice`, or both."""
    if count == 1:
        return [tensor]
    size = tensor.size(dim)
    each = -(-size // count)
    chunks: list[Tensor] = []
    with contextlib.suppress(NotImplementedError):
        chunks += tensor.chunk(count, dim)
    for start in (min(index * each, size) for index in range(len(chunks), count)):
        chunks.append(torch.ops.aten.slice(tensor, dim, start, min(start + each, size), 1))
    return chunks


def own_copy(tensor: Any) -> Tensor:
    """A contiguous one with the same bits. `clone` would quantize some formats again."""
    if hasattr(type(tensor), "fsdp_pre_all_gather"):  # it has the operations that FSDP2 uses
        copy: Tensor = tensor.new_zeros(tensor.shape)
        copy.copy_(tensor)
        return copy
    return with_inner(
        tensor,
        lambda _, each: each.clone(memory_format=torch.contiguous_format),
        torch.empty(tensor.shape, device="meta"),
    )
