"""Two entry points of autograd that have no hooks."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardine._compat.dynamo import skip_frame


def before_backward(hook: Callable[[list[Tensor]], None]) -> None:
    """Every `backward` and `autograd.grad` first calls `hook` with the tensors it starts from."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    @functools.wraps(run)
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        hook([each for each in outputs if isinstance(each, Tensor)])
        return run(outputs, *args, **kwargs)

    skip_frame(run_backward)
    torch.autograd._engine_run_backward = run_backward  # type: ignore[assignment, attr-defined]


def around_custom_functions(kinds: tuple[type, ...], around: Callable[..., Any]) -> None:
    """`Function.apply` with an argument of these kinds calls `around(apply, cls, args, kwargs)`.

    An `apply` that was bound before this call is not affected.
    """
    original = vars(torch.autograd.Function)["apply"]

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        for each in args:
            if isinstance(each, kinds):
                return around(original.__get__(None, cls), cls, args, kwargs)
        return original.__get__(None, cls)(*args, **kwargs)

    skip_frame(apply)
    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment, method-assign]


def has_seen_custom_function() -> bool:
    """Whether this thread is in one whose arguments `around_custom_functions` has looked at."""
    code = getattr(torch.autograd.Function.apply, "__code__", None)
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))
