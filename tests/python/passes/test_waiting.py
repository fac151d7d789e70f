"""A rank that dies, is late or fails is named, and one that has merely finished is not."""

import collections
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardine
from programs import finish, start
from ranks import ON_ACCELERATOR, ON_CPU, on_ranks, run_alone, run_ranks
from reference import batch, blocks, mesh_of
from shardine import _C, _groups
from waiting import capture_errors, errors_of, step, trained_model, wait_for, wait_until

on_every_route = pytest.mark.parametrize("transport", ON_CPU + ON_ACCELERATOR)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_and_leave_a_child(*_):
    """Like a DataLoader worker, it inherits the rank's sockets."""
    if os.fork() == 0:
        try:
            wait_for("raised-0")
        finally:
            os._exit(0)
    die()


def die_before_sharding(victim, busy):
    rank = dist.get_rank()
    dist.barrier()
    if rank == victim:
        die()
    if rank == busy:
        wait_for(*(f"raised-{each}" for each in {0, 1, 2, 3} - {victim, busy}))
    with pytest.raises(shardine.PeerError, match=f"rank {victim} ended"):
        shardine.shard(blocks())
    Path(f"raised-{rank}").touch()


@on_every_route
@pytest.mark.parametrize(("victim", "busy"), [(0, 1), (3, 0)])
def test_a_death_before_the_first_sharding_is_an_error_while_a_rank_is_busy(
    transport, victim, busy
):
    run_ranks(die_before_sharding, {"victim": victim, "busy": busy}, 4, transport, victim)


def die_while_one_is_busy(victim, busy, how):
    rank = dist.get_rank()
    model = trained_model()
    dist.barrier()
    if rank == victim:
        if how == "while it waits":
            threading.Timer(0.3, die).start()
            step(model)
        {"killed": die, "with a child": die_and_leave_a_child, "exits": sys.exit}[how]()
    if rank == busy:
        wait_for(*(f"raised-{each}" for each in {0, 1, 2, 3} - {victim, busy}))
    for _ in range(2):
        with pytest.raises(shardine.PeerError, match=f"rank {victim} ended"):
            step(model)
    Path(f"raised-{rank}").touch()


@on_every_route
@pytest.mark.parametrize(
    ("victim", "busy", "how"),
    [(3, 0, "killed"), (0, 2, "with a child"), (2, 1, "while it waits"), (1, 0, "exits")],
)
def test_a_death_is_an_error_while_another_rank_is_busy(transport, victim, busy, how):
    arguments = {"victim": victim, "busy": busy, "how": how}
    run_ranks(die_while_one_is_busy, arguments, 4, transport, victim)


def die_in_a_pass(hook, shape):
    model = trained_model(mesh_of(*shape))
    dist.barrier()
    if dist.get_rank() == 2:
        getattr(model.blocks[1], f"register_{hook}_hook")(die_and_leave_a_child)
    with pytest.raises(shardine.PeerError, match=rf"\.{hook.removeprefix('full_')}\] rank 2 ended"):
        step(model)
    Path(f"raised-{dist.get_rank()}").touch()


@on_every_route
@pytest.mark.parametrize("hook", ["forward", "full_backward"])
@pytest.mark.parametrize("shape", [[4], [2, 2]], ids=["full", "hybrid"])
def test_a_death_in_a_pass_is_a_peer_error_though_a_child_keeps_the_sockets(transport, hook, shape):
    run_ranks(die_in_a_pass, {"hook": hook, "shape": shape}, 4, transport, victim=2)


def die_beside_an_idle_rank():
    model = trained_model()
    capture_errors(dist.get_rank())
    dist.barrier()
    if dist.get_rank() == 1:
        die()
    if dist.get_rank() == 0:
        wait_until(lambda: errors_of(0), "the name of the dead rank")
    with pytest.raises(shardine.PeerError, match="rank 1 ended"):
        step(model)
    if dist.get_rank() == 0:
        (line,) = errors_of(0)
        assert "rank 1 has died" in line


@on_every_route
def test_a_rank_that_is_outside_shardine_prints_the_dead_rank_once(transport):
    run_ranks(die_beside_an_idle_rank, {}, 3, transport, victim=1)


