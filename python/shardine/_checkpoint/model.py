"""A module in a checkpoint."""

import contextlib
import copy
import json
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardine import _C, _dtensor
from shardine._checkpoint import hugging_face
from shardine._checkpoint.entries import Copies, Entry, local_of, take_shaped
from shardine._checkpoint.values import Encoder, decode
from shardine._parameters import ShardedParameter
from shardine._tensor.attributes import keep_hooks
from shardine._unit import state_of

COMPILED = "_orig_mod."


def _unwrapped(model: Any) -> Any:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    inner = model._modules.get("_orig_mod") if isinstance(model, nn.Module) else None
    return model if inner is None else _unwrapped(inner)


def _reacts_to_loading(module: nn.Module) -> bool:
    cls = getattr(module, "_unsharded_class", type(module))
    return bool(module._load_state_dict_post_hooks) or not (
        cls._load_from_state_dict.__module__.startswith("torch.")
    )


def replace_rows(target: Tensor, rows: Tensor) -> None:
    """The tensor stays the same object, so that ties hold."""
    new = _dtensor.wrap_like(rows, target) if isinstance(target, DTensor) else rows.detach()
    # swap_tensors refuses a tensor with a weak reference, such as each weight of an LSTM.
    torch._C._swap_tensor_impl(target, new.requires_grad_(target.requires_grad))
    keep_hooks(target)
    if isinstance(target, DTensor):
        target._local_tensor = rows


def leave_meta_device(target: Tensor, rows: Tensor) -> None:
    device = torch.get_default_device()
    if known := ShardedParameter.find(target):
        device = known.policy.home
    elif isinstance(target, DTensor):
        device = torch.device(target.device_mesh.device_type)
    device = torch.device("cpu") if device.type == "meta" else device
    local = local_of(target)
    real = torch.empty_strided(local.shape, local.stride(), dtype=local.dtype, device=device)
    replace_rows(target, real.copy_(rows))


class ModelEntry(Entry):
    """Its tensors are filled in place, in time linear in their number, which `load_state_dict` is
    not. That is called only for a module whose state is more than its own tensors."""

    kind = "model"

    def __init__(self, name: str, model: nn.Module, is_pretrained: bool = False) -> None:
        super().__init__(name)
        self._is_pretrained = is_pretrained
        self.model = _unwrapped(model)
        #: The state dict's own key for each name, which has no trace of `torch.compile`.
        self.names: dict[str, str] = {}
        self._copies = Copies()
        self._is_in_place = True
        self._before: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"[shardine.checkpoint] expected a module, got {self.model!r:.100}.")
        self.type = getattr(self.model, "_unsharded_class", type(self.model)).__name__
        state = self.model.state_dict(keep_vars=True)
        self.names = {key.replace(COMPILED, ""): key for key in state}
        return {name: state[key] for name, key in self.names.items()}

    def is_own_tensors(self, state: dict[str, Any]) -> bool:
        own = {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        return all(id(value) in own for value in state.values())

    def describe(self, encoder: Encoder, is_load: bool) -> Any:
        state = self.state()
        if is_load:
            is_all_own = self.is_own_tensors(state)
            has_meta = any(getattr(value, "is_meta", False) for value in state.values())
            if has_meta and not is_all_own:
                raise ValueError(
                    f"[shardine.load] {self.name!r} is on the meta device, and its state is more "
                    "than its own tensors. Call to_empty() first."
                )
            self._is_in_place = has_meta or (
                is_all_own and not any(map(_reacts_to_loading, self.model.modules()))
            )
        elif not hugging_face.is_peft(self.model):
            with contextlib.suppress(TypeError):  # only an export needs it, and that will raise
                self.attachments = hugging_face.configuration(self.model, self.type)
        return encoder.members(state, self.name)

    def exported_item(self) -> "_C.Item":
        state = self.state()
        self.attachments = hugging_face.configuration(self.model, self.type)
        encoder = Encoder()
        return self._item(encoder.members(state, self.name), encoder)

    def prepare(self, loaded: "_C.Loaded") -> None:
        if self._is_in_place:
            self._copies.take(loaded, self.tensors)
            return
        tensors = take_shaped(loaded, self.tensors)
        state = self.model.state_dict()
        self._before = copy.deepcopy(state)
        for name, value in json.loads(loaded.value).items():
            state[self.names[name]] = decode(value, tensors)
        self.model.load_state_dict(state)

    def undo(self) -> None:
        if self._before is not None:
            self.model.load_state_dict(self._before)

    def commit(self) -> None:
        hugging_face.compute_buffers(self.model, self._is_pretrained)
        real, buffers = Copies(), Copies()
        while self._copies.pairs:
            target, rows = self._copies.pairs.pop()
            if target.is_meta:
                leave_meta_device(target, rows)
            else:
                real.pairs.append((target, rows))
            if not isinstance(target, nn.Parameter):
                buffers.pairs.append((target, rows))
        real.run()
        # The first forward would otherwise send rank 0's buffers over those just loaded.
        units = filter(None, map(state_of, self.model.modules()))
        if waiting := [unit for unit in units if unit.awaits_buffers]:
            for unit in waiting:  # the outermost first, which settles those below it
                if unit.awaits_buffers:
                    unit.settle()
            buffers.run()
