"""What the models of transformers and peft need beside their tensors."""

import copy
import importlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardine import _C
from shardine._checkpoint.paths import AnyPath
from shardine._checkpoint.transfers import downloaded
from shardine._compat.modules import (
    non_persistent_keys,
    own_buffers,
    own_children,
    own_parameters,
    shallow_copy,
)
from shardine._fsdp_module import unsharded_class

#: The extra `huggingface` asks for the same.
_OLDEST = {"accelerate": (1, 15), "transformers": (5, 17)}
_HAS_BUFFERS = "_shardine_has_buffers"

_Slot = tuple[nn.Module, str]


def require_recent(library: str) -> None:
    version = importlib.import_module(library).__version__
    major, minor = oldest = _OLDEST[library]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        raise ImportError(
            f"[shardine.{library}] this needs {library} {major}.{minor} or later, and {version} "
            "is installed: pip install --upgrade 'shardine[huggingface]'."
        )


def is_peft(model: object) -> bool:
    """Whether it is a PeftModel, or a model of transformers that was given an adapter."""
    is_wrapped = any(cls.__name__ == "PeftModel" for cls in type(model).__mro__)
    return is_wrapped or bool(getattr(model, "_hf_peft_config_loaded", False))


def is_pretrained(model: object) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def configuration(model: Any, class_name: str) -> dict[str, str]:
    """The files that `from_pretrained` wants beside the weights, by name."""
    if any(cls.__name__ == "ModelMixin" for cls in type(model).__mro__):  # of diffusers
        return {"config.json": model.to_json_string()}
    if not is_pretrained(model):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [class_name]
    config.dtype = model.dtype
    files = {"config.json": config.to_json_string()}
    if model.can_generate() and model.generation_config is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def published_generation_config(model: Any, path: AnyPath) -> Any:
    """The one beside pretrained weights, under the settings that the program has changed.

    None if there is none. A model that is built from its config alone lacks most of it.
    """
    folder = path if path.is_dir() else path.parent
    can_generate = is_pretrained(model) and getattr(model, "generation_config", None) is not None
    if not (can_generate and (folder / "generation_config.json").is_file()):
        return None
    cls = type(model.generation_config)
    with downloaded(_C.Group(), folder / "generation_config.json") as file:
        published = cls.from_pretrained(file.parent)
    built = vars(cls.from_model_config(model.config))
    for key, value in vars(model.generation_config).items():
        if not key.startswith("_") and value != built.get(key):
            setattr(published, key, value)
    return published


def weights_at(model: Any, path: AnyPath) -> AnyPath:
    """A configuration may name the file of its weights."""
    name = getattr(model.config, "transformers_weights", None) if is_pretrained(model) else None
    return path / name if name and "/" not in name and (path / name).is_file() else path


def may_lack(model: Any) -> Callable[[str], bool]:
    """Whether `from_pretrained` does not miss a name."""
    patterns = (model._keys_to_ignore_on_load_missing or ()) if is_pretrained(model) else ()
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def _hollow(module: Any, twins: dict[nn.Module, Any]) -> Any:
    """A copy whose tensors are on the meta device."""

    def stand_in(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        empty: Any = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        empty = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
        empty._is_hf_initialized = True  # so that transformers draws nothing for it
        return empty

    if module is not None and module not in twins:
        twin = shallow_copy(module, unsharded_class(module))
        twins[module] = twin
        for members in (own_parameters(twin), own_buffers(twin)):
            members.update({key: stand_in(each) for key, each in members.items()})
        children = own_children(twin)
        children.update({key: _hollow(each, twins) for key, each in children.items()})
    return twins.get(module)


def _initialized_over(fill: int, model: nn.Module, slots: list[_Slot]) -> list[Tensor]:
    """What the model's initializer makes of those tensors, when they start out as `fill`."""
    twins: dict[nn.Module, Any] = {}
    _hollow(model, twins)
    for module, key in slots:
        twin = twins[module]
        start = torch.full_like(getattr(twin, key), fill, device="cpu")
        setattr(twin, key, nn.Parameter(start, False) if key in own_parameters(twin) else start)
    holders = {module for module, _ in slots}

    def initialize(module: nn.Module, owner: Any) -> bool:
        """Only the modules that hold one of the tensors, and those above them."""
        owner = twins[module] if is_pretrained(module) else owner
        below = [initialize(child, owner) for child in module.children()]
        if is_due := module in holders or any(below):
            owner._init_weights(twins[module])
        return is_due

    initialize(model, None)
    return [getattr(twins[module], key) for module, key in slots]


def _computed(model: nn.Module, slots: list[_Slot]) -> list[Tensor | None]:
    """None for a tensor that the model's initializer leaves alone, or draws at random."""
    with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        results = [_initialized_over(fill, model, slots) for fill in (0, 1)]
    return [
        first if not first.is_meta and torch.equal(first, second) else None
        for first, second in zip(*results, strict=True)
    ]


def computed_values(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The full values of those of the model's tensors that it has a formula for."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    slots = {
        names[id(each)]: (module, key)
        for module in model.modules()
        for key, each in (own_parameters(module) | own_buffers(module)).items()
        if id(each) in names
    }
    values = zip(slots, _computed(model, list(slots.values())), strict=True)
    return {name: value for name, value in values if value is not None}


def _has_values(module: nn.Module) -> bool:
    """transformers marks what it has initialized, and initializes nothing on the meta device."""
    return bool(vars(module).get("_is_hf_initialized") or vars(module).get(_HAS_BUFFERS))


def compute_buffers(model: nn.Module, everything: bool = False) -> None:
    """Lets each model of transformers compute its non-persistent buffers, which no file holds.

    Those that were built on the meta device are computed, or with `everything` all, as
    `from_pretrained` does. One that the model has no formula for stays as it is. Parameters, other
    buffers and the random state do not change, and nothing is collective.
    """
    if not is_pretrained(model):
        for child in model.children():
            compute_buffers(child, everything)
        return
    buffers = {
        (module, key): buffer
        for module in model.modules()
        for key, buffer in own_buffers(module).items()
        if key in non_persistent_keys(module)
        and buffer is not None
        and (everything or buffer.is_meta or not _has_values(module))
    }
    if not buffers:
        return
    values = _computed(model, list(buffers))
    for ((module, key), buffer), value in zip(buffers.items(), values, strict=True):
        if value is not None:
            own_buffers(module)[key] = value.to(
                "cpu" if buffer.is_meta else buffer.device, buffer.dtype
            )
        vars(module)[_HAS_BUFFERS] = True
