"""Random models, units and loops, with one rank delayed at random, against the unsharded model.

Every rank draws the same program from a seed. SHARDINE_TEST_PROGRAMS sets how many are tried.
"""

import copy
import os
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardine
from ranks import on_ranks
from reference import assert_reference, batch, whole


class Delays:
    """Holds one rank up, so that the others run as far ahead as the engine lets them."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.is_slow = False

    def __deepcopy__(self, _):
        return self

    def __call__(self, *_):
        if self.is_slow and self.random.random() < 0.15:
            time.sleep(self.random.choice([0.0002, 0.003]))


class Node(nn.Module):
    """Runs a drawn list of operations on its own weights and its children."""

    def __init__(self, draw, depth, earlier, delay):
        super().__init__()
        self.delay = delay
        self.own = nn.ModuleList(nn.Linear(5, 5) for _ in range(draw.randint(1, 3)))
        self.low_rank = nn.Parameter(torch.randn(draw.choice([1, 2, 7]), 5) / 3)
        self.gain = nn.Parameter(torch.rand(()) + 0.5)
        if earlier and draw.random() < 0.3:
            self.own[0].weight = draw.choice(earlier).own[0].weight
        for parameter in self.parameters():
            parameter.requires_grad_(draw.random() > 0.15)
        self.below = nn.ModuleList()
        for _ in range(draw.randint(depth > 1, 3) if depth else 0):
            is_shared = earlier and draw.random() < 0.15
            self.below.append(
                draw.choice(earlier) if is_shared else Node(draw, depth - 1, earlier, delay)
            )
        on_own = ["linear", "by_rank", "low_rank", "gain", "in_place", "view_of_weight"]
        on_child = [
            "call",
            "call",
            "residual",
            "detached",
            "dropped_by_rank",
            "no_grad",
            "checkpoint",
            "reentrant",
        ]
        self.operations = [(draw.choice(on_own), None) for _ in range(draw.randint(1, 3))]
        self.operations += [
            (draw.choice(on_child), draw.randrange(len(self.below)))
            for _ in range(len(self.below) * 3 // 2)
        ]
        draw.shuffle(self.operations)
        self.is_unit = draw.random() < 0.7
        self.reshards = draw.choice([None, None, True, False])
        earlier.append(self)

    def forward(self, x, rank):
        for name, index in self.operations:
            self.delay()
            if x.requires_grad:
                x.register_hook(self.delay)
            x = (
                self.on_own(name, x, rank)
                if index is None
                else self.on_child(name, self.below[index], x, rank)
            )
        return x

    def on_own(self, name, x, rank):
        return {
            "linear": lambda: self.own[0](x).tanh(),
            "by_rank": lambda: self.own[rank % len(self.own)](x).tanh(),
            "low_rank": lambda: x + (x @ self.low_rank.T).tanh() @ self.low_rank,
            "gain": lambda: x * self.gain,
            "in_place": lambda: self.own[-1](x[None]).add_(x)[0],
            "view_of_weight": lambda: x + self.low_rank[0],
        }[name]()

    def on_child(self, name, child, x, rank):
        if name in {"checkpoint", "reentrant"} and x.requires_grad:
            return checkpoint(child, x, rank, use_reentrant=name == "reentrant")
        with torch.set_grad_enabled(torch.is_grad_enabled() and name != "no_grad"):
            y = child(x, rank)
        if name == "call":
            return y
        if name == "dropped_by_rank" and rank % 2:
            return x
        return x + (y.detach() if name == "detached" else y).tanh()


def shard_drawn_units(model):
    def visit(node):
        for child in node.below:
            visit(child)
        if (node.is_unit or node is model) and not isinstance(node, shardine.FSDPModule):
            shardine.fully_shard(node, reshard_after_forward=node.reshards)

    visit(model)
    return model


class Loop:
    """What a training script may do between two steps. Each action returns what is compared."""

    def __init__(self, trainee, draw, package, delay):
        self.trainee, self.model, self.draw, self.delay = trainee, trainee.model, draw, delay
        self.optimizer = package.SGD(self.model.parameters(), lr=0.02, momentum=0.5)

    def loss(self):
        step = self.draw.randrange(100)
        return self.trainee.mean(
            lambda rank: (
                self.model(batch(step, rank).double().requires_grad_(), rank).tanh().square().mean()
            )
        )

    def train(self):
        self.loss().backward()
        self.delay()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self.draw.random() < 0.7)

    def accumulate(self):
        for is_synced in (self.draw.random() < 0.5, False, True):
            self.trainee.set_sync(is_synced)
            self.loss().backward()

    def two_forwards(self):
        losses = [self.loss(), self.loss()]
        self.draw.shuffle(losses)
        for loss in losses if self.draw.random() < 0.5 else [sum(losses)]:
            loss.backward()

    def evaluate(self):
        with self.draw.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            return self.model(batch(0, 0).double(), 0).detach().clone()

    def write_and_evaluate(self):
        for parameter in self.model.parameters():
            self.delay()
            parameter.data.mul_(0.9)
        return self.evaluate()

    def freeze(self):
        parameter = self.draw.choice(list(self.model.parameters()))
        parameter.requires_grad_(not parameter.requires_grad)

    def read_unsharded(self):
        if self.trainee.is_sharded:
            self.model.unshard()
        self.delay()
        weight = self.model.low_rank.detach().clone()
        if self.trainee.is_sharded:
            self.model.reshard()
        return weight

    def clip(self):
        self.loss().backward()
        return whole(
            (shardine if self.trainee.is_sharded else nn.utils).clip_grad_norm_(
                self.model.parameters(), 0.05
            )
        ).double()

    def evaluate_a_copy(self):
        return copy.deepcopy(self.model)(batch(1, 0).double(), 0).detach()

    def run(self):
        actions = [self.train] * 4 + [
            self.accumulate,
            self.two_forwards,
            self.evaluate,
            self.write_and_evaluate,
            self.freeze,
            self.read_unsharded,
            self.clip,
            self.evaluate_a_copy,
        ]
        return [self.draw.choice(actions)() for _ in range(7)]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@on_ranks(1, 2, 3, 4)
def test_any_program_ends_as_it_would_unsharded():
    size = dist.get_world_size()
    for seed in range(
        size * 100_000, size * 100_000 + int(os.environ.get("SHARDINE_TEST_PROGRAMS", "4"))
    ):
        delay = Delays(seed)

        def build(seed=seed, delay=delay):
            draw = random.Random(seed)
            return Node(draw, draw.choice([1, 2, 2]), [], delay).double()

        def loop(trainee, seed=seed, delay=delay):
            delay.is_slow = trainee.is_sharded and dist.get_rank() == seed % size
            package = shardine.optim if trainee.is_sharded and seed % 3 else torch.optim
            return Loop(trainee, random.Random(seed), package, delay).run()

        try:
            assert_reference(build, loop, 1e-9, shard_drawn_units)
        except Exception as error:
            raise AssertionError(f"program {seed}") from error
