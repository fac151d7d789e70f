"""`ShardedTensor`, and the view of one that no rank holds."""

import copy
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, SupportsIndex, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardine._C import await_uploads
from shardine._compat.dispatch import DisableTorchFunctionSubclass
from shardine._compat.dtensor import (
    DISPATCHES_TO_SUBCLASSES,
    DTensorSpec,
    dispatch_copies_to,
    local_tensor,
    spec_of,
)
from shardine._compat.dynamo import is_compiling, skip_frame_and_callees
from shardine._compat.optim import allow_foreach
from shardine._compat.tensors import PARAMETER_FLAG
from shardine._former import FormerParameter
from shardine._groups import arrangement_of, suits_dtensor
from shardine._reductions import await_reductions, units_by_group
from shardine._tensor.arguments import Args, Function, Kwargs, Rule, mapped, unchanged
from shardine._tensor.idle import IdleParameter
from shardine._tensor.local_gradient import LocalGradient, refuse_local_gradient
from shardine._tensor.subclasses import has_inner_tensors, own_copy


class _Rules(dict[Function, Rule]):
    def __missing__(self, func: Function) -> Rule:
        from shardine._tensor.rules import rule_for, traced_rule_for  # they need the classes below

        rule = self[func] = (rule_for if self is _rules else traced_rule_for)(func)
        return rule


_rules, _traced_rules = _Rules(), _Rules()
_GRAD: Any = Tensor.grad


def is_by_rows(spec: DTensorSpec) -> bool:
    """Whether it is replicated, or sharded by rows alone. The rules do most on those locally."""
    *outer, inner = spec.placements
    return all(each.is_replicate() for each in outer) and (
        inner.is_replicate() or (type(inner) is Shard and inner.dim == 0)
    )


def is_by_boxes(spec: DTensorSpec) -> bool:
    """Whether each rank holds one box of it. Other DTensors are torch's to serve."""
    return is_by_rows(spec) or arrangement_of(spec.mesh, spec.placements) is not None


def has_shard_placement(spec: DTensorSpec) -> bool:
    placements = spec.placements
    return not (placements[-1].is_replicate() and all(each.is_replicate() for each in placements))


def shard_count(spec: DTensorSpec) -> int:
    """Over how many ranks it is sharded."""
    count = 1
    for index, placement in enumerate(spec.placements):
        if not placement.is_replicate():
            count *= spec.mesh.size(index)
    return count


def break_graph(func: Function, *_: object) -> NoReturn:
    """torch.compile then runs the function outside its graph, if it may."""
    raise NotImplementedError(
        f"[shardine.tensor] {func.__name__}() of a sharded tensor cannot be part of a compiled "
        "graph. Allow a graph break, or call it outside the compiled function."
    )


