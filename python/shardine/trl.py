"""TRL's trainers, sharded: `from shardine.trl import SFTConfig, SFTTrainer`.

Any name that is no trainer is TRL's own.
"""

import functools
import inspect
import sys
from typing import Any, cast
from unittest.mock import patch

from shardine import _accelerate_config, _integration, _pretrained
from shardine._checkpoint.published import url_in
from shardine.transformers import Trainer, _fsdp_config_of

try:
    import transformers
    import trl
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("[shardine.trl] this needs TRL: pip install trl.") from error

_LOADER = "create_model_from_path"


def _check_tokenizer(arguments: dict[str, Any]) -> None:
    model = arguments.get("model")
    url = url_in(getattr(model, "name_or_path", model))
    if url and arguments.get("processing_class") is None:
        raise ValueError(
            f"[shardine.trl] TRL cannot read a tokenizer from {url}. Pass processing_class."
        )


class _LoadsIntoShards(transformers.Trainer):  # type: ignore[misc]
    """It comes right before TRL's class, which loads a model and its reference by their names."""

    _sharding: _integration.Sharding

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        theirs = next(each for each in type(self).__mro__ if each.__module__.startswith("trl."))
        module = sys.modules[theirs.__module__]
        original = getattr(module, _LOADER, None)
        given = (*args, *kwargs.values())
        config = next((x for x in given if isinstance(x, transformers.TrainingArguments)), None)

        def load(*names: Any, **options: Any) -> Any:
            sharding = _accelerate_config.applied_to(self._sharding, _fsdp_config_of(config))
            options["device_map"] = None
            return _pretrained.load_into_shards(
                cast("Any", original), names, options, sharding, device=config and config.device
            )

        _check_tokenizer(inspect.signature(theirs).bind_partial(*args, **kwargs).arguments)
        with patch.object(module, _LOADER, load, create=True):
            super().__init__(*args, **kwargs)


@functools.cache
def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    theirs = getattr(trl, name)
    if not (isinstance(theirs, type) and issubclass(theirs, transformers.Trainer)):
        return theirs
    members = {"__module__": __name__, "__doc__": theirs.__doc__}
    return type(name, (Trainer, _LoadsIntoShards, theirs), members)
