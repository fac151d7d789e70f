"""Shardine's optimizer for the `optim` and `optim_args` of Hugging Face's Trainer."""

import re
from typing import Any

import torch
import transformers

from shardine import optim

#: Those of bitsandbytes and torchao. The state is Shardine's, and none of it is paged.
_WITH_BITS = re.compile(r"(?:paged_)?(adamw|lion)_(?:bnb_|torch_)?(8|32)bit")
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}
_FLAGS = {"true": True, "false": False}
_OWN_OPTIONS: dict[str, dict[str, Any]] = {
    "state_dtype": _DTYPES,
    "stochastic_rounding": _FLAGS,
    "step_in_backward": _FLAGS,
    "master_weights": _FLAGS,
}


def _own_options(text: str | None) -> dict[str, Any]:
    options = {}
    for pair in (text or "").replace(" ", "").split(","):
        name, _, value = pair.partition("=")
        name = "stochastic_rounding" if name == "bf16_stochastic_round" else name  # torchao's word
        if (choices := _OWN_OPTIONS.get(name)) is None:
            continue
        if (choice := value.lower().removeprefix("torch.")) not in choices:
            raise ValueError(
                f"[shardine.transformers] {name} in optim_args must be one of "
                f"{', '.join(choices)}, got {value!r}."
            )
        options[name] = choices[choice]
    return options


def _as_named(args: Any, model: Any) -> tuple[Any, dict[str, Any]]:
    text = getattr(args.optim, "value", args.optim)
    if match := _WITH_BITS.fullmatch(text):
        options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
        options["state_dtype"] = torch.int8 if match[2] == "8" else torch.float32
        if match[1] == "lion":
            return vars(optim)["Lion"], options
        return optim.AdamW, options | {"eps": args.adam_epsilon}
    cls, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
    name = getattr(cls, "__name__", "")
    if cls is not getattr(torch.optim, name, None) or not hasattr(optim, name):
        raise ValueError(
            f"[shardine.transformers] optim='{text}' cannot step shards. Use adamw_torch, "
            "adamw_8bit, lion_32bit, sgd, adagrad or rmsprop, or pass your own optimizer."
        )
    return getattr(optim, name), options


def class_and_options(args: Any, model: Any) -> tuple[Any, dict[str, Any]]:
    cls, options = _as_named(args, model)
    return cls, options | _own_options(args.optim_args)


def check_clipping(args: Any, optimizer: Any) -> None:
    """The Trainer clips by default, and would be refused only after a first update."""
    groups = optimizer.param_groups
    if (args.max_grad_norm or 0) > 0 and any(each.get("step_in_backward") for each in groups):
        raise ValueError(
            "[shardine.transformers] step_in_backward cannot go with clipping, which needs the "
            "gradients after the backward. Set max_grad_norm=0."
        )
