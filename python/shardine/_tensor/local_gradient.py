"""The gradient that a rank shows while gradient sync is off."""

from typing import Any, NoReturn, SupportsIndex

from torch import Tensor


class LocalGradient(Tensor):
    """A full tensor that differs between ranks, as does whatever is computed from it.

    Written to a shard, it would give each rank's rows the values of another batch.
    """

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __format__(self, format_spec: str) -> str:
        return format(self.as_subclass(Tensor), format_spec)


def refuse_local_gradient(what: str) -> NoReturn:
    raise RuntimeError(
        f"[shardine.tensor] {what} got a sharded tensor and a gradient that is not reduced yet, "
        "which differs between the ranks. Run that backward with gradient sync on."
    )
