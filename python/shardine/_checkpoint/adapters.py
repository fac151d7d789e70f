"""The folders that peft writes, which hold a model's adapters and nothing else."""

from typing import Any

from torch import Tensor

from shardine._checkpoint import hugging_face
from shardine._checkpoint.adapter_settings import check_settings
from shardine._checkpoint.hooks import HookedLoad
from shardine._checkpoint.paths import AnyPath

_WEIGHTS = "adapter_model.safetensors"
#: `from_pretrained` applies an adapter if the folder itself has this file.
_CONFIG = "adapter_config.json"


def _weights_in(folder: AnyPath) -> AnyPath:
    older = folder / "adapter_model.bin"
    return older if not (folder / _WEIGHTS).is_file() and older.is_file() else folder / _WEIGHTS


def files_at(path: AnyPath, model: Any) -> dict[str, AnyPath]:
    """By the name of the model's adapter. Empty unless both the model and the path have one."""
    if not hugging_face.is_peft(model):
        return {}
    if not (path.is_dir() or path.name.startswith("adapter")):
        return {}
    # peft writes the adapter "default" into the folder, and each other into a folder of its name.
    files = {name: _weights_in(path / name) for name in model.peft_config}
    files = {name: file for name, file in files.items() if file.is_file()}
    if (file := _weights_in(path) if path.is_dir() else path).is_file():
        active = model.active_adapters
        names = (file.parent.name, "default", *(active() if callable(active) else active))
        files.setdefault(next(name for name in names if name in model.peft_config), file)
    return files


def check_none_is_dropped(path: AnyPath) -> None:
    """For a load of full weights from `path`."""
    if not (path / _CONFIG).is_file():
        return
    patterns = ("*.safetensors.index.json", "*.safetensors", "pytorch_model.bin*")
    files: list[Any] = [file for each in patterns for file in sorted(path.glob(each), key=str)]
    for file in files:
        if file.name != _WEIGHTS:
            raise ValueError(
                f"[shardine.load] {str(path)!r} holds an adapter beside the full weights, which "
                "from_pretrained applies and this load would leave out. For the weights alone, "
                f"pass {str(file)!r}. To add the adapter, then load the folder into a PEFT model. "
                "Nothing was loaded."
            )


def load(
    model: Any, name: str, file: AnyPath, state: dict[str, Tensor], hooked: HookedLoad
) -> tuple[list[str], list[str]]:
    """The keys that only the adapter has, and that only the file has."""
    import peft

    if (file.parent / _CONFIG).is_file():
        check_settings(model, name, file.parent / _CONFIG)
    try:
        missing, unexpected = hooked.run(
            lambda: peft.set_peft_model_state_dict(model, state, name), set()
        )
    except KeyError as error:  # peft looks up modules_to_save, trainable tokens and prompts
        raise ValueError(
            f"[shardine.load] {str(file)!r} lacks {error}, which the model's adapter {name!r} "
            "needs. Build the model with the settings of the saved adapter. Nothing was loaded."
        ) from error
    # peft does not save AdaLoRA's ranknum, which is `r`.
    missing = [key for key in missing if ".ranknum." not in key or model.get_parameter(key).is_meta]
    # Of a prompt encoder peft saves only the result, under keys that have no module's name.
    has_prompt = model.peft_config[name].is_prompt_learning
    return (
        [key for key in missing if name in key.split(".") and "prompt_encoder." not in key],
        [key for key in unexpected if "." in key or not has_prompt],
    )
