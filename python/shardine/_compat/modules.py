"""The dictionaries in which an `nn.Module` keeps its members and hooks, and its loading steps."""

import inspect
import traceback
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

#: The child in which `torch.compile`'s wrapper keeps the module. It appears in state dict keys.
COMPILED_CHILD = "_orig_mod"
COMPILED_PREFIX = f"{COMPILED_CHILD}."
#: The method that `load_own_state` calls, which a class may override.
OWN_LOADER = "_load_from_state_dict"
#: The attribute of a state dict that holds each module's version.
STATE_DICT_METADATA = "_metadata"
#: The package of the activation checkpointing wrapper, whose load hook only renames keys.
CHECKPOINT_WRAPPERS = "torch.distributed.algorithms._checkpoint."
#: If a module's `__dict__` has a function under this name, a call of the module goes there.
CALL_OVERRIDE = "_compiled_call_impl"

#: What `load_state_dict` returns, and gives to its post-hooks.
IncompatibleKeys = _IncompatibleKeys

# The module's own dictionaries, not copies. They hold None for a member that is registered as None.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
non_persistent_keys: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")


forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
forward_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")


def load_pre_hooks(module: nn.Module) -> list[Any]:
    """The functions that were registered, without the wrapper that torch puts around each."""
    return [getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values()]


def load_post_hooks(module: nn.Module) -> list[Any]:
    return list(module._load_state_dict_post_hooks.values())


def load_own_state(
    module: nn.Module, state: dict[str, Any], prefix: str, keys: Any, errors: list[str]
) -> None:
    """The step of `load_state_dict` for one module without its children, with its pre-hooks."""
    module._load_from_state_dict(
        state, prefix, {}, True, keys.missing_keys, keys.unexpected_keys, errors
    )


def convert_tensors(module: nn.Module, convert: Callable[..., Any], recurse: bool) -> nn.Module:
    """What `to`, `to_empty` and the like do with a function of one tensor."""
    return module._apply(convert, recurse=recurse)  # type: ignore[no-any-return]


def unwrapped(model: Any) -> Any:
    """The module inside DDP's and `torch.compile`'s wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = own_children(model).get(COMPILED_CHILD) if isinstance(model, nn.Module) else None
    return model if inner is None else unwrapped(inner)


def shallow_copy(module: nn.Module, cls: type[nn.Module]) -> nn.Module:
    """An instance of `cls` with the same members, which it keeps in dictionaries of its own."""
    copy = object.__new__(cls)
    vars(copy).update(vars(module))
    vars(copy).pop(CALL_OVERRIDE, None)
    for name in ("_parameters", "_buffers", "_modules"):
        vars(copy)[name] = dict(getattr(module, name).items())
    copy._non_persistent_buffers_set = set(module._non_persistent_buffers_set)
    return copy


def ignored_by_ddp(module: nn.Module) -> list[str]:
    """The names of the parameters and buffers that the program has told DDP to leave alone."""
    return list(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def register_as_fully_shard(module: nn.Module) -> None:
    """torch's composable `replicate` then leaves this module alone."""
    from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

    vars(module).setdefault(REGISTRY_KEY, OrderedDict())["fully_shard"] = RegistryItem()


def is_in_functional_call() -> bool:
    """Whether `torch.func.functional_call` has put other tensors into some modules for a while."""
    code = nn.utils.stateless._functional_call.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def call_plainly(module: Any) -> Any:
    """What a call of the module runs without that override. torch.compile can trace this."""
    return module._call_impl


def has_forward(module: nn.Module) -> bool:
    """Whether its class has one. That of a ScriptModule raises if it is asked in the usual way."""
    return inspect.getattr_static(type(module), "forward") is not vars(nn.Module)["forward"]
