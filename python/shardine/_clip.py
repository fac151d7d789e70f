"""Gradient clipping with torch's signatures, right on shards."""

import sys
from collections.abc import Iterable

from torch import Tensor

from shardine import _C
from shardine._former import all_current
from shardine._reductions import await_reductions
from shardine.optim._in_backward import refuse_clipping


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    await_reductions()
    listed = all_current([parameters] if isinstance(parameters, Tensor) else list(parameters))
    refuse_clipping(listed)
    return listed


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,  # noqa: ARG001
) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`.

    Returns the norm that they had, as a plain tensor on their device. Collective on shards.
    `foreach` is a hint with no effect.
    """
    listed = _listed(parameters)
    if not listed and (pipelining := sys.modules.get("shardine._pipelining")):
        listed = pipelining.stand_in_for_stage()
    return _C.clip_grad_norm(listed, float(max_norm), float(norm_type), bool(error_if_nonfinite))


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor],
    clip_value: float,
    foreach: bool | None = None,  # noqa: ARG001
) -> None:
    """Clamps each element of the gradients to `[-clip_value, clip_value]`."""
    _C.clip_grad_value(_listed(parameters), float(clip_value))
