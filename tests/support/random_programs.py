"""A training script that is drawn from a seed, and its comparison with one unsharded process."""

import copy
import functools
import random

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close

import shardine
from interrupts import Interrupt, await_other_ranks
from random_jobs import PlainJob, Rows, ShardedJob, copy_of
from random_models import Delays, Node, divisors, drawn_model, drawn_values, members_of
from reference import batch

ACTIONS = 7
TOLERANCE = 1e-9


class Program:
    """Both sides make the same draws, and `seen` collects what is compared."""

    def __init__(self, seed, job):
        self.seed, self.job, self.draw = seed, job, random.Random(seed)
        world = dist.get_world_size()
        is_slow = self.draw.randrange(4 * world) == dist.get_rank()
        self.delay = Delays(seed, is_slow and job.is_sharded)
        self.build = functools.partial(drawn_model, seed, delay=self.delay)
        self.uses_adam, self.nests_parts = self.chance(0.3), self.chance(0.3)
        self.names, self.saves, self.has_export = [], 0, False
        self.seen = []

    def chance(self, probability):
        return self.draw.random() < probability

    def see(self, what, value):
        self.seen.append((what, value))

    def run(self):
        actions = {
            self.train: 6,
            self.accumulate: 3,
            self.two_forwards: 1,
            self.clip: 1,
            self.use_weights_in_the_loss: 2,
            self.replace_a_parameter: 1,
            self.evaluate_alone: 1,
            self.interrupt: 2,
            self.freeze: 1,
            self.evaluate: 1,
            self.write_and_evaluate: 1,
            self.evaluate_a_copy: 0.5,
            self.read_unsharded: 1,
            self.load_other_weights: 1,
            self.try_a_step_and_go_back: 0.5,
            self.save: 3,
            self.load: 1.5,
            self.export: 1,
            self.load_pretrained: 1,
            self.resume: 2,
        }
        is_meta = self.chance(0.2)
        self.start(is_meta)
        if is_meta:
            self.job.to_empty()
            self.load_other_weights()
        if self.chance(0.7):  # so that an early save holds an optimizer's state
            self.train()
        for action in self.draw.choices(list(actions), list(actions.values()), k=ACTIONS):
            action()
        self.train(clears=False)
        self.see_state()
        self.see("gradients", {name: copy_of(p.grad) for name, p in self.model.named_parameters()})
        if self.names:
            self.see("checkpoints", self.job.checkpoints())
        self.job.finish()
        return self.seen

    # A job's start, and its state.

    def start(self, is_meta):
        """A new model under a new layout, and mostly on all ranks."""
        world = dist.get_world_size()
        size = self.draw.choice(divisors(world)) if self.chance(0.4) else world
        self.job.start(self.build, self.draw.randrange(10**6), size, is_meta)
        self.model = self.job.model
        self.make_optimizer()
        self.change_values()

    def make_optimizer(self):
        package = shardine.optim if self.chance(0.6) and self.job.is_sharded else torch.optim
        lr = self.draw.choice([0.01, 0.02])
        self.optimizer = (
            package.AdamW(self.model.parameters(), lr, eps=1e-3)
            if self.uses_adam
            else package.SGD(self.model.parameters(), lr, momentum=0.5)
        )
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}
        self.state = {"parts": parts} if self.nests_parts else parts

    def change_values(self):
        contents = random.Random(self.draw.random())
        self.state["values"] = drawn_values(random.Random(self.seed), contents)
        self.state["rank"] = dist.get_rank() % self.job.size

    def see_state(self):
        named = dict(self.model.named_parameters(remove_duplicate=False))
        self.see("weights", {name: copy_of(p) for name, p in named.items()})
        self.see("buffers", {name: copy_of(b) for name, b in self.model.named_buffers()})
        self.see("ties", [list(map(id, named.values())).index(id(p)) for p in named.values()])
        states = self.optimizer.state_dict()["state"].items()
        self.see(
            "moments", {i: {k: copy_of(v) for k, v in each.items()} for i, each in states if each}
        )
        self.see("values", copy.deepcopy([self.state["values"], self.state["rank"]]))
        self.see("learning rate", [self.optimizer.param_groups[0]["lr"], self.schedule.last_epoch])

    # Training and evaluation.

    def loss(self):
        return self.loss_of(self.draw.randrange(100))

    def loss_of(self, step):
        outputs = (self.model(batch(step, r).double().requires_grad_(), r) for r in self.job.ranks)
        return sum(output.tanh().square().mean() for output in outputs) / len(self.job.ranks)

    def train(self, clears=True):
        self.loss().backward()
        self.delay()
        self.optimizer.step()
        self.schedule.step()
        if clears:
            self.optimizer.zero_grad(set_to_none=self.chance(0.7))

    def accumulate(self):
        for is_synced in (self.chance(0.5), False)[: self.draw.randint(1, 2)]:
            self.job.set_sync(is_synced)
            self.loss().backward()
        if self.chance(0.4):
            self.draw.choice([self.evaluate, self.save, self.load, self.export])()
        self.job.set_sync(True)
        self.loss().backward()

    def two_forwards(self):
        losses = [self.loss(), self.loss()]
        self.draw.shuffle(losses)
        for loss in losses if self.chance(0.5) else [sum(losses)]:
            loss.backward()

    def clip(self):
        self.loss().backward()
        self.see("norm", float(self.job.clip_grad_norm_(self.model.parameters(), 0.05)))

    def use_weights_in_the_loss(self):
        node = self.draw.choice([each for each in self.model.modules() if isinstance(each, Node)])
        step = self.draw.randrange(100)

        def loss(rank):
            x = self.model(batch(step, rank).double().requires_grad_(), rank).tanh()
            x = members_of(node.linears)[-1](x) @ node.low_rank.T * node.gain
            return x.tanh().square().mean() + node.low_rank.square().mean()

        (sum(map(loss, self.job.ranks)) / len(self.job.ranks)).backward()

    def replace_a_parameter(self):
        node = self.draw.choice([each for each in self.model.modules() if isinstance(each, Node)])
        node.gain = torch.nn.Parameter(torch.tensor(self.draw.random(), dtype=torch.float64))
        self.make_optimizer()
        self.change_values()
        self.train()

    def interrupt(self):
        """Ctrl-C at a random line of a forward or a backward, on some ranks. The batch is lost."""
        line = int(self.draw.choice([100, 1000, 4000]) * self.draw.random())
        world = dist.get_world_size()
        victims = self.draw.sample(range(world), self.draw.randint(1, world))
        step = self.draw.randrange(100)
        if self.job.is_sharded:
            interrupt = Interrupt(line if dist.get_rank() in victims else None)
            interrupt.run(lambda: self.loss_of(step).backward())
            await_other_ranks(self.job.mesh)
        self.model.zero_grad()

    def freeze(self):
        parameter = self.draw.choice(list(self.model.parameters()))
        parameter.requires_grad_(not parameter.requires_grad)

    def evaluate(self):
        self.model.eval()
        with self.draw.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            self.see("output", copy_of(self.model(batch(0, 0).double(), 0)))
        self.model.train()

    def evaluate_alone(self):
        self.job.unshard(recurse=True)
        with torch.no_grad():
            for step in range(dist.get_rank() % 3):
                self.see("a local output", copy_of(self.model(batch(step, 0).double(), step)))
        if self.job.is_sharded:
            self.model.reshard()

    def write_and_evaluate(self):
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            self.delay()
            tensor.data.mul_(0.9)
        self.evaluate()

    def evaluate_a_copy(self):
        self.see("a copy's output", copy_of(copy.deepcopy(self.model)(batch(1, 0).double(), 0)))

    def read_unsharded(self):
        self.job.unshard()
        self.delay()
        self.see("an unsharded weight", copy_of(self.model.low_rank))
        if self.job.is_sharded:
            self.model.reshard()

    # Saves and loads.

    def maybe_unshard(self):
        if self.chance(0.15):
            self.job.unshard()

    def load_other_weights(self):
        other = self.build(weights_seed=self.draw.randrange(100))
        self.job.load_state_dict(other.state_dict(), assign=self.chance(0.3))
        self.see_state()

    def try_a_step_and_go_back(self):
        weights, moments = copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()])
        self.train()
        self.maybe_unshard()
        self.job.load_state_dict(weights, assign=False)
        self.optimizer.load_state_dict(moments)

    def save(self):
        self.saves += 1
        name = self.draw.choice([f"step-{self.saves}"] * 3 + ["last"])
        keep = None if name == "last" else self.draw.choice([None, 1, 2])
        self.change_values()
        self.maybe_unshard()
        self.job.save(name, self.state, keep, in_background=self.chance(0.4))
        self.names = [each for each in self.names if each != name] + [name]
        if keep:
            gone = [each for each in self.names if each != "last"][:-keep]
            self.names = [each for each in self.names if each not in gone]

    def only_model(self):
        return {"parts": {"model": self.model}} if self.nests_parts else {"model": self.model}

    def load(self):
        if not self.names:
            self.save()
            return
        self.change_values()
        self.maybe_unshard()
        state = self.only_model() if self.chance(0.3) else self.state
        self.job.load(self.draw.choice(self.names), state)
        self.see_state()

    def export(self):
        self.maybe_unshard()
        self.job.export(max_file_bytes=self.draw.choice([400, 10**9]))
        self.has_export = True
        self.see("export", self.job.read_export())

    def load_pretrained(self):
        if not self.has_export:
            self.export()
            return
        self.maybe_unshard()
        self.job.load_pretrained()
        self.see_state()

    def resume(self):
        """Nothing of the old job goes on, except its files."""
        from_export = self.chance(0.25)
        if self.chance(0.5) or not (self.has_export if from_export else self.names):
            self.export() if from_export else self.save()
        is_meta = self.chance(0.4)
        self.start(is_meta)
        if is_meta and self.chance(0.5):
            self.job.to_empty()
        if from_export:
            self.job.load_pretrained()
        else:
            if self.chance(0.3):
                self.state["values"] = None
            name = self.draw.choice(self.names)
            if is_meta and self.chance(0.9):  # an optimizer's parameters need their memory first
                self.job.load(name, self.only_model())
            self.job.load(name, self.state)
        self.see_state()


