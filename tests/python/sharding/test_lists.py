"""`fully_shard([...])`: one unit of many modules."""

import collections
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import shardine
from ranks import on_ranks
from reference import Block, Net, assert_reference, batch


def in_turn(net, x, _):
    for block in net.blocks:
        x = block(x)
    return x


def recomputed(net, x, _):
    for block in net.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def chain(length, body=in_turn, block=Block):
    return Net(body, blocks=nn.ModuleList(block() for _ in range(length)))


def as_one_list(model, **options):
    shardine.fully_shard(list(model.blocks), **options)
    return shardine.fully_shard(model)


def step(model):
    model(batch(0, dist.get_rank())).sum().backward()


@on_ranks(2, transports=("gloo",))
def test_ten_times_the_modules_take_ten_times_the_operations():
    def operations(length, body):
        model = as_one_list(chain(length, body))
        step(model)
        with profile() as trace:
            step(model)
        return sum(event.name.startswith("aten::") for event in trace.events())

    for body in (in_turn, recomputed):
        assert operations(30, body) < 11 * operations(3, body), body


@on_ranks(1, transports=("shared",))
def test_ten_times_the_modules_take_ten_times_the_python_calls():
    def calls(length):
        model, counts = chain(length), collections.Counter()
        for name, action in {
            "wrap": as_one_list,
            "first step": step,
            "sync": lambda model: model.set_requires_gradient_sync(True),
            "cast": nn.Module.double,
        }.items():
            sys.setprofile(lambda *_, name=name: counts.update([name]))
            action(model)
            sys.setprofile(None)
        return counts

    calls(2)  # fills caches
    small, large = calls(20), calls(200)
    assert all(large[name] < 10.5 * small[name] for name in small), (small, large)


@on_ranks(2, transports=("gloo",))
def test_a_list_is_all_gathered_once_in_a_pass_whatever_runs_between_its_modules():
    def received(units):
        model = chain(6, block=lambda: Block(4000))
        for unit in [*units(list(model.blocks)), model]:
            shardine.fully_shard(unit)
        step(model)
        before = shardine.summary()
        step(model)
        return (shardine.summary() - before).bytes_received

    apart = received(lambda blocks: blocks)
    assert received(lambda blocks: [blocks[::3], blocks[1::3], blocks[2::3]]) < 1.05 * apart


@on_ranks(2)
def test_a_list_is_unsharded_from_its_first_forward_to_its_last():
    def body(net, x, _):
        first, second = net.blocks
        views = []
        with first.register_forward_hook(lambda *_: views.append(second.down.bias.data)):
            x = first(x) + views[0]
        x = second(x)
        if isinstance(first, shardine.FSDPModule):
            with pytest.raises(RuntimeError, match="was read while it is sharded"):
                views[0].clone()
        return x

    assert_reference(lambda: chain(2, body), wrap=as_one_list)


@on_ranks(2)
def test_a_parent_may_use_the_weights_of_a_list_whose_output_it_drops():
    def body(net, x, _):
        net.blocks[0](x)
        return x.requires_grad_() @ net.blocks[1].up.weight.T

    assert_reference(lambda: chain(2, body), wrap=as_one_list)


class Shrinking(Block):
    """Its edit counts each time that it runs."""

    def forward(self, x):
        self.down.bias.data.mul_(0.9)
        return super().forward(x)


class Lending(Block):
    def forward(self, x):
        return self.down.bias[None]


class Failing(Block):
    def forward(self, x):
        raise KeyError


def with_edits(net, x, rank):
    return net.shrinking(in_turn(net, net.shrinking(x), rank))


def with_a_recomputed_edit(net, x, rank):
    return in_turn(net, checkpoint(net.shrinking, x, use_reentrant=False), rank)


def with_a_view_of_a_weight(net, x, rank):
    y = in_turn(net, x, rank)
    view = net.lending(x)
    for _ in range(2):  # which ends the list's call
        y = net.blocks[0](y)
    return net.apart(y) * view


def with_a_caught_error(net, x, rank):
    x = net.shrinking(x)
    with pytest.raises(KeyError):
        net.failing(x)
    return in_turn(net, x, rank)


def with_a_penalty(net, x, _):
    y = net.blocks[0](x.requires_grad_())
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return net.apart(net.blocks[1](y)) + net.apart(slope)


def twice(net, x, rank):
    return net.apart(in_turn(net, in_turn(net, in_turn(net, x, rank), rank), rank))


@on_ranks(2)
def test_a_list_trains_as_unsharded_when_only_some_of_its_modules_run():
    def wrap(model, reshards):
        members = [*model.blocks, model.shrinking, model.lending, model.failing]
        shardine.fully_shard(members, reshard_after_forward=reshards)
        shardine.fully_shard(model.apart)
        return shardine.fully_shard(model)

    def loop(trainee):
        """Every rank has the same batch, and so makes as many edits as one process."""
        optimizer = trainee.sgd()
        for index in range(3):
            optimizer.zero_grad()
            trainee.model(batch(index, 0)).tanh().mean().backward()
            optimizer.step()

    bodies = [with_a_view_of_a_weight, with_a_penalty, twice]
    if torch.get_default_device().type == "cpu":  # else an edit through `.data` is refused
        bodies += [with_edits, with_a_recomputed_edit, with_a_caught_error]
    for body in bodies:

        def build(body=body):
            model = chain(2, body)
            model.shrinking, model.lending, model.failing = Shrinking(), Lending(), Failing()
            model.apart = Block()
            return model

        for reshards in (True, False):
            assert_reference(build, loop, wrap=lambda model, r=reshards: wrap(model, r))


@on_ranks(1, transports=("shared",))
def test_a_long_list_has_a_short_name():
    assert "blocks.0, blocks.1 and 48 more " in shardine.describe(as_one_list(chain(50)))
