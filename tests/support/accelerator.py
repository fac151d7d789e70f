"""The accelerator that tests run on: the simulated one, or with SHARDINE_TEST_DEVICE a real one."""

import contextlib
import os
import types

import pytest
import torch
import torch.distributed as dist

import simulated

DEVICE = os.environ.get("SHARDINE_TEST_DEVICE", "simulated")
IS_SIMULATED = DEVICE == "simulated"
only_simulated = pytest.mark.skipif(
    not IS_SIMULATED, reason="only the simulation counts and checks"
)
library = None


def install():
    """In a rank, once its process group is made."""
    global library
    if not IS_SIMULATED:
        devices = torch.accelerator.device_count()
        torch.accelerator.set_device_index(dist.get_rank() % devices)
        os.environ["SHARDINE_THROUGH_HOST"] = str(int(dist.get_world_size() > devices))
        return
    library = simulated.install()
    # Never the first where there is a choice, so that nothing is right by default.
    library.simulated_set_device((dist.get_rank() + 1) % simulated.DEVICES)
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
    vars(rise).update(
        {name: getattr(after, name) - getattr(before, name) for name in simulated.COUNTS}
    )
    rise.peak_bytes = after.peak_bytes


def bytes_in_use():
    return library.simulated_counts().bytes_in_use