def assert_matches(actual, expected, path):
    if isinstance(actual, Rows):
        actual, expected = actual.values, expected[actual.index]
    assert type(actual) is type(expected), f"{path}: {actual!r}, expected {expected!r}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{path}: {[*actual]}, expected {[*expected]}"
        for key in expected:
            assert_matches(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert_matches(dict(enumerate(actual)), dict(enumerate(expected)), path)
    elif isinstance(expected, float):
        assert abs(actual - expected) <= TOLERANCE, f"{path}: {actual}, expected {expected}"
    elif isinstance(expected, Tensor):
        actual, expected = actual.cpu(), expected.cpu()
        is_alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if not (is_alike and actual.allclose(expected, TOLERANCE, TOLERANCE)):  # the quick way
            assert_close(
                actual, expected, rtol=TOLERANCE, atol=TOLERANCE, msg=lambda m: f"{path}: {m}"
            )
    else:
        assert actual == expected, f"{path}: {actual!r}, expected {expected!r}"


def run_against_reference(seed, folder):
    """Collective."""
    expected = Program(seed, PlainJob()).run()
    actual = Program(seed, ShardedJob(folder)).run()
    for index, ((what, value), (_, reference)) in enumerate(zip(actual, expected, strict=True)):
        assert_matches(value, reference, f"observation {index}, {what}")
