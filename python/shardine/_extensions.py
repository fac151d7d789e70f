"""All-gathers a tensor subclass in its own form, through FSDP2's two extension points.

Each tensor that `fsdp_pre_all_gather` returns goes into a row of bytes on each rank. To the engine
those rows are the shards of a frozen parameter, a *payload*. An inner tensor that is sent as it is
lives in its row, so it is stored once. A subclass without those methods sends its inner tensors.
"""

import inspect
import json
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from shardine import _C
from shardine._compat.dtensor import local_tensor
from shardine._compat.tensors import keeping_versions, version_of
from shardine._groups import failing_together
from shardine._options import Options
from shardine._splitting import SPLITS
from shardine._tensor.subclasses import inner_tensors, is_wrapper, plain_parts, with_inner

_ALIGNMENT = 16


def needs_extension(local: Tensor) -> bool:
    """A program may also give a plain shard the two methods."""
    return is_wrapper(local) or hasattr(local, "fsdp_pre_all_gather")


class _Input(NamedTuple):
    tensor: Tensor
    #: Along which the ranks' tensors are concatenated.
    dim: int


class _Payload:
    """One input of all shards. It is its parameter's presenter, and no module shows that."""

    def __init__(
        self, own: _Input, shapes: list[list[int]], shard: int, device: torch.device
    ) -> None:
        self._dtype, self._dim, self._shapes, self._shard = own.tensor.dtype, own.dim, shapes, shard
        size = max(map(math.prod, shapes)) * self._dtype.itemsize
        size = math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        self.row = torch.zeros(1, size, dtype=torch.uint8, device=device)
        self.rows = torch.empty(0, dtype=torch.uint8, device="cpu")

    def _part(self, row: Tensor, shard: int) -> Tensor:
        shape = self._shapes[shard]
        return row[: math.prod(shape) * self._dtype.itemsize].view(self._dtype).view(shape)

    def fits(self, tensor: Tensor) -> bool:
        return (tensor.dtype, list(tensor.shape)) == (self._dtype, self._shapes[self._shard])

    def store(self, tensor: Tensor, inner: list[Tensor]) -> None:
        place = self._part(self.row.data[0], self._shard)
        if place.data_ptr() != tensor.data_ptr():
            place.copy_(tensor)
            increment_version(self.row)
            for each in inner:
                if each.is_set_to(tensor):
                    each.data = place

    def concatenated(self, out: Tensor | None) -> Tensor:
        parts = [self._part(row, shard) for shard, row in enumerate(self.rows)]
        return torch.cat(parts, self._dim, out=None if out is None else out.data)

    def update_shard(self) -> None:
        pass

    def fill(self) -> None:
        pass

    def make(self, _: Tensor) -> None:
        pass


