"""bitsandbytes' 4-bit and 8-bit layers.

Their packed weights are plain tensors, and are sharded as any other. Their scales are a few percent
of that, and are replicated.
"""

import functools
import sys
from typing import Any

from torch import Tensor, nn

from shardine._compat.modules import forward_pre_hooks, own_parameters

_BIAS = "_shardine_bias"


def _is_a(thing: object, *names: str) -> bool:
    modules = sys.modules.get("bitsandbytes.nn.modules")
    return modules is not None and isinstance(thing, tuple(getattr(modules, n) for n in names))


def is_4bit(module: nn.Module) -> bool:
    return _is_a(module, "Linear4bit", "Embedding4bit")


def is_8bit(module: Any) -> bool:
    if _is_a(module, "Linear8bitLt"):
        return not module.state.has_fp16_weights
    return _is_a(module, "Embedding8bit")


def is_packed(module: nn.Module, tensor: Tensor) -> bool:
    """Whether its dtype is only storage, which no policy may cast."""
    return is_4bit(module) and hasattr(tensor, "quant_state")


@functools.cache
def class_in_forward(cls: Any) -> Any:
    """Their `to` always makes a new parameter, which peft's DoRA puts into the module."""
    if not cls.__module__.startswith("bitsandbytes."):
        return cls

    def to(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_same = Tensor.to(self, *args, **kwargs) is self
        return self if is_same else cls.to(self, *args, **kwargs)

    return type(cls.__name__, (cls,), {"to": to, "__slots__": ()})


def class_of(shard: Tensor) -> Any:
    """That of the quantized parameter which it is a shard of, or None."""
    modules = sys.modules.get("bitsandbytes.nn.modules")
    for key, name in (("quant_state", "Params4bit"), ("SCB", "Int8Params")):
        if modules is not None and vars(shard).get(key) is not None:
            return getattr(modules, name)
    return None


def take_scales(module: nn.Module, shard: Tensor, weight: Tensor) -> None:
    """For a shard that has been given the values of a newly quantized weight."""
    if class_of(shard):
        vars(shard).update(
            {k: vars(weight)[k] for k in ("quant_state", "SCB") if k in vars(weight)}
        )
        release_weight(module)


def lent_weights(model: nn.Module) -> list[Tensor]:
    """Views of unsharded weights that layers keep for their backward. A copy needs none."""
    states = (getattr(each, "state", None) for each in model.modules() if is_8bit(each))
    return [state.CB for state in states if state is not None and state.CB is not None]


def check_quantized(name: str, module: Any) -> None:
    if (is_4bit(module) and getattr(module.weight, "quant_state", None) is None) or (
        is_8bit(module) and module.weight.is_floating_point()
    ):
        raise ValueError(
            f"[shardine.shard] {name!r} is a {type(module).__name__} whose weight is not quantized "
            "yet. Load its values, and call .to(device) on it, before you shard it."
        )


def scales_of(module: Any) -> dict[str, Tensor]:
    """What must come from the same rank as the weight."""
    if is_8bit(module):
        scale = getattr(module.weight, "SCB", None)
        return {"SCB": module.state.SCB if scale is None else scale}
    scales: dict[str, Any] = {}
    state, path = module.weight.quant_state if is_4bit(module) else None, "weight"
    while state is not None:
        scales |= {f"{path}.{key}": getattr(state, key) for key in ("absmax", "code", "offset")}
        state, path = state.state2, f"{path}.state2"
    return {name: each for name, each in scales.items() if isinstance(each, Tensor)}


def release_weight(module: Any) -> None:
    """Before sharding: drops the layer's second reference to its weight, and its packing for CPUs.

    Repacking in a forward would change the weight's shape.
    """
    if _is_a(module, "Linear4bit"):
        module.support_avx512bf16_for_cpu = False
        module.state_dict()  # which undoes that packing
    elif is_8bit(module):
        module.weight.SCB, module.weight.CB = scales_of(module)["SCB"], None
        if hasattr(module, "state"):
            module.state.SCB, module.state.CB = module.weight.SCB, None
    if (
        _is_a(module, "Linear4bit", "Linear8bitLt")
        and _lend not in forward_pre_hooks(module).values()
    ):
        module.register_forward_pre_hook(_lend)
        module.register_forward_hook(_take_back, always_call=True)


def _lend(module: Any, _: object) -> None:
    """The layers cast their bias in place, and the 8-bit one reads its weight from its state."""
    if is_8bit(module):
        module.state.CB = module.weight.data
    if (bias := module.bias) is not None:
        vars(module)[_BIAS], own_parameters(module)["bias"] = bias, bias.clone()


def _take_back(module: nn.Module, *_: object) -> None:
    if (bias := vars(module).pop(_BIAS, None)) is not None:
        own_parameters(module)["bias"] = bias
