"""Runs the processes of one check under a time limit, each with a log of its own."""

import contextlib
import dataclasses
import os
import re
import resource
import signal
import subprocess
import time

#: How long the others get to end by themselves, after one has failed.
GRACE_SECONDS = 10


@dataclasses.dataclass
class Outcome:
    #: passed, failed, timed out, skipped or not run
    verdict: str
    seconds: float = 0
    note: str = ""
    figures: dict = dataclasses.field(default_factory=dict)
    #: By process; None for one that had to be stopped.
    statuses: list = dataclasses.field(default_factory=list)


def _start(command, variables, log):
    with log.open("w") as file:
        return subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"} | variables,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _stop(processes):
    """SIGABRT makes Python print each thread's stack."""
    for number in (signal.SIGABRT, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        deadline = time.monotonic() + 2
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))


def _last_error(log):
    lines = log.read_text(errors="replace").strip().splitlines()
    errors = [line for line in lines if re.search(r"(?i)error:|\[shardine\.|\d+ failed", line)]
    return (errors or lines or [""])[-1]


def run_processes(commands, folder, seconds, grace=GRACE_SECONDS):
    """`commands` has each one's words and variables. Their logs are 0.log, 1.log and so on."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    folder.mkdir(parents=True, exist_ok=True)
    logs = [folder / f"{index}.log" for index in range(len(commands))]
    start, processes, first_failed = time.monotonic(), [], None
    deadline = start + seconds
    try:
        for command, log in zip(commands, logs, strict=True):
            processes.append(_start(*command, log))
        while True:
            statuses = [process.poll() for process in processes]
            if first_failed is None and any(statuses):
                first_failed = next(index for index, status in enumerate(statuses) if status)
                deadline = min(deadline, time.monotonic() + grace)
            if None not in statuses or time.monotonic() > deadline:
                break
            time.sleep(0.05)
    except FileNotFoundError as error:
        return Outcome("failed", note=f"{error.filename} is not installed")
    finally:
        _stop(processes)
    outcome = Outcome("passed", time.monotonic() - start, statuses=statuses)
    if first_failed is not None:
        outcome.verdict = "failed"
        outcome.note = _last_error(logs[first_failed]) or f"status {statuses[first_failed]}"
    elif None in statuses:
        outcome.verdict, outcome.note = "timed out", f"after {seconds:.0f} s"
    return outcome
