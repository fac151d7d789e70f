"""`ShardedTensor`, and the view of one that no rank holds."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex, cast

import torch
import torch.optim.optimizer as torch_optimizer
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils import _foreach_utils

from shardine._former import FormerParameter

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
#: Computes a torch function. It runs with `__torch_function__` off, so what it calls is DTensor's.
Rule = Callable[[Function, Args, Kwargs], Any]


class ShardedUseError(RuntimeError):
    """A sharded weight was used where a forward would use the full tensor."""


class _Rules(dict[Function, Rule]):
    def __missing__(self, func: Function) -> Rule:
        from shardine._tensor.rules import rule_for  # the rules need the classes below

        rule = self[func] = rule_for(func)
        return rule


_rules = _Rules()
_GRAD: Any = Tensor.grad


def shard_count(spec: DTensorSpec) -> int:
    """Over how many ranks its rows are sharded."""
    return 1 if spec.placements[-1].is_replicate() else spec.mesh.size(spec.mesh.ndim - 1)


class ShardedTensor(DTensor):
    """See Note [Sharded tensors]."""

    __slots__ = ()  # so that a DTensor can become one by a change of class

    _has_own_gradient = True  # so Shardine's optimizers may drop it without calling Python

    @classmethod
    def __torch_function__(
        cls, func: Function, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if len(types) > 1 and any(issubclass(each, FormerParameter) for each in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            return _rules[func](func, args, kwargs or {})

    # torch's optimizers read these two several times for each parameter in each step.
    is_sparse = False

    @property
    def grad(self) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            gradient = _GRAD.__get__(self)
        # Autograd makes plain DTensors, and the rule gives them this class.
        return _GRAD.__get__(self) if type(gradient) is DTensor else gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _GRAD.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__set__(self, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError(
                "[shardine.tensor] only a leaf of the autograd graph can be deep-copied. Call "
                "detach() first."
            )
        clone = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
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
        if isinstance(self, ShardedView) or shard_count(self._spec) > 1:
            raise TypeError(
                f"[shardine.tensor] this rank holds only a part of this tensor of shape "
                f"{list(self.shape)}, so it cannot be pickled, as torch.save does. Call "
                "shardine.save or shardine.export on every rank, or take full_tensor() on every "
                "rank first."
            )
        plain = self._local_tensor.detach()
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


class ShardedView(ShardedTensor):
    """A view such as `weight[0]` or `weight.T`, whose rows are not the shard's.

    It holds no values: a read all-gathers the base, and a write goes into the base's shard.
    """

    __slots__ = ()

    sharded_base: ShardedTensor
    #: On the meta device: where the view is in the full tensor of the base.
    geometry: Tensor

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


def users_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in tensor.__dict__.items() if name != "_is_param"}


skip_code(ShardedTensor.__torch_function__.__code__)

# torch batches an optimizer's step, and the norms for clipping, only for the types in these lists.
torch_optimizer._foreach_supported_types.append(ShardedTensor)
_foreach_utils._foreach_supported_types.append(ShardedTensor)
