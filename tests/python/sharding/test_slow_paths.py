"""Where the system withholds something, training goes on and says so, or all ranks raise."""

import contextlib
import ctypes
import errno
import os
import platform
import resource
import signal
import struct
from pathlib import Path

import pytest
import torch.distributed as dist

import shardine
from ranks import on_ranks
from reference import assert_reference, blocks, plain_loop
from shardine import _doctor
from waiting import capture_errors, errors_of, step, trained_model

on_one_host = on_ranks(3, transports=["shared"])
libc = ctypes.CDLL(None, use_errno=True)
MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}.get(platform.machine())
PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 4, 22, 38
MCL_FUTURE = 2


def prctl(*arguments):
    assert libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])) == 0, ctypes.get_errno()


def set_limit(kind, value):
    resource.setrlimit(kind, (value, value))


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # as in a C++ program
    set_limit(resource.RLIMIT_FSIZE, 100_000)


def bar_memfd_create():
    """With a seccomp filter, as a container's profile would."""
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, MEMFD_CREATE),
        (answer, 0, 0, 0x50000 | errno.ENOSYS),
        (answer, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    prctl(PR_SET_SECCOMP, 2, ctypes.addressof(program))


def one_step(trainee):
    plain_loop(trainee, steps=1)


def warnings_of_all_ranks():
    dist.barrier()
    return [line for rank in range(dist.get_world_size()) for line in errors_of(rank)]


@on_one_host
@pytest.mark.parametrize("lack", ["ulimit -f", "Function not implemented"])
@pytest.mark.parametrize("is_connected", [False, True], ids=["group", "weights"])
def test_ranks_without_shared_memory_train_and_say_so_once(lack, is_connected):
    capture_errors(dist.get_rank())
    if is_connected:
        trained_model()
    limit_file_size() if lack == "ulimit -f" else bar_memfd_create()
    for _ in range(2):
        model = assert_reference(lambda: blocks(3000), one_step, 1e-4, shardine.shard).model
    assert ("(shared memory)" if is_connected else "(gloo)") in shardine.describe(model)
    (line,) = warnings_of_all_ranks()
    assert "rank 0 has no shared memory" in line
    assert lack in line


@contextlib.contextmanager
def spare_descriptors(count):
    set_limit(resource.RLIMIT_NOFILE, 200)
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)


@on_ranks(3, transports=["shared", "gloo"])
@pytest.mark.parametrize("short", [0, 2])
@pytest.mark.parametrize("spare", [2, 4, 6, 9, 12])
def test_with_too_few_descriptors_all_ranks_train_or_all_raise(short, spare):
    model = blocks()
    with spare_descriptors(spare) if dist.get_rank() == short else contextlib.nullcontext():
        try:
            step(shardine.shard(model))
            outcome = "trains"
        except RuntimeError as error:
            outcome = str(error)
    outcomes = [None] * 3
    dist.all_gather_object(outcomes, outcome)
    if set(outcomes) != {"trains"}:
        assert "open" in outcomes[short], outcomes
        # A rank whose connection was never accepted cannot be told the cause.
        assert all("open" in each or f"rank {short} ended" in each for each in outcomes), outcomes


@on_one_host
def test_a_rank_that_cannot_take_the_weights_memory_makes_all_do_without():
    capture_errors(dist.get_rank())
    assert_reference(blocks, wrap=shardine.shard)
    with spare_descriptors(0) if dist.get_rank() == 1 else contextlib.nullcontext():
        assert_reference(blocks, wrap=shardine.shard)
    (line,) = warnings_of_all_ranks()
    assert "rank 1 has no shared memory" in line
    assert "ulimit -n" in line


def can_lock_memory():
    """It takes CAP_IPC_LOCK, or no limit."""
    status = Path("/proc/self/status").read_text()
    capabilities = int(status.partition("CapEff:")[2].split()[0], 16)
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return capabilities >> 14 & 1 or limit == resource.RLIM_INFINITY


@pytest.mark.skipif(not can_lock_memory(), reason="this user may not lock all memory")
@on_ranks(2, transports=["shared"])
def test_ranks_that_lock_their_memory_still_share_weights():
    capture_errors(dist.get_rank())
    assert libc.mlockall(MCL_FUTURE) == 0
    assert_reference(blocks, wrap=shardine.shard)
    assert not warnings_of_all_ranks()


@contextlib.contextmanager
def hidden_page_map():
    """Linux gives it to root when a process changes its user."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    prctl(PR_SET_DUMPABLE, 0)
    try:
        yield
    finally:
        os.seteuid(user)


@on_ranks(2, transports=["shared"])
def test_the_summary_and_the_doctor_show_a_page_map_that_cannot_be_read():
    model = trained_model()
    assert not shardine.summary().lacks_page_map
    assert "pagemap" not in str(shardine.summary())
    assert _doctor.examine()["transports"]["pagemap"] == "readable"
    before = shardine.summary()
    with hidden_page_map():
        step(model)
        assert _doctor.examine()["transports"]["pagemap"].startswith("not readable")
    assert (shardine.summary() - before).lacks_page_map
    assert "pagemap cannot be read" in str(shardine.summary())
