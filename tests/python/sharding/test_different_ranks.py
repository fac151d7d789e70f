"""Ranks may run different units, and evaluate by themselves."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardine
from checkpoints import barrier
from ranks import IS_LONG, ON_CPU, on_ranks
from reference import (
    Block,
    Net,
    assert_reference,
    batch,
    blocks,
    full_of,
    plain_loop,
    shard_marked,
    sharded,
    training_on,
    unit,
    unsharded,
)

#: By step and rank, the units that it runs.
ORDERS = {
    "a tower on one rank": lambda _, rank: "abc" if rank == 0 else "bc",
    "a tower on the last rank": lambda _, rank: "abc" if rank == 2 else "bc",
    "a tower in one step": lambda step, rank: "abc" if (step, rank) == (2, 1) else "bc",
    "more calls": lambda _, rank: "aaabc" if rank == 1 else "abc",
    "another order": lambda _, rank: "cba" if rank == 1 else "abc",
    "no unit": lambda step, rank: "" if rank == step % 3 else "abc",
    "an expert each": lambda step, rank: "abc"[(step + rank) % 3],
    "layer drop": lambda step, rank: random.Random(9 * step + rank).choices("abc", k=step % 4),
}


def assert_any_order_trains(
    call=lambda block, x: block(x), frozen="", sample=slice(None), **options
):
    def body(net, x, order):
        x = net.stem(x)
        for name in order:
            x = call(getattr(net, name), x)
        return x

    def build():
        units = {name: unit(Block().requires_grad_(name not in frozen)) for name in "abc"}
        return Net(body, stem=nn.Linear(5, 5), **units)

    for name, order in list(ORDERS.items())[slice(None) if IS_LONG else sample]:
        print(name)

        def loop(trainee, order=order):
            optimizer = trainee.sgd()
            for step in range(5):
                optimizer.zero_grad()
                trainee.mean(
                    lambda r, s=step: trainee.model(batch(s, r), order(s, r)).tanh().mean()
                ).backward()
                optimizer.step()

        assert_reference(build, loop, wrap=lambda model: shard_marked(model, **options))


@pytest.mark.parametrize("reshards", [True, False])
@on_ranks(3)
def test_ranks_may_run_other_units(reshards):
    assert_any_order_trains(
        sample=slice(None, None, 1 if reshards else 3), reshard_after_forward=reshards
    )


@on_ranks(4)
def test_ranks_may_skip_a_unit_that_stays_partly_sharded():
    assert_any_order_trains(sample=slice(1, None, 2), reshard_after_forward=2)


@pytest.mark.parametrize("way", ["frozen", "reentrant", "checkpoint", "parts", "weights"])
@on_ranks(3)
def test_ranks_may_differ_however_they_use_a_unit(way):
    calls = {
        "frozen": lambda block, x: block(x),
        "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
        "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
        "parts": lambda block, x: block.down(block.up(x)),
        "weights": lambda block, x: x @ block.up.weight.T @ block.down.weight.T,
    }
    assert_any_order_trains(
        calls[way], "a" if way == "frozen" else "", slice(list(calls).index(way) % 3, None, 3)
    )


def with_norm():
    net = blocks()
    net.blocks.append(nn.BatchNorm1d(5))
    return net


def evaluate(model, batches):
    model.eval()
    with torch.no_grad():
        outputs = [model(batch(step, 0)) for step in range(batches)]
    model.train()
    return outputs


def plain_copy(model, build):
    plain = build()
    plain.load_state_dict(dict(shardine.full_tensors(model)))
    return plain


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "full"])
@on_ranks(3)
def test_ranks_may_evaluate_unequal_numbers_of_batches(strategy):
    trainee = sharded(with_norm, lambda model: shardine.shard(model, strategy))
    model, batches = trainee.model, (2, 0, 1)[dist.get_rank()]
    for _ in range(2):  # also before the first training
        expected = evaluate(plain_copy(model, with_norm), batches)
        if strategy != "ddp":
            model.unshard(recurse=True)
        actual = evaluate(model, batches)
        barrier()
        model.reshard()
        assert_close(actual, expected)
        plain_loop(trainee)


@on_ranks(2, transports=("shared",))
def test_replicas_evaluate_a_loaded_model_with_rank_zeros_statistics():
    plain_loop(trainee := sharded(with_norm, shardine.shard))
    shardine.save("checkpoint", {"model": trainee.model})
    replicas = sharded(with_norm, lambda model: shardine.shard(model, "ddp")).model
    shardine.load("checkpoint", {"model": replicas})
    assert_close(evaluate(replicas, 1), evaluate(trainee.model, 1))


@on_ranks(2)
def test_a_local_forward_has_the_policys_dtype_and_the_latest_weights():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    trainee = sharded(blocks, lambda model: shardine.shard(model, "ddp", mp_policy=policy))
    for _ in range(2):
        expected = trainee.model(batch(0, 0))
        if dist.get_rank() == 1:
            for model in (trainee.model, copy.deepcopy(trainee.model)):
                with torch.inference_mode():
                    assert torch.equal(model(batch(0, 0)), expected)
                    assert model.head(batch(0, 0)).dtype == torch.bfloat16
        plain_loop(trainee)


@on_ranks(2)
def test_a_step_after_unshard_is_seen_by_the_next_forward():
    def loop(trainee):
        optimizer = trainee.sgd()
        trainee.loss(0).backward()
        if trainee.is_sharded:
            trainee.model.unshard(recurse=True)
        before = evaluate(trainee.model, 1)
        barrier()
        optimizer.step()
        return before, evaluate(trainee.model, 1)

    assert_reference(blocks, loop, wrap=shardine.shard)


@on_ranks(2, transports=ON_CPU)
def test_replicas_are_level_again_after_one_has_edited_a_weight_alone():
    trainee = sharded(blocks, lambda model: shardine.shard(model, "ddp"))
    plain_loop(trainee)
    head = trainee.model.head
    with head.register_forward_pre_hook(lambda m, _: [m.bias.fill_(3), None][1]):
        evaluate(trainee.model, dist.get_rank() == 0)
    trainee.loss(0)
    assert full_of(head.bias).tolist() == [3, 3]


@on_ranks(2, transports=ON_CPU)
def test_a_rank_that_evaluates_shards_alone_explains_why_it_cannot():
    model = sharded(blocks, shardine.shard).model
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"another is stepping.*unshard\(recurse=True\)"):
            evaluate(model, 1)
    else:
        with pytest.raises(RuntimeError, match="ranks disagree"):
            model.head.weight.norm()


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(5, 5)

    def forward(self, x, _=0):
        return self.head(self.blocks(x))

    @torch.no_grad()
    def generate(self, x, steps):
        for _ in range(steps):
            x = self(x).tanh() @ self.head.weight
        return x


@pytest.mark.parametrize("is_root", [True, False])
@pytest.mark.parametrize("strategy", ["ddp", "full"])
@on_ranks(3)
def test_ranks_may_generate_unequal_lengths(is_root, strategy):
    def build():
        return Sampler() if is_root else Net(lambda net, x, _: net.inner(x), inner=Sampler())

    def loop(trainee):
        sampler = trainee.model if is_root else trainee.model.inner
        samples = []
        for lengths in ((1, 4, 2), (3, 1, 0 if strategy == "ddp" else 1)):
            before = shardine.summary()
            samples.append(sampler.generate(batch(0, 0), lengths[dist.get_rank()]))
            assert (shardine.summary() - before).forwards <= 1
            plain_loop(trainee)
        return samples

    assert_reference(build, loop, wrap=lambda model: shardine.shard(model, strategy))


@on_ranks(2)
def test_a_local_forward_that_turns_gradients_on_trains():
    def build():
        net = blocks()
        net.body = torch.enable_grad()(net.body)
        return net

    def loop(trainee):
        if trainee.is_sharded:
            trainee.model = copy.deepcopy(trainee.model)
            with pytest.raises(RuntimeError, match="once with gradients enabled"):
                training_on(loss)(trainee)
            trainee.loss(0)
        training_on(loss)(trainee)

    def loss(model, x, _):
        with torch.no_grad():
            output = model(x)
        return output.square().mean()

    for each in (training_on(loss), loop):
        assert_reference(build, each, wrap=lambda model: shardine.shard(model, "ddp"))


@on_ranks(2, transports=("shared",))
def test_a_copy_of_a_model_generates_with_its_own_weights():
    def build():
        return Net(lambda net, x, _: net.inner(x), inner=Sampler())

    trainee = sharded(build, shardine.shard)
    clone = copy.deepcopy(trainee.model)
    plain_loop(trainee)
    models = (clone, unsharded(build).model)
    assert_close(*(model.inner.generate(batch(0, 0), 2) for model in models))
