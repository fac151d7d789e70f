"""The entries of a state: how each kind is described, and filled from a checkpoint."""

import contextlib
import copy
import functools
import json
from collections import OrderedDict
from collections.abc import Callable, MutableMapping, MutableSequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardine import _C, _dtensor
from shardine._checkpoint.values import Encoder, decode, is_utf8
from shardine._compat.dtensor import local_of, spec_of
from shardine._groups import group_of
from shardine._tensor.classes import is_by_boxes
from shardine._tensor.layout import shard_spec
from shardine._tensor.subclasses import is_wrapper


def shard_of(tensor: Tensor, where: str) -> "_C.Shard":
    if is_wrapper(local := local_of(tensor)):
        raise TypeError(
            f"[shardine.checkpoint] {where!r} holds a {type(local).__name__}, which is no "
            "plain tensor. Turn it into one."
        )
    if not isinstance(tensor, DTensor):
        return _C.Shard(tensor)
    if not is_by_boxes(spec := spec_of(tensor)):
        raise NotImplementedError(
            f"[shardine.checkpoint] {where!r} holds a DTensor placed as {tensor.placements}. "
            "Redistribute it to Shard or Replicate placements."
        )
    return _C.Shard(local, shard_spec(tensor.shape, spec), group_of(spec.mesh))


def shaped_like(rows: Tensor, model: Tensor) -> Tensor:
    """This rank's rows, with the device, the strides and the sharding of `model`."""
    local = local_of(model)
    if not local.is_meta and (rows.device != local.device or not local.is_contiguous()):
        rows = torch.empty_like(local, dtype=rows.dtype, requires_grad=False).copy_(rows)
    return _dtensor.wrap_like(rows, model) if isinstance(model, DTensor) else rows


def take_shaped(loaded: "_C.Loaded", present: list[Tensor]) -> list[Tensor]:
    """The tensors of the loaded value, each shaped like the program's own wherever it has one."""
    read = loaded.take_tensors()[::-1]
    tensors = []
    while read:  # each is dropped as it is replaced
        rows, like = read.pop()
        tensors.append(rows if like is None else shaped_like(rows, present[like]))
    return tensors


def class_name(thing: object) -> str:
    """That of the library's class which it derives from, so that a subclass can take its state."""
    for cls in type(thing).__mro__:
        if f"{cls.__module__}.".startswith(("torch.optim.", "shardine.optim.")):
            return (
                type(thing).__name__
                if cls.__name__.endswith(("Optimizer", "Scheduler"))
                else cls.__name__
            )
    return type(thing).__name__


class Entry:
    """One named thing of the state, as the engine's save and load need it."""

    kind = "value"

    def __init__(self, name: str) -> None:
        self.name = name
        self.type = ""
        self.attachments: dict[str, str] = {}
        self.tensors: list[Tensor] = []

    def describe(self, encoder: Encoder, is_load: bool) -> Any:
        raise NotImplementedError

    def present(self) -> Any:
        """The program's own value, for a kind that is saved as one."""
        return None

    def prepare(self, loaded: "_C.Loaded", transaction: "_C.LoadTransaction") -> None:
        """Checks what was read, and tells the transaction how to commit or undo it.

        See Note [Load transaction] in load_transaction.h.
        """
        raise NotImplementedError

    def load_target(self) -> "_C.LoadTarget":
        return _C.LoadTarget(self.item(is_load=True), self.prepare)

    def item(self, is_load: bool) -> "_C.Item":
        if not is_utf8(self.name):
            raise ValueError(
                f"[shardine.checkpoint] the name {self.name!r} is not valid UTF-8. Rename it."
            )
        encoder = Encoder(is_load)
        return self._item(self.describe(encoder, is_load), encoder)

    def _item(self, value: Any, encoder: Encoder) -> "_C.Item":
        self.tensors = encoder.tensors
        shards = [shard_of(tensor, self.name) for tensor in self.tensors]
        try:
            return self.new_item(value, shards)
        except RuntimeError as error:
            raise ValueError(
                f"[shardine.checkpoint] {self.name!r} is too large: {error}. Pass its numbers as "
                "tensors or arrays."
            ) from None

    def new_item(self, value: Any, shards: list["_C.Shard"]) -> "_C.Item":
        """`value` is what `describe` has returned."""
        return _C.Item(self.name, self.kind, self.type, json.dumps(value), shards, self.attachments)


