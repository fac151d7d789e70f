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
from shardine._bitsandbytes import class_in_forward
from shardine._compat.dtensor import local_of, local_tensor, set_members, spec_of
from shardine._compat.modules import load_pre_hooks, own_parameters
from shardine._compat.tensors import PARAMETER_FLAG, keep_hooks, move_hooks
from shardine._extensions import Extension, needs_extension
from shardine._former import current, forward_to
from shardine._groups import group_of
from shardine._options import Options
from shardine._placement import Placed
from shardine._presenters import Presenter
from shardine._tensor import layout
from shardine._tensor.classes import as_ours, users_attributes
from shardine._tensor.idle import IdleParameter
from shardine._tensor.subclasses import is_wrapper
from shardine.optim._in_backward import steps_in_backward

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


def counting_groups(parameter: DTensor) -> list[_C.Group]:
    """Those that count its optimizer steps: that of its mesh, and that of its engine."""
    known = ShardedParameter.find(parameter)
    return list(dict.fromkeys([group_of(parameter.device_mesh), *([known.group] if known else [])]))


def note_load(parameter: Tensor | None) -> None:
    """Loaded weights level ranks that were a step apart."""
    if isinstance(parameter, DTensor) and dist.is_initialized():
        for group in counting_groups(parameter):
            _C.note_load(group, local_tensor(parameter))


