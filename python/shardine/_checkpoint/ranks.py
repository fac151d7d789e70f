"""The ranks that take part in a save or a load, and how they agree."""

import contextlib
import os
from collections.abc import Iterator

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardine import _C, _groups


def group_for(mesh: DeviceMesh | None, alone: bool) -> _C.Group:
    if alone or not (mesh is not None or dist.is_initialized() or _C.job_from_environment()):
        return _C.Group()
    return _groups.world() if mesh is None else _groups.group_of(mesh)


def text_of_first(group: _C.Group, text: str) -> str:
    """Collective: the text that the group's first rank passed."""
    own = os.fsencode(text) if group.rank == 0 else None
    return os.fsdecode(group.agree("checkpoint", "the choice of a folder", own)[0] or b"")


@contextlib.contextmanager
def failing_together(group: _C.Group, failed: str, operation: str = "save") -> Iterator[None]:
    """Collective on exit: waits for all ranks, and an exception on one raises on all.

    The other ranks' error says "rank 1 `failed`", and the cause.
    """
    site = operation, f"the end of a step of a {operation}"
    try:
        yield
    except Exception as error:
        with contextlib.suppress(RuntimeError):  # the others may be gone, or in another call
            group.agree(*site, f"{type(error).__name__}: {error}".encode(errors="replace"))
        raise
    for rank, cause in enumerate(group.agree(*site, None)):
        if cause is not None:
            raise _C.PeerError(f"[shardine.{operation}] rank {rank} {failed}: {cause.decode()}")
