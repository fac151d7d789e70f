"""The folders that peft writes, which hold a model's adapters and nothing else."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from shardine._checkpoint import hugging_face
from shardine._checkpoint.hooks import HookedLoad

_WEIGHTS = "adapter_model.safetensors"
#: They change what the same tensors compute.
_SETTINGS = ("peft_type", "r", "lora_alpha", "alpha_pattern", "use_rslora")


def files_at(path: Path, model: Any) -> dict[str, Path]:
    """By the name of the model's adapter. Empty unless both the model and the path have one."""
    if not hugging_face.is_peft(model):
        return {}
    if not (path.is_dir() or path.name.startswith("adapter")):
        return {}
    # peft writes the adapter "default" into the folder, and each other into a folder of its name.
    files = {name: path / name / _WEIGHTS for name in model.peft_config}
    files = {name: file for name, file in files.items() if file.is_file()}
    if (file := path / _WEIGHTS if path.is_dir() else path).is_file():
        active = model.active_adapters
        names = (file.parent.name, "default", *(active() if callable(active) else active))
        files.setdefault(next(name for name in names if name in model.peft_config), file)
    return files


def check_settings(model: Any, name: str, file: Path) -> None:
    if not (path := file.with_name("adapter_config.json")).is_file():
        return
    saved, own = json.loads(path.read_bytes()), model.peft_config[name].to_dict()
    for key in _SETTINGS:
        if key in saved and key in own and saved[key] != own[key]:
            raise ValueError(
                f"[shardine.load] {str(path)!r} has {key}={saved[key]!r}, and the model's adapter "
                f"{name!r} has {own[key]!r}. Build the model from that file, with "
                "peft.PeftConfig.from_pretrained. Nothing was loaded."
            )


def load(
    model: Any, name: str, state: dict[str, Tensor], hooked: HookedLoad
) -> tuple[list[str], list[str]]:
    """The keys that only the adapter has, and that only the file has."""
    import peft

    missing, unexpected = hooked.run(
        lambda: peft.set_peft_model_state_dict(model, state, name), set()
    )
    # Of a prompt encoder peft saves only the result, under keys that have no module's name.
    has_prompt = model.peft_config[name].is_prompt_learning
    return (
        [key for key in missing if name in key.split(".") and "prompt_encoder." not in key],
        [key for key in unexpected if "." in key or not has_prompt],
    )
