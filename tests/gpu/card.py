"""All that the jobs do differently on a GPU and, in a rehearsal, on the simulated accelerator."""

import contextlib
import os

import torch

import simulated

DEVICE = os.environ["SHARDINE_TEST_DEVICE"]
IS_REAL = DEVICE == "cuda"

if IS_REAL:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # the same bits on every stream
else:
    _library = simulated.install()
    simulated.register_backend(_library)
    _library.simulated_offer_backend(True)

module = torch.get_device_module(DEVICE)


def memory():
    """The bytes in use, and the most since the last call."""
    if not IS_REAL:
        counts = _library.simulated_counts()
        return counts.bytes_in_use, counts.peak_bytes
    used = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return used


def capacity():
    return torch.cuda.get_device_properties().total_memory if IS_REAL else 0


def delay_current_stream(cycles=5_000_000):
    """By default for a few milliseconds, in which the host queues much else."""
    if IS_REAL:
        torch.cuda._sleep(cycles)
    else:
        torch.ones(1, device=DEVICE)  # it is not done until the host waits for it


@contextlib.contextmanager
def forbidding_host_syncs():
    """torch's debug mode, which does not see a wait for an event."""
    if IS_REAL:
        torch.cuda.set_sync_debug_mode("error")
        yield
        torch.cuda.set_sync_debug_mode("default")
    else:
        before = _library.simulated_counts().host_syncs
        yield
        assert _library.simulated_counts().host_syncs == before, "the host waited for the device"


def forget_races():
    """For those of FSDP2, which leans on more than the simulation knows."""
    if not IS_REAL:
        _library.simulated_take_races()


def finish():
    """Raises what the device has found."""
    module.synchronize()
    if not IS_REAL:
        races = _library.simulated_take_races().decode()
        assert not races, races[:2000]
