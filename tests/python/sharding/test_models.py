"""The model stays as it is written."""

import copy
import dataclasses
import typing

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.nn import functional
from torch.testing import assert_close

import shardine
from ranks import ON_CPU, on_ranks
from reference import (
    Net,
    Trainee,
    assert_reference,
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
from shardine._dtensor import shard_like


@on_ranks(1, 2, 3, 4)
def test_all_ranks_train_rank_zeros_model():
    assert_reference(mlp)
    assert_reference(mlp, wrap=lambda model: shard_marked(model, reshard_after_forward=False))
    assert_reference(mlp, wrap=lambda model: shard_marked(model, reshard_after_forward=True))


def writable(weight):
    """On an accelerator, an edit through `.data` is refused."""
    return weight.data if weight.is_cpu else weight.detach()


def tied():
    net = Net(
        lambda net, x, _: net.out(net.middle(net.embed(x.argmax(1)))),
        embed=unit(nn.Embedding(7, 5)),
        middle=nn.Linear(5, 5),
        out=unit(nn.Linear(5, 7)),
    )
    net.out.weight = net.embed.weight
    return net


@pytest.mark.parametrize("optimizer", ["torch", "shardine"])
@pytest.mark.parametrize("autocast", [False, True])
@on_ranks(2, transports=ON_CPU)
def test_ends_on_the_same_bits_as_ddp(optimizer, autocast):
    def transformer():
        blocks = nn.Sequential(
            *(unit(nn.TransformerEncoderLayer(16, 2, 23, dropout=0)) for _ in range(2))
        )
        return Net(
            lambda net, x, _: net.blocks(net.embed(x)) * net.gain,
            embed=nn.Linear(5, 16),
            blocks=blocks,
            gain=nn.Parameter(torch.tensor(0.7)),
        )

    for build in (mlp, tied, transformer):
        torch.manual_seed(dist.get_rank())
        models = [nn.parallel.DistributedDataParallel(build()), sharded(build).model]
        for model in models:
            sgd = (torch.optim if optimizer == "torch" else shardine.optim).SGD(
                model.parameters(), lr=0.1, momentum=0.9
            )
            for step in range(5):
                with torch.autocast("cpu", enabled=autocast):
                    loss = model(batch(step, dist.get_rank())).float().square().mean()
                loss.backward()
                sgd.step()
                sgd.zero_grad()
        for expected, actual in zip(*(model.parameters() for model in models), strict=True):
            assert torch.equal(full_of(actual), expected)


@on_ranks(2, 3)
def test_a_tie_across_units_trains_and_survives_a_reload():
    def loop(trainee):
        saved = copy.deepcopy(trainee.model.state_dict())
        plain_loop(trainee)
        trainee.model.load_state_dict(saved)
        assert trainee.model.out.weight is trainee.model.embed.weight
        plain_loop(trainee)

    assert_reference(tied, loop)


def heads():
    three = Net(
        lambda net, x, rank: net.all[rank % 3](x),
        all=nn.ModuleList(nn.Linear(5, 7) for _ in range(4)),
    )
    return Net(
        lambda net, x, rank: net.heads(net.trunk(x), rank),
        trunk=unit(nn.Linear(5, 5)),
        heads=unit(three),
    )


@on_ranks(2, 3)
def test_a_weight_that_only_some_ranks_use_gets_the_mean():
    assert_reference(heads)


@pytest.mark.parametrize("package", ["torch", "shardine"])
@on_ranks(2)
def test_a_weight_that_no_rank_uses_is_left_alone(package):
    trainee = sharded(heads)
    unused = trainee.model.heads.all[3].weight
    before = full_of(unused).clone()
    optimizer = (torch.optim if package == "torch" else shardine.optim).AdamW(
        trainee.model.parameters(), weight_decay=0.5
    )
    plain_loop(trainee, optimizer)
    assert unused.grad is None
    assert unused not in optimizer.state
    assert torch.equal(full_of(unused), before)


@on_ranks(4)
def test_scalars_and_weights_with_fewer_rows_than_ranks_step_clip_and_reload():
    def build():
        return Net(
            lambda net, x, _: net.narrow(x) / net.temperature,
            narrow=unit(nn.Linear(5, 2)),
            temperature=nn.Parameter(torch.rand(()) + 1),
        )

    def loop(trainee):
        optimizer = shardine.optim.AdamW(trainee.model.parameters(), lr=0.1, max_grad_norm=0.01)
        plain_loop(trainee, optimizer)
        saved = copy.deepcopy((trainee.model.state_dict(), optimizer.state_dict()))
        plain_loop(trainee, optimizer)
        model_state, optimizer_state = saved
        assert model_state["temperature"].shape == ()
        trainee.model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)
        plain_loop(trainee, optimizer)
        return optimizer.grad_norm

    assert_reference(build, loop)