def _note_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A pre-hook of `load_state_dict`."""
    for key, parameter in own_parameters(module).items():
        if prefix + key in state:
            note_load(parameter)


class ShardedParameter:
    """One parameter: the sharded tensor that the module shows, its full tensor, and the engine's
    record."""

    # By the id of either tensor. A weak reference to a DTensor would stop `Module.to`.
    _by_id: ClassVar["weakref.WeakValueDictionary[int, ShardedParameter]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(
        self,
        handle: DTensor,
        policy: _C.Policy,
        placed: Placed,
        options: Options,
        cls: type[nn.Parameter] = nn.Parameter,
    ) -> None:
        self.handle: DTensor = as_ours(handle)
        self.policy, self.placed = policy, placed
        self.mesh, self.group = options.mesh, options.group
        self.unsharded = nn.Parameter(
            torch.empty(0, dtype=handle.dtype, device="cpu"), handle.requires_grad
        )
        self.unsharded.__class__ = class_in_forward(cls)
        self.unsharded.__dict__ = handle.__dict__  # so attributes go into a forward, and come out
        shape = placed.unsharded_shape(handle.shape)
        #: For a tensor subclass, and the engine's records of its bytes. See Note [Presenters].
        self.extension = (
            None if policy.holds_values else Extension(handle, shape, placed.dim, options)
        )
        self._payloads: list[_C.Parameter] | None = None
        presenter = None
        if self.extension or placed.outer_mesh is not None:
            adopt = functools.partial(self._adopt, weakref.ref(self))
            presenter = Presenter(handle, placed, self.extension, adopt)
        self.is_presented = presenter is not None
        self.core = _C.Parameter(policy, shape, handle, self.unsharded, IdleParameter, presenter)
        self.core.options.steps_in_backward = steps_in_backward(handle)
        #: The ranks of its pipeline, once a schedule has run its stage.
        self.pipeline: dist.ProcessGroup | None = None
        self.name = self.unit = ""
        #: A unit that has it, weakly.
        self.owner: Callable[[], UnitState | None] = lambda: None
        #: Where the parameter was before sharding.
        self.origin: _C.Origin | None = None
        self._slot: tuple[dict[str, Any], str] = {}, ""
        self._by_id[id(handle)] = self._by_id[id(self.unsharded)] = self

    @classmethod
    def _adopt(cls, reference: "weakref.ref[ShardedParameter]", made: Tensor) -> None:
        vars(made)[PARAMETER_FLAG] = True
        if (known := reference()) is not None:
            vars(made).update(users_attributes(known.handle))
            cls._by_id[id(made)] = known
            weakref.finalize(made, cls._by_id.pop, id(made), None)

    @property
    def cores(self) -> list[_C.Parameter]:
        return [self.core, *(self._payloads or ())]

    @property
    def lacks_payload(self) -> bool:
        return self.extension is not None and self._payloads is None

    def make_payload(self) -> None:
        """Collective. One on the meta device gets none, and its forward is refused."""
        if self.extension and self._payloads is None and not self.handle.is_meta:
            self._payloads = self.extension.new_payloads()
            for payload in self._payloads:
                payload.options.is_payload = True
                payload.options.sharded_at = self.core.options.sharded_at

    @property
    def full(self) -> Tensor:
        """What the module computes with, while the engine has it unsharded."""
        return cast("Tensor", self.core.presented) if self.is_presented else self.unsharded

    @classmethod
    def find(cls, tensor: Tensor | None) -> "ShardedParameter | None":
        return cls._by_id.get(id(tensor))

    @property
    def is_intact(self) -> bool:
        """False once `swap_tensors` has given the handle the layout of another tensor."""
        return isinstance(self.handle, DTensor) and self.handle.placements == self.placed.placements

    @property
    def has_changed_form(self) -> bool:
        """Whether what it all-gathers is no longer what this object was made for."""
        if self.extension:
            return not self.extension.is_current
        return needs_extension(local_tensor(self.handle))

    def succeed(self, earlier: "ShardedParameter") -> None:
        """For a new one of the same handle."""
        self.origin, self.pipeline = earlier.origin, earlier.pipeline
        for name in ("sharded_at", "may_be_unfilled"):
            setattr(self.core.options, name, getattr(earlier.core.options, name))
        move_hooks(earlier.unsharded, backward_to=self.unsharded, post_accumulate_to=self.unsharded)

    def rename(self, name: str, unit: str) -> None:
        self.name, self.unit = name, unit
        for core in self.cores:
            core.rename(name, unit)
        if self.extension:
            self.extension.title = f"{name!r} of unit {unit!r}"

    def add_slot(self, module: nn.Module, key: str) -> None:
        """A place where a module keeps it."""
        self._slot = own_parameters(module), key
        self.core.add_slot(own_parameters(module), key)
        if self.extension:
            self.extension.module = weakref.ref(module)
        if assign_into_parameters not in load_pre_hooks(module):
            module.register_load_state_dict_pre_hook(assign_into_parameters)
            module.register_load_state_dict_pre_hook(_note_load)

    @property
    def shown(self) -> Tensor:
        """The full tensor while the module shows that, and else the sharded one."""
        parameters, key = self._slot
        full = self.full
        return full if full is not None and parameters.get(key) is full else self.handle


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
    original: Tensor, rows: Tensor, policy: _C.Policy, placed: Placed, options: Options
) -> ShardedParameter:
    """The original gives up its memory, and from now on stands for the result."""
    shard = _dtensor.wrap(rows, original.shape, placed.mesh, placed.placements)
    handle = nn.Parameter(shard, original.requires_grad)
    if original.grad_dtype != original.dtype:
        handle.grad_dtype = original.grad_dtype
    # A subclass keeps its inner tensors among its attributes.
    own = vars(rows) if is_wrapper(rows) else ()
    handle.__dict__.update({k: v for k, v in users_attributes(original).items() if k not in own})
    kind = type(original)
    cls = kind if issubclass(kind, nn.Parameter) else nn.Parameter
    sharded = ShardedParameter(cast("DTensor", handle), policy, placed, options, cls)
    sharded.origin = _C.Origin(local_of(original))
    if policy.holds_values:
        sharded.core.watch_old_views(local_of(original))
    # Backward hooks were written for a full gradient, and see this rank's, as under DDP.
    move_hooks(original, backward_to=sharded.unsharded, post_accumulate_to=sharded.handle)
    sharded.core.options.steps_in_backward = steps_in_backward(sharded.handle)
    if original.requires_grad:
        original.register_hook(functools.partial(_refuse_gradient, handle))
    original.grad = None
    if isinstance(original, DTensor):
        set_members(original, rows, spec_of(handle))
    elif not is_wrapper(original):
        original.data = original.data.new_zeros(()).expand(original.shape)
    forward_to(original, handle, _shown_for)
    return sharded


@contextlib.contextmanager
def keeping_attributes(parameters: list[ShardedParameter]) -> Iterator[None]:
    """`Module.to` swaps a DTensor with a new one, which has no hooks and no attributes."""
    before = [(each.handle, each.handle.__dict__) for each in parameters]
    own_dtypes = [(h, h.grad_dtype) for h, _ in before if h.grad_dtype != h.dtype]
    try:
        yield
    finally:
        for handle, members in before:
            handle.__dict__ = members
            keep_hooks(handle)
        for handle, dtype in own_dtypes:
            if handle.grad is None:
                handle.grad_dtype = dtype
