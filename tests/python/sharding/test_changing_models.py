"""A model may change after it is sharded."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import shardine
from ranks import ON_CPU, on_ranks
from reference import (
    Net,
    Trainee,
    assert_reference,
    batch,
    blocks,
    full_of,
    mlp,
    plain_loop,
    sharded,
    training_on,
    unit,
    unsharded,
)


def seed_for(trainee):
    """New parameters take rank 0's values."""
    torch.manual_seed(7 + dist.get_rank() * trainee.is_sharded)


def new_head(model):
    model.head = nn.Sequential(nn.Linear(7, 3), nn.LayerNorm(3))


def new_weight(model):
    model.second.weight = nn.Parameter(torch.randn(7, 7) / 3)


def adapter(model):
    model.first.scale = nn.Parameter(torch.rand(7))
    model.first.register_forward_hook(lambda module, _, y: y * module.scale)


def scaled_copy(model):
    model.second.weight = nn.Parameter(model.second.weight.detach().T * 0.5)


def weight_norm(model):
    parametrizations.weight_norm(model.head)


def pruning(model):
    prune.l1_unstructured(model.second, "weight", 0.3)


@pytest.mark.parametrize("has_trained", [False, True])
@on_ranks(3)
def test_a_new_parameter_is_adopted(has_trained):
    for change in (new_head, new_weight, adapter, scaled_copy):
        print(change)

        def loop(trainee, change=change):
            plain_loop(trainee, steps=2 * has_trained)
            seed_for(trainee)
            change(trainee.model)
            plain_loop(trainee)

        assert_reference(mlp, loop)


@on_ranks(2, transports=ON_CPU)
def test_a_parametrization_may_be_put_on():
    for change in (weight_norm, pruning):
        print(change)

        def loop(trainee, change=change):
            plain_loop(trainee)
            change(trainee.model)
            plain_loop(trainee)

        assert_reference(mlp, loop)


@pytest.mark.parametrize("name", ["second", "head"])
@on_ranks(3, transports=ON_CPU)
def test_a_parametrization_may_be_taken_off(name):
    def squashed(module):
        parametrize.register_parametrization(module, "weight", nn.Tanh())

    for put_on in (parametrizations.weight_norm, squashed):
        print(put_on)

        def build(put_on=put_on):
            net = mlp()
            put_on(getattr(net, name))
            return net

        def loop(trainee):
            plain_loop(trainee)
            parametrize.remove_parametrizations(getattr(trainee.model, name), "weight")
            plain_loop(trainee)

        assert_reference(build, loop)


@pytest.mark.parametrize("package", ["torch", "shardine"])
@on_ranks(2)
def test_an_optimizer_with_a_replaced_parameter_names_the_remedy_and_works_with_it(package):
    def new_optimizer(trainee):
        sgd = (shardine.optim if package == "shardine" else torch.optim).SGD
        return sgd(trainee.model.parameters(), lr=0.1)

    def loop(trainee):
        plain_loop(trainee, stale := new_optimizer(trainee))
        seed_for(trainee)
        new_weight(trainee.model)
        for _ in range(2 * trainee.is_sharded):
            with pytest.raises(RuntimeError, match="'second.weight'.*replaced.*a new optimizer"):
                plain_loop(trainee, stale)
        plain_loop(trainee, new_optimizer(trainee))

    assert_reference(mlp, loop)


@pytest.mark.parametrize("remedy", ["forward", "shard"])
@pytest.mark.parametrize("strategy", ["ddp", "full"])
@on_ranks(2, transports=("shared",))
def test_a_new_module_that_no_forward_has_seen_names_the_remedy_and_works_with_it(strategy, remedy):
    train = training_on(lambda model, x, _: model.probe(model.blocks[0](x)).square().mean())

    def loop(trainee):
        seed_for(trainee)
        trainee.model.probe = nn.Linear(5, 3)
        if trainee.is_sharded:
            with pytest.raises(RuntimeError, match="'probe.weight', which was added.*once.*shard"):
                train(trainee)
            with torch.no_grad():
                trainee.loss(0) if remedy == "forward" else shardine.shard(trainee.model.probe)
        train(trainee)

    assert_reference(blocks, loop, wrap=lambda model: shardine.shard(model, strategy))


@on_ranks(1, 2)
def test_a_cast_after_the_forward_names_the_remedy_and_works_with_it():
    def loop(trainee):
        loss = trainee.loss(0)
        trainee.model.double()
        if trainee.is_sharded:
            with pytest.raises(RuntimeError, match="(Cast|Move) the model before the forward"):
                loss.backward()
        plain_loop(trainee)

    assert_reference(mlp, loop)


