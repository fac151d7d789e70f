"""Ctrl-C at any line. SHARDINE_TEST_INTERRUPTS sets how many lines of each action are tried."""

import copy
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardine
from interrupts import Interrupt, await_other_ranks
from ranks import on_ranks, run_ranks
from reference import (
    Net,
    assert_same,
    full_of,
    mlp,
    plain_loop,
    shard_marked,
    sharded,
    unit,
    unsharded,
)

TRIES = int(os.environ.get("SHARDINE_TEST_INTERRUPTS", "4"))


def recomputing():
    def body(net, x, _):
        hidden = checkpoint(net.first, x.requires_grad_(), use_reentrant=False)
        return net.head(checkpoint(net.second, hidden.tanh(), use_reentrant=True))

    model = mlp()
    return Net(body, first=unit(model.first), second=unit(model.second), head=model.head)


class Job:
    """Each public method is an action to interrupt."""

    def __init__(self, build=mlp, **options):
        self.trainee = sharded(build, lambda model: shard_marked(model, **options))
        self.expected, self.model = unsharded(build), self.trainee.model
        self.optimizer = shardine.optim.SGD(self.model.parameters(), 0.1)
        self.torchs = torch.optim.SGD(self.model.parameters(), 0.1)
        self.scaler = shardine.GradScaler(growth_interval=3, init_scale=4, growth_factor=1.01)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}
        self.model.second.register_forward_hook(lambda *_: None)
        self.model.head.bias.register_post_accumulate_grad_hook(lambda _: None)
        shardine.save("first", self.state)

    def train(self):
        self.optimizer.zero_grad()
        self.trainee.loss(0).backward()
        shardine.clip_grad_norm_(self.model.parameters(), 1e9)
        self.optimizer.step()

    def train_with_torch(self):
        self.torchs.zero_grad(set_to_none=False)
        self.trainee.loss(0).backward()
        self.torchs.step()

    def train_scaled(self):
        self.optimizer.zero_grad()
        self.scaler.scale(self.trainee.loss(0)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def accumulate(self):
        self.model.zero_grad()
        for is_last in (False, True):
            self.model.set_requires_gradient_sync(is_last)
            self.trainee.loss(0).backward()

    def unshard(self):
        self.model.unshard()
        self.model.second.unshard()
        self.model.second.reshard()
        self.model.reshard()

    def save(self):
        shardine.save("last", self.state)

    def async_save(self):
        shardine.async_save("last", self.state).wait()

    def load(self):
        shardine.load("first", self.state)

    def state_dicts(self):
        self.model.load_state_dict(self.model.state_dict())
        self.optimizer.load_state_dict(self.optimizer.state_dict())

    def _weights(self):
        self.model.reshard()
        self.model.second.reshard()
        return {name: full_of(p.detach()).clone() for name, p in self.model.named_parameters()}

    def _check_next_step(self, step):
        """From whatever weights the model has now."""
        self.model.set_requires_gradient_sync(True)
        self.expected.model.load_state_dict(self._weights())
        plain_loop(self.expected, torch.optim.SGD(self.expected.model.parameters(), 0.1), steps=1)
        step()
        assert_same(self.trainee, self.expected)


def any_rank(flag):
    flags = [None] * dist.get_world_size()
    with torch.device("cpu"):
        dist.all_gather_object(flags, flag)
    return any(flags)


def recover(job, step):
    """Takes the next step. It may be refused once, with an error that says what to do."""
    error = Interrupt().run(lambda: job._check_next_step(step))
    await_other_ranks()
    if any_rank(error is not None):
        if dist.get_world_size() > 1:
            assert "[shardine." in str(error), repr(error)
            job.load()
        else:
            assert "update() was not called" in str(error), repr(error)
        job._check_next_step(step)


def interrupt_everywhere(job, action, victims, *, by_opcode=False):
    """`victims` are "one" rank, "all" at the same line, or "each" at a line of its own."""
    step = action if action.__name__.startswith("train") else job.train
    action()
    counter = Interrupt(by_opcode=by_opcode)
    assert counter.run(action) is None
    draw = random.Random(dist.get_rank() if victims == "each" else 0)
    shares = [(index + draw.random()) / TRIES for index in range(TRIES)]
    for share in draw.sample(shares, TRIES):
        is_victim = victims != "one" or dist.get_rank() == dist.get_world_size() - 1
        interrupt = Interrupt(
            int(share * counter.count) if is_victim else None, by_opcode=by_opcode
        )
        interrupt.run(action)
        await_other_ranks()
        for module in (job.model, job.model.second):  # it raises if only some ranks have unsharded
            Interrupt().run(module.reshard)
            await_other_ranks()
        try:
            recover(job, step)
            if action.__name__.endswith("save"):
                job.save()
                shardine.load("last", job.state)
        except Exception as error:
            raise AssertionError(f"{action.__name__}, interrupted at {interrupt.place}") from error
    job.save()


ACTIONS = [name for name in vars(Job) if not name.startswith("_")]


def interrupt_each_action(victims):
    # The simulated accelerator is slow, and differs only in its passes.
    for name in ACTIONS if torch.get_default_device().type == "cpu" else ["train"]:
        job = Job()
        interrupt_everywhere(job, getattr(job, name), victims)


@pytest.mark.parametrize(
    ("size", "transport", "victims"),
    [
        (1, "shared", "one"),
        (2, "shared", "one"),
        (2, "shared", "all"),
        (2, "gloo", "each"),
        (2, "accelerator", "one"),
    ],
)
def test_after_an_interrupt_the_next_step_is_right_or_raises(size, transport, victims):
    run_ranks(interrupt_each_action, {"victims": victims}, size, transport)


@on_ranks(1, 2, transports=["shared"])
def test_an_interrupt_may_come_between_any_two_bytecodes_and_in_a_recomputation():
    job = Job(recomputing)
    interrupt_everywhere(job, job.train, "one", by_opcode=True)
    policy = shardine.MixedPrecisionPolicy(param_dtype=torch.float32, output_dtype=torch.float32)
    job = Job(mp_policy=policy, reshard_after_forward=False)
    interrupt_everywhere(job, job.train, "one")


@on_ranks(1, transports=["shared"])
def test_an_interrupt_in_the_first_step_or_in_a_load_loses_nothing():
    counter = Interrupt()
    counter.run(Job().train)
    for at in random.Random(0).sample(range(counter.count), min(TRIES, counter.count)):
        job = Job()
        Interrupt(at).run(job.train)
        job._check_next_step(job.train)

    job.load()
    saved = job._weights()
    counter = Interrupt()
    counter.run(job.load)
    for at in range(counter.count - 1, 0, -max(1, counter.count // (4 * TRIES))):
        job.train()
        trained, interrupt = job._weights(), Interrupt(at)
        interrupt.run(job.load)
        weights = job._weights()
        is_loaded = all(weights[name].equal(saved[name]) for name in saved)
        assert_close(weights, saved if is_loaded else trained, msg=interrupt.place)


@on_ranks(2)
def test_a_loop_that_retries_an_interrupted_batch_ends_on_the_reference():
    actual, expected = sharded(mlp), unsharded(mlp)
    optimizer = actual.sgd()

    def gradients(step):
        optimizer.zero_grad()
        actual.loss(step).backward()

    gradients(0)
    counter = Interrupt()
    counter.run(lambda: gradients(0))
    for step in range(2 * TRIES):
        at = counter.count * step // (2 * TRIES) if dist.get_rank() == 1 else None
        for interrupt in (Interrupt(at), Interrupt(), Interrupt(), None):
            error = interrupt.run(lambda step=step: gradients(step)) or Interrupt().run(
                lambda: shardine.clip_grad_norm_(actual.model.parameters(), 1e9)
            )
            if error is None:
                break
        optimizer.step()
    plain_loop(expected, steps=2 * TRIES)
    assert_same(actual, expected, tolerance=1e-4)


@on_ranks(1, 2, transports=["shared"])
def test_a_real_signal_leaves_training_and_saving_to_go_on():
    job, draw = Job(), random.Random(dist.get_rank())
    signal.signal(signal.SIGALRM, signal.default_int_handler)

    def train_until_interrupted():
        signal.setitimer(signal.ITIMER_REAL, draw.uniform(0.0001, 0.01))
        deadline = time.monotonic() + 1  # Python drops an interrupt that lands in a destructor
        while time.monotonic() < deadline:
            job.train()

    for _ in range(3 * TRIES):
        try:
            try:
                train_until_interrupted()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except (KeyboardInterrupt, RuntimeError):
            torch.set_grad_enabled(True)
        await_other_ranks()
        recover(job, job.train)
    weights = copy.deepcopy(job._weights())
    job.save()
    job.train()
    shardine.load("last", job.state)
    assert_close(job._weights(), weights)