@on_ranks(2)
def test_frozen_weights_get_no_gradient_and_are_released():
    seen = []

    def build():
        net = mlp()
        net.second.requires_grad_(False).register_forward_pre_hook(
            lambda module, _: seen.append(module.weight.data)
        )
        net.first.weight.requires_grad_(False)
        return net

    trainee = assert_reference(build)
    assert trainee.model.second.weight.grad is None
    with pytest.raises(
        RuntimeError, match="'second.weight' of unit 'second' was read while it is sharded"
    ):
        seen[-1].sum()


@on_ranks(2)
def test_a_unit_may_mix_dtypes():
    def build():
        block = Net(
            lambda net, x, _: net.linear(net.norm(x).bfloat16()).float(),
            norm=nn.LayerNorm(5),
            linear=nn.Linear(5, 7).bfloat16(),
        )
        return Net(lambda net, x, _: net.block(x), block=unit(block))

    assert_reference(build, tolerance=1e-2)


def with_buffers():
    net = mlp()
    net.first.register_buffer("saved", torch.rand(3))
    net.register_buffer("unsaved", torch.rand(2, 2), persistent=False)
    return net


@pytest.mark.parametrize("rank_zero", ["real", "meta"])
@on_ranks(3)
def test_after_meta_init_all_ranks_have_rank_zeros_buffers(rank_zero):
    expected = unsharded(with_buffers)
    with torch.device("cpu" if rank_zero == "real" and dist.get_rank() == 0 else "meta"):
        actual = sharded(with_buffers)
    if rank_zero == "meta":
        with pytest.raises(RuntimeError, match="meta device.*to_empty"):
            actual.loss(0)
        actual.model.to_empty(device="cpu")
        for target, source in zip(actual.model.buffers(), expected.model.buffers(), strict=True):
            target.copy_(source if dist.get_rank() == 0 else source * 0)
        state = copy.deepcopy(expected.model.state_dict()) if dist.get_rank() == 0 else {}
        set_model_state_dict(
            actual.model,
            state,
            options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True),
        )
    plain_loop(expected)
    plain_loop(actual)
    assert_same(actual, expected)
    assert_close(list(actual.model.buffers()), list(expected.model.buffers()))


@on_ranks(2, 4)
def test_channels_last_weights_keep_their_format():
    def body(net, x, _):
        assert net.conv.weight.is_contiguous(memory_format=torch.channels_last)
        return net.conv(x.view(1, 3, 5, 1) * x[0])

    def build():
        return Net(body, conv=nn.Conv2d(3, 5, 2))

    assert_reference(lambda: build().to(memory_format=torch.channels_last))


@dataclasses.dataclass(frozen=True, slots=True)
class Nested:
    parts: dict


class Pair(typing.NamedTuple):
    row: torch.Tensor
    bias: torch.Tensor


@on_ranks(2)
def test_a_unit_may_return_any_nest_and_views_of_its_weights():
    def inner(net, x, _):
        normal = torch.distributions.Normal(net.linear(x), 1.0)
        return Nested({"all": [normal, Pair(net.linear.weight[0], net.linear.bias)], "count": 1})

    def outer(net, x, _):
        normal, pair = net.inner(net.before(x)).parts["all"]
        return normal.log_prob(x) * pair.row * pair.bias

    assert_reference(
        lambda: Net(
            outer, before=unit(nn.Linear(5, 5)), inner=unit(Net(inner, linear=nn.Linear(5, 5)))
        )
    )


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(5, 7)
        self.decoder = unit(nn.Linear(7, 5))

    def forward(self, x, _):
        return self.decoder(self.encode(x))

    def encode(self, x):
        return self.encoder(x)

    def project(self, x):
        return functional.linear(x, self.encoder.weight)


@pytest.mark.parametrize("package", ["torch", "shardine"])
@on_ranks(2)
def test_another_method_works_with_or_without_being_registered(package):
    def loop(trainee):
        model, x = trainee.model, batch(0, 0)
        for call in (model.encode, model.project, model.encoder):
            trainee.mean(lambda rank, call=call: call(batch(0, rank)).sum()).backward()
        (torch.distributed.fsdp if package == "torch" else shardine).register_fsdp_forward_method(
            model, "encode"
        )
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model.encode(x.T)
        trainee.mean(lambda rank: model.encode(batch(0, rank)).sum()).backward()
        return copy.deepcopy(model).encode(x), model.forward(x, 0), model.decoder(model.encode(x))

    assert_reference(Autoencoder, loop)


