"""Runs a test's body on several ranks, each a fresh process."""

import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import types
import zlib
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import accelerator
import file_system

#: Shared memory, and Gloo under `ordered` and under `native`.
ON_CPU = ("shared", "gloo", "native")
#: There it is torch's default device.
ON_ACCELERATOR = ("accelerator",)

#: Whether to run all of a grid, and not a sample. A real card gets all.
IS_LONG = os.environ.get("SHARDINE_TEST_LONG") == "1" or "SHARDINE_TEST_DEVICE" in os.environ

_SECONDS = int(os.environ.get("SHARDINE_TEST_SECONDS", "600"))
_HANGS = "a rank hangs"
_PLAIN = int | float | str | list | tuple | dict | types.SimpleNamespace

# Forking a server that has done the imports starts a rank in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])


@functools.cache
def _start_server():
    library = file_system.LIBRARY
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {library if library.exists() else ''}"
    with mock.patch.dict(os.environ, LD_PRELOAD=preloaded):
        forkserver.ensure_running()


def _rank_main(target, rank, size, transport, folder, stacks_folder, report):
    try:
        os.environ["SHARDINE_SHARED_MEMORY"] = "0" if transport in ("gloo", "native") else "1"
        if transport == "native":
            os.environ["SHARDINE_COLLECTIVES"] = "native"
        os.chdir(folder)
        stacks = os.open(f"{stacks_folder}/rank {rank}", os.O_WRONLY | os.O_CREAT)
        faulthandler.register(signal.SIGRTMIN, stacks)
        torch.set_num_threads(1)
        if transport:
            store = dist.FileStore(f"{folder}/store", size)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120)
            )
        module, name, arguments = target
        body = inspect.unwrap(getattr(importlib.import_module(module), name))
        if transport == "accelerator":
            accelerator.install()
            torch.set_default_device(accelerator.DEVICE)
        body(**arguments)
        races = accelerator.races()
        assert not races, "\n".join(dict.fromkeys(races.splitlines()))[:1000]
        report.send(None)
    except BaseException as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        # pytest does not explain the assertions of another process.
        values = (
            {} if error.args else {k: v for k, v in frame.f_locals.items() if isinstance(v, _PLAIN)}
        )
        report.send(f"rank {rank}: {traceback.format_exc()}{values or ''!s:.1000}")


def run_ranks(body, arguments, size, transport="shared", victim=None):
    """The `victim` is a rank that will not finish."""
    _start_server()
    target = (body.__module__, body.__name__, arguments)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as stacks:
        pipes = [_context.Pipe(duplex=False) for _ in range(size)]
        processes = [
            _context.Process(
                target=_rank_main,
                args=(target, rank, size, transport, folder, stacks, pipes[rank][1]),
            )
            for rank in range(size)
        ]
        for process, (_, writer) in zip(processes, pipes, strict=True):
            process.start()
            writer.close()
        try:
            others = [rank for rank in range(size) if rank != victim]
            failures = _collect([pipes[rank][0] for rank in others])
            if failures == [_HANGS]:
                failures += _stacks_of(processes, stacks)
            finishers = [processes[rank] for rank in others]
            for process in finishers:
                process.join(0 if failures else 30)
            failures = failures or [
                f"a rank ended with {p.exitcode}" for p in finishers if p.exitcode != 0
            ]
        finally:
            for process in processes:
                process.kill()
                process.join()
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def run_alone(body, arguments):
    """In a fresh process that has no process group."""
    run_ranks(body, arguments, 1, transport=None)


def _stacks_of(processes, folder):
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, signal.SIGRTMIN)
    time.sleep(1)
    return [f"{path.name}: {path.read_text()}" for path in sorted(Path(folder).iterdir())]


def _collect(readers):
    failures = []
    while readers and (ready := wait(readers, timeout=2 if failures else _SECONDS)):
        for reader in ready:
            readers.remove(reader)
            try:
                failures += filter(None, [reader.recv()])
            except EOFError:
                failures.append("a rank died")
    return failures or ([_HANGS] if readers else [])


def _is_sampled(body, size, sizes, transport, transports):
    """Shared memory runs at every size, and each slower transport at one of those above 1.

    The accelerator runs buckets too. So of its tests, the CPU runs a third under `native`, another
    third under `ordered`, and all of them only in shared memory.
    """
    if IS_LONG or size == 1 or transport == "shared":
        return True
    draw, several = zlib.crc32(body.__name__.encode()), [each for each in sizes if each > 1]
    if {"gloo", "native", "accelerator"} <= {*transports} and transport not in (
        "accelerator",
        ("native", "gloo", None)[draw % 3],
    ):
        return False
    return size == several[(draw // 3 + transports.index(transport)) % len(several)]


def on_ranks(*sizes, transports=ON_CPU + ON_ACCELERATOR):
    """Makes a test that runs the function on groups of these sizes, over each transport."""

    def decorate(body):
        @functools.wraps(body)
        def test(size, transport, **arguments):
            run_ranks(body, arguments, size, transport)

        names = ["size", "transport", *inspect.signature(body).parameters]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        )
        cases = [
            (size, transport)
            for size in sizes
            for transport in transports
            if (size > 1 or transport not in ("gloo", "native"))
            and _is_sampled(body, size, sizes, transport, transports)
        ]
        return pytest.mark.parametrize(("size", "transport"), cases)(test)

    return decorate