@on_ranks(3)
@pytest.mark.parametrize("slow", [0, 2])
def test_ranks_that_have_finished_do_not_disturb_a_slow_one(slow):
    capture_errors(dist.get_rank())
    model = trained_model()
    if dist.get_rank() == slow:
        time.sleep(2.5)  # longer than a monitor takes to miss a rank
        assert not errors_of(slow)
        assert all(each.grad is not None for each in model.parameters())


@on_ranks(3, transports=["shared"])
def test_a_forked_rank_that_returns_is_not_taken_for_dead():
    capture_errors(dist.get_rank())
    model = trained_model()
    if dist.get_rank() == 0:
        with pytest.raises(shardine.PeerError, match="rank 1 ended"):
            step(model)
        Path("raised-0").touch()
    if dist.get_rank() == 2:
        wait_for("raised-0")
        time.sleep(1.5)
        assert not errors_of(2)


FINISHES = """
import sys, time, torch, shardine
model = shardine.shard(torch.nn.Linear(3, 3))
model(torch.ones(3)).sum().backward()
if torch.distributed.get_rank() == 0:
    sys.exit(3)
time.sleep(4)
try:
    model(torch.ones(3))
except shardine.PeerError as error:
    print(error)
"""


def start_two_ranks(program, **variables):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **variables}
    return [start(sys.executable, "-c", program, RANK=rank, **job) for rank in "01"]


def test_a_rank_that_exits_with_an_error_of_its_own_is_missed_only_at_the_next_call():
    ranks = start_two_ranks(FINISHES)
    (first, _, _), (second, out, err) = map(finish, ranks)
    assert (first, second) == (3, 0), err
    assert "[shardine." not in err
    assert "rank 0 ended while rank 1 waited" in out


LEAVES_A_CHILD = """
import gc, os, sys, torch, shardine
model = shardine.shard(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()))
model(torch.ones(3)).sum().backward()

def die(*_):
    if os.fork() == 0:
        sys.stdin.read()
    os._exit(1)

hidden = []
model[0].register_forward_hook(lambda _, __, output: hidden.append(output))
loss = model(torch.ones(3))
if torch.distributed.get_rank() == 1:
    hidden[0].register_hook(die)
try:
    loss.sum().backward()
except shardine.PeerError as error:
    print(error)
del model, loss, hidden
torch.distributed.destroy_process_group()
gc.collect()
"""


@pytest.mark.parametrize("form", ["ordered", "native"])
def test_a_survivor_exits_though_one_of_its_collectives_never_ends(form):
    ranks = start_two_ranks(LEAVES_A_CHILD, SHARDINE_SHARED_MEMORY="0", SHARDINE_COLLECTIVES=form)
    try:
        status, out, err = finish(ranks[0])
    finally:
        ranks[1].communicate()  # which closes the child's input
    assert status == 0, err
    assert "[shardine.backward] rank 1 ended" in out


def be_late(late, how, shape):
    os.environ["SHARDINE_TIMEOUT"] = "6"
    model = trained_model(mesh_of(*shape))
    others = {0, 1, 2, 3} - {late}

    def stall(*_):
        if how == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        wait_for(*(f"raised-{each}" for each in others))

    if dist.get_rank() == late:
        block = model.blocks[1]
        (block.register_forward_hook if len(shape) == 1 else block.register_full_backward_hook)(
            stall
        )
    fact = "does not answer" if how == "stopped" else r"last seen in .*unit 'blocks\.[01]'"
    with pytest.raises(shardine.PeerError, match=f"rank {late} missed the deadline.*{fact}"):
        step(model)
    Path(f"raised-{dist.get_rank()}").touch()


@on_every_route
@pytest.mark.parametrize(
    ("late", "how", "shape"),
    [(0, "stopped", [4]), (3, "stopped", [2, 2]), (2, "busy", [4]), (1, "busy", [2, 2])],
)
def test_every_rank_names_the_one_that_misses_the_deadline(transport, late, how, shape):
    victim = late if how == "stopped" else None
    run_ranks(be_late, {"late": late, "how": how, "shape": shape}, 4, transport, victim)


