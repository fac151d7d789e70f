"""Weights that something other than the optimizer writes, or still sees."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing import assert_close

import shardine
from ranks import ON_CPU, on_ranks
from reference import (
    TORCH_IS_NEW,
    Net,
    Trainee,
    assert_reference,
    batch,
    full_of,
    mlp,
    plain_loop,
    shard_marked,
    sharded,
    unit,
    unsharded,
)
from strategies import STRATEGIES


@on_ranks(2)
def test_a_view_from_before_sharding_is_readable_until_the_weight_trains():
    torch.manual_seed(0)
    model = mlp()
    model.head.bias.requires_grad_(False)
    views, copies = model.state_dict(), {k: v.clone() for k, v in model.state_dict().items()}
    trainee = Trainee(shard_marked(model))
    trainee.loss(0)
    assert_close(views, copies)
    plain_loop(trainee)
    assert_close(views["head.bias"], copies["head.bias"])
    with pytest.raises(RuntimeError, match=r"view of the weight 'head\.weight'.* before sharding"):
        views["head.weight"].sum()


@on_ranks(2)
def test_a_write_to_such_a_view_raises_at_the_next_forward():
    model = mlp().requires_grad_(False)
    view = model.first.weight.data
    shard_marked(model)(batch(0, 0))
    if dist.get_rank() == 1:
        view.mul_(2)
    with pytest.raises(RuntimeError, match=r"'first\.weight'.* was written"):
        model(batch(0, 0))
    model(batch(0, 0))


@on_ranks(2, transports=ON_CPU)
def test_a_write_to_a_flat_buffer_that_held_the_weights_raises_also_after_training():
    model = mlp()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    trainee = Trainee(shard_marked(model))
    plain_loop(trainee)
    flat[-1] += 1
    with pytest.raises(RuntimeError, match=r"'head\.bias'.* was written"):
        trainee.loss(0)
    trainee.loss(0)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@on_ranks(2, 3)
def test_an_embedding_with_max_norm_trains_as_on_the_combined_batch(kind):
    def body(net, x, rank):
        rows = torch.tensor([[0, 1 + rank], [6 - rank, 0]])
        return net.head(net.table(rows).sum(0)) + x.sum()

    def build():
        return Net(body, table=unit(kind(9, 5, max_norm=1.0)), head=nn.Linear(5, 5))

    for strategy in STRATEGIES:
        assert_reference(build, wrap=lambda model, s=strategy: shardine.shard(model, s))
    policy = MixedPrecisionPolicy(param_dtype=torch.float64, cast_forward_inputs=False)
    assert_reference(build, wrap=lambda model: shard_marked(model, mp_policy=policy))


@on_ranks(2)
def test_backward_with_inputs_reaches_a_hooked_weight_and_calls_each_hook_once():
    def loop(trainee):
        seen = []
        weight = trainee.model.first.weight
        weight.register_hook(lambda gradient: seen.append(full_of(gradient).cpu().clone()))
        trainee.model.head.bias.register_post_accumulate_grad_hook(
            lambda parameter: seen.append(full_of(parameter.grad).cpu().clone())
        )
        loss = trainee.loss(0)
        for _ in range(2):
            loss.backward(inputs=list(trainee.model.parameters()), retain_graph=True)
        loss.backward()
        return sorted(seen, key=torch.Tensor.dim)

    assert_reference(mlp, loop)


@on_ranks(2)
def test_a_recomputation_sees_a_weight_that_was_written_after_the_forward():
    def build():
        def body(net, x, _):
            return net.head(torch.utils.checkpoint.checkpoint(net.first, x, use_reentrant=True))

        first = unit(nn.Sequential(nn.Linear(5, 7), nn.Tanh()))
        return Net(body, first=first, head=nn.Linear(7, 5))

    def loop(trainee):
        loss = trainee.mean(lambda rank: trainee.model(batch(0, rank).requires_grad_()).sum())
        with torch.no_grad():
            trainee.model.first[0].weight.mul_(2)
        loss.backward()

    policy = MixedPrecisionPolicy(param_dtype=torch.float64, output_dtype=torch.float32)

    def wrap(model):
        shardine.fully_shard(model.first, mp_policy=policy, reshard_after_forward=False)
        return shardine.fully_shard(model)

    assert_reference(build, loop, wrap=wrap)


@on_ranks(2, transports=("shared", "gloo"))
def test_a_forked_child_never_changes_its_parents_weights():
    trainee = sharded(mlp)
    trainee.loss(0)
    rows = trainee.model.first.weight.detach().to_local()
    array = rows.numpy()
    for write in (lambda: rows.fill_(7), lambda: array.fill(7)):
        if (child := os.fork()) == 0:
            try:
                write()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    assert_close(full_of(trainee.model.first.weight), unsharded(mlp).model.first.weight)


@on_ranks(2, transports=("shared",))
def test_a_forked_child_that_reads_shared_weights_is_told_why_it_cannot():
    trainee = sharded(mlp)
    trainee.loss(0)
    if (child := os.fork()) == 0:
        try:
            trainee.model.first.weight.detach().to_local().sum()
        except RuntimeError as error:
            os._exit(0 if "a forked child used a weight" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@on_ranks(2, transports=ON_CPU)
def test_a_collective_of_torchs_cannot_pass_on_what_one_rank_wrote_and_says_so():
    model = sharded(mlp).model
    message = r"broadcast\(\) got a sharded tensor" if TORCH_IS_NEW else "broadcast_"
    with pytest.raises(RuntimeError, match=message):
        dist.broadcast(model.head.weight.data, 0)
    if not TORCH_IS_NEW:  # it refuses every DTensor
        return
    model = shardine.shard(mlp(), "ddp")
    model.head.weight.data.fill_(1 + dist.get_rank())
    dist.broadcast(model.head.weight.data, 0)
    assert_close(full_of(model.head.weight), torch.ones(5, 7))


@on_ranks(2, 3, transports=ON_CPU)
def test_the_gradient_through_a_full_tensor_is_averaged():
    def build():
        net = mlp()
        net.gains, net.temperature = nn.Parameter(torch.rand(5)), nn.Parameter(torch.rand(()))
        return net

    def loop(trainee):
        def loss(rank):
            net = trainee.model
            scale = full_of(net.gains) * full_of(net.temperature) * full_of(net.head.weight.norm())
            return (net(batch(0, rank)) * scale).square().mean()

        trainee.mean(loss).backward()

    assert_reference(build, loop)


@on_ranks(2)
def test_attributes_of_a_weight_go_into_a_forward_and_come_out():
    def body(net, x, _):
        net.layer.weight.calls += 1
        return net.layer(x)

    model = shard_marked(Net(body, layer=unit(nn.Linear(5, 5)))).float()
    model.layer.weight.calls = 5
    model(batch(0, 0))
    assert model.layer.weight.calls == 6


@on_ranks(2)
def test_a_shard_as_the_data_of_a_plain_tensor_raises_and_changes_nothing():
    plain = nn.Parameter(torch.ones(5, 7))
    with pytest.raises(TypeError, match=r"cannot become the \.data of a plain one"):
        plain.data = sharded(mlp).model.head.weight.data.clone()
    assert plain.sum() == 35


@pytest.mark.parametrize("other", ["second", "head"])
@on_ranks(2, transports=ON_CPU)
def test_two_parameters_in_one_memory_are_refused_across_units(other):
    model = Net(
        None, first=unit(nn.Linear(5, 5)), second=unit(nn.Linear(5, 5)), head=nn.Linear(5, 5)
    )
    getattr(model, other).weight.data = model.first.weight.data
    with pytest.raises(ValueError, match="two parameters in one memory"):
        shard_marked(model)


@on_ranks(2)
def test_an_edit_after_unshard_never_undoes_a_step():
    def loop(trainee):
        model, optimizer = trainee.model, trainee.sgd()
        for edits_first in (False, True):
            trainee.loss(0).backward()
            if not trainee.is_sharded:
                optimizer.step()
                continue
            model.first.unshard()
            actions = [optimizer.step, functools.partial(model.first.weight.data[0].fill_, 0.5)]
            for action in actions[:: -1 if edits_first else 1]:
                action()
            with pytest.raises(RuntimeError, match="'first.weight' .* its shard was written too"):
                model.first.reshard()

    assert_reference(mlp, loop)