class Extension:
    """`shape` is that of the unsharded subclass, and `dim` the dimension that it is sharded on."""

    def __init__(self, handle: DTensor, shape: torch.Size, dim: int, options: Options) -> None:
        self._handle, self._dim, self._options = handle, dim, options
        self._full = torch.empty(shape, device="meta")
        self._kind = self._kind_now()
        self.title = ""
        self.module: weakref.ref[nn.Module] | None = None
        self._payloads: list[_Payload] = []
        self._metadata: Any = None
        self._version = -1
        self._outputs: tuple[Tensor, ...] | None = None
        self._result: Any = None
        #: The unsharded subclass, from the first `fill` on.
        self.gathered = self._full

    def _kind_now(self) -> tuple[Any, ...]:
        local = local_tensor(self._handle)
        # Under "ddp" nothing is split, so nothing has to travel.
        has_hooks = hasattr(local, "fsdp_pre_all_gather") and self._options.strategy != "ddp"
        return has_hooks, type(local), local.dtype, local.device

    @property
    def is_current(self) -> bool:
        """False once the shard has been cast or moved."""
        return self._kind == self._kind_now()

    def _inputs(self) -> list[_Input]:
        local: Any = local_tensor(self._handle)
        options, has_hooks = self._options, self._kind[0]
        if not has_hooks:
            dtype = options.mp_policy.param_dtype if local.is_floating_point() else None
            cast = local.to(dtype) if dtype else local
            self._metadata = cast if type(cast) is type(local) else local
            splits, inner = vars(self._handle)[SPLITS], inner_tensors(self._metadata)
            return [_Input(inner[name], split.dim) for name, split in splits.items()]
        if self._handle.requires_grad and options.policy.home != options.policy.device:
            local = local.to(options.policy.device)  # it may compute there, or communicate
        arguments: list[Any] = [options.shard_mesh]
        if len(inspect.signature(local.fsdp_pre_all_gather).parameters) > 1:
            module = self.module and self.module()
            arguments += [self._full.shape, self._full.stride(), module, options.mp_policy]
        inputs, self._metadata = local.fsdp_pre_all_gather(*arguments)
        return [self._as_input(each, local) for each in inputs]

    def _as_input(self, given: Any, local: Tensor) -> _Input:
        if not isinstance(given, Tensor):  # torch's AllGatherInput
            tensor = torch.atleast_1d(given.tensor)
            return _Input(tensor, given.dim % tensor.dim())
        if given.shape[: self._dim] == local.shape[: self._dim]:
            return _Input(given if given.dim() > self._dim else given[..., None], self._dim)
        raise ValueError(
            f"[shardine.shard] fsdp_pre_all_gather of {self.title} returned a tensor of shape "
            f"{list(given.shape)}, which cannot be concatenated on dim {self._dim}. Shard this "
            "parameter on dim 0."
        )

    @torch.no_grad()
    def new_payloads(self) -> list[_C.Parameter]:
        """Collective."""
        options, count = self._options, self._options.shard_count
        with failing_together(options.group):
            inputs = self._inputs()
        own = json.dumps([options.shard_index, [list(each.tensor.shape) for each in inputs]])
        texts = options.group.agree("shard", "the sharding of a model", own.encode())
        shapes = dict(json.loads(text or b"") for text in texts)
        for shard in range(count):  # on the `fake` backend, no other rank answers
            shapes.setdefault(shard, shapes[options.shard_index])
        self._payloads = [
            _Payload(
                each,
                [shapes[s][index] for s in range(count)],
                options.shard_index,
                self._handle.device,
            )
            for index, each in enumerate(inputs)
        ]
        self._store(inputs)
        return [
            _C.Parameter(
                options.policy, (count, each.row.size(1)), each.row, each.rows, Tensor, each
            )
            for each in self._payloads
        ]

    def _store(self, inputs: list[_Input]) -> None:
        pairs = list(zip(self._payloads, (each.tensor for each in inputs), strict=False))
        if len(inputs) != len(self._payloads) or not all(each.fits(own) for each, own in pairs):
            raise RuntimeError(
                f"[shardine.forward] what {self.title} all-gathers has changed its dtype or shape "
                "since the first forward. Let fsdp_pre_all_gather always return the same."
            )
        for payload, tensor in pairs:
            payload.store(tensor, plain_parts(local_tensor(self._handle)))
            if version_of(self._handle) != self._version:
                increment_version(payload.row)
        self._version = version_of(self._handle)

    def update(self) -> None:
        """Collective if the subclass makes it so, as float8 does for its scale."""
        with torch.inference_mode(False), torch.no_grad():
            self._store(self._inputs())

    @torch.no_grad()
    def fill(self) -> tuple[list[Tensor], str] | None:
        """From the all-gathered rows. See `Presenter.fill`."""
        if self._outputs is not None:
            for payload, output in zip(self._payloads, self._outputs, strict=True):
                payload.concatenated(output)
            self._finish(self._outputs)
            return None
        outputs = tuple(each.concatenated(None) for each in self._payloads)
        made = self._finish(outputs)
        self._outputs = outputs
        return [*outputs, *made], (
            f"[shardine.gather] the weight {self.title} was read while it is sharded. Use it in "
            "that unit's forward, and return from that every tensor that the loss depends on."
        )

    def _finish(self, outputs: tuple[Tensor, ...]) -> list[Tensor]:
        """Returns the tensors that the subclass has made, the first time."""
        local: Any = local_tensor(self._handle)
        options, has_hooks = self._options, self._kind[0]
        if not has_hooks:
            by_name = dict(zip(vars(self._handle)[SPLITS], outputs, strict=True))
            device = options.policy.device if options.policy.home != options.policy.device else None
            self.gathered = with_inner(
                self._metadata, lambda name, own: by_name.get(name, own).to(device), self._full
            )
            return []
        dtype = options.mp_policy.param_dtype or local.dtype
        if self._outputs is not None:
            with keeping_versions((self._result, *outputs)):
                local.fsdp_post_all_gather(outputs, self._metadata, dtype, out=self._result)
            return []
        self._result, made = local.fsdp_post_all_gather(outputs, self._metadata, dtype)
        self.gathered = self._result
        if self._result.shape != self._full.shape:  # it is flat, or its last shard was padded
            self.gathered = self._result.as_strided(self._full.shape, self._full.stride(), 0)
        own = {each.untyped_storage() for each in plain_parts(local)}
        return [each for each in made if each.untyped_storage() not in own]
