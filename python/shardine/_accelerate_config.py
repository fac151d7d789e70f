"""FSDP's settings in an `accelerate launch` config or in `TrainingArguments`, as Shardine's."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch.distributed.fsdp import CPUOffloadPolicy

from shardine import _C
from shardine._integration import Sharding
from shardine._options import NO_OFFLOAD

_SWITCH = "ACCELERATE_USE_FSDP"
_OTHER_ENGINES = {
    "ACCELERATE_USE_DEEPSPEED": "deepspeed_config",
    "ACCELERATE_USE_MEGATRON_LM": "megatron_lm_config",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config",
}
#: FSDP's strategies, by their name and number: ours, whether it reshards, whether it is hybrid.
_STRATEGIES = {
    ("true", "full_shard", "1"): ("full", None, False),
    ("false", "shard_grad_op", "2"): ("full", False, False),
    ("no_shard", "3"): ("ddp", None, False),
    ("hybrid_shard", "4"): ("full", None, True),
    ("hybrid_shard_zero2", "5"): ("full", False, True),
}
_SYNONYMS = {
    "cpu_offload": "offload_params",
    "transformer_layer_cls_to_wrap": "transformer_cls_to_wrap",
}
#: These tune FSDP's own loading, prefetching and files, and do not change the result.
_HINTS = {
    *("backward_prefetch", "forward_prefetch", "limit_all_gathers", "min_num_params", "version"),
    *("cpu_ram_efficient_loading", "state_dict_type", "sync_module_states", "use_orig_params"),
}


def _is_on(value: object) -> bool:
    return str(value).lower() not in {"", "0", "false", "no", "none"}


def _refusal(name: str, value: object, remedy: str) -> ValueError:
    return ValueError(f"[shardine.accelerate] the setting {name}={value} cannot be kept: {remedy}.")


def _of_the_launcher() -> dict[str, Any]:
    for variable, name in _OTHER_ENGINES.items():
        if _is_on(os.environ.get(variable)):
            raise ValueError(
                f"[shardine.accelerate] Shardine does the sharding, so the {name} of accelerate "
                f"launch ({variable}) cannot. Set distributed_type to MULTI_GPU or FSDP."
            )
    names = [each for each in os.environ if each.startswith("FSDP_")]
    is_used = _is_on(os.environ.get(_SWITCH))
    return {each.removeprefix("FSDP_").lower(): os.environ[each] for each in names if is_used}


def _strategy_in(settings: dict[str, Any]) -> dict[str, Any]:
    """Takes its settings out."""
    chosen: dict[str, Any] = {}
    for name in ("reshard_after_forward", "sharding_strategy"):
        if (value := str(settings.pop(name, None)).lower()) == "none":
            continue
        found = next((each for names, each in _STRATEGIES.items() if value in names), None)
        if found is None:
            raise _refusal(f"fsdp_{name}", value, "FSDP has no such strategy")
        strategy, reshards, is_hybrid = found
        job = _C.job_from_environment()
        chosen |= {"strategy": strategy} if strategy != "full" else {}
        chosen |= {"reshard_after_forward": reshards} if reshards is not None else {}
        chosen |= {"shards": job.local_size} if is_hybrid and job else {}
    return chosen


def _options_in(settings: dict[str, Any]) -> dict[str, Any]:
    options = _strategy_in(settings)
    if _is_on(settings.pop("offload_params", None)):
        options["offload_policy"] = CPUOffloadPolicy()
    if _is_on(settings.pop("activation_checkpointing", None)):
        options["recomputes"] = True
    if _is_on(classes := settings.pop("transformer_cls_to_wrap", None)):
        names = classes.split(",") if isinstance(classes, str) else classes
        options["unit_classes"] = tuple(each.strip() for each in names)
    policy = settings.pop("auto_wrap_policy", None)
    if _is_on(policy) and policy != "TRANSFORMER_BASED_WRAP":
        remedy = "use TRANSFORMER_BASED_WRAP, or choose the units with shardine.fully_shard"
        raise _refusal("fsdp_auto_wrap_policy", policy, remedy)
    for name in sorted(settings.keys() - _HINTS):
        if _is_on(settings[name]):
            raise _refusal(f"fsdp_{name}", settings[name], "Shardine has no such option. Remove it")
    return options


def applied_to(sharding: Sharding, fsdp_config: Mapping[str, Any] | None = None) -> Sharding:
    """With the launcher's settings and those of `fsdp_config`. It raises for one it cannot keep."""
    given = {_SYNONYMS.get(key, key): each for key, each in (fsdp_config or {}).items()}
    options = _options_in(_of_the_launcher()) | _options_in(given)
    for name in options.keys() & {"strategy", "shards", "reshard_after_forward", "offload_policy"}:
        own = getattr(sharding, name)
        if own not in ("full", None, NO_OFFLOAD, options[name]):
            remedy = f"the program passes {name}={own!r}. Remove one of the two"
            raise _refusal(f"of FSDP that means {name}", options[name], remedy)
    return dataclasses.replace(sharding, **options, configured=frozenset(options))


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Meanwhile Accelerate and transformers do not prepare for FSDP."""
    switch = os.environ.pop(_SWITCH, None)
    try:
        yield
    finally:
        if switch is not None:
            os.environ[_SWITCH] = switch
