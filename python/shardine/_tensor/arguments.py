"""The tensors among a function's arguments. torch's pytree takes longer than most operations."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
#: Computes a torch function. It runs with `__torch_function__` off, so what it calls is DTensor's.
Rule = Callable[[Function, Args, Kwargs], Any]


def unchanged(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The rule for metadata, which the DTensor has of the full tensor."""
    return func(*args, **kwargs)


def tensors_in(*values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)
        elif isinstance(value, dict):
            yield from tensors_in(*value.values())


def mapped(cls: type, change: Callable[[Any], Any], value: Any) -> Any:
    """The nest of lists, tuples and dicts, with each instance of `cls` changed."""
    if isinstance(value, cls):
        return change(value)
    if isinstance(value, list | tuple):
        make = getattr(value, "_make", type(value))
        return make([mapped(cls, change, each) for each in value])
    if type(value) is dict:
        return {key: mapped(cls, change, each) for key, each in value.items()}
    return value


def targets_of(args: Args, kwargs: Kwargs) -> list[Tensor]:
    """What a function that works in place writes. Those of `nn.init` pass it by name."""
    if kwargs.get("out") is not None:
        return list(tensors_in(kwargs["out"]))
    return list(tensors_in(args[0] if args else next(iter(kwargs.values()))))