@on_ranks(2)
def test_the_weight_of_a_unit_below_is_read_with_or_without_unshard():
    def body(net, x, _):
        hidden = net.embed(x.argmax(1))
        if net.unshards and isinstance(net.embed, shardine.FSDPModule):
            net.embed.unshard()
        return functional.linear(net.middle(hidden), net.embed.weight)

    def build(unshards=True):
        return Net(
            body, embed=unit(nn.Embedding(7, 5)), middle=unit(nn.Linear(5, 5)), unshards=unshards
        )

    assert_reference(lambda: build(unshards=False))
    assert_reference(build)


@on_ranks(2)
def test_a_momentum_update_in_forward_works_with_or_without_unshard():
    def body(net, x, rank):
        if net.unshards and isinstance(net, shardine.FSDPModule):
            net.query.unshard()
            net.key.unshard()
        if rank == 0 or isinstance(net, shardine.FSDPModule):
            writable(net.key.weight).lerp_(net.query.weight.data, 0.5)
        return net.query(x) * net.key(x).detach()

    def build(unshards=True):
        return Net(body, query=unit(nn.Linear(5, 7)), key=unit(nn.Linear(5, 7)), unshards=unshards)

    assert_reference(lambda: build(unshards=False))
    assert_reference(build)


@on_ranks(2)
def test_a_forward_may_freeze_a_unit_for_one_call():
    def body(net, x, _):
        net.critic.requires_grad_(False)
        y = net.critic(net.actor(x))
        net.critic.requires_grad_(True)
        return y

    assert_reference(lambda: Net(body, actor=unit(nn.Linear(5, 7)), critic=unit(nn.Linear(7, 2))))


@on_ranks(2)
def test_ties_that_sharding_would_undo_are_refused():
    model = mlp()
    model.second.bias.data = model.first.bias.data
    with pytest.raises(
        ValueError, match="'first.bias' and 'second.bias' are two parameters in one"
    ):
        shardine.shard(model)


@on_ranks(2)
def test_replicas_of_a_scalar_never_drift_apart():
    def body(net, x, rank):
        writable(net.gain).add_(rank * net.drifts)
        return x * net.gain

    model = shard_marked(Net(body, gain=nn.Parameter(torch.ones(())), drifts=0))
    model(batch(0, 0))
    nn.init.constant_(model.gain, 5 + dist.get_rank())
    assert model(torch.ones(())) == 5
    model.drifts = 1
    with pytest.raises(RuntimeError, match="'gain' of unit 'Net' was edited"):
        model(batch(0, 0), dist.get_rank())


@on_ranks(2, transports=ON_CPU)
def test_an_array_of_a_whole_weight_outlives_the_unshard():
    model = shardine.fully_shard(nn.Linear(3000, 3000))
    model.unshard()
    array, expected = model.weight.detach().numpy(), model.weight.detach().clone()
    model.reshard()
    model(torch.ones(3000))
    del model
    assert (array == expected.numpy()).all()


@on_ranks(2, 3)
def test_follows_a_cast_before_or_after_the_first_forward():
    def cast_first(trainee):
        trainee.model.to(torch.float64)
        plain_loop(trainee)

    def cast_later(trainee):
        plain_loop(trainee)
        cast_first(trainee)

    assert_reference(mlp, cast_first, 1e-12)
    assert_reference(mlp, cast_later)


def initialize(model):
    model.to_empty(device=torch.get_default_device())
    for index, parameter in enumerate(model.parameters()):
        nn.init.constant_(parameter, 0.1 * (index - 2))


def assign(model):
    model.load_state_dict(
        {name: tensor * 0.5 for name, tensor in model.state_dict().items()}, assign=True
    )


def tie_weights(model):
    model.second.bias = model.first.bias


def broadcast(model):
    torch.manual_seed(7)
    state = mlp().state_dict()
    if isinstance(model, shardine.FSDPModule) and not model.head.weight.is_cpu:
        # The test accelerator has no broadcast.
        model.load_state_dict(
            {name: shard_like(state[name], old) for name, old in model.state_dict().items()}
        )
    elif isinstance(model, shardine.FSDPModule):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, state if dist.get_rank() == 0 else {}, options=options)
    else:
        model.load_state_dict(state)


def write_data(model):
    model.first.weight.data.mul_(2)


