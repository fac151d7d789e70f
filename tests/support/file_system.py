"""Makes a rank's file operations fail, or act as other file systems do. See file_faults.h."""

import contextlib
import ctypes
import errno
import os
import signal
import traceback

from programs import BUILD

#: `ranks` preloads it into every rank.
LIBRARY = BUILD / "tests/cpp/libfile_faults.so"

_DEFAULTS = {
    "failing": -1,
    "is_for_good": 0,
    "kills": 0,
    "renames_no_folder": 0,
    "has_no_links": 0,
    "is_bucket": 0,
    "caches_misses": 0,
    "host": 0,
    "error": errno.ENOSPC,
}

KINDS = {
    "local": {},
    "overlay": {"renames_no_folder": True},
    "no-links": {"has_no_links": True},
    "bucket": {"is_bucket": True},
}


def _set(mark, faults):
    assert faults.keys() <= _DEFAULTS.keys(), faults
    numbers = (ctypes.c_int * len(_DEFAULTS))(*(_DEFAULTS | faults).values())
    ctypes.CDLL(None).set_file_faults(os.fsencode(mark), numbers)


@contextlib.contextmanager
def faulty(folder, **faults):
    """For paths below that folder, which must be given to Shardine as absolute ones."""
    _set(folder, faults)
    try:
        yield
    finally:
        _set("", {})


def operations():
    """A letter for each, since `faulty` began."""
    log = ctypes.CDLL(None).file_faults_log
    log.restype = ctypes.c_char_p
    return log().decode()


def in_child(action):
    """Starts it in a forked process, and returns what waits for that and gives its status."""
    child = os.fork()
    if child == 0:
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill_at_each_operation(folder, action, **faults):
    """Runs it in a child again and again, killed one operation later each time, until it ends.

    It yields after each, whether the child was killed.
    """
    for failing in range(10_000):

        def run(failing=failing):
            with faulty(folder, failing=failing, kills=True, **faults):
                action()

        status = in_child(run)()
        assert status in (0, -signal.SIGKILL)
        assert status or failing > 0
        yield status != 0
        if status == 0:
            return
    raise AssertionError("it never ends")