def assert_warned_once(rank, missing, place):
    (line,) = errors_of(rank)
    assert f"rank {rank} has waited 4 s for rank {missing} in {place}" in line
    assert "if rank == 0" in line


@on_ranks(2)
def test_a_rank_that_runs_the_model_alone_says_for_whom_it_waits():
    os.environ["SHARDINE_TIMEOUT"] = "8"
    model = trained_model()
    capture_errors(dist.get_rank())
    if dist.get_rank() == 1:
        wait_until(lambda: errors_of(0), "a warning")
        time.sleep(0.5)
    step(model)
    assert_warned_once(0, missing=1, place="the forward of unit")
    assert not errors_of(1)


@on_ranks(2)
def test_a_rank_that_runs_the_model_while_another_is_in_a_barrier_warns_and_then_raises():
    os.environ["SHARDINE_TIMEOUT"] = "8"
    model = trained_model()
    capture_errors(dist.get_rank())
    if dist.get_rank() == 0:
        with pytest.raises(shardine.PeerError, match="rank 1 missed the deadline"):
            model(batch(0, 0))
    dist.barrier()
    assert_warned_once(0, missing=1, place="the forward of unit")


@on_ranks(3, transports=["shared"])
@pytest.mark.parametrize("late", [0, 1])
def test_ranks_that_connect_say_for_whom_they_wait(late):
    os.environ["SHARDINE_TIMEOUT"] = "8"
    capture_errors(dist.get_rank())
    others = {0, 1, 2} - {late}
    dist.barrier()
    if dist.get_rank() == late:
        wait_until(lambda: all(map(errors_of, others)), "the warnings")
    trained_model()
    for rank in others:
        assert_warned_once(rank, missing=late, place="the set-up of the group")
    # The ranks have looked at each other through this process group meanwhile.
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 3


@on_ranks(2)
@pytest.mark.parametrize("where", ["forward", "backward", "save", "norm"])
def test_another_ranks_failure_is_a_peer_error_and_ones_own_is_not(where):
    model = trained_model()

    def fail(*_):
        if dist.get_rank() == 1:
            raise KeyError("planted")

    def save():
        from shardine._checkpoint.ranks import failing_together

        with failing_together(_groups.world(), "failed"):
            fail()

    def norm():
        if dist.get_rank() == 1:
            with _groups.failing_together(_groups.world()):
                fail()
        model.head.weight.norm().item()

    if where == "backward":
        model.blocks[1].register_full_backward_hook(fail)
    else:
        model.register_forward_pre_hook(fail)
    with pytest.raises(KeyError if dist.get_rank() == 1 else shardine.PeerError):
        {"save": save, "norm": norm}.get(where, lambda: step(model))()
    dist.barrier()


def test_a_peer_error_is_a_runtime_error_with_a_public_name():
    assert issubclass(shardine.PeerError, RuntimeError)
    assert repr(shardine.PeerError) == "<class 'shardine.PeerError'>"


class CountingStore(dist.Store):
    """A request that is repeated while a rank waits counts once."""

    def __init__(self, store):
        super().__init__()
        self.store, self.requests = store, collections.Counter()

    def set(self, key, value):
        self.requests["set", key] += 1
        self.store.set(key, value)

    def get(self, key):
        self.requests["get", key] += 1
        return self.store.get(key)

    def check(self, keys):
        self.requests["check", tuple(keys)] += 1
        return self.store.check(keys)


def count_requests(sharing):
    os.environ["SHARDINE_SHARED_MEMORY"] = sharing

    def requests_of(size):
        shared = dist.HashStore()
        stores = [CountingStore(shared) for _ in range(size)]
        with ThreadPoolExecutor(size) as threads:
            groups = threads.map(
                lambda rank: _C.Group(
                    stores[rank], rank, size, timedelta(minutes=1), None, [], None
                ),
                range(size),
            )
            assert [group.rank for group in list(groups)] == list(range(size))
        return [len(store.requests) for store in stores]

    few, many = requests_of(2), requests_of(12)
    assert max(many[1:]) == few[1]
    assert many[0] <= 11 * few[0]


@pytest.mark.parametrize("sharing", "10")
def test_connecting_takes_a_few_requests_to_the_store_for_each_rank(sharing):
    run_alone(count_requests, {"sharing": sharing})
