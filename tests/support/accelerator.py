"""The accelerator that tests run on: the simulated one, or with SHARDINE_TEST_DEVICE a real one."""

import contextlib
import ctypes
import os
import types

import pytest
import torch
import torch.distributed as dist

from programs import BUILD

DEVICE = os.environ.get("SHARDINE_TEST_DEVICE", "simulated")
IS_SIMULATED = DEVICE == "simulated"
only_simulated = pytest.mark.skipif(
    not IS_SIMULATED, reason="only the simulation counts and checks"
)

_COUNTS = [
    "host_syncs",
    "event_waits",
    "bytes_in_use",
    "peak_bytes",
    "bytes_to_device",
    "bytes_to_host",
    "kernels",
    "bytes_on_default_stream",
]
library = None


class _Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _COUNTS]


def install():
    """In a rank, once its process group is made."""
    global library
    if not IS_SIMULATED:
        devices = torch.accelerator.device_count()
        torch.accelerator.set_device_index(dist.get_rank() % devices)
        os.environ["SHARDINE_THROUGH_HOST"] = str(int(dist.get_world_size() > devices))
        return
    library = ctypes.CDLL(str(BUILD / "tests/cpp/libsimulated.so"))
    library.simulated_counts.restype = _Counts
    library.simulated_take_races.restype = library.simulated_waits.restype = ctypes.c_char_p
    library.simulated_install()
    module = types.ModuleType("torch.simulated")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda _: None,
        device=lambda _: contextlib.nullcontext(),
        manual_seed_all=lambda _: None,
        _is_in_bad_fork=lambda: False,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, module)
    # Ranks of the whole world then use the program's group, and others the plugin's backend.
    library.simulated_offer_backend(True)
    library.simulated_attach(dist.group.WORLD.group_name.encode())


def races():
    return library.simulated_take_races().decode() if library else ""


@contextlib.contextmanager
def counting():
    """Afterwards, what the counts have risen by; and the most memory that was in use."""
    rise = types.SimpleNamespace()
    before = library.simulated_counts()
    yield rise
    after = library.simulated_counts()
    vars(rise).update({name: getattr(after, name) - getattr(before, name) for name in _COUNTS})
    rise.peak_bytes = after.peak_bytes


def bytes_in_use():
    return library.simulated_counts().bytes_in_use
