"""Makes the simulated accelerator a device of this process, with a module like `torch.cuda`."""

import contextlib
import ctypes
import itertools
import types

import torch
import torch.distributed as dist

from programs import BUILD

NAME = "simulated"
DEVICES = 8
COUNTS = [
    "host_syncs",
    "event_waits",
    "bytes_in_use",
    "peak_bytes",
    "bytes_to_device",
    "bytes_to_host",
    "kernels",
    "bytes_on_default_stream",
    "bytes_checked_on_default_stream",
    "bytes_checked_elsewhere",
]


class _Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in COUNTS]


def _module_for(library):
    def index_of(device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return library.simulated_device() if index is None or index < 0 else index

    @contextlib.contextmanager
    def on_device(device):
        before = library.simulated_device()
        library.simulated_set_device(index_of(device))
        try:
            yield
        finally:
            library.simulated_set_device(before)

    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: DEVICES,
        current_device=library.simulated_device,
        set_device=lambda device: library.simulated_set_device(index_of(device)),
        device=on_device,
        Stream=lambda priority=0: torch.Stream(NAME, priority=priority),
        Event=lambda: torch.Event(NAME),
        current_stream=lambda device=None: torch.accelerator.current_stream(index_of(device)),
        stream=lambda stream: stream or contextlib.nullcontext(),
        synchronize=lambda *_: library.simulated_synchronize(),
        manual_seed_all=lambda _: None,
        _is_in_bad_fork=lambda: False,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    return module


def install():
    """Before the first backward. Returns the library of accelerator/accelerator.h."""
    library = ctypes.CDLL(str(BUILD / "tests/support/accelerator/libsimulated.so"))
    library.simulated_counts.restype = _Counts
    library.simulated_take_races.restype = library.simulated_waits.restype = ctypes.c_char_p
    library.simulated_install()
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _module_for(library))
    return library


_names = (f"carrier {number}" for number in itertools.count())


def new_backend(library, store, rank, size, timeout):
    """What a `ProcessGroupNCCL` is to CUDA."""
    name, group = next(_names), dist.ProcessGroup(store, rank, size)
    gloo = dist.ProcessGroupGloo(dist.PrefixStore(NAME, store), rank, size, timeout)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, gloo)
    torch._C._distributed_c10d._register_process_group(name, group)
    library.simulated_attach(name.encode())
    return group._get_backend(torch.device(NAME))


def register_backend(library):
    """From now on it is torch's backend for the device, under the device's name."""
    dist.Backend.register_backend(
        NAME, lambda *arguments: new_backend(library, *arguments), devices=[NAME]
    )
    dist.Backend.default_device_backend_map[NAME] = NAME
