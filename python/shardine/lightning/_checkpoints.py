"""The Trainer's checkpoint dictionary in Shardine's format.

The weights are the item "model" and the optimizers "optimizer.0" and so on. Optimizer states that a
hook has changed are the value "optimizer_states" instead. The rest is the item "lightning".
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardine._compat.dtensor import local_of
from shardine._compat.modules import STATE_DICT_METADATA
from shardine.lightning._folder import Folder, Holder, LazyDict, Unread, Weights
from shardine.lightning._values import plain, plain_checkpoint, restored_checkpoint

# Of the state dict, what the item "model" does not keep.
_LAYOUT = "state_dict_layout"


def is_same(first: Any, second: Any) -> bool:
    """Whether two state dicts hold equal values and the very same tensors."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        first, second = local_of(first), local_of(second)
        return first is second or (
            first.dtype == second.dtype
            and first.untyped_storage() is second.untyped_storage()
            and first.storage_offset() == second.storage_offset()
            and first.shape == second.shape
            and first.stride() == second.stride()
        )
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(is_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    is_scalar = isinstance(first, int | float | str) and type(first) is type(second)
    return first is second or (is_scalar and first == second)


def is_stored_as_is(state: Any, optimizer: Optimizer) -> bool:
    """Whether the optimizer's own item would hold exactly that state."""
    own = optimizer.state_dict()
    return (
        own.keys() == {"state", "param_groups"}
        and all(isinstance(key, int) for key in own["state"])
        and is_same(state, own)
    )


def model_item(weights: Any, model: nn.Module) -> Any:
    """A hook or a filter may have dropped or replaced tensors."""
    return model if is_same(weights, model.state_dict()) else Weights(weights)


def state_to_save(checkpoint: Mapping[str, Any], strategy: Any) -> dict[str, Any]:
    """Collective."""
    rest, state = dict(checkpoint), {}
    module, optimizers = strategy.lightning_module, strategy.optimizers
    saved = rest.get("optimizer_states") or []
    is_unedited = len(saved) == len(optimizers) and all(map(is_stored_as_is, saved, optimizers))
    is_unedited = strategy.reduce_boolean_decision(is_unedited, all=True)
    if isinstance(weights := rest.get("state_dict"), Mapping):
        state["model"] = model_item(rest.pop("state_dict"), module)
        metadata = {
            key: dict(each) for key, each in getattr(weights, STATE_DICT_METADATA, {}).items()
        }
        rest[_LAYOUT] = {"keys": list(weights), "metadata": metadata}
    if saved:
        rest["optimizer_states"] = []  # its presence tells Lightning that a fit can resume
        if is_unedited:
            state["optimizer"] = list(optimizers)
        else:
            state["optimizer_states"] = plain(saved)
    return {**state, "lightning": Holder(plain_checkpoint(rest))}


class Checkpoint(LazyDict):
    """What Lightning and its hooks see of a folder. The weights and the optimizer states are read
    in full if something asks for them, and otherwise each rank can read only its shards."""

    def __init__(self, path: Any) -> None:
        self.folder = folder = Folder(path)
        super().__init__(restored_checkpoint(folder.read_plain("lightning")))
        self._layout = self.pop(_LAYOUT, {"keys": [], "metadata": {}})
        self.optimizer_items: list[str] = []
        while (name := f"optimizer.{len(self.optimizer_items)}") in folder.kinds:
            self.optimizer_items.append(name)
        if "model" in folder.kinds:
            self["state_dict"] = Unread(lambda: self._as_state_dict(folder.read("model")))
        if self.optimizer_items:
            self["optimizer_states"] = Unread(lambda: list(map(folder.read, self.optimizer_items)))
        elif "optimizer_states" in folder.kinds:
            self["optimizer_states"] = Unread(lambda: folder.read("optimizer_states"))

    def read_shards(self, model: nn.Module) -> None:
        """Collective: for the hooks of a model that no rank can hold in full."""
        if "model" in self.folder.kinds and not self.folder.was_edited_unequally("model"):
            self["state_dict"] = self._as_state_dict(self.folder.read_shards("model", model))

    def _as_state_dict(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        state: Any = OrderedDict((key, None) for key in self._layout["keys"] if key in weights)
        state.update(weights)
        if self._layout["metadata"]:
            setattr(state, STATE_DICT_METADATA, self._layout["metadata"])
        return state  # type: ignore[no-any-return]
