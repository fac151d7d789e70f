"""The class of an unsharded parameter while it has no values."""

import functools
from typing import Any

from torch import nn

from shardine._compat.dispatch import DisableTorchFunctionSubclass
from shardine._compat.dynamo import never_compiled
from shardine._tensor.arguments import Args, Function, Kwargs, unchanged

# A shard has these as metadata. Here they lead to the values.
_MEMORY = {"const_data_ptr", "data_ptr", "storage", "untyped_storage", "_typed_storage"}


@functools.cache
def _needs_values(func: Function) -> bool:
    from shardine._tensor import attributes, copies, rules  # they need this class

    return func.__name__ in _MEMORY or rules.rule_for(func) not in {
        *(unchanged, attributes.get_gradient, attributes.set_gradient, attributes.register_hook),
        *(copies.new, copies.fill_like, copies.draw_like),
    }


class IdleParameter(nn.Parameter):
    """What a unit that is not running shows during a pass. A use gathers it; metadata does not.

    The engine changes the class of the one object, so a reference to it stays good.
    """

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # for code that makes a `type(weight)(...)`

    @classmethod
    @never_compiled
    def __torch_function__(  # type: ignore[override]
        cls, func: Function, _: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if _needs_values(func):
            from shardine._on_demand import call_with_idle  # parameters are made of this class

            return call_with_idle(func, args, kwargs or {})
        with DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})
