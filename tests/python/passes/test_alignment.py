"""One rank fails where Shardine does not see it: in the loss, or in an optimizer's step."""

import contextlib
import copy
import functools
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardine
from ranks import ON_CPU, on_ranks
from reference import (
    assert_same,
    batch,
    full_of,
    local,
    mesh_of,
    mlp,
    plain_loop,
    shard_marked,
    sharded,
    unsharded,
)
from shardine._unit import UnitState

PACKAGES = {"torch": torch.optim, "shardine": shardine.optim}
APART = "optimizer step apart: rank 1 did not complete.*Load a checkpoint"


class OutOfMemoryError(Exception):
    pass


def fail_on_rank_1(*_):
    if dist.get_rank() == 1:
        raise OutOfMemoryError


def sgd(trainee, package="torch"):
    return PACKAGES[package].SGD(trainee.model.parameters(), lr=0.1, momentum=0.9)


def reference_after(steps):
    expected = unsharded(mlp)
    plain_loop(expected, steps=steps)
    return expected


def step_but_on_rank_1(trainee, optimizer, step=0):
    optimizer.zero_grad()
    trainee.loss(step).backward()
    if dist.get_rank() == 1:
        with optimizer.register_step_pre_hook(fail_on_rank_1), pytest.raises(OutOfMemoryError):
            optimizer.step()
    else:
        optimizer.step()


def train(trainee, optimizer, step):
    optimizer.zero_grad()
    trainee.loss(step).backward()
    optimizer.step()


@on_ranks(2)
def test_ranks_that_are_a_step_apart_raise_until_the_step_is_repeated():
    for package in PACKAGES:
        actual = sharded(mlp)
        optimizer = sgd(actual, package)
        train(actual, optimizer, 0)
        step_but_on_rank_1(actual, optimizer, 1)
        with pytest.raises(RuntimeError, match=APART):
            actual.loss(2)
        with pytest.raises(RuntimeError, match=APART):
            shardine.clip_grad_norm_(actual.model.parameters(), 1.0)
        with pytest.raises(RuntimeError, match=APART):
            shardine.save("never", {"model": actual.model})
        with pytest.raises(RuntimeError, match=APART):
            actual.model.unshard()
        if dist.get_rank() == 1:
            optimizer.step()
        train(actual, optimizer, 2)
        assert_same(actual, reference_after(3))


@on_ranks(4, transports=["shared"])
def test_replicas_and_ranks_with_empty_shards_count_their_steps():
    def narrow():
        model = mlp()
        model.head = torch.nn.Linear(7, 1)
        return model

    for mesh in (mesh_of(2, 2), mesh_of(4)):
        actual = sharded(narrow, lambda model, mesh=mesh: shard_marked(model, mesh=mesh))
        for package in PACKAGES.values():
            optimizer = package.AdamW(actual.model.head.parameters())
            plain_loop(actual, optimizer)
            step_but_on_rank_1(actual, optimizer)
            with pytest.raises(RuntimeError, match=f"{APART[:-19]} a step that ranks 0, 2 and 3"):
                actual.loss(0)
            if dist.get_rank() == 1:
                optimizer.step()


@on_ranks(2, transports=["shared"])
def test_a_step_without_gradients_does_not_make_up_for_the_missing_one():
    for package in PACKAGES:
        actual = sharded(mlp)
        optimizer = sgd(actual, package)
        step_but_on_rank_1(actual, optimizer)
        optimizer.zero_grad()
        if dist.get_rank() == 1:
            optimizer.step()
        with pytest.raises(RuntimeError, match=APART):
            actual.loss(1)
        del actual, optimizer
        gc.collect()  # and a new model has nothing to do with it


@on_ranks(2, transports=ON_CPU)
def test_a_load_levels_the_ranks_but_that_of_another_model_does_not():
    actual, other = sharded(mlp), sharded(mlp)
    optimizer = sgd(actual)
    state = {"model": actual.model, "optimizer": optimizer}
    train(actual, optimizer, 0)
    shardine.save("good", state)
    step_but_on_rank_1(actual, optimizer, 1)
    shardine.load("good", {"model": other.model})
    with pytest.raises(RuntimeError, match=APART):
        actual.loss(1)
    shardine.load("good", state)
    train(actual, optimizer, 1)
    assert_same(actual, reference_after(2))


@on_ranks(2, transports=["shared"])
def test_loading_a_state_dict_levels_the_ranks():
    actual = sharded(mlp)
    weights = copy.deepcopy(actual.model.state_dict())
    step_but_on_rank_1(actual, sgd(actual))
    actual.model.load_state_dict(weights)
    plain_loop(actual)
    assert_same(actual, reference_after(3))