class ShardedTensor(DTensor):
    """See Note [Sharded tensors].

    It must not define `__slots__`: a DTensor becomes one by a change of class, and torch's staging
    of checkpoints copies the slots that this attribute names.
    """

    _has_own_gradient = True  # so Shardine's optimizers may drop it without calling Python

    @classmethod
    def __torch_function__(
        cls, func: Function, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if len(types) > 1:
            if any(issubclass(each, FormerParameter | IdleParameter) for each in types):
                return NotImplemented
            if LocalGradient in types:
                refuse_local_gradient(f"{func.__name__}()")
        with DisableTorchFunctionSubclass():
            if is_compiling():
                result = _traced_rules[func](func, args, kwargs or {})
                return result if DISPATCHES_TO_SUBCLASSES else mapped(DTensor, _reduced, result)
            if (rule := _rules[func]) is not unchanged:
                await_uploads()
            return rule(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, _: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """What comes from C++ is DTensor's to compute: autograd, `torch.tensor`, compiled code."""
        if func is torch.ops.aten.detach.default:  # as often as `.data` is read
            rows, spec = local_tensor(args[0]).detach(), spec_of(args[0])
            return DTensor.__new__(ShardedTensor, rows, spec, requires_grad=False)
        with DisableTorchFunctionSubclass():
            args, kwargs = mapped(ShardedTensor, _as_dtensor, (args, kwargs or {}))
            return mapped(DTensor, _reduced, func(*args, **kwargs))

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> Any:
        return as_ours(DTensor.__tensor_unflatten__(*args))

    # torch's optimizers read these two several times for each parameter in each step.
    is_sparse = False

    @property
    def grad(self) -> Any:
        if not is_compiling() and units_by_group:
            await_reductions()
        with DisableTorchFunctionSubclass():
            gradient = _GRAD.__get__(self)
        if type(gradient) is Tensor:  # the engine shows it while gradient sync is off
            gradient.__class__ = LocalGradient
        # Autograd makes plain DTensors, and the rule gives them this class.
        return _GRAD.__get__(self) if type(gradient) is DTensor else gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _GRAD.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__set__(self, None)

    def to_local(self, *args: Any, **kwargs: Any) -> Tensor:
        if not is_compiling():
            await_uploads()
        return super().to_local(*args, **kwargs)

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        """Collective. As for any weight, its gradient is averaged over the ranks."""
        if grad_placements is not None or not (self.requires_grad and torch.is_grad_enabled()):
            return super().full_tensor(grad_placements=grad_placements)
        return cast("Tensor", _gathered_with_gradient(self))

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        if suits_dtensor(self.device_mesh):
            return super().redistribute(*args, **kwargs)
        if is_compiling():
            break_graph(DTensor.redistribute)
        from shardine._tensor.layout import gathered, replicated  # it needs this class

        return DTensor.redistribute(replicated(gathered(self), spec_of(self)), *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError(
                "[shardine.tensor] only a leaf of the autograd graph can be deep-copied. Call "
                "detach() first."
            )
        if type(self) is ShardedTensor and has_inner_tensors(local := local_tensor(self)):
            clone: Tensor = DTensor.__new__(
                ShardedTensor, own_copy(local), spec_of(self), requires_grad=False
            )
        else:
            clone = self.detach().clone()
        memo[id(self)] = clone.requires_grad_(self.requires_grad)
        if self.grad_dtype != self.dtype:
            clone.grad_dtype = self.grad_dtype
        if not isinstance(self, ShardedView):
            clone.__dict__.update(copy.deepcopy(self.__dict__, memo))
        if not isinstance(self, nn.Parameter):
            clone.grad = copy.deepcopy(self.grad, memo)
        return clone

    def __copy__(self) -> Tensor:
        alias = self.detach().requires_grad_(self.requires_grad)
        alias.__dict__.update(self.__dict__)
        return alias

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if isinstance(self, ShardedView) or shard_count(spec_of(self)) > 1:
            raise TypeError(
                f"[shardine.tensor] this rank holds only a part of this tensor of shape "
                f"{list(self.shape)}, so it cannot be pickled, as torch.save does. Call "
                "shardine.save or shardine.export on every rank, or take full_tensor() on every "
                "rank first."
            )
        plain = local_tensor(self).detach()
        if plain.is_cpu and not plain.untyped_storage().resizable():
            plain = plain.clone()  # out of the engine's memory, which cannot be handed on
        if isinstance(self, nn.Parameter):
            plain = nn.Parameter(plain, self.requires_grad)
        plain.__dict__.update(users_attributes(self))
        return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __format__(self, format_spec: str) -> str:
        if self.dim() == 0 and not self.is_meta:
            return format(self.item(), format_spec)
        return object.__format__(self, format_spec)


class _Absent:
    def __get__(self, *_: object) -> NoReturn:
        raise AttributeError


class ShardedView(ShardedTensor):
    """A view such as `weight[0]` or `weight.T`, whose rows are not the shard's.

    It holds no values: a read all-gathers the base, and a write goes into the base's shard.
    """

    sharded_base: ShardedTensor
    #: On the meta device: where the view is in the full tensor of the base.
    geometry: Tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, _: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with DisableTorchFunctionSubclass(), torch.no_grad():
            return _rules[func](func, args, kwargs or {})

    # torch.compile then takes it for an object, and leaves each use of it outside the graph.
    __tensor_flatten__ = _Absent()  # type: ignore[assignment]

    @property
    def _local_tensor(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            f"[shardine.tensor] this view of shape {list(self.shape)} crosses the shards of its "
            "tensor, so it has no local part. Call clone() on every rank for its values, or call "
            "to_local() before taking the view."
        )

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        return cast("DTensor", self.clone()).full_tensor(grad_placements=grad_placements)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return cast("DTensor", self.clone()).redistribute(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        # Debuggers and tracebacks call this on one rank, so it must not communicate.
        return f"ShardedView(shape={list(self.shape)}, of shape={list(self.sharded_base.shape)})"

    def __str__(self) -> str:
        return str(self.full_tensor())


def as_ours(value: Any) -> Any:
    """Changes the class of a DTensor that torch has made from ours."""
    if type(value) is DTensor and is_by_boxes(spec_of(value)):
        value.__class__ = ShardedTensor
    return value


@torch.compiler.disable
def _gathered_with_gradient(tensor: ShardedTensor) -> Tensor:
    from shardine._tensor.layout import gathered  # it needs this class

    with DisableTorchFunctionSubclass():
        return gathered(tensor)


def _as_dtensor(tensor: DTensor) -> DTensor:
    rows = local_tensor(tensor)
    rows = rows.detach() if rows.requires_grad else rows
    return DTensor.__new__(DTensor, rows, spec_of(tensor), requires_grad=False)


def _reduced(tensor: DTensor) -> DTensor:
    """A partial sum would be read as if it were the total."""
    if any(each.is_partial() for each in tensor.placements):
        placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
        tensor = tensor.redistribute(placements=placements)
    return cast("DTensor", as_ours(tensor))


def _reduce_for_process(tensor: ShardedTensor) -> Any:
    return (_as_dtensor(tensor) if shard_count(spec_of(tensor)) > 1 else tensor).__reduce_ex__(4)


def users_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in tensor.__dict__.items() if name != PARAMETER_FLAG}


# After a graph break, torch.compile would go on to compile the rules.
for _method in (
    ShardedTensor.__torch_function__,
    ShardedTensor.__torch_dispatch__,
    ShardedTensor.redistribute,
    is_compiling,
):
    skip_frame_and_callees(_method)

# torch.distributed.checkpoint may hand this rank's shards to a process that writes them.
ForkingPickler.register(ShardedTensor, _reduce_for_process)

allow_foreach(ShardedTensor)
dispatch_copies_to(ShardedTensor)
