"""A model from the meta device gets the unsharded model's values, or its first forward raises."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.testing import assert_close

import shardine
from ranks import ON_CPU, on_ranks
from reference import (
    Net,
    Trainee,
    assert_same,
    batch,
    full_of,
    mlp,
    plain_loop,
    shard_marked,
    sharded,
    unit,
    unsharded,
)


def on_meta(build, wrap=shard_marked):
    with torch.device("meta"):
        model = build()
    return Trainee(wrap(model))


def initialize(model):
    torch.manual_seed(1)
    for parameter in model.parameters():
        nn.init.trunc_normal_(parameter, std=0.5, a=-0.6, b=0.6)
    return model


def materialized(model):
    return initialize(model.to_empty(device=torch.get_default_device()))


def assert_trains_alike(actual, expected):
    plain_loop(expected)
    plain_loop(actual)
    assert_same(actual, expected)


@on_ranks(2, 3, transports=ON_CPU)
def test_one_seed_gives_the_unsharded_models_first_weights():
    actual = on_meta(mlp)
    materialized(actual.model)
    assert_trains_alike(actual, Trainee(initialize(mlp())))


def masked(persistent=False, dtype=torch.float32):
    net = mlp()
    net.head.register_buffer("mask", torch.ones(5, dtype=dtype), persistent=persistent)
    net.head.register_forward_hook(lambda module, _, output: output * module.mask)
    return net


@on_ranks(3)
def test_a_weight_that_is_not_filled_is_named_on_every_rank_until_it_is():
    actual = on_meta(mlp)
    actual.model.to_empty(device=torch.get_default_device())
    for parameter in actual.model.parameters():
        if parameter is not actual.model.second.weight:
            nn.init.constant_(parameter, 0.1)
    actual.model.second.weight.data[:-1] = 0.1
    with pytest.raises(RuntimeError, match=r"'second\.weight'.* meta"):
        actual.loss(0)
    actual.model.second.weight.data[-1] = 0.1
    expected = unsharded(mlp)
    for parameter in expected.model.parameters():
        nn.init.constant_(parameter, 0.1)
    assert_trains_alike(actual, expected)


def one_at_a_time(model):
    for module in model.modules():
        module.to_empty(device="cpu", recurse=False)
    initialize(model)


def from_above(model):
    materialized(nn.Sequential(model))


def by_a_load(model):
    shardine.save("saved", {"model": initialize(masked())})
    shardine.load("saved", {"model": model})


def by_assignment(model):
    model.load_state_dict(initialize(masked()).state_dict(), assign=True)


@on_ranks(2, transports=["shared"])
def test_a_buffer_that_is_not_filled_is_named_until_it_is():
    for fill in (materialized, one_at_a_time, from_above, by_a_load, by_assignment):
        for dtype in (torch.float32, torch.bool):
            actual = on_meta(
                lambda dtype=dtype: masked(dtype=dtype), lambda m: copy.deepcopy(shard_marked(m))
            )
            fill(actual.model)
            for _ in range(2):
                with pytest.raises(RuntimeError, match=r"buffer 'head\.mask'.* meta"):
                    actual.loss(0)
            actual.model.head.mask = torch.ones(5, dtype=dtype)
            assert_trains_alike(actual, Trainee(initialize(masked())))


@on_ranks(2, transports=["shared"])
def test_an_ignored_parameter_that_one_rank_leaves_unfilled_is_named_on_all():
    model = on_meta(mlp, lambda m: shard_marked(m, ignored_params={m.head.bias})).model
    materialized(model)
    assert model(batch(0, 0)).isfinite().all()
    model.to("meta").to_empty(device="cpu")
    for parameter in model.parameters():
        if parameter is not model.head.bias or dist.get_rank() == 0:
            nn.init.zeros_(parameter)
    with pytest.raises(RuntimeError, match=r"weight 'head\.bias'.* meta"):
        model(batch(0, 0))


@on_ranks(2, transports=["shared"])
def test_a_plain_tensor_on_the_meta_device_is_named_if_a_forward_uses_it():
    def build(body):
        return Net(body, mlp=mlp(), masks={"causal": torch.ones(5, 5).tril().bool()})

    def recomputing(net, x, _):
        if net.masks["causal"].device != x.device:
            net.masks["causal"] = torch.ones(5, 5).tril().bool()
        return net.mlp(x) * net.masks["causal"][:3]

    for use in (
        lambda net, x, _: net.mlp(x).masked_fill_(~net.masks["causal"][:3], 0),
        lambda net, x, _: net.mlp(x) * net.masks["causal"].to(x.device)[:3],
    ):
        actual = on_meta(lambda use=use: build(use))
        materialized(actual.model)
        with pytest.raises(RuntimeError, match="'masks' of unit 'Net'.* meta"):
            actual.loss(0)
        with pytest.raises(RuntimeError, match="'masks' of unit 'Net'.* meta"):
            copy.deepcopy(actual.model)(batch(0, 0))
    actual = on_meta(lambda: build(recomputing))
    materialized(actual.model)
    assert_trains_alike(actual, Trainee(initialize(build(recomputing))))


@on_ranks(2, transports=["shared"])
def test_to_empty_keeps_the_values_and_ties_that_there_are():
    def build():
        net = masked()
        net.first.register_buffer("count", torch.zeros((), device="meta"))
        net.head.register_buffer("count", net.first.count)
        net.head.register_buffer("best", torch.tensor(torch.nan))
        net.second.bias = nn.Parameter(net.second.bias.to("meta"))
        return net

    expected, actual = unsharded(masked), sharded(build)
    actual.model.to_empty(device="cpu")
    assert actual.model.head.count is actual.model.first.count
    actual.model.first.count.zero_()
    actual.model.second.bias.data.copy_(expected.model.second.bias)
    assert_trains_alike(actual, expected)


def tied():
    net = Net(
        lambda net, x, _: net.out(net.embed(x.argmax(1))),
        embed=unit(nn.Embedding(7, 5)),
        out=nn.Linear(5, 7),
    )
    net.out.weight = net.embed.weight
    return net


def assign_full_tensors(model, state):
    model.load_state_dict(state, assign=True)


def assign_shards_of_one_name(model, _):
    state = sharded(tied).model.state_dict()
    del state["out.weight"]
    model.load_state_dict(state, assign=True, strict=False)


def set_full_state(model, state):
    set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True))


def broadcast_full_state(model, state):
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state if dist.get_rank() == 0 else {}, options=options)


def copy_after_to_empty(model, state):
    model.to_empty(device="cpu").load_state_dict(state)


@on_ranks(3, transports=["shared"])
def test_a_tie_holds_however_a_meta_model_is_loaded():
    for load in (
        assign_full_tensors,
        assign_shards_of_one_name,
        set_full_state,
        broadcast_full_state,
        copy_after_to_empty,
    ):
        expected, actual = unsharded(tied), on_meta(tied)
        optimizer = actual.sgd()
        load(actual.model, copy.deepcopy(expected.model.state_dict()))
        assert actual.model.out.weight is actual.model.embed.weight
        plain_loop(expected)
        plain_loop(actual, optimizer)
        assert_same(actual, expected)


@on_ranks(2, transports=["shared"])
def test_a_llama_computes_its_rotary_frequencies_after_to_empty():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=11,
        hidden_size=8,
        intermediate_size=9,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    expected, tokens = LlamaForCausalLM(config), torch.arange(9)[None]
    model = on_meta(lambda: LlamaForCausalLM(config), shardine.shard).model
    model.to_empty(device="cpu").load_state_dict(expected.state_dict())
    assert_close(model(tokens).logits, expected(tokens).logits)
    assert_close(list(map(full_of, model.buffers())), list(expected.buffers()))
