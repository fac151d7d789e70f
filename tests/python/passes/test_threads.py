"""Threads that use sharded models at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardine
from interrupts import await_other_ranks
from ranks import ON_ACCELERATOR, on_ranks
from reference import assert_reference, assert_same, batch, mlp, plain_loop, sharded, unsharded


def in_background(action):
    """torch's default device belongs to a thread."""
    device = torch.get_default_device()

    def run():
        with device:
            return action()

    pool = ThreadPoolExecutor(1)
    future = pool.submit(run)
    pool.shutdown(wait=False)
    return future


@torch.no_grad()
def evaluate(trainee):
    return trainee.model(batch(0, 0))


def evaluate_until(stop, trainee, expected_output):
    count = 0
    while not stop.is_set() or count == 0:
        assert_close(evaluate(trainee), expected_output)
        count += 1


@on_ranks(1)
def test_on_one_rank_a_thread_evaluates_one_model_while_another_trains():
    trained, evaluated, expected = sharded(mlp), sharded(mlp), unsharded(mlp)
    stop, output = threading.Event(), evaluate(expected)
    evaluation = in_background(lambda: evaluate_until(stop, evaluated, output))
    try:
        plain_loop(trained, steps=15)
    finally:
        stop.set()
    evaluation.result()
    plain_loop(expected, steps=15)
    assert_same(trained, expected, tolerance=1e-4)


@on_ranks(1)
def test_on_one_rank_a_thread_evaluates_the_model_that_another_takes_gradients_of():
    actual, expected = sharded(mlp), unsharded(mlp)
    stop, output = threading.Event(), evaluate(expected)
    evaluation = in_background(lambda: evaluate_until(stop, actual, output))
    try:
        for step in range(15):
            actual.model(batch(step, 0)).square().mean().backward()
            expected.loss(step).backward()
    finally:
        stop.set()
    evaluation.result()
    assert_same(actual, expected, tolerance=1e-4)


@on_ranks(1, transports=["shared"])
def test_on_one_rank_two_threads_each_train_a_model():
    first, second, expected = sharded(mlp), sharded(mlp), unsharded(mlp)
    other = in_background(lambda: plain_loop(second, steps=15))
    plain_loop(first, steps=15)
    other.result()
    plain_loop(expected, steps=15)
    assert_same(first, expected, tolerance=1e-4)
    assert_same(second, expected, tolerance=1e-4)


@on_ranks(1, transports=ON_ACCELERATOR)
def test_on_an_accelerator_two_backwards_at_once_are_right_or_refused():
    def train(trainee):
        optimizer, step = trainee.sgd(), 0
        while step < 10:
            optimizer.zero_grad()
            try:
                trainee.loss(step).backward()
            except RuntimeError as error:
                if "use sharded models at once" not in str(error):
                    raise
                continue
            optimizer.step()
            step += 1

    first, second, expected = sharded(mlp), sharded(mlp), unsharded(mlp)
    other = in_background(lambda: train(second))
    train(first)
    other.result()
    train(expected)
    assert_same(first, expected, tolerance=1e-4)
    assert_same(second, expected, tolerance=1e-4)


@on_ranks(2)
def test_on_several_ranks_a_thread_that_enters_during_a_pass_is_refused():
    actual, other, expected = sharded(mlp), sharded(mlp), unsharded(mlp)
    other.loss(0).backward()
    intrusions = [
        lambda: evaluate(other),
        lambda: shardine.clip_grad_norm_(other.model.parameters(), 1.0),
        lambda: shardine.save("never", {"model": other.model}),
    ]
    errors, pool = [], ThreadPoolExecutor(1)
    pool.submit(int).result()

    def intrude(*_):
        if dist.get_rank() == 1:
            errors.extend(pool.submit(action).exception() for action in intrusions)

    def in_forward(_module, _inputs, output):
        intrude()
        output.register_hook(intrude)

    actual.model.second.register_forward_hook(in_forward)
    plain_loop(actual)
    plain_loop(expected)
    assert_same(actual, expected)
    assert len(errors) == 18 * dist.get_rank()
    assert all("two threads" in str(error) for error in errors), errors


@on_ranks(2)
def test_a_forward_may_run_a_unit_on_a_worker_thread():
    def build():
        model = mlp()
        model.body = lambda net, x, _: net.head(
            in_background(lambda: net.second(net.first(x).tanh())).result()
        )
        return model

    assert_reference(build)


@on_ranks(2)
def test_a_group_can_be_handed_from_thread_to_thread():
    actual, expected = sharded(mlp), unsharded(mlp)
    optimizer = actual.sgd()
    for step in range(3):
        optimizer.zero_grad()
        loss = in_background(lambda step=step: actual.loss(step)).result()
        in_background(loss.backward).result()
        optimizer.step()
    plain_loop(expected)
    assert_same(actual, expected)


@on_ranks(2)
def test_a_disagreement_names_threads_only_if_some_rank_has_used_several():
    actual = sharded(mlp)
    plain_loop(actual)

    def disagree():
        with pytest.raises(RuntimeError, match="ranks disagree") as raised:
            evaluate(actual) if dist.get_rank() == 0 else actual.model.unshard()
        return str(raised.value)

    assert "thread" not in disagree()
    assert "Several threads" in (
        in_background(disagree).result() if dist.get_rank() else disagree()
    )


@on_ranks(2, transports=["shared"])
def test_on_several_ranks_racing_threads_get_the_reference_or_an_error_that_names_threads():
    trained, evaluated, expected = sharded(mlp), sharded(mlp), unsharded(mlp)
    output = evaluate(expected)
    evaluate(evaluated)
    evaluate(trained)

    def evaluate_often():
        for _ in range(20):
            assert_close(evaluate(evaluated), output)

    def run(action):
        try:
            action()
        finally:
            if finished.pop():  # the last thread ends the calls that other ranks are left in
                await_other_ranks()

    finished = [True, False]
    runs = [
        in_background(lambda action=action: run(action))
        for action in (evaluate_often, lambda: plain_loop(trained, steps=10))
    ]
    errors = [each.exception() for each in runs]
    assert all(error is None or "thread" in str(error) for error in errors), errors
