"""Whether an adapter's tensors compute the same in a model as where they were saved."""

import dataclasses
import json
from typing import Any

from shardine._checkpoint.paths import AnyPath

#: Any other field has to be the same, also one that a later peft adds.
_IGNORED = {
    # Names, versions, and how the model is run.
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("inference_mode", "megatron_core", "runtime_config"),
    # The keys and shapes of the tensors tell these, however they are spelled.
    *("target_modules", "exclude_modules", "feedforward_modules", "rank_pattern", "bias"),
    *("layers_pattern", "layers_to_transform", "fan_in_fan_out"),
    # The first values of tensors that the load replaces.
    *("d_initial", "eva_config", "init_ia3_weights", "prompt_tuning_init"),
    *("prompt_tuning_init_text", "tokenizer_kwargs", "tokenizer_name_or_path"),
    # AdaLoRA's schedule.
    *("beta1", "beta2", "deltaT", "orth_reg_weight", "tfinal", "tinit", "total_step"),
}
#: Others, such as PiSSA, also change the base model's weights.
_PLAIN_INITIALIZATIONS = {
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    "init_weights": (True, False, "gaussian", "kaiming_uniform", "xavier_uniform", "lycoris"),
}


def changes_base_weights(config: Any) -> bool:
    return any(getattr(config, k, True) not in plain for k, plain in _PLAIN_INITIALIZATIONS.items())


def _effect(model: Any, key: str, value: Any) -> Any:
    """Equal for values of a field that mean the same."""
    if key in _IGNORED or "dropout" in key or value in _PLAIN_INITIALIZATIONS.get(key, ()):
        return None
    if value and key == "modules_to_save":  # peft adds names of heads that the model may not have
        value = [path for path, _ in model.named_modules() if path.endswith(tuple(value))]
    if value and key == "target_parameters":
        value = sorted(value)
    value = json.loads(json.dumps(value, default=str))
    return None if value in ([], {}) else value


def check_settings(model: Any, name: str, path: AnyPath) -> None:
    """`path` is an adapter's configuration. A field that its peft did not have has its default."""
    config, saved = model.peft_config[name], json.loads(path.read_bytes())
    own = config.to_dict()
    defaults = {
        field.name: None if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(config)
    }
    for key in sorted(own.keys() | saved.keys(), key=lambda key: (key != "peft_type", key)):
        there, here = saved.get(key, defaults.get(key)), own.get(key)
        if isinstance(here, set) and isinstance(there, list):
            there, here = sorted(there), sorted(here)
        if key not in own:
            if _effect(model, key, there):
                raise ValueError(
                    f"[shardine.load] {str(path)!r} sets {key!r} to {there!r:.200}, which this "
                    "version of peft does not know. Upgrade peft, or remove that field if it has "
                    "no effect. Nothing was loaded."
                )
        elif _effect(model, key, there) != _effect(model, key, here):
            raise ValueError(
                f"[shardine.load] {str(path)!r} has {key}={there!r:.200}, and the model's adapter "
                f"{name!r} has {here!r:.200}. Build the model from that file, with "
                "peft.PeftConfig.from_pretrained. Nothing was loaded."
            )
