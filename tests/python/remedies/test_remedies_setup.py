"""After a model, a device, an optimizer or a comparison is refused, each remedy trains."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

import accelerator
import shardine
from ranks import ON_ACCELERATOR, on_ranks, run_alone
from reference import (
    Trainee,
    assert_reference,
    assert_same,
    batch,
    local,
    mesh_of,
    mlp,
    plain_loop,
    shard_marked,
    sharded,
    unsharded,
)


def refused(message):
    return pytest.raises((RuntimeError, TypeError, ValueError), match=message)


def a_computed_parameter_becomes_a_leaf():
    def wrap(model):
        model.head._parameters["weight"] = model.head.weight * 1
        with refused("is the result of an operation. Register a leaf"):
            shardine.shard(model)
        model.head.weight = nn.Parameter(model.head.weight.detach())
        return shardine.shard(model)

    assert_reference(mlp, wrap=wrap)


def a_module_is_sharded_once():
    def wrap(model):
        shard_marked(model)
        for module in (model, model.first):
            with refused("is sharded already. Shard a module once"):
                shardine.fully_shard(module)
        return model

    assert_reference(mlp, wrap=wrap)


def a_method_of_fsdp2_is_left_out_or_called_under_torchs_fully_shard():
    def calling(call, fully_shard):
        def wrap(model):
            torch.manual_seed(0)  # FSDP2 does not take rank 0's weights
            call(model := shard_marked(mlp(), fully_shard, mesh=mesh_of(2)))
            return model

        return wrap

    for message, call in [
        ("needs the inner state of torch's FSDP2", lambda model: model._get_fsdp_state()),
        (
            "is not supported. Remove the call, or use torch's fully_shard",
            lambda model: model.set_keep_unsharded_storage(False),
        ),
    ][: 2 if hasattr(fsdp.FSDPModule, "set_keep_unsharded_storage") else 1]:
        print(message)
        actual, expected = sharded(mlp), unsharded(mlp)
        with refused(message):
            call(actual.model)
        plain_loop(actual)
        plain_loop(expected)
        assert_same(actual, expected)
        assert_reference(mlp, wrap=calling(call, fsdp.fully_shard))


def a_shape_is_changed_before_sharding_and_values_are_copied():
    def narrow():
        model = mlp()
        for each in model.head.parameters():
            each.data = each.data[:3].clone()
        return model

    def loop(trainee):
        with torch.no_grad():
            bias = local(trainee.model.head.bias)
            bias.copy_(torch.ones_like(bias))
        plain_loop(trainee)

    spoiled = sharded(mlp)
    local(spoiled.model.head.bias).data = torch.ones(1)
    with refused(r"shard of .* has shape \[1\].*Change shapes before sharding.*copy_"):
        spoiled.loss(0)
    assert_reference(narrow, loop)


def each_trained_parameter_is_listed_once():
    def loop(trainee):
        parameters = list(trainee.model.parameters())
        for message, wrong in [
            ("empty parameter list", []),
            ("parameter group", [{"params": parameters}, {"params": parameters[:1]}]),
            ("leaf", [parameters[0] * 2]),
            ("[Tt]ensor", [trainee.model]),
        ]:
            print(message)
            with refused(message):
                shardine.optim.SGD(wrong, lr=0.1)
        library = shardine if trainee.is_sharded else torch
        groups = [{"params": parameters[1:]}, {"params": parameters[:1]}]
        plain_loop(trainee, library.optim.SGD(groups, lr=0.1))

    assert_reference(mlp, loop)


def a_scaler_loads_the_state_of_an_enabled_one():
    scaler = shardine.GradScaler("cpu", init_scale=4.0)
    with refused("the state dict lacks.*disabled instance"):
        scaler.load_state_dict(shardine.GradScaler("cpu", enabled=False).state_dict())
    assert scaler.scale(torch.ones(())) == 4
    scaler.load_state_dict(shardine.GradScaler("cpu", init_scale=8.0).state_dict())
    assert scaler.scale(torch.ones(())) == 8


CASES = [
    a_computed_parameter_becomes_a_leaf,
    a_module_is_sharded_once,
    a_method_of_fsdp2_is_left_out_or_called_under_torchs_fully_shard,
    a_shape_is_changed_before_sharding_and_values_are_copied,
    each_trained_parameter_is_listed_once,
    a_scaler_loads_the_state_of_an_enabled_one,
]


@on_ranks(2, transports=("shared",))
def test_a_refused_model_or_optimizer_names_the_remedy_and_works_with_it():
    for case in CASES:
        case()


def a_second_model_goes_to_the_first_ones_accelerator():
    first = assert_reference(mlp)
    own = torch.accelerator.current_device_index()
    torch.accelerator.set_device_index(own + 2)
    with refused("Give each rank one accelerator"):
        sharded(mlp).loss(0)
    torch.accelerator.set_device_index(own)
    second = assert_reference(mlp)
    assert_close(second.loss(0), first.loss(0))


def a_capturable_step_is_torchs():
    def loop(trainee):
        with refused("capturable=True is not supported.*or use torch.optim"):
            shardine.optim.Adam(trainee.model.parameters(), capturable=True)
        plain_loop(trainee, torch.optim.Adam(trainee.model.parameters(), capturable=True, eps=0.01))

    assert_reference(mlp, loop)


@accelerator.only_simulated
@on_ranks(2, transports=ON_ACCELERATOR)
def test_a_refusal_on_an_accelerator_names_the_remedy_and_works_with_it():
    a_second_model_goes_to_the_first_ones_accelerator()
    a_capturable_step_is_torchs()


def step_on_the_fake_backend():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    model = shard_marked(mlp())
    for call in (
        lambda: shardine.save("saved", {"model": model}),
        lambda: shardine.load("saved", {"model": model}),
        lambda: shardine.export(model, "exported"),
    ):
        with refused("has no other ranks.*Leave out checkpoints and exports"):
            call()
    plain_loop(Trainee(model))
    # This backend moves no values, so only shapes can be right.
    assert local(model.first.weight.grad).shape == (2, 5)


def test_a_job_on_the_fake_backend_goes_on_without_checkpoints():
    run_alone(step_on_the_fake_backend, {})


def train(model, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step, dist.get_rank())).square().mean().backward()
        optimizer.step()
        yield


def train_without_yielding(model):
    list(train(model))


def train_longer_if_sharded(model):
    return train(model, 2 + isinstance(model, shardine.FSDPModule))


def train_the_head(model):
    """DDP's wrapper hides the model's members."""
    model.head.train()
    return train(model)


def train_the_head_through_the_wrapper(model):
    getattr(model, "module", model).head.train()
    return train(model)


def compare_after_each_mistake():
    def compare(loop):
        return shardine.testing.compare(mlp, loop, ranks=1)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    with refused("it starts its own ranks.*before making one, or pass start_method"):
        compare(train)
    if os.environ.get("SHARDINE_TEST_LONG") == "1":  # each spawned rank imports torch anew
        assert shardine.testing.compare(mlp, train, ranks=1, start_method="spawn").equal
    dist.destroy_process_group()
    for message, wrong in [
        ("must yield after each step", train_without_yielding),
        ("the two runs took 2 and 3 steps", train_longer_if_sharded),
    ]:
        with refused(message):
            compare(wrong)
    assert compare(train).equal
    with refused("(?s)the run under DDP failed.*has no attribute 'head'"):
        compare(train_the_head)
    assert compare(train_the_head_through_the_wrapper).equal


def test_a_refused_comparison_names_the_remedy_and_works_with_it():
    run_alone(compare_after_each_mistake, {})
