"""Tensor subclasses that compute their values from inner tensors, as quantized weights do."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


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


def master_of(tensor: Tensor) -> Tensor | None:
    """The inner tensor that has its values, if it is quantized only on its way, as for float8."""
    inner = inner_tensors(tensor).values()
    return next((e for e in inner if (e.shape, e.dtype) == (tensor.shape, tensor.dtype)), None)


def plain_values(tensor: Any) -> Tensor:
    """The tensor itself if it is plain, and else its values in its own dtype."""
    if not has_inner_tensors(tensor):
        return tensor  # type: ignore[no-any-return]
    if (master := master_of(tensor)) is not None:
        return master
    # torchao's NF4 has another meaning for `dequantize`.
    values: Tensor = getattr(tensor, "get_original_weight", tensor.dequantize)()
    return values.to(tensor.dtype)