class FailsHalfWay(torch.optim.Optimizer):
    """Momentum SGD, which fails once, when `writes_left` has counted down."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.writes_left = None

    def write(self):
        if self.writes_left == 0:
            self.writes_left = None
            raise OutOfMemoryError
        self.writes_left = self.writes_left and self.writes_left - 1

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            self.write()
            state.setdefault("momentum", torch.zeros_like(parameter)).mul_(0.9).add_(parameter.grad)
            self.write()
            parameter.sub_(state["momentum"], alpha=0.1)


@on_ranks(2, transports=["shared"])
def test_a_step_that_stopped_half_way_is_not_level_after_a_retry():
    for steps_before, writes in [(0, 1), (1, 1), (1, 2)]:
        actual = sharded(mlp)
        optimizer = FailsHalfWay(actual.model.parameters())
        state = {"model": actual.model}
        plain_loop(actual, optimizer, steps_before)
        shardine.save("good", state)
        actual.loss(0).backward()
        if dist.get_rank() == 1:
            optimizer.writes_left = writes
            with pytest.raises(OutOfMemoryError):
                optimizer.step()
        optimizer.step()
        with pytest.raises(RuntimeError, match="stopped half-way on rank 1.*Load a checkpoint"):
            actual.loss(1)
        shardine.load("good", state)
        plain_loop(actual, optimizer)


@on_ranks(2, transports=["shared"])
def test_replicas_that_all_stop_half_way_must_stop_at_the_same_place():
    actual = sharded(mlp, lambda model: shardine.shard(model, strategy="ddp"))
    optimizer = FailsHalfWay(actual.model.parameters())
    plain_loop(actual, optimizer)
    for writes in (2, 2 + dist.get_rank()):
        actual.loss(0).backward()
        optimizer.writes_left = writes
        with pytest.raises(OutOfMemoryError):
            optimizer.step()
    with pytest.raises(RuntimeError, match="stopped half-way on ranks 0 and 1"):
        actual.loss(0)


@on_ranks(2, transports=["shared"])
def test_nested_steps_closures_and_skipped_steps_leave_the_ranks_level():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self, closure):
            closure()
            for parameter in self.param_groups[0]["params"]:
                if dist.get_rank() == 0:
                    parameter.detach().mul_(1)
            self.inner.step()

    actual = sharded(mlp)
    inner = shardine.optim.SGD(actual.model.parameters(), 0.1, momentum=0.9, max_grad_norm=1e9)
    optimizer, scaler = Wrapper(inner), shardine.GradScaler()
    for step in range(3):
        inner.zero_grad()
        scaler.scale(actual.loss(0) * (torch.inf if dist.get_rank() == 1 else 1)).backward()
        scaler.step(inner)
        scaler.update()
        inner.zero_grad()
        if step == 1:
            inner.step(lambda step=step: actual.loss(step).backward())
        else:
            optimizer.step(lambda step=step: actual.loss(step).backward())
    assert_same(actual, reference_after(3))


def catching_loop(trainee, batches, fails, *, retries):
    """`fails` maps a batch to the place where rank 1 fails in it, once. Returns the errors."""
    optimizer, errors, waiting = trainee.sgd(), [], list(batches)
    while waiting:
        step = waiting.pop(0)
        place = fails.pop(step, None)
        try:
            optimizer.zero_grad()
            loss = trainee.loss(step)
            if place == "loss":
                fail_on_rank_1()
            loss.backward()
            if place == "clip":
                fail_on_rank_1()
            shardine.clip_grad_norm_(trainee.model.parameters(), 1e9)
            optimizer.step()
        except (OutOfMemoryError, shardine.PeerError) as error:
            errors.append(str(error))
            if retries:
                waiting.insert(0, step)
    return errors


@on_ranks(2, 3)
def test_a_loop_that_catches_errors_stays_on_the_same_batch():
    for retries, kept in [(False, [0, 3, 6]), (True, range(7))]:
        actual, expected = sharded(mlp), unsharded(mlp)
        errors = catching_loop(actual, range(7), {1: "loss", 4: "clip"}, retries=retries)
        assert not catching_loop(expected, kept, {}, retries=False)
        assert_same(actual, expected)
        assert len(errors) == 4
        disagreements = errors[1::2] if dist.get_rank() == 1 else errors[::2]
        assert all("Most likely rank 1 caught an error" in error for error in disagreements)
        if dist.get_rank() != 1:
            assert all("this forward is dropped, because rank 1" in e for e in errors[1::2])


@on_ranks(2, transports=ON_CPU)
def test_a_loop_that_fails_between_micro_batches_stays_on_the_same_batch():
    def loop(trainee, batches, failing=None):
        optimizer, done = trainee.sgd(), []
        for step in batches:
            with contextlib.suppress(OutOfMemoryError, RuntimeError):
                optimizer.zero_grad()
                for micro_batch in range(3):
                    trainee.set_sync(micro_batch == 2)
                    trainee.loss(3 * step + micro_batch).backward()
                    if (step, micro_batch) == failing:
                        fail_on_rank_1()
                optimizer.step()
                done.append(step)
        return done

    actual, expected = sharded(mlp), unsharded(mlp)
    assert loop(actual, range(5), failing=(1, 0)) == loop(expected, [0, 3, 4]) == [0, 3, 4]
    assert_same(actual, expected)


@on_ranks(2, transports=["shared"])
def test_ranks_that_call_different_new_models_of_one_kind_are_told():
    trainees = sharded(mlp), sharded(mlp)
    with pytest.raises(RuntimeError, match="they called different models"):
        trainees[dist.get_rank()].loss(0)
    plain_loop(trainees[0])
    assert_same(trainees[0], reference_after(3))


@on_ranks(2, transports=["shared"])
def test_an_interrupt_just_before_a_rank_enters_the_model_raises_on_all():
    actual = sharded(mlp)
    if dist.get_rank() == 1:
        with (
            mock.patch.object(UnitState, "_enter", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            actual.loss(0)
    else:
        with pytest.raises(RuntimeError, match=r"rank 1 failed.*KeyboardInterrupt"):
            actual.loss(0)
    plain_loop(actual)
    assert_same(actual, reference_after(3))


@on_ranks(1, transports=["shared"])
def test_an_interrupt_while_an_error_is_told_to_the_ranks_is_not_lost():
    class InterruptedTextError(Exception):
        def __str__(self):
            raise KeyboardInterrupt

    def fail(*_):
        raise InterruptedTextError

    actual = sharded(mlp)
    with actual.model.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        actual.loss(0)
    plain_loop(actual)
    assert_same(actual, reference_after(3))


@on_ranks(2, transports=["shared"])
def test_no_forward_is_dropped_after_another_call_or_another_disagreement():
    actual, expected = sharded(mlp), unsharded(mlp)
    state = {"model": actual.model}
    is_first = dist.get_rank() == 0

    loss = actual.loss(0)
    with pytest.raises(RuntimeError, match="ranks disagree"):
        loss.backward() if is_first else actual.loss(1)
    shardine.save("rescued", state)
    actual.loss(0)

    with pytest.raises(RuntimeError, match="ranks disagree") as raised:
        shardine.save("alone", state) if is_first else actual.loss(1)
    assert "Most likely" not in str(raised.value)
    assert_close(full_of(actual.model(batch(0, 0))), expected.model(batch(0, 0)))


@on_ranks(2, transports=["shared"])
def test_a_closure_may_write_what_it_likes_and_its_step_still_counts():
    for package in PACKAGES:
        actual = sharded(mlp)
        optimizer = sgd(actual, package)

        def closure(step, actual=actual, optimizer=optimizer):
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                local(actual.model.head.weight).detach().mul_(1)
            actual.loss(step).backward()

        for step in range(3):
            optimizer.step(functools.partial(closure, step))
        assert_same(actual, reference_after(3))
        if dist.get_rank() == 0:
            optimizer.step(closure=lambda: None)
        with pytest.raises(RuntimeError, match=APART):
            actual.loss(0)
        if dist.get_rank() == 1:
            optimizer.step()


@on_ranks(2, transports=["shared"])
def test_a_load_of_some_weights_does_not_level_the_ranks():
    actual = sharded(mlp)
    weights = copy.deepcopy(actual.model.state_dict())
    step_but_on_rank_1(actual, sgd(actual))
    actual.model.load_state_dict({"first.weight": weights["first.weight"]}, strict=False)
    with pytest.raises(RuntimeError, match="rank 1.*Load a checkpoint"):
        actual.loss(0)


@on_ranks(2, transports=["shared"])
def test_a_failure_between_the_forwards_of_two_models_leaves_the_ranks_on_one_batch():
    first, second = shardine.fully_shard(torch.nn.Linear(5, 5)), sharded(mlp).model
    trained = []
    for step in range(4):
        with contextlib.suppress(OutOfMemoryError, RuntimeError):
            hidden = first(batch(step, 0))
            if step == 1:
                fail_on_rank_1()
            second(hidden).sum().backward()
            trained.append(step)
    assert trained == [0, 3]


@on_ranks(2, transports=["shared"])
def test_a_scaler_that_has_missed_an_update_on_one_rank_catches_up():
    actual, scaler = sharded(mlp), shardine.GradScaler(init_scale=4, growth_interval=1)
    optimizer, trained = sgd(actual), []
    for step in range(5):
        with contextlib.suppress(OutOfMemoryError, RuntimeError):
            optimizer.zero_grad()
            scaler.scale(actual.loss(step)).backward()
            scaler.step(optimizer)
            trained.append(step)
            if step == 0:
                fail_on_rank_1()
            scaler.update()
    assert (trained, scaler.get_scale()) == ([0, 3, 4], 32)

    scaler.update(1 + dist.get_rank())
    scaler.scale(actual.loss(0)).backward()
    with pytest.raises(RuntimeError, match="ranks disagree.*loss scale 1;.*loss scale 2"):
        scaler.step(optimizer)
