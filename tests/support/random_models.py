"""Draws models with ties and containers, ways to shard them, and nested values."""

import functools
import random
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardine
from reference import mesh_of
from strategies import STRATEGIES


class Delays:
    """Holds one rank up, so that the others run as far ahead as the engine lets them."""

    def __init__(self, seed, is_slow):
        self.random = random.Random(seed)
        self.is_slow = is_slow

    def __deepcopy__(self, _):
        return self

    def __call__(self, *_):
        if self.is_slow and self.random.random() < 0.1:
            time.sleep(self.random.choice([0.0002, 0.003]))


def _container(draw, members, as_list, as_dict):
    if draw.random() < 0.5:
        return as_list(members)
    return as_dict([(f"member_{index}", member) for index, member in enumerate(members)])


def members_of(container):
    return list(container.values() if hasattr(container, "values") else container)


class Node(nn.Module):
    """Runs a drawn list of operations on its own weights and its children."""

    def __init__(self, draw, depth, earlier, delay):
        super().__init__()
        self.delay = delay
        linears = [nn.Linear(5, 5, draw.random() < 0.5) for _ in range(draw.randint(1, 2))]
        low_rank = nn.Parameter(torch.randn(draw.choice([1, 2, 7]), 5) / 3)
        if earlier and draw.random() < 0.3:
            linears[0].weight = members_of(draw.choice(earlier).linears)[0].weight
        if earlier and draw.random() < 0.15:
            low_rank = draw.choice(earlier).low_rank
        elif draw.random() < 0.1:
            low_rank = linears[-1].weight
        self.linears = _container(draw, linears, nn.ModuleList, nn.ModuleDict)
        self.tables = _container(draw, [low_rank], nn.ParameterList, nn.ParameterDict)
        self.gain = nn.Parameter(torch.rand(()) + 0.5)
        is_shared = earlier and draw.random() < 0.15
        self.register_buffer("shift", draw.choice(earlier).shift if is_shared else torch.randn(5))
        for parameter in self.parameters():
            parameter.requires_grad_(draw.random() > 0.15)
        children = [
            draw.choice(earlier)
            if earlier and draw.random() < 0.15
            else Node(draw, draw.randrange(depth), earlier, delay)
            for _ in range(draw.randint(depth, 3) if depth else 0)
        ]
        self.below = _container(draw, children, nn.ModuleList, nn.ModuleDict)
        on_own = ["linear", "by_rank", "low_rank", "gain", "in_place", "view_of_weight", "shift"]
        on_child = [
            "call",
            "call",
            "residual",
            "detached",
            "dropped_by_rank",
            "no_grad",
            "checkpoint",
            "reentrant",
            "skipped_by_rank",
            "repeated_by_rank",
            "part",
            "weight",
            "weight_by_rank",
            "kept_inside",
        ]
        self.reverses_by_rank = draw.random() < 0.15
        self.operations = [(draw.choice(on_own), None) for _ in range(draw.randint(1, 3))]
        self.operations += [
            (draw.choice(on_child), draw.randrange(len(children)))
            for _ in range(len(children) * 3 // 2)
        ]
        draw.shuffle(self.operations)
        earlier.append(self)

    @property
    def low_rank(self):
        return members_of(self.tables)[0]

    def forward(self, x, rank):
        for name, index in self.operations[:: -1 if self.reverses_by_rank and rank % 2 else 1]:
            self.delay()
            if self.delay.is_slow and x.requires_grad:
                x.register_hook(self.delay)
            x = (
                self.on_own(name, x, rank)
                if index is None
                else self.on_child(name, members_of(self.below)[index], x, rank)
            )
        return x

    def on_own(self, name, x, rank):
        linears = members_of(self.linears)
        return {
            "linear": lambda: linears[0](x).tanh(),
            "by_rank": lambda: linears[rank % len(linears)](x).tanh(),
            "low_rank": lambda: x + (x @ self.low_rank.T).tanh() @ self.low_rank,
            "gain": lambda: x * self.gain,
            "in_place": lambda: linears[-1](x[None]).add_(x)[0],
            "view_of_weight": lambda: x + self.low_rank[0],
            "shift": lambda: x + self.shift,
        }[name]()

    def on_child(self, name, child, x, rank):
        if name in {"skipped_by_rank", "weight_by_rank"} and rank % 3 == 1:
            return x
        if name in {"weight", "weight_by_rank"}:
            return x + (x @ child.low_rank.T).tanh() @ child.low_rank
        if name == "part":
            return x + members_of(child.linears)[0](x).tanh()
        if name == "kept_inside":
            kept = []
            with members_of(child.linears)[0].register_forward_hook(lambda *a: kept.append(a[2])):
                child(x, rank)
            return x + sum(each.reshape(x.shape).tanh() for each in kept[:1])
        if name == "repeated_by_rank" and rank % 2:
            x = child(x, rank).tanh()
        if name in {"checkpoint", "reentrant"} and x.requires_grad:
            return checkpoint(child, x, rank, use_reentrant=name == "reentrant")
        with torch.set_grad_enabled(torch.is_grad_enabled() and name != "no_grad"):
            y = child(x, rank)
        if name == "call":
            return y
        if name == "dropped_by_rank" and rank % 2:
            return x
        return x + (y.detach() if name == "detached" else y).tanh()


def drawn_model(seed, weights_seed, delay):
    """In double precision, on the default device."""
    draw = random.Random(seed)
    torch.manual_seed(weights_seed)
    torch.set_default_dtype(torch.float64)  # a cast would untie the buffers
    try:
        return Node(draw, draw.choice([1, 1, 2]), [], delay)
    finally:
        torch.set_default_dtype(torch.float32)


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


@functools.cache
def grid(columns):
    return mesh_of(dist.get_world_size() // columns, columns)


def shard_as_drawn(model, seed, ranks):
    """Over `ranks` neighbouring ranks."""
    draw = random.Random(seed)
    mesh, shards = grid(ranks)["shard"], ranks
    if ranks == dist.get_world_size() and draw.random() < 0.2:
        mesh = grid(shards := draw.choice(divisors(ranks)))
    if draw.random() < 0.4:
        shardine.shard(model, draw.choice(STRATEGIES), mesh=mesh)
        return

    def make_unit(modules):
        modules = [each for each in modules if not isinstance(each, shardine.FSDPModule)]
        reshards = draw.choice([None, None, True, False, *divisors(shards)[1:-1]])
        if modules:
            shardine.fully_shard(modules, mesh=mesh, reshard_after_forward=reshards)

    def visit(node):
        children = members_of(node.below)
        for child in children:
            if not isinstance(child, shardine.FSDPModule):
                visit(child)
        if draw.random() < 0.2:
            make_unit(members_of(node.linears))
        if draw.random() < 0.4:
            make_unit([child for child in children if draw.random() < 0.85])
        for child in children:
            if draw.random() < 0.7:
                make_unit([child])

    visit(model)
    if draw.random() < 0.05:  # with two strategies, which a tie between them cannot have
        shardine.shard(model, draw.choice(STRATEGIES), mesh=mesh)
    else:
        make_unit([model])


def drawn_values(shape, contents, depth=3):
    """`shape` draws the types, keys and sizes, and `contents` the numbers and the keys' order."""
    kind = shape.choice([dict, dict, list, tuple, None] if depth else [None])
    if kind is None:
        number = contents.randrange(1000)
        size = shape.choice([(), (0,), (3,), (3,), (2, 2)])
        tensor = torch.full(size, number, dtype=shape.choice([torch.float32, torch.int64]))
        plain = [number, number / 7, f"{number}é", b"%d" % number, number > 500, None, {number}]
        return shape.choice([tensor] * len(plain) + plain)
    keys = shape.sample(["a", "b", "a.b", "1", "", 1, 2, -3, (1, 2)], shape.randint(0, 3))
    members = [(key, drawn_values(shape, contents, depth - 1)) for key in keys]
    if kind is dict:
        contents.shuffle(members)
        return dict(members)
    return kind(value for _, value in members)