def share_memory(model):
    for parameter in model.parameters():
        getattr(parameter, "_local_tensor", parameter).share_memory_()


@pytest.mark.parametrize(
    "replace", [initialize, assign, tie_weights, broadcast, write_data, share_memory]
)
@on_ranks(3)
def test_weights_that_are_replaced_after_wrapping_train(replace):
    def loop(trainee):
        for _ in range(2):
            replace(trainee.model)
            plain_loop(trainee)

    assert_reference(mlp, loop)


@on_ranks(2)
def test_a_module_that_is_added_later_may_become_a_unit():
    def loop(trainee):
        plain_loop(trainee)
        torch.manual_seed(3)
        trainee.model.head = nn.Linear(7, 2)
        if trainee.is_sharded:
            shardine.fully_shard(trainee.model.head)
        plain_loop(trainee)

    assert_reference(mlp, loop)


def clamp(module, _):
    if module.weight.is_cpu:
        module.weight.data.clamp_(-0.2, 0.2)
    elif (module.weight.abs() > 0.2).any():  # or the reference's earlier graphs would be stale
        module.weight.detach().clamp_(-0.2, 0.2)


def clamp_by_assignment(module, _):
    module.weight.data = module.weight.data.clamp(-0.2, 0.2)


@pytest.mark.parametrize("edit", [clamp, clamp_by_assignment])
@on_ranks(1, 3)
def test_an_edit_of_a_weight_in_forward_ends_as_it_would_unsharded(edit):
    def build():
        net = mlp()
        net.second.register_forward_pre_hook(edit)
        return net

    assert_reference(build)


@on_ranks(2)
def test_an_edit_that_differs_by_rank_is_refused_by_name():
    trainee = sharded(
        lambda: Net(
            lambda net, _, rank: net.embed(torch.tensor([6 - rank])),
            embed=unit(nn.Embedding(7, 5)),
        )
    )

    def clear_row(module, _):
        writable(module.weight)[6 - dist.get_rank()].zero_()

    trainee.model.embed.register_forward_pre_hook(clear_row)
    before = full_of(trainee.model.embed.weight).clone()
    with pytest.raises(RuntimeError, match="'embed.weight' of unit 'embed' was edited"):
        trainee.loss(0)
    assert torch.equal(full_of(trainee.model.embed.weight), before)


@on_ranks(3)
def test_unshard_shows_whole_weights_before_any_forward():
    def loop(trainee):
        first = trainee.model.first
        if trainee.is_sharded:
            first.unshard(async_op=True).wait()
        weight = first.weight.detach().clone()
        if trainee.is_sharded:
            first.reshard()
        optimizer = trainee.sgd()
        if trainee.is_sharded:
            trainee.model.unshard()  # and left so
        plain_loop(trainee, optimizer)
        return weight

    assert_reference(mlp, loop)


@on_ranks(2, transports=ON_CPU)
def test_recurrent_layers_parametrizations_and_stashed_losses_train():
    def router(net, x, _):
        net.penalty = net.gate(x).square().mean()
        return net.expert(x)

    def build():
        return Net(
            lambda net, x, _: net.router(net.normed(net.lstm(x)[0])) + net.router.penalty,
            lstm=unit(nn.LSTM(5, 7, 2)),
            normed=unit(nn.utils.parametrizations.weight_norm(nn.Linear(7, 5))),
            router=unit(Net(router, gate=nn.Linear(5, 3), expert=nn.Linear(5, 5))),
        )

    assert_reference(build)


@on_ranks(2)
def test_a_list_of_modules_is_one_unit_and_the_root_need_not_be_one():
    def as_list(model):
        shardine.fully_shard([model.first, model.head])
        return shardine.fully_shard(model)

    def without_root(model):
        for module in model.children():
            shardine.fully_shard(module)
        return model

    assert "first, head " in shardine.describe(assert_reference(mlp, wrap=as_list).model)
    assert_reference(mlp, wrap=without_root)


@on_ranks(2)
def test_ignored_parameters_are_neither_sharded_nor_averaged():
    torch.manual_seed(0)
    model = mlp()
    alone = copy.deepcopy(model)
    ignored = model.first.bias
    Trainee(shard_marked(model, ignored_params={ignored})).loss(0).backward()
    alone(batch(0, dist.get_rank())).square().mean().backward()
    assert model.first.bias is ignored
    assert_close(ignored.grad, alone.first.bias.grad)

    with torch.device("meta"):
        model = mlp()
    initialize(shard_marked(model, ignored_params={model.first.bias}))
    assert model(batch(0, 0)).isfinite().all()
