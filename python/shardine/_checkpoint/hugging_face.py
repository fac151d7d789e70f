"""What the models of transformers and peft need beside their tensors."""

import contextlib
import copy
import re
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def is_peft(model: object) -> bool:
    """Whether it is a PeftModel, or a model of transformers that was given an adapter."""
    return _is_wrapped_by_peft(model) or bool(getattr(model, "_hf_peft_config_loaded", False))


def _is_wrapped_by_peft(model: object) -> bool:
    return any(cls.__name__ == "PeftModel" for cls in type(model).__mro__)


def _active_adapter(model: Any) -> Any:
    return model.active_adapter if _is_wrapped_by_peft(model) else model.active_adapters()[0]


def is_pretrained(model: object) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def configuration(model: Any, class_name: str) -> dict[str, str]:
    """The files that `from_pretrained` wants beside the weights, by name."""
    if not is_pretrained(model):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [class_name]
    config.dtype = model.dtype
    files = {"config.json": config.to_json_string()}
    if model.can_generate() and model.generation_config is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def adapter_names(model: Any) -> dict[str, str]:
    """For each key in the file of the active adapter, its name in the model."""
    import peft

    names = list(model.state_dict())
    # peft would gather the real tensors, so it is given stand-ins that hold their index.
    probes = {name: torch.tensor([[index]], device="cpu") for index, name in enumerate(names)}
    chosen = peft.get_peft_model_state_dict(model, probes, _active_adapter(model))
    if any(each.shape != (1, 1) or each.dtype != torch.int64 for each in chosen.values()):
        raise NotImplementedError(
            "[shardine.export] this kind of adapter computes what it saves. Use shardine.save."
        )
    prefix = "" if _is_wrapped_by_peft(model) else "base_model.model."
    return {prefix + key: names[int(each)] for key, each in chosen.items()}


def adapter_configuration(model: Any) -> dict[str, str]:
    config = copy.deepcopy(model.peft_config[_active_adapter(model)])
    config.inference_mode = True
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return {"adapter_config.json": Path(folder, "adapter_config.json").read_text("utf-8")}


def renaming(model: Any) -> Callable[[str], str]:
    """transformers keeps the published names in files, and renames many as it loads them."""
    if not is_pretrained(model):
        return str
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # before version 5
        return str
    # It looks its rules up by the name of the class.
    unsharded: Any = object.__new__(getattr(model, "_unsharded_class", type(model)))
    vars(unsharded).update(vars(model))
    rules = get_model_conversion_mapping(unsharded)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

    def renamed(key: str) -> str:
        name, converter = loading.rename_source_key(key, renamings, converters)
        return key if converter else str(name)  # a converter changes values too

    return renamed


def name_in(model: Any, names: Container[str], key: str, renamed: str) -> str | None:
    """The model's name for a key of pretrained weights, or None for one that it ignores."""
    if not is_pretrained(model):
        return key
    for old, new in _OLD_NAMES.items():
        renamed = renamed.replace(old, new)
    prefix = f"{model.base_model_prefix}."
    candidates = [
        name for each in (renamed, key) for name in (each, prefix + each, each.removeprefix(prefix))
    ]
    if name := next((name for name in candidates if name in names), None):
        return name
    # Buffers that were once saved, and are now computed.
    ignored = [
        *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()),
        r"rotary_emb\.inv_freq$",
        r"(^|\.)position_ids$",
    ]
    return None if any(re.search(pattern, key) for pattern in ignored) else key


def _blank(buffer: Tensor) -> Tensor:
    value = torch.nan if buffer.is_floating_point() else torch.iinfo(buffer.dtype).max
    return torch.full(buffer.shape, value, dtype=buffer.dtype, device="cpu")


@contextlib.contextmanager
def probing_buffers(module: nn.Module, keys: Iterable[str]) -> Iterator[None]:
    """Gives those on the meta device memory for an initializer to fill.

    One that it leaves untouched goes back there, where a forward will refuse it.
    """
    empty = {
        key: buffer
        for key in keys
        if (buffer := module._buffers[key]) is not None
        and buffer.is_meta
        and buffer.dtype != torch.bool
    }
    module._buffers.update({key: _blank(buffer) for key, buffer in empty.items()})
    with torch.no_grad(), torch.device("cpu"):
        yield
    for key, buffer in empty.items():
        if torch.isclose(getattr(module, key), _blank(buffer), 0, 0, equal_nan=True).any():
            module._buffers[key] = buffer


def compute_meta_buffers(module: nn.Module, owner: Any = None) -> None:
    """Lets each model compute the buffers that no file holds, such as rotary frequencies."""
    owner = module if is_pretrained(module) else owner
    keys = module._non_persistent_buffers_set & module._buffers.keys()
    if owner is not None and any(getattr(module._buffers[key], "is_meta", False) for key in keys):
        with probing_buffers(module, keys):
            owner._init_weights(module)
    for child in module.children():
        compute_meta_buffers(child, owner)
