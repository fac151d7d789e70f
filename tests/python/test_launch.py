"""`shardine::launch`, and jobs that go wrong, through tests/support/faults.cpp."""

import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest

from programs import BUILD, TORCHRUN, finish, run, start

FAULTS = BUILD / "tests/cpp/faults"
both_transports = pytest.mark.parametrize("sharing", ["1", "0"], ids=["shared", "gloo"])
ROUTES = {
    "shared": {"SHARDINE_SHARED_MEMORY": "1"},
    "ordered": {"SHARDINE_SHARED_MEMORY": "0"},
    "native": {"SHARDINE_SHARED_MEMORY": "0", "SHARDINE_COLLECTIVES": "native"},
}
on_every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def processes_in(output):
    return [int(pid) for pid in re.findall(r"as (\d+)", output)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def assert_trained(result, size, transport="shared memory"):
    status, out, err = result
    assert status == 0, err
    assert sorted(re.findall(r"rank (\d) of (\d) trains over (.*) as", out)) == [
        (str(rank), str(size), transport) for rank in range(size)
    ]


def named_shared_memory():
    """Shardine's alone: other tests keep semaphores and folders there at the same time."""
    return {path for path in Path("/dev/shm").glob("*shardine*") if path.is_file()}


def test_starts_its_own_ranks_and_leaves_no_file(tmp_path):
    before = named_shared_memory()
    assert_trained(run(FAULTS, 3, "none", cwd=tmp_path, TMPDIR=str(tmp_path)), 3)
    assert not list(tmp_path.iterdir())
    assert named_shared_memory() <= before


def test_a_cast_that_skips_the_unit_gets_a_backtrace_and_the_remedy():
    status, _, err = run(FAULTS, 2, "wrong_cast")
    assert status == 128 + signal.SIGSEGV
    assert re.search(r"rank 1 has a segmentation fault.*as<shardine::Unit<Block>>", err)
    assert re.search(r"faults\(.*\)\[0x", err)


@on_every_route
def test_shows_an_exception_once_and_ends_all_ranks(route):
    status, out, err = run(FAULTS, 3, "throw", **route)
    assert status == 1
    assert err.count("the planted fault") == 1
    assert err.startswith("rank 2: the planted fault")
    assert not any(map(is_running, processes_in(out)))


@on_every_route
@pytest.mark.parametrize("fault", ["die", "die_with_child", "die_in_backward"])
def test_names_a_rank_that_dies_and_a_unit(route, fault):
    status, out, err = run(FAULTS, 3, fault, **route)
    assert status == 128 + signal.SIGKILL
    assert len(re.findall(r"rank 2 ended .*while rank [01] waited .*unit '[abc]'", err)) == 1, err
    assert "rank 2 was ended by signal 9" in err
    assert not any(map(is_running, processes_in(out)))


@on_every_route
def test_names_a_rank_that_misses_the_deadline(route):
    status, out, err = run(FAULTS, 3, "stop", **route, SHARDINE_TIMEOUT="5")
    assert status == 1
    assert re.search(r"rank 2 missed the deadline .*unit '[bc]'", err), err
    assert not any(map(is_running, processes_in(out)))


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGKILL, os.kill)],
    ids=["ctrl-c", "terminate", "kill"],
)
def test_a_signal_ends_all_ranks(number, send):
    # A shell starts a background job with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    job = start(FAULTS, 2, "forever")
    signal.signal(signal.SIGINT, previous)
    ranks = processes_in(job.stdout.readline() + job.stdout.readline())
    assert len(ranks) == 2
    send(job.pid, number)
    status, _, err = finish(job)
    assert status == (-number if number == signal.SIGKILL else 128 + number)
    assert err.count("[shardine.") == (0 if number == signal.SIGKILL else 1), err
    for _ in range(600):
        if not any(map(is_running, ranks)):
            return
        time.sleep(0.1)
    pytest.fail("a rank outlived the job")


@both_transports
def test_joins_torchrun(sharing):
    result = run(
        *TORCHRUN,
        "--nproc-per-node=3",
        "--no-python",
        FAULTS,
        2,
        "none",
        SHARDINE_SHARED_MEMORY=sharing,
    )
    assert_trained(result, 3, "shared memory" if sharing == "1" else "gloo")


def test_connects_again_when_torchrun_restarts_the_job():
    status, out, err = run(
        *TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", "--no-python", FAULTS, 2, "throw"
    )
    assert status != 0
    assert len(processes_in(out)) == 4
    assert err.count("rank 1: the planted fault") == 2


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="Open MPI is not installed")
def test_joins_open_mpi():
    assert_trained(
        run("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3, FAULTS, 2, "none"), 3
    )


def start_slurm_step(fault, **variables):
    step = {
        "SLURM_STEP_NUM_TASKS": "3",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": free_port(),
    }
    return [
        start(FAULTS, 1, fault, SLURM_PROCID=str(rank), **step, **variables) for rank in range(3)
    ]


def test_joins_a_slurm_step_but_not_a_batch_script():
    results = [finish(rank) for rank in start_slurm_step("none")]
    assert_trained(
        [
            max(status for status, _, _ in results),
            *("".join(texts) for texts in list(zip(*results, strict=True))[1:]),
        ],
        3,
    )
    assert_trained(run(FAULTS, 2, "none", SLURM_PROCID="0", SLURM_NTASKS="4"), 2)


@on_every_route
def test_every_survivor_ends_by_itself_when_a_rank_dies(route):
    results = [finish(rank) for rank in start_slurm_step("die", **route)]
    assert [status for status, _, _ in results] == [1, 1, -signal.SIGKILL]
    assert set(re.findall(r"\] rank (\d) ended", results[0][2] + results[1][2])) == {"2"}


@pytest.mark.parametrize(
    ("ranks", "variables", "message"),
    [
        (0, {}, "ranks must be from 1 to 1024, got 0"),
        (2, {"SHARDINE_TIMEOUT": "soon"}, "SHARDINE_TIMEOUT must be a positive number of seconds"),
        (2, {"SHARDINE_SHARED_MEMORY": "no"}, "SHARDINE_SHARED_MEMORY must be 0 or 1"),
        (2, {"RANK": "2", "WORLD_SIZE": "2"}, "RANK must be a number from 0 to 1, got '2'"),
        (2, {"RANK": "0", "WORLD_SIZE": "2"}, "Set MASTER_ADDR"),
    ],
)
def test_refuses_bad_settings(ranks, variables, message):
    status, _, err = run(FAULTS, ranks, "none", **variables)
    assert status == 1
    assert err.count(message) == 1, err
