"""A gradient that waits to be reduced is read, scaled and cleared as under DDP."""

import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing import assert_close

import shardine
from ranks import ON_CPU, on_ranks
from reference import assert_reference, batch, full_of, mlp, shard_marked, sharded, unsharded


def drop_each(model):
    for parameter in model.parameters():
        parameter.grad = None


def zero_each(model):
    for parameter in model.parameters():
        if (gradient := parameter.grad) is not None:
            (gradient.data if gradient.is_cpu else gradient).zero_()


CLEARS = [
    lambda model: model.zero_grad(),
    lambda model: model.zero_grad(set_to_none=False),
    lambda model: torch.optim.SGD(model.parameters()).zero_grad(),
    lambda model: torch.optim.SGD(model.parameters(), foreach=True).zero_grad(set_to_none=False),
    lambda model: shardine.optim.SGD(model.parameters()).zero_grad(),
    lambda model: shardine.optim.SGD(model.parameters()).zero_grad(set_to_none=False),
    drop_each,
    zero_each,
]


def backward(trainee, step, syncs):
    trainee.set_sync(syncs)
    trainee.loss(step).backward()


@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
@on_ranks(2)
def test_zero_grad_discards_a_batch(reduce_dtype):
    policy = MixedPrecisionPolicy(reduce_dtype=reduce_dtype)
    for clear, has_reduced, after_forward in itertools.product(CLEARS, *[(False, True)] * 2):

        def loop(trainee, clear=clear, has_reduced=has_reduced, after_forward=after_forward):
            backward(trainee, 0, syncs=has_reduced)
            backward(trainee, 1, syncs=False)
            trainee.set_sync(True)
            loss = trainee.loss(2) if after_forward else None
            clear(trainee.model)
            (loss if after_forward else trainee.loss(2)).backward()

        assert_reference(mlp, loop, wrap=lambda model: shard_marked(model, mp_policy=policy))


@on_ranks(2)
def test_it_shows_as_this_ranks_full_gradient_and_can_be_scaled():
    own = unsharded(mlp).model
    own(batch(0, dist.get_rank())).square().mean().backward()

    def loop(trainee):
        backward(trainee, 0, syncs=False)
        for parameter, expected in zip(trainee.model.parameters(), own.parameters(), strict=True):
            if trainee.is_sharded:
                assert_close(parameter.grad, expected.grad)
            parameter.grad *= 0.5
        backward(trainee, 1, syncs=True)

    assert_reference(mlp, loop)


@on_ranks(2)
def test_it_outlasts_a_move_that_changes_nothing():
    def loop(trainee):
        backward(trainee, 0, syncs=True)
        backward(trainee, 1, syncs=False)
        trainee.model.float()
        backward(trainee, 2, syncs=True)

    assert_reference(mlp, loop)


@on_ranks(2)
def test_a_step_on_it_or_an_edit_that_cannot_be_kept_raises():
    trainee = sharded(mlp)
    backward(trainee, 0, syncs=True)
    backward(trainee, 1, syncs=False)
    for package in (torch, shardine):
        with pytest.raises(RuntimeError, match="not reduced yet"):
            package.optim.SGD(trainee.model.parameters()).step()
        with pytest.raises(RuntimeError, match="not reduced yet"):
            package.optim.SGD(trainee.model.parameters()).step(lambda: 0.0)
    with pytest.raises(RuntimeError, match="not reduced yet"):
        shardine.clip_grad_norm_(trainee.model.parameters(), 1.0)
    trainee.model.head.weight.grad.mul_(2)
    with pytest.raises(RuntimeError, match=r"'head\.weight'.* while it was not reduced"):
        trainee.loss(2)


@on_ranks(2)
def test_it_never_reaches_a_shard_and_pickles_and_prints_as_a_plain_tensor():
    trainee = sharded(mlp)
    backward(trainee, 0, syncs=False)
    weight = trainee.model.head.weight
    for write in (
        lambda: weight.data.add_(weight.grad * 0.1),
        lambda: torch._foreach_add_([weight.data], [weight.grad]),
        lambda: setattr(weight, "data", weight.grad.clone()),
        lambda: setattr(weight, "grad", weight.grad.clamp(-1, 1)),
    ):
        with pytest.raises(RuntimeError, match="not reduced yet"):
            write()
    norm = weight.grad.norm().cpu()
    assert f"{norm:.3f}" == f"{norm.item():.3f}"
    assert type(pickle.loads(pickle.dumps(norm))) is torch.Tensor


@pytest.mark.parametrize("is_apart", [False, True])
@on_ranks(2, transports=ON_CPU)
def test_a_penalty_on_the_weights_accumulates_beside_it_and_is_cleared_with_it(is_apart):
    def loop(trainee):
        for step in range(5):
            trainee.set_sync(step == 4)
            loss = trainee.loss(step)
            penalty = sum(full_of(p.square().sum()) for p in trainee.model.parameters())
            for each in (loss, penalty) if is_apart else (loss + penalty,):
                each.backward()
            if step == 1:
                trainee.model.zero_grad()

    assert_reference(mlp, loop)
