"""For code that shards its model while it builds it, where a plain model is wanted."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

_OPTIONS = [name for name in vars(FSDPModule) if name.startswith("set_")]

_passed_over = contextvars.ContextVar[list[nn.Module] | None]("passed_over", default=None)


def _ignore(*_: Any, **__: Any) -> None:
    pass


@contextlib.contextmanager
def keeping_unsharded() -> Iterator[None]:
    """Meanwhile `shard` and `fully_shard` do nothing, and neither do a unit's `set_` methods."""
    modules: list[nn.Module] = []
    token = _passed_over.set(modules)
    try:
        yield
    finally:
        _passed_over.reset(token)
        for module in modules:
            for name in _OPTIONS:
                vars(module).pop(name, None)


def stays_unsharded(module: nn.Module | list[nn.Module]) -> bool:
    if (modules := _passed_over.get()) is None:
        return False
    for each in module if isinstance(module, list | tuple) else [module]:
        vars(each).update(dict.fromkeys(_OPTIONS, _ignore))
        modules.append(each)
    return True