@on_ranks(2, transports=("shared",))
def test_an_optimizer_goes_on_after_a_layer_is_removed():
    def loop(trainee):
        plain_loop(trainee, optimizer := trainee.sgd())
        del trainee.model.blocks[0]
        plain_loop(trainee, optimizer)

    assert_reference(blocks, loop, wrap=shardine.shard)


@on_ranks(2, transports=ON_CPU)
def test_a_parameter_on_one_rank_alone_is_refused_until_all_have_it():
    def loop(trainee):
        seed_for(trainee)
        if dist.get_rank() == 0 or not trainee.is_sharded:
            adapter(trainee.model)
        if trainee.is_sharded:
            with pytest.raises(RuntimeError, match="ranks disagree"):
                trainee.loss(0)
            if dist.get_rank() != 0:
                adapter(trainee.model)
        plain_loop(trainee)

    assert_reference(mlp, loop)


@on_ranks(2, transports=("shared",))
def test_a_parameter_from_a_forward_names_the_remedy_and_works_with_it():
    def body(net, x, _):
        if not hasattr(net, "gain"):
            net.gain = nn.Parameter(torch.ones(5))
        return net.linear(x) * net.gain

    def build():
        return Net(body, linear=nn.Linear(5, 5))

    with pytest.raises(RuntimeError, match="'gain' of unit 'Net' was made during.*no_grad"):
        plain_loop(sharded(build))

    def loop(trainee):
        with torch.no_grad():
            trainee.loss(0)
        plain_loop(trainee)

    assert_reference(build, loop)


@on_ranks(2, transports=("shared",))
def test_functional_call_is_refused_and_takes_nothing():
    def loop(trainee):
        other = mlp()
        weights = dict(other.named_parameters())
        if trainee.is_sharded:
            with pytest.raises(RuntimeError, match="give functional_call an unsharded model"):
                torch.func.functional_call(trainee.model, weights, batch(0, 0))
        assert_close(torch.func.functional_call(mlp(), weights, batch(0, 0)), other(batch(0, 0)))
        assert {type(each) for each in other.parameters()} == {nn.Parameter}
        plain_loop(trainee)

    assert_reference(mlp, loop)


@pytest.mark.parametrize("strategy", ["full", "ddp"])
@on_ranks(1, 3)
def test_full_tensors_go_in_and_come_out(strategy):
    def build():
        net = blocks()
        net.blocks[1].up.weight = net.blocks[0].up.weight
        net.register_buffer("count", torch.rand(2))
        return net

    model = sharded(build, lambda model: shardine.shard(model, strategy)).model
    torch.manual_seed(5)
    expected = build().state_dict()
    model.load_state_dict(expected)
    model.count += dist.get_rank()
    tensors, state = dict(shardine.full_tensors(model)), shardine.full_state_dict(model)
    plain_loop(Trainee(model))
    assert {type(each) for each in (*tensors.values(), *state.values())} == {torch.Tensor}
    assert_close(tensors, dict(expected), rtol=0, atol=0)
    on_host = {name: each.cpu() for name, each in expected.items() if dist.get_rank() == 0}
    assert_close(dict(state), on_host, rtol=0, atol=0)
    assert state.get("blocks.0.up.weight") is state.get("blocks.1.up.weight")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@on_ranks(2, transports=ON_CPU)
def test_norms_keep_fp32_statistics_under_a_low_precision_policy(dtype):
    def build():
        return nn.Sequential(
            unit(nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4))),
            nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
            nn.BatchNorm1d(4, affine=False),
            nn.Conv1d(4, 2, 1),
        )

    policy = MixedPrecisionPolicy(param_dtype=dtype)
    model = sharded(build, lambda model: shardine.shard(model, mp_policy=policy)).model
    plain = unsharded(build).model
    x = torch.stack([batch(0, 0), batch(1, 0)])
    for each in (model, plain):
        each(x).float().square().mean().backward()
    assert_close(list(model.buffers()), list(plain.buffers()), rtol=0.03, atol=0.03)
    assert_close(full_of(model[1].weight.grad), plain[1].weight.grad, rtol=0.05, atol=0.03)
    assert model.eval()(x).dtype == dtype


@on_ranks(2, transports=ON_CPU)
def test_torchs_replicate_works_around_sharded_parts():
    def wrap(model):
        shardine.fully_shard(model.second)
        return replicate(model)

    expected, actual = unsharded(mlp), sharded(mlp, wrap)
    for trainee in (expected, actual):
        plain_loop(trainee)
    assert_close(list(map(full_of, actual.model.parameters())), list(expected.model.parameters()))
