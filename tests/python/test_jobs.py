"""C++ and Python find the same job in each launcher's variables."""

import contextlib
import os
import re
import socket
import sys
import time
from pathlib import Path

import pytest

from programs import BUILD, ROOT, finish, run, start

FAULTS = BUILD / "tests/cpp/faults"
PROGRAMS = {
    "c++": [FAULTS, 1, "forever"],
    "python": [sys.executable, ROOT / "tests/support/launched.py", "waits"],
}
# A job's name picks its port, and tests run side by side.
NAME = str(os.getpid())
LAUNCHERS = {
    "srun": lambda rank: {
        "SLURM_PROCID": rank,
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "node07",
        "SLURM_JOB_ID": NAME,
    },
    "open mpi": lambda rank: {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": "2",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
        "PMIX_NAMESPACE": NAME,
    },
    "mpich": lambda rank: {"PMI_RANK": rank, "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"},
    "cray": lambda rank: {"PMI_RANK": rank, "PMI_SIZE": "2"},
}


def listening_addresses(pid):
    """Of the TCP sockets of one process."""
    own = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(str(link.readlink()))
    addresses = set()
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        path = Path(f"/proc/{pid}/net/{table}")
        for row in map(str.split, path.read_text().splitlines()[1:] if path.exists() else ()):
            if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                words = re.findall(".{8}", row[1].partition(":")[0])
                packed = b"".join(bytes.fromhex(word)[::-1] for word in words)
                addresses.add(socket.inet_ntop(family, packed))
    return addresses


@contextlib.contextmanager
def running(commands_and_variables):
    ranks = [start(*command, **variables) for command, variables in commands_and_variables]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            finish(rank)


def assert_one_group(ranks):
    for rank, process in enumerate(ranks):
        line = process.stdout.readline()
        assert line.startswith(f"rank {rank} of 2 "), line or process.stderr.read()


@pytest.mark.parametrize("language", PROGRAMS)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_tasks_of_a_launcher_form_one_group_that_listens_on_loopback(launcher, language):
    with running(
        (PROGRAMS[language], {"SHARDINE_SHARED_MEMORY": "0", **LAUNCHERS[launcher](rank)})
        for rank in "01"
    ) as ranks:
        assert_one_group(ranks)
        addresses = set().union(*(listening_addresses(rank.pid) for rank in ranks))
        assert addresses
        assert addresses <= {"127.0.0.1", "::1"}


def test_two_jobs_that_name_one_port_do_not_take_each_others_ranks():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = {"MASTER_PORT": str(free.getsockname()[1])}

    def task(rank, **variables):
        return PROGRAMS["c++"], LAUNCHERS["srun"](rank) | port | variables

    with running([task("0"), task("1", SLURM_JOB_ID="another")]) as (first, _):
        time.sleep(2)  # so that the stranger comes first
        with running([task("1")]) as (second,):
            assert_one_group([first, second])


def test_ranks_behind_wrappers_of_their_own_find_one_port():
    command = ["timeout", 100, FAULTS, 1, "none"]
    with running((command, LAUNCHERS["mpich"](rank)) for rank in "01") as ranks:
        assert_one_group(ranks)
        assert [rank.wait() for rank in ranks] == [0, 0]


def job_in(launcher_arguments, **variables):
    """Its size and port, for a task whose launcher has these arguments."""
    settings = " ".join(f"{name}={value}" for name, value in variables.items())
    task = "from shardine import _C; job = _C.job_from_environment(); print(job.size, job.port)"
    script = f'env {settings} "$0" -c "{task}"; exit'
    status, out, err = run("sh", "-c", script, sys.executable, *launcher_arguments)
    assert status == 0, err
    return out.split()


def test_an_mpich_job_across_hosts_has_one_port_and_another_job_another():
    variables = {"PMI_RANK": 1, "PMI_SIZE": 4, "MPI_LOCALNRANKS": 2, "MASTER_ADDR": "node07"}
    first, same, other = (
        job_in(["--control-port", address], **variables)
        for address in ("node07:40001", "node07:40001", "node07:40002")
    )
    assert first == same != other


def test_a_program_typed_into_an_interactive_srun_shell_is_no_task():
    step = {**LAUNCHERS["srun"]("0"), "SLURM_PTY_PORT": "1"}
    shell = start("sh", "-s", **step)
    shell.stdin.write(f'SLURM_TASK_PID=$$ nohup "{FAULTS}" 3 none < /dev/null & wait; exit\n')
    shell.stdin.flush()
    _, out, err = finish(shell)
    assert len(re.findall(r"rank \d of 3 trains", out)) == 3, err


@pytest.mark.parametrize("language", PROGRAMS)
def test_a_task_of_a_job_of_unknown_size_does_not_train_alone(language):
    status, out, err = run(*PROGRAMS[language], PALS_RANKID="1")
    assert (status, out) == (1, "")
    assert "no variable gives the size of that job" in err
