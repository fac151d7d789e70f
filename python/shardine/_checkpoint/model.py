"""A module in a checkpoint."""

import contextlib
import copy
import functools
import json
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from shardine import _C, _dtensor
from shardine._checkpoint import conversions, hooks, hugging_face, quantized, resizing
from shardine._checkpoint.entries import Copies, Entry, take_shaped
from shardine._checkpoint.meta import leave_meta_device
from shardine._checkpoint.values import Encoder, decode
from shardine._compat.dtensor import local_of
from shardine._compat.modules import COMPILED_PREFIX, unwrapped
from shardine._fsdp_module import unsharded_class
from shardine._parameters import ShardedParameter, note_load
from shardine._tensor.layout import full_copy
from shardine._unit import state_of

#: Their load hooks convert older layouts, which a checkpoint of this model does not have.
_PASSIVE = ("torch.", "shardine.")


class ModelEntry(Entry):
    """Its tensors are filled in place, in time linear in their number, which `load_state_dict` is
    not. That is called only for a module whose state is more than its own tensors, which has code
    of the program's for loading, or whose hook is to resize a tensor."""

    kind = "model"

    def __init__(self, name: str, model: nn.Module, is_pretrained: bool = False) -> None:
        super().__init__(name)
        self._is_pretrained = is_pretrained
        self.model = unwrapped(model)
        #: The state dict's own key for each name, which has no trace of `torch.compile`.
        self.names: dict[str, str] = {}
        #: The ids of the parameters whose optimizer is loaded too.
        self.optimized: set[int] = set()
        self._resizable: dict[str, Tensor] = {}
        #: What is filled in place whatever the rest needs: the inner tensors of subclasses.
        self._parts: dict[str, Tensor] = {}
        #: The 4-bit layer of each name of a scale, and then what was loaded for each layer.
        self._layers: dict[str, nn.Module] = {}
        self._scales: set[str] = set()
        self._quant_states: list[tuple[Any, Any]] = []
        self._late_values = quantized.LateValues()
        self._exporter: conversions.Exporter | None = None
        self._copies = Copies()
        self._is_in_place = True
        self._has_loaded_state_dict = False

    def state(self) -> dict[str, Any]:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"[shardine.checkpoint] expected a module, got {self.model!r:.100}.")
        self.type = unsharded_class(self.model).__name__
        state = self.model.state_dict(keep_vars=True)
        self.names = {key.replace(COMPILED_PREFIX, ""): key for key in state}
        return {name: state[key] for name, key in self.names.items()}

    def is_own_tensors(self, state: dict[str, Any]) -> bool:
        own = {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        scales = set().union(*quantized.scale_names(self.model, state))
        return all(id(value) in own or name in scales for name, value in state.items())

    def describe(self, encoder: Encoder, is_load: bool) -> Any:
        state = self.state()
        subclasses = {name: each for name, each in state.items() if quantized.is_subclass(each)}
        if is_load:
            scales, self._layers = quantized.scale_names(self.model, state)
            self._scales = scales | self._layers.keys()
            is_all_own = self.is_own_tensors(state) and not any(
                each.is_meta for each in subclasses.values()
            )
            has_meta = any(getattr(value, "is_meta", False) for value in state.values())
            if has_meta and not is_all_own:
                raise ValueError(
                    f"[shardine.load] {self.name!r} is on the meta device, and its state is more "
                    "than its own tensors. Call to_empty() first."
                )
            self._is_in_place = has_meta or (
                is_all_own and not hooks.has_load_hooks(self.model, _PASSIVE)
            )
            if not (has_meta or self._is_pretrained):
                self._resizable = resizing.resizable(self.model, state, self.optimized)
                state |= dict.fromkeys(self._resizable)
            state |= dict.fromkeys(self._layers)
            self._parts = {name: state[name] for name in scales if state[name] is not None}
        elif not hugging_face.is_peft(self.model):
            with contextlib.suppress(TypeError):  # only an export needs it, and that will raise
                self.attachments = hugging_face.configuration(self.model, self.type)
        for name, weight in subclasses.items():
            del state[name]
            state |= (parts := quantized.parts_of(name, weight))
            self._parts |= parts
        return encoder.members(state, self.name)

    def late_values(self, index: int) -> Tensor | None:
        """Collective."""
        tensor = self.tensors[index]
        made = self._exporter.value_of(tensor, self._full_value) if self._exporter else None
        return self._late_values.of(tensor) if made is None else made

    def _full_value(self, tensor: Tensor) -> Tensor:
        if (rows := self._late_values.of(tensor)) is not None:
            tensor = _dtensor.wrap_like(rows, tensor) if isinstance(tensor, DTensor) else rows
        if tensor.is_meta:
            raise RuntimeError(
                "[shardine.export] a weight is on the meta device, and has no values."
            )
        return (full_copy(tensor) if isinstance(tensor, DTensor) else tensor).detach().cpu()

    def exported_item(self) -> "_C.Item":
        state: dict[str, Any] = {}
        for name, each in self.state().items():
            state |= self._late_values.entries(name, each)
        if hugging_face.is_pretrained(self.model):
            self._exporter = conversions.Exporter(self.model, state)
            state = self._exporter.published_state()
        self.attachments = hugging_face.configuration(self.model, self.type)
        encoder = Encoder()
        return self._item(encoder.members(state, self.name), encoder)

    def prepare(self, loaded: "_C.Loaded", transaction: "_C.LoadTransaction") -> None:
        transaction.on_commit(self.commit)
        tensors = (self._copies.take if self._is_in_place else take_shaped)(loaded, self.tensors)
        if self._is_in_place and not (self._resizable or self._scales):
            return
        saved = {name: decode(each, tensors) for name, each in json.loads(loaded.value).items()}
        quantized.check_scales_come_along(self._scales, saved)
        scales = {name: saved.pop(name) for name in self._layers if name in saved}
        self._quant_states = quantized.new_quant_states(scales, self._layers)
        for name in () if self._is_in_place else self._parts.keys() & saved.keys():
            self._copies.pairs.append((self._parts[name], local_of(saved.pop(name))))
        own = self._resizable
        full = {name: saved[name] for name in own if name in saved}
        if fault := resizing.fault_in(full, own):
            raise self._misfit(fault)
        resized = [n for n in full if resizing.shape_of(full[n]) != resizing.shape_of(own[n])]
        if self._is_in_place and not resized:
            self._copies.pairs += [(own[name], each) for name, each in full.items()]
        else:
            self._load_state_dict(full if self._is_in_place else saved, resized, transaction)

    def _load_state_dict(
        self, saved: dict[str, Any], resized: list[str], transaction: "_C.LoadTransaction"
    ) -> None:
        state = self.model.state_dict()
        for name in self._layers:  # the layers would call them unexpected
            del state[self.names[name]]
        lazy = {id(each): each for each in state.values() if nn.parameter.is_lazy(each)}
        transaction.on_undo(
            functools.partial(self.model.load_state_dict, copy.deepcopy(state, lazy))
        )
        if resized:
            backup = hooks.Backup(self.model)
            transaction.on_undo(backup.restore)
            for name in resized:
                backup.add(self._resizable[name])
        self._has_loaded_state_dict = True
        state.update({self.names[name]: value for name, value in saved.items()})
        try:
            self.model.load_state_dict(state)
        except RuntimeError as error:
            self._check_resized(saved, resized, error)
            raise
        self._check_resized(saved, resized, None)

    def _check_resized(
        self, saved: dict[str, Any], resized: list[str], cause: Exception | None
    ) -> None:
        state = self.state() if resized else {}
        for name in resized:
            there, here = resizing.shape_of(saved[name]), resizing.shape_of(state[name])
            if there != here:
                fault = f"{name!r} has the shape {there} there, and {here} here"
                raise self._misfit(fault) from cause

    def _misfit(self, fault: str) -> RuntimeError:
        return RuntimeError(
            f"[shardine.load] {self.name!r} does not fit: {fault}. Nothing was loaded."
        )

    def commit(self) -> None:
        hugging_face.compute_buffers(self.model, self._is_pretrained)
        buffers, pairs = Copies(), self._copies.pairs
        buffers.pairs = [pair for pair in pairs if not isinstance(pair[0], nn.Parameter)]
        # The files may tie what the model does not.
        owners = {rows.data_ptr(): id(own) for own, rows in pairs if isinstance(own, nn.Parameter)}
        for index in reversed(range(len(pairs))):
            if (own := pairs[index][0]).is_meta:
                rows = pairs[index][1]
                leave_meta_device(own, rows, may_keep=owners.get(rows.data_ptr()) == id(own))
                del pairs[index]
        self._copies.run()
        for layer, quant_state in self._quant_states:
            layer.quant_state = layer.weight.quant_state = quant_state
        for parameter in self.model.parameters():
            quantized.forget_cached_scale(parameter)
            if (known := ShardedParameter.find(parameter)) and known.is_presented:
                increment_version(parameter)
                note_load(parameter)  # the load itself knows only the tensors that it has filled
        # The first forward would otherwise send rank 0's buffers over those just loaded.
        units = filter(None, map(state_of, self.model.modules()))
        if waiting := [unit for unit in units if unit.awaits_buffers]:
            if self._has_loaded_state_dict:
                buffers.pairs = [(each, local_of(each).clone()) for each in self.model.buffers()]
            for unit in waiting:  # the outermost first, which settles those below it
                if unit.awaits_buffers:
                    unit.settle()
            buffers.run()
        if root := state_of(self.model):
            root.core.level_buffers()
