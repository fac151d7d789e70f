"""Keeps functions out of torch.compile.

Importing dynamo takes a second that optimizers alone do not need, so this module does not.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._guards import TracingContext

#: `torch.compiler.disable`, but it imports dynamo only at the function's first call.
never_compiled = torch._disable_dynamo
_tracing_context = TracingContext.try_get


def is_compiling() -> bool:
    """torch 2.11's own is false while the compiler runs an operation on its fake tensors."""
    return torch.compiler.is_compiling() or _tracing_context() is not None


def skip_frame(function: Callable[..., Any]) -> None:
    """torch.compile leaves this function alone, and still compiles what it calls."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def skip_frame_and_callees(function: Callable[..., Any]) -> None:
    """After a graph break, torch.compile leaves this function alone, and what it calls too."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def compiled_as_here(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wherever the result is called, the torch.compile that is active now, if any, sees it."""
    frames = torch._C._dynamo.eval_frame
    compiler = frames.get_eval_frame_callback()
    if not compiler:
        return function

    def under_compiler(*args: Any, **kwargs: Any) -> Any:
        outer = frames.set_eval_frame(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(outer)

    return under_compiler