class Copies:
    """Rows that were read, and the tensors that they go into."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def take(self, loaded: "_C.Loaded", present: list[Tensor]) -> list[Tensor]:
        """The tensors of the loaded value, with the program's own wherever it has one."""
        read = loaded.take_tensors()
        self.pairs = [(present[like], rows) for rows, like in read if like is not None]
        return [rows if like is None else present[like] for rows, like in read]

    def run(self) -> None:
        """After Ctrl-C it can run again, and has left no mode of torch's on."""
        while self.pairs:
            target, rows = self.pairs[-1]
            local = local_of(target)
            with torch.inference_mode() if local.is_inference() else contextlib.nullcontext():
                local.detach().copy_(rows)
            self.pairs.pop()


class ValueEntry(Entry):
    """The user's own value, at a key or an index of a container."""

    def __init__(self, name: str, container: Any, key: Any) -> None:
        super().__init__(name)
        self._container, self._key = container, key
        self._copies = Copies()
        self._value: Any = None
        self._is_in_place = False

    def describe(self, encoder: Encoder, is_load: bool) -> Any:
        value = encoder.encode(self._container[self._key], self.name)
        if is_load and any(tensor.is_meta for tensor in encoder.tensors):
            raise ValueError(
                f"[shardine.load] {self.name!r} has a tensor on the meta device. Pass its module."
            )
        return value

    def prepare(self, loaded: "_C.Loaded", transaction: "_C.LoadTransaction") -> None:
        self._value = decode(json.loads(loaded.value), self._copies.take(loaded, self.tensors))
        present = self._container[self._key]
        self._is_in_place = present is self._value or any(
            isinstance(present, cls) and isinstance(self._value, cls) for cls in (dict, list)
        )
        if not (self._is_in_place or isinstance(self._container, MutableMapping | MutableSequence)):
            raise TypeError(
                f"[shardine.load] {self.name!r} cannot be replaced in a "
                f"{type(self._container).__name__}. Pass a dict or a list."
            )
        transaction.on_commit(self._commit)

    def present(self) -> Any:
        return self._container[self._key]

    def _commit(self) -> None:
        self._copies.run()
        present = self._container[self._key]
        if not self._is_in_place:
            self._container[self._key] = self._value
        elif isinstance(present, dict):
            # It keeps its own order where it can, since a model's names are stored without theirs.
            if present.keys() != self._value.keys() or isinstance(self._value, OrderedDict):
                present.clear()
            for key, value in self._value.items():  # a Counter's update would add
                present[key] = value
        elif isinstance(present, list):
            present[:] = self._value


class ObjectEntry(Entry):
    """Something that gives and takes its own state. It is given its old state back on an error."""

    def __init__(
        self, name: str, kind: str, get: Callable[[], Any], put: Callable[[Any], object]
    ) -> None:
        super().__init__(name)
        self.kind, self._get, self._put = kind, get, put

    def present(self) -> Any:
        return self._get()

    def describe(self, encoder: Encoder, is_load: bool) -> Any:  # noqa: ARG002
        return encoder.encode(self._get(), self.name)

    def prepare(self, loaded: "_C.Loaded", transaction: "_C.LoadTransaction") -> None:
        state = decode(json.loads(loaded.value), take_shaped(loaded, self.tensors))
        if state is not None or self.kind != "random":
            transaction.on_undo(functools.partial(self._put, copy.deepcopy(self._get())))
            self._put(state)
