"""Makes the methods of transformers, peft and diffusers that need full tensors work on shards.

Each such method is wrapped in its class, once a sharded model has a module of that class. For a
model without Shardine's shards the wrapper only calls it.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardine import _C
from shardine._compat.dtensor import spec_of
from shardine._tensor import ShardedTensor, layout

_Method = Callable[..., Any]
_EXTENDED = "_shardine_extended"


def _has_shards(module: nn.Module) -> bool:
    return any(isinstance(each, ShardedTensor) for each in module.parameters())


def _save_pretrained(method: _Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    from shardine._checkpoint import pretrained

    if pretrained.is_prepared.get() or not _has_shards(model):
        return method(model, *args, **kwargs)
    return pretrained.save_with(method, model, args, kwargs)


def _on_full_tensors(method: _Method, layer: Any, *args: Any, **kwargs: Any) -> Any:
    from shardine._checkpoint.unsharded import unsharded

    if not _has_shards(layer):
        return method(layer, *args, **kwargs)
    with unsharded(layer, on_host=False):
        return method(layer, *args, **kwargs)


def _inject(
    method: _Method, tuner: Any, config: Any, name: str, target: Any, *args: Any, **kwargs: Any
) -> Any:
    from shardine._checkpoint import new_adapters

    with new_adapters.showing_base(config, target):
        return method(tuner, config, name, target, *args, **kwargs)


def _dequantize(method: _Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not _has_shards(model):
        return method(model, *args, **kwargs)
    from transformers.integrations import bitsandbytes

    from shardine._checkpoint.unsharded import stand_in

    original = bitsandbytes.dequantize_bnb_weight

    def into_shards(weight: Tensor, *rest: Any) -> Any:
        if not isinstance(weight, ShardedTensor):
            return original(weight, *rest)
        full = original(stand_in(weight, layout.full_copy(weight)), *rest).contiguous()
        spec = layout.spec_for(full, spec_of(weight), is_replicated=False)
        return layout.from_rows(layout.own_rows(full, spec).clone(), spec)

    with patch.object(bitsandbytes, "dequantize_bnb_weight", into_shards):
        return method(model, *args, **kwargs)


#: By the name of a base class, the wrapper of each method.
_WRAPPERS: dict[str, dict[str, _Method]] = {
    "PreTrainedModel": {"save_pretrained": _save_pretrained, "dequantize": _dequantize},
    "ModelMixin": {"save_pretrained": _save_pretrained},
    "PeftModel": {"save_pretrained": _save_pretrained},
    "BaseTuner": {"_create_and_replace": _inject},
    "BaseTunerLayer": {"merge": _on_full_tensors, "unmerge": _on_full_tensors},
}


def _wrap(owner: type, name: str, wrapper: _Method) -> None:
    method = vars(owner)[name]

    @functools.wraps(method)
    def extended(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(method, self, *args, **kwargs)

    vars(extended)[_EXTENDED] = True
    if _EXTENDED not in vars(method):
        setattr(owner, name, extended)


def _is_of_a_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in {"diffusers", "peft", "transformers"}


_seen: "weakref.WeakSet[type]" = weakref.WeakSet()


def _extend_class(cls: type) -> None:
    if cls in _seen:
        return
    _seen.add(cls)
    theirs = list(filter(_is_of_a_library, cls.__mro__))
    for base in theirs:
        for name, wrapper in _WRAPPERS.get(base.__name__, {}).items():
            for owner in theirs:
                if name in vars(owner):
                    _wrap(owner, name, wrapper)


def _note_registration(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    _extend_class(type(parent))
    _extend_class(type(child))


@functools.cache
def _watch_registrations() -> None:
    register_module_module_registration_hook(_note_registration)


def extend_libraries(modules: Iterable[nn.Module]) -> None:
    """For these modules, and for any that gets a submodule or becomes one from now on."""
    if hasattr(_C, "save"):  # a build may lack checkpoints
        _watch_registrations()
        for module in modules:
            _extend_class(type(module))
