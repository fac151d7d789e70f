"""The hooks of torch's optimizers, the types that they batch, and the device of its scaler."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.optim.optimizer as optimizers
from torch.optim import Optimizer
from torch.utils import _foreach_utils


def step_hooks(optimizer: Optimizer) -> list[Any]:
    """All that run before or after its step: its own, and those for every optimizer."""
    return [
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *optimizers._global_optimizer_pre_hooks.values(),
        *optimizers._global_optimizer_post_hooks.values(),
    ]


def add_load_post_hook_once(optimizer: Optimizer, hook: Any) -> None:
    """Does nothing for an optimizer that takes no hooks, as a wrapper may not."""
    hooks = getattr(optimizer, "_optimizer_load_state_dict_post_hooks", None)
    if hooks is not None and hook not in hooks.values():
        optimizer.register_load_state_dict_post_hook(hook)


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """torch batches an optimizer's step, and the norms for clipping, only for listed types."""
    optimizers._foreach_supported_types.append(cls)
    _foreach_utils._foreach_supported_types.append(cls)


def device_of_scaler(scaler: torch.amp.GradScaler) -> str:
    return scaler._device


def post_accumulate_hooks(parameter: torch.Tensor) -> list[Any]:
    with torch._C.DisableTorchFunctionSubclass():
        return list((parameter._post_accumulate_grad_hooks or {}).values())


def check_before_clipping(check: Callable[[list[torch.Tensor]], None]) -> None:
    """From now on, torch's clipping shows it the parameters first."""

    def checking(clip: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(clip)
        def checked(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            check(listed := [parameters] if torch.is_tensor(parameters) else list(parameters))
            return clip(listed, *args, **kwargs)

        return checked

    utils = torch.nn.utils
    utils.clip_grad._clip_grads_with_norm_ = checking(utils.clip_grad._clip_grads_with_norm_)
    utils.clip_grads_with_norm_ = checking(utils.clip_grads_with_norm_)
    utils.clip_grad_value_ = checking(utils.clip_grad_value_)
