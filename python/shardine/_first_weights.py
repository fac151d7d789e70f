"""Keeps a forward from computing with what was built on the meta device and never filled.

The engine checks the sharded parameters that are plain tensors. This checks all other tensors.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from shardine import _C
from shardine._compat.dispatch import DisableTorchFunctionSubclass, tree_leaves
from shardine._compat.dtensor import local_of
from shardine._compat.modules import non_persistent_keys, own_buffers, own_parameters
from shardine._nests import tensors_in
from shardine._parameters import ShardedParameter
from shardine._tensor.subclasses import plain_parts
from shardine._to_empty import MARKED

if TYPE_CHECKING:
    from shardine._unit import UnitState

_OF_EVERY_MODULE = vars(nn.Module()).keys()


def _own_modules(state: "UnitState") -> Iterator[tuple[str, nn.Module]]:
    """Each with the start of its tensors' names."""
    return ((path and f"{path}.", each) for path, each, owner in state.walk() if owner is state)


def is_unfilled(module: nn.Module, key: str, tensor: Tensor | None) -> bool:
    if tensor is None:
        return False
    if known := ShardedParameter.find(tensor):
        is_marked = bool(known.extension) and known.core.options.may_be_unfilled
        tensor = known.handle
    elif tensor.is_meta:
        return tensor.numel() > 0
    else:
        is_marked = key in vars(module).get(MARKED, ())
    return is_marked and any(map(_C.is_unfilled, plain_parts(local_of(tensor))))


def compute_missing_buffers(root: nn.Module) -> None:
    """Lets the models of transformers compute the unfilled buffers that no checkpoint holds."""
    buffers = [
        (module, key, tensor, is_unfilled(module, key, tensor))
        for module in root.modules()
        for key, tensor in own_buffers(module).items()
        if key in non_persistent_keys(module)
    ]
    if any(is_empty for *_, is_empty in buffers):
        from shardine._checkpoint import hugging_face  # that package imports this module

        hugging_face.compute_buffers(root, everything=True)
        for module, key, tensor, is_empty in buffers:
            if not is_empty:  # the program has filled it
                own_buffers(module)[key] = tensor


def check_filled(state: "UnitState") -> None:
    """Raises for the first unfilled tensor of this unit, or of one below it."""
    for prefix, module in _own_modules(state):
        for kind, members in (("weight", own_parameters(module)), ("buffer", own_buffers(module))):
            for key, tensor in members.items():
                if is_unfilled(module, key, tensor):
                    raise RuntimeError(
                        f"[shardine.forward] the {kind} {prefix + key!r} of unit {state.name!r} "
                        "was built on the meta device and never filled, or not all of it. "
                        "Initialize or load it after to_empty(), and before the first forward."
                    )
        vars(module).pop(MARKED, None)
        for key in vars(module).keys() - _OF_EVERY_MODULE:
            for tensor in tensors_in(vars(module)[key], in_objects=False):
                if type(tensor) is Tensor and tensor.is_meta:
                    _left_on_meta(tensor, f"{prefix + key!r} of unit {state.name!r}")
    for child in state.children:
        check_filled(child)


def _left_on_meta(tensor: Tensor, title: str) -> None:
    tensor.__class__ = _LeftOnMeta
    vars(tensor)["title"] = title


class _LeftOnMeta(Tensor):
    """A plain tensor of a module, which `to_empty` does not see.

    A forward may never read it, or replace it first. So only a use raises, where torch itself would
    skip some operations with a meta tensor in silence.
    """

    title: str

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        title = next(each.title for each in tensors if isinstance(each, _LeftOnMeta))
        error = RuntimeError(
            f"[shardine.forward] {func.__name__}() needs the tensor {title}, which was built on "
            "the meta device and never filled. Assign it its values, or make it a buffer."
        )
        with DisableTorchFunctionSubclass():
            if not all(each.is_meta for each in tensors):
                raise error
            try:
                result = func(*args, **kwargs or {})
            except RuntimeError as cause:  # such as a copy to another device
                raise error from cause
            for each in tree_leaves(result):
                if type(each) is Tensor and each.is_meta:
                    _left_on_meta(each, title)
        return result
