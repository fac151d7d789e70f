"""After a thread or a forked child is refused, each remedy gives the results of one process."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardine
from file_system import in_child
from ranks import on_ranks
from reference import assert_same, batch, mlp, plain_loop, sharded, unsharded


def refused(message):
    return pytest.raises(RuntimeError, match=message)


@torch.no_grad()
def evaluate(model):
    return model(batch(0, 0))


def a_thread_is_awaited_after_the_forward(pool):
    model, other = sharded(mlp).model, sharded(mlp).model
    expected, results = evaluate(unsharded(mlp).model), []

    def start(*_):
        results.append(pool.submit(evaluate, other))

    def wait(*_):
        results[-1].result()

    model.first.register_forward_hook(start)
    with model.second.register_forward_hook(wait), refused("waited in vain.*none may wait"):
        evaluate(model)
    assert_close(evaluate(model), expected)
    assert_close(results[-1].result(), expected)


def a_forward_waits_for_the_thread_that_it_starts(pool):
    has_entered, may_leave, results = threading.Event(), threading.Event(), []

    def hold(*_):
        has_entered.set()
        may_leave.wait()

    def leaving(net, x, _):
        results.append(pool.submit(net.first, x))
        has_entered.wait()
        return x

    def waiting(net, x, _):
        return net.head(net.second(pool.submit(net.first, x).result().tanh()).tanh())

    def build():
        model = mlp()
        model.first.register_forward_hook(hold)
        model.body = leaving
        return model

    actual, expected = sharded(build), unsharded(mlp)
    try:
        actual.loss(0)
    finally:
        may_leave.set()
    with refused("'first' was still running on this thread.*Let a forward wait"):
        results[0].result()
    actual.model.body = waiting
    plain_loop(actual)
    plain_loop(expected)
    assert_same(actual, expected)


@on_ranks(1, transports=("shared",))
def test_a_wrong_wait_for_a_thread_names_the_remedy_and_works_with_it():
    os.environ["SHARDINE_TIMEOUT"] = "0.5"  # both errors come at the deadline
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        a_thread_is_awaited_after_the_forward(pool)
        a_forward_waits_for_the_thread_that_it_starts(pool)


def calls_are_made_from_one_thread():
    actual, expected = sharded(mlp), unsharded(mlp)
    calls = [lambda: evaluate(actual.model), lambda: actual.model.head.weight.norm().item()]
    plain_loop(actual)
    plain_loop(expected)
    # On each rank, another of the two threads comes first.
    with ThreadPoolExecutor(1) as pool, refused("Several threads have used.*from one thread"):
        pool.submit(calls[1]).result() if dist.get_rank() == 1 else calls[0]()
    assert_close(calls[0](), evaluate(expected.model))
    assert calls[1]() == pytest.approx(expected.model.head.weight.norm().item())


def a_child_reads_a_copy_of_a_weight():
    def read_in_child():
        with refused("a forked child used a weight.*a copy made before the fork"):
            model.first.weight.detach().to_local().sum()
        assert_close(full, expected)
        assert_close(rows, expected.chunk(2)[rank])

    model, rank = sharded(mlp).model, dist.get_rank()
    evaluate(model)
    rows = model.first.weight.detach().to_local().clone()
    full = dict(shardine.full_tensors(model))["first.weight"]
    expected = unsharded(mlp).model.first.weight.detach()
    assert in_child(read_in_child)() == 0


@on_ranks(2, transports=("shared",))
def test_a_second_thread_or_process_names_the_remedy_and_works_with_it():
    a_child_reads_a_copy_of_a_weight()
    calls_are_made_from_one_thread()
