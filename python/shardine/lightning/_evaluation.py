"""Loops in which the ranks have unequal or unknown numbers of batches.

A sharded forward needs every rank, so each rank gets full weights for such a loop. It has them from
after the hooks that start the epoch until before those that end it, since callbacks swap weights in
and out there.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import sized_len
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardine import _dtensor, _integration
from shardine._compat.dtensor import local_of
from shardine._unit import UnitState, state_of


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


class UnevenLoops:
    def __init__(self, roots: Callable[[], list[nn.Module]]) -> None:
        self._roots = roots
        self._held = contextlib.ExitStack()
        #: By name: a sharded parameter, its full tensor, and what its shard held at the all-gather.
        self._copies: list[tuple[str, Any, Tensor, Tensor]] = []
        self._has_compared = False

    def watch(self, loop: Any) -> None:
        """Lightning calls no hook of a strategy at these points, so the loop's methods get one."""

        def around(name: str, context: Callable[[Any], Any]) -> None:
            method = functools.partial(getattr(type(loop), name), loop)
            setattr(loop, name, context(loop)(method))

        around("run", self._running)
        around("on_run_start", self._gathering_after)
        around("on_run_end", self._releasing_before)

    @contextlib.contextmanager
    def _running(self, loop: Any) -> Iterator[None]:
        self._has_compared = False
        try:
            yield
            if not self._has_compared:  # this rank has no batch, and has skipped the loop
                self._gather_if_uneven(loop)
        finally:
            self._copies = []
            self._held.close()

    @contextlib.contextmanager
    def _gathering_after(self, loop: Any) -> Iterator[None]:
        yield
        self._gather_if_uneven(loop)

    @contextlib.contextmanager
    def _releasing_before(self, _loop: Any) -> Iterator[None]:
        self.check_shards()
        with torch.inference_mode(False), torch.no_grad():
            for _, parameter, full, before in self._copies:  # keeps what the loop has written
                rows = _dtensor.own_rows(full, parameter).to(before.device)
                if not _is_equal(rows, before.to(rows.dtype)):
                    local_of(parameter).copy_(rows)
        self._copies = []
        self._held.close()
        yield

    def _gather_if_uneven(self, loop: Any) -> None:
        self._has_compared = True
        # A limit, such as the sanity check's, hides that a loader may end sooner.
        loaders = loop._combined_loader.flattened if loop._combined_loader is not None else []
        counts = list(loop.max_batches) if None not in map(sized_len, loaders) else None
        theirs: list[Any] = [None] * dist.get_world_size()
        with torch.inference_mode(False), torch.no_grad():
            dist.all_gather_object(theirs, counts)
            if counts is not None and theirs.count(counts) == len(theirs):
                return
            roots = self._roots()
            # An empty forward, at which the ranks take rank 0's buffers as at any other.
            cast("UnitState", state_of(roots[0])).run(lambda: None, (), {})
            for root in roots:
                sharded: dict[str, Any] = dict(root.named_parameters())
                self._held.enter_context(_integration.gathered(root))
                self._copies += [
                    (name, parameter, full, local_of(parameter).clone())
                    for name, full in root.named_parameters()
                    if full is not (parameter := sharded[name]) and isinstance(parameter, DTensor)
                ]

    def check_shards(self) -> None:
        """The ranks cannot all-gather again, so a step would use the weights from before."""
        for name, parameter, _, before in self._copies:
            if not _is_equal(local_of(parameter), before):
                raise RuntimeError(
                    f"[shardine.lightning] the shard of {name!r} was changed between two batches, "
                    "while ranks with unequal or unknown numbers of batches use full copies. "
                    "Change it when the epoch starts or ends, or take it from the module anew."
                )

    def refuse_saving(self) -> None:
        if self._copies:
            raise RuntimeError(
                "[shardine.lightning] a save needs every rank, and in this loop they have unequal "
                "or unknown numbers of batches. Save when the epoch ends."
            )
