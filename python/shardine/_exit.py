"""A forked process, such as one of `multiprocessing`, ends in `os._exit`, which runs no handler.
At any other exit, the C++ library does the same by itself."""

import functools
import os
from typing import NoReturn

from shardine import _C


@functools.cache
def finish_at_os_exit() -> None:
    """Makes it wait for an asynchronous save, and tell the others that this rank has finished."""
    original = os._exit

    @functools.wraps(original)
    def finish_and_exit(status: int) -> NoReturn:
        status = status or int(hasattr(_C, "PendingSave") and _C.PendingSave.has_last_failed())
        if status == 0:
            _C.leave_groups()
        original(status)

    os._exit = finish_and_exit
