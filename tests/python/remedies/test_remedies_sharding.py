"""A model that `shard` has refused trains like the unsharded one after each remedy."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardine
from ranks import on_ranks
from reference import (
    Net,
    Trainee,
    batch,
    full_of,
    mesh_of,
    plain_loop,
    shard_marked,
    unit,
    unsharded,
)

DOUBLE = shardine.MixedPrecisionPolicy(reduce_dtype=torch.float64)


def build():
    def body(net, x, _):
        for layer in net.layers:
            x = layer(x).tanh()
        extra = getattr(net.head, "extra", torch.ones(5))
        return net.head(x) * extra.to_dense().float()

    layers = nn.ModuleList([unit(nn.Linear(5, 5)), unit(nn.Linear(5, 5))])
    return Net(body, layers=layers, head=nn.Linear(5, 5))


def as_built(_):
    pass


def with_options(**options):
    return lambda model: shardine.shard(model, **options)


def extra(make):
    return lambda model: setattr(model.head, "extra", nn.Parameter(make()))


def dense_extra(model):
    model.head.extra = nn.Parameter(model.head.extra.detach().to_dense().float())


def buffer_extra(model):
    values = model.head.extra.detach()
    del model.head.extra
    model.head.register_buffer("extra", values)


def lazy_head(model):
    model.head = nn.LazyLinear(5)


def first_forward(model):
    torch.manual_seed(1)
    model(batch(0, 0))


def one_memory(model):
    model.head.weight.data = model.layers[0].weight.data


def tie(model):
    model.head.weight = model.layers[0].weight


def untie(model):
    model.head.weight = nn.Parameter(full_of(model.head.weight.detach()).clone())


def first_then_root(first, root):
    def shard(model):
        if not isinstance(model.layers[0], shardine.FSDPModule):
            shardine.fully_shard(model.layers[0], **first())
        shardine.fully_shard(model, **root())

    return shard


def replicated():
    return {"mesh": mesh_of(2, 1)}


def cube():
    return init_device_mesh("cpu", (1, 1, 2), mesh_dim_names=("a", "b", "c"))


def wider_on_rank_1(model):
    model.head = nn.Sequential(model.head, *[nn.Linear(5, 5) for _ in range(dist.get_rank())])


def edit(change):
    return change, shard_marked


def call(shard):
    return as_built, shard


#: The message, what is wrong with the model, the refused call, and the remedies. Each of those is
#: a change to the model, which the reference gets too, and the call that then shards it.
CASES = [
    (
        "do not implement forward. Shard the members",
        as_built,
        lambda model: shardine.fully_shard(model.layers),
        call(shard_marked),
    ),
    ("not initialized yet. Run a forward", lazy_head, shardine.shard, edit(first_forward)),
    (
        "not a dense tensor. Make it dense, or keep it as a buffer",
        extra(lambda: torch.arange(5.0).to_sparse()),
        shardine.shard,
        edit(dense_extra),
        edit(buffer_extra),
    ),
    (
        "cannot be summed. Cast or freeze it",
        extra(lambda: torch.arange(5.0).to(torch.float8_e4m3fn)),
        shardine.shard,
        edit(dense_extra),
        edit(lambda model: model.head.extra.requires_grad_(False)),
    ),
    (
        "two parameters in one memory.*the same parameter.*clone one",
        one_memory,
        shardine.shard,
        edit(tie),
        edit(untie),
    ),
    (
        "tied to a weight of a unit with another.*Give both units the same",
        tie,
        first_then_root(lambda: {"mp_policy": DOUBLE}, dict),
        call(lambda model: shardine.fully_shard(model, mp_policy=DOUBLE)),
    ),
    (
        "sharded over another mesh. Give both units one mesh, or clone the weight",
        tie,
        first_then_root(replicated, dict),
        call(first_then_root(replicated, replicated)),
        (untie, first_then_root(replicated, dict)),
    ),
    (
        "expected a 1-D mesh.*Slice it",
        as_built,
        lambda model: shardine.shard(model, mesh=cube()),
        call(lambda model: shardine.shard(model, mesh=cube()["c"])),
        call(lambda model: shardine.shard(model, mesh=cube()["b", "c"])),
    ),
    (
        "keeps the weights unsharded.*Leave it out, or choose 'full'",
        as_built,
        with_options(strategy="zero2", reshard_after_forward=True),
        call(with_options(strategy="zero2")),
        call(with_options(strategy="full", reshard_after_forward=True)),
    ),
    (
        "cannot be sharded on dim 1. Choose a dimension from 0 to 0",
        as_built,
        lambda model: shardine.fully_shard(model, shard_placement_fn=lambda _: Shard(1)),
        call(lambda m: shardine.fully_shard(m, shard_placement_fn=lambda p: Shard(p.dim() - 1))),
    ),
    (
        "is not sharded. Call shard.. or fully_shard",
        as_built,
        shardine.describe,
        call(lambda model: shardine.describe(shardine.shard(model))),
        call(lambda model: shardine.describe(shardine.fully_shard(model))),
    ),
    (
        "the ranks built different models",
        wider_on_rank_1,
        shardine.shard,
        edit(lambda model: setattr(model, "head", model.head[0])),
    ),
]


def check(message, spoil, mistake, *remedies):
    for index, (change, shard) in enumerate(remedies):
        print(f"{message!r}, remedy {index}")
        expected, model = unsharded(build), unsharded(build).model
        for each in (expected.model, model):
            spoil(each)
        with pytest.raises((ValueError, RuntimeError), match=message):
            mistake(model)
        for each in (expected.model, model):
            change(each)
        shard(model)
        assert isinstance(model, fsdp.FSDPModule)
        assert_train_alike(model, expected)


def trained_weights(model):
    return {name: full_of(p.detach()) for name, p in model.named_parameters() if p.requires_grad}


def assert_train_alike(model, expected):
    for trainee in (Trainee(model), expected):
        plain_loop(trainee)
    assert_close(trained_weights(model), trained_weights(expected.model))


@on_ranks(2, transports=("shared",))
def test_a_refused_model_names_the_remedy_and_works_with_it():
    for case in CASES:
        check(*case)


class AllGather:
    calls = 0

    def allocate(self, size, *, dtype, device):
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, **_):
        self.calls += 1
        dist.all_gather(list(output_tensor.chunk(group.size())), input_tensor.clone(), group)


class AllReduce(AllGather):
    def __call__(self, tensor, group, op, **_):
        self.calls += 1
        dist.all_reduce(tensor, op, group)


@on_ranks(2, transports=("shared",))
def test_a_refused_custom_collective_names_the_remedy_and_works_with_it():
    for kind, message, wrong, *remedies in [
        (
            AllReduce,
            "needs one process group of replicas: a 2-D mesh, or .* 'ddp'",
            {},
            replicated(),
            {"strategy": "ddp"},
        ),
        (
            AllGather,
            "sorts its ranks.*ascending order",
            {"mesh": DeviceMesh("cpu", [1, 0])},
            {"mesh": DeviceMesh("cpu", [0, 1])},
        ),
    ]:
        method = "set_custom_all_reduce" if kind is AllReduce else "set_custom_all_gather"
        with pytest.raises(ValueError, match=message):
            getattr(shardine.shard(build(), **wrong), method)(kind())
        for options in remedies:
            print(message, options)
            model = shardine.shard(unsharded(build).model, **options)
            getattr(model, method)(collective := kind())
            assert_train_alike(model, unsharded(build))
            assert collective.calls > 0


@on_ranks(2, transports=("shared",))
def test_a_refused_prefetch_or_hook_works_without_what_the_message_names():
    model, reduced = shard_marked(unsharded(build).model, **replicated()), []
    with pytest.raises(ValueError, match="only sharded modules can be prefetched"):
        model.layers[0].set_modules_to_forward_prefetch([model.head])
    model.layers[0].set_modules_to_forward_prefetch([model.layers[1]])
    with pytest.raises(ValueError, match="a stream cannot be set for the hook on a 2-D mesh"):
        model.set_all_reduce_hook(reduced.append, stream=torch.cpu.Stream())
    model.set_all_reduce_hook(reduced.append)
    assert_train_alike(model, unsharded(build))
    assert reduced


@on_ranks(2, transports=("shared",))
def test_a_rank_outside_its_mesh_names_the_remedy_and_works_with_it():
    meshes = [DeviceMesh("cpu", [rank]) for rank in range(2)]
    model, expected = unsharded(build).model, unsharded(build).model(batch(0, 0))
    with pytest.raises(ValueError, match="not in the mesh.*Pass a mesh that has this rank, or"):
        shardine.shard(model, mesh=meshes[1 - dist.get_rank()])
    assert_close(shardine.shard(model, mesh=meshes[dist.get_rank()])(batch(0, 0)), expected)
    if dist.get_rank() == 1:
        assert_close(shardine.shard(unsharded(build).model, mesh=meshes[1])(batch(0, 0)), expected)


@on_ranks(2, transports=("shared",))
def test_a_model_with_units_of_torchs_names_the_remedy_and_works_with_it():
    model = unsharded(build).model
    for layer in model.layers:
        fsdp.fully_shard(layer, mesh=mesh_of(2))
    with pytest.raises(ValueError, match="sharded by torch's fully_shard. Use one of the two"):
        shardine.fully_shard(model)
    assert_train_alike(fsdp.fully_shard(model, mesh=mesh_of(2)), unsharded(build))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:.*torch.jit")
@on_ranks(2, transports=("shared",))
def test_both_calls_refuse_scripted_modules_and_nested_tensors_by_name():
    script = getattr(torch.jit._script, "_script_impl", None) or torch.jit.script
    for shard in (shardine.shard, shardine.fully_shard):
        for model in (script(nn.Linear(8, 8)), nn.Sequential(script(nn.Linear(8, 8)))):
            with pytest.raises(ValueError, match="is a ScriptModule"):
                shard(model)
        for layout in (torch.strided, torch.jagged):
            model = nn.Linear(8, 8)
            rows = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=layout)
            model.rows = nn.Parameter(rows)
            with pytest.raises(ValueError, match="'rows' is not a dense tensor"):
                shard(model)
