"""Turns a module's parameters into sharded tensors, and ties each of those to the engine."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardine import _C, _dtensor
from shardine._compat.dtensor import local_tensor
from shardine._compat.modules import load_pre_hooks, own_parameters
from shardine._compat.tensors import keep_hooks, move_hooks
from shardine._former import current, forward_to
from shardine._groups import group_of
from shardine._options import Options
from shardine._tensor import layout
from shardine._tensor.classes import as_ours, users_attributes
from shardine._tensor.idle import IdleParameter

if TYPE_CHECKING:
    from shardine._unit import UnitState


def assign_into_parameters(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """A pre-hook of `load_state_dict`, whose `assign=True` would replace and so untie them."""
    if not metadata.get("assign_to_params_buffers"):
        return
    for key, parameter in own_parameters(module).items():
        value = current(state.get(prefix + key))
        if (
            isinstance(parameter, DTensor)
            and isinstance(value, Tensor)
            and value.shape == parameter.shape
        ):
            shard = layout.shard_like(value, parameter)
            known = ShardedParameter.find(parameter)
            parameter.data = shard.to(known.policy.home) if known and not shard.is_meta else shard
            state[prefix + key] = parameter


def _note_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A pre-hook of `load_state_dict`. Loaded weights level ranks that were a step apart."""
    for key, parameter in own_parameters(module).items():
        if isinstance(parameter, DTensor) and prefix + key in state and dist.is_initialized():
            _C.note_load(group_of(parameter.device_mesh), local_tensor(parameter))


class ShardedParameter:
    """One parameter: the sharded tensor that the module shows, its full tensor, and the engine's
    record."""

    # By the id of either tensor. A weak reference to a DTensor would stop `Module.to`.
    _by_id: ClassVar["weakref.WeakValueDictionary[int, ShardedParameter]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, handle: DTensor, policy: _C.Policy) -> None:
        self.handle: DTensor = as_ours(handle)
        self.policy = policy
        self._placements = handle.placements
        self.unsharded = nn.Parameter(
            torch.empty(0, dtype=handle.dtype, device="cpu"), handle.requires_grad
        )
        self.unsharded.__dict__ = handle.__dict__  # so attributes go into a forward, and come out
        self.core = _C.Parameter(policy, handle, self.unsharded, IdleParameter)
        self.name = self.unit = ""
        #: A unit that has it, weakly.
        self.owner: Callable[[], UnitState | None] = lambda: None
        #: Where the parameter was before sharding.
        self.origin: _C.Origin | None = None
        self._slot: tuple[dict[str, Any], str] = {}, ""
        self._by_id[id(handle)] = self._by_id[id(self.unsharded)] = self

    @classmethod
    def find(cls, tensor: Tensor | None) -> "ShardedParameter | None":
        return cls._by_id.get(id(tensor))

    @property
    def is_intact(self) -> bool:
        """False once `swap_tensors` has given the handle the layout of another tensor."""
        return isinstance(self.handle, DTensor) and self.handle.placements == self._placements

    def rename(self, name: str, unit: str) -> None:
        self.name, self.unit = name, unit
        self.core.rename(name, unit)

    def add_slot(self, module: nn.Module, key: str) -> None:
        """A place where a module keeps it."""
        self._slot = own_parameters(module), key
        self.core.add_slot(own_parameters(module), key)
        if assign_into_parameters not in load_pre_hooks(module):
            module.register_load_state_dict_pre_hook(assign_into_parameters)
            module.register_load_state_dict_pre_hook(_note_load)

    @property
    def shown(self) -> Tensor:
        """The full tensor while the module shows that, and else the sharded one."""
        parameters, key = self._slot
        return self.unsharded if parameters.get(key) is self.unsharded else self.handle


def title_of(tensor: Tensor) -> str:
    """For an error about a sharded weight, or about what was computed from one."""
    known = ShardedParameter.find(getattr(tensor, "sharded_base", tensor))
    if known is None:
        return "a tensor that was computed from a sharded weight"
    return f"the sharded weight {known.name!r} of unit {known.unit!r}"


def _shown_for(handle: Tensor) -> Tensor:
    known = ShardedParameter.find(handle)
    return handle if known is None else known.shown


def _refuse_gradient(handle: Tensor, _: Tensor) -> None:
    raise RuntimeError(
        f"[shardine.backward] the loss depends on the tensor that was {title_of(handle)} before "
        "sharding, through a graph from that time or a custom autograd.Function. Read the weight "
        "from its module instead of keeping a reference, and run a forward of the model before "
        "you use a parameter that you have added."
    )


def replace_parameter(
    original: Tensor, rows: Tensor, policy: _C.Policy, options: Options
) -> ShardedParameter:
    """The original gives up its memory, and from now on stands for the result."""
    shard = _dtensor.wrap(rows, original.shape, options.mesh, options.placements_for(rows))
    handle = nn.Parameter(shard, original.requires_grad)
    handle.__dict__.update(users_attributes(original))
    sharded = ShardedParameter(cast("DTensor", handle), policy)
    sharded.origin = _C.Origin(original)
    sharded.core.watch_old_views(original)
    # Backward hooks were written for a full gradient, and see this rank's, as under DDP.
    move_hooks(original, backward_to=sharded.unsharded, post_accumulate_to=sharded.handle)
    if original.requires_grad:
        original.register_hook(functools.partial(_refuse_gradient, handle))
    original.grad = None
    original.data = original.new_zeros(()).expand(original.shape)
    forward_to(original, handle, _shown_for)
    return sharded


@contextlib.contextmanager
def keeping_attributes(parameters: list[ShardedParameter]) -> Iterator[None]:
    """`Module.to` swaps a DTensor with a new one, which has no hooks and no attributes."""
    before = [(each.handle, each.handle.__dict__) for each in parameters]
    try:
        yield
    finally:
        for handle, members in before:
            handle.__dict__ = members
            keep_hooks(handle)


def is_sharded_with(tensor: Tensor, options: Options) -> bool:
    return (
        isinstance(tensor, DTensor)
        and tensor.device_mesh == options.mesh
        and tensor.placements == options.placements_for(tensor)
    )
