"""All-gathers a tensor subclass in its own form, through FSDP2's two extension points.

What `fsdp_pre_all_gather` returns is packed into one row of bytes on each rank, the *payload*. To
the engine those rows are the shards of a frozen parameter. An inner tensor that is sent as it is
lives in the row, so it is stored once.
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
from shardine._compat.dynamo import never_compiled
from shardine._compat.tensors import keeping_versions, version_of
from shardine._groups import failing_together
from shardine._options import Options
from shardine._splitting import SPLITS
from shardine._tensor.subclasses import inner_tensors, with_inner

_ALIGNMENT = 64


class _Input(NamedTuple):
    tensor: Tensor
    #: Along which the ranks' tensors are concatenated.
    dim: int


class _Field(NamedTuple):
    """Where one input is in each row."""

    offset: int
    dtype: torch.dtype
    dim: int
    shapes: list[list[int]]  # by shard

    def of(self, row: Tensor, shard: int) -> Tensor:
        size = math.prod(self.shapes[shard]) * self.dtype.itemsize
        return row[self.offset : self.offset + size].view(self.dtype).view(self.shapes[shard])


class Extension:
    """`shape` is that of the unsharded subclass, and `dim` the dimension that it is sharded on."""

    def __init__(self, handle: DTensor, shape: torch.Size, dim: int, options: Options) -> None:
        self._handle, self._shape, self._dim, self._options = handle, shape, dim, options
        # Without them its inner tensors travel. Under "ddp" none is split, and so none does.
        self._has_hooks = options.strategy != "ddp" and hasattr(
            local_tensor(handle), "fsdp_pre_all_gather"
        )
        self.title = ""
        self.module: weakref.ref[nn.Module] | None = None
        self._fields: list[_Field] = []
        self._metadata: Any = None
        self._version = -1
        self._row = self._rows = torch.empty(0)
        self._outputs: tuple[Tensor, ...] = ()
        self._result: Any = None
        #: The unsharded subclass, from the first `fill` on.
        self.gathered = torch.empty(0)

    def _inputs(self) -> list[_Input]:
        local: Any = local_tensor(self._handle)
        if not self._has_hooks:
            splits, inner = vars(self._handle)[SPLITS], inner_tensors(local)
            return [_Input(inner[name], split.dim) for name, split in splits.items()]
        options = self._options
        if self._handle.requires_grad and options.policy.home != options.policy.device:
            local = local.to(options.policy.device)  # it may compute there, or communicate
        arguments: list[Any] = [options.shard_mesh]
        if len(inspect.signature(local.fsdp_pre_all_gather).parameters) > 1:
            strides = torch.empty(self._shape, device="meta").stride()
            arguments += [self._shape, strides, self.module and self.module(), options.mp_policy]
        inputs, self._metadata = local.fsdp_pre_all_gather(*arguments)
        return [self._as_input(each, local) for each in inputs]

    def _as_input(self, given: Any, local: Tensor) -> _Input:
        if not isinstance(given, Tensor):  # torch's AllGatherInput
            tensor = torch.atleast_1d(given.tensor)
            return _Input(tensor, given.dim % tensor.dim())
        if self._dim == 0 or given.shape[: self._dim] == local.shape[: self._dim]:
            tensor = given if given.dim() > self._dim else given[..., None]
            return _Input(tensor, self._dim)
        raise ValueError(
            f"[shardine.shard] fsdp_pre_all_gather of {self.title} returned a tensor of shape "
            f"{list(given.shape)}, which cannot be concatenated on dim {self._dim}. Shard this "
            "parameter on dim 0."
        )

    @torch.no_grad()
    def new_payload(self) -> _C.Parameter:
        """Collective."""
        options = self._options
        with failing_together(options.group):
            inputs = self._inputs()
        own = json.dumps([options.shard_index, [list(each.tensor.shape) for each in inputs]])
        texts = options.group.agree("shard", "the sharding of a model", own.encode())
        by_shard = dict(json.loads(text or b"") for text in texts)
        self._fields, size = [], 0
        for index, (tensor, dim) in enumerate(inputs):
            shapes = [by_shard[shard][index] for shard in range(options.shard_count)]
            self._fields.append(_Field(size, tensor.dtype, dim, shapes))
            largest = max(map(math.prod, shapes)) * tensor.element_size()
            size += math.ceil(largest / _ALIGNMENT) * _ALIGNMENT
        policy = options.policy
        device = policy.home if policy.home != policy.device else self._handle.device
        self._row = torch.zeros(1, size, dtype=torch.uint8, device=device)
        self._rows = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._outputs, self._result = (), None
        self._store(inputs)
        shape = options.shard_count, size
        payload = _C.Parameter(policy, shape, self._row, self._rows, Tensor, _Payload(self))
        payload.options.is_payload = True
        return payload

    def _store(self, inputs: list[_Input]) -> None:
        shard, local = self._options.shard_index, local_tensor(self._handle)
        if local.device != self._row.device:
            self._row.data = self._row.to(local.device)
        is_changed = version_of(self._handle) != self._version
        self._version = version_of(self._handle)
        expected = [(field.dtype, field.shapes[shard]) for field in self._fields]
        if [(each.tensor.dtype, list(each.tensor.shape)) for each in inputs] != expected:
            raise RuntimeError(
                f"[shardine.forward] what {self.title} all-gathers has changed its dtype or shape "
                "since the first forward. Cast the model before that."
            )
        inner = inner_tensors(local).values()
        for field, (tensor, _) in zip(self._fields, inputs, strict=True):
            place = field.of(self._row.data[0], shard)
            if place.data_ptr() != tensor.data_ptr():
                place.copy_(tensor)
                is_changed = True
                if any(tensor is each for each in inner):
                    tensor.data = place
        if is_changed:
            increment_version(self._row)

    @never_compiled
    def update(self) -> None:
        """Collective if the subclass makes it so, as float8 does for its scale."""
        with torch.inference_mode(False), torch.no_grad():
            self._store(self._inputs())

    @torch.no_grad()
    def fill(self) -> tuple[list[Tensor], str] | None:
        """From the all-gathered rows. See `Presenter.fill`."""
        is_new = not self._outputs or self._outputs[0].device != self._rows.device
        parts = [[field.of(row, i) for i, row in enumerate(self._rows)] for field in self._fields]
        if is_new:
            self._result = None
            self._outputs = tuple(
                torch.cat(each, field.dim) for field, each in zip(self._fields, parts, strict=True)
            )
        else:
            for field, each, output in zip(self._fields, parts, self._outputs, strict=True):
                torch.cat(each, field.dim, out=output.data)
        made = self._finish()
        error = (
            f"[shardine.gather] the weight {self.title} was read while it is sharded. Use it in "
            "that unit's forward, and return from that every tensor that the loss depends on."
        )
        return ([*self._outputs, *made], error) if is_new else None

    def _finish(self) -> list[Tensor]:
        """Returns the tensors that the subclass has made, the first time."""
        local: Any = local_tensor(self._handle)
        if not self._has_hooks:
            outputs = dict(zip(vars(self._handle)[SPLITS], self._outputs, strict=True))
            self.gathered = with_inner(
                local,
                lambda name, own: outputs[name] if name in outputs else own.to(self._rows.device),
                torch.empty(self._shape, device="meta"),
            )
            return []
        dtype = self._options.mp_policy.param_dtype or local.dtype
        if self._result is not None:
            with keeping_versions((self._result, *self._outputs)):
                local.fsdp_post_all_gather(self._outputs, self._metadata, dtype, out=self._result)
            return []
        self._result, made = local.fsdp_post_all_gather(self._outputs, self._metadata, dtype)
        self.gathered = self._result
        if self._result.shape != self._shape:  # it is flat, or its last shard was padded
            strides = torch.empty(self._shape, device="meta").stride()
            self.gathered = self._result.as_strided(self._shape, strides, 0)
        own = {each.untyped_storage() for each in inner_tensors(local).values()}
        return [each for each in made if each.untyped_storage() not in own]


class _Payload:
    """The presenter of a payload, which no module shows."""

    def __init__(self, extension: Extension) -> None:
        self.update_shard = extension.update

    def fill(self) -> None:
        pass

    def make(self, _: Tensor) -> None:
        pass
