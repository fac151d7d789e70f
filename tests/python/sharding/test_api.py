"""FSDP2's API, and `shard`."""

import gc
import inspect
import pickle
import re
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as torch_fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardine
from programs import ROOT
from ranks import ON_CPU, on_ranks
from reference import (
    Block,
    Net,
    assert_reference,
    assert_same,
    batch,
    full_of,
    mlp,
    plain_loop,
    shard_marked,
    sharded,
    unsharded,
)

TORCHS_METHODS = [
    name
    for name, value in vars(torch_fsdp.FSDPModule).items()
    if inspect.isfunction(value) and not name.startswith("_")
]


def arguments_of(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_has_torchs_signatures():
    assert all(
        argument in arguments_of(shardine.fully_shard)
        for argument in arguments_of(torch_fsdp.fully_shard)
    )
    for name in TORCHS_METHODS:
        assert getattr(shardine.FSDPModule, name) is not getattr(torch_fsdp.FSDPModule, name)
        ours, torchs = (
            arguments_of(getattr(each.FSDPModule, name)) for each in (shardine, torch_fsdp)
        )
        assert ours[: -1 if name == "unshard" else None] == torchs  # we have `recurse` too
    assert shardine.MixedPrecisionPolicy is torch_fsdp.MixedPrecisionPolicy


def test_the_docs_name_every_method_that_is_only_a_hint():
    hints = [
        name for name in TORCHS_METHODS if "hint" in getattr(shardine.FSDPModule, name).__doc__
    ]
    assert hints
    docs = (ROOT / "docs/migrating.md").read_text()
    assert [name for name in hints if f"`{name}`" not in docs] == []


@on_ranks(2, transports=ON_CPU)
def test_methods_work_or_raise():
    model = sharded(mlp).model
    assert isinstance(model, torch_fsdp.FSDPModule)
    assert type(model).__name__ == "Net"
    model.set_modules_to_forward_prefetch([model.first])
    with pytest.raises(TypeError):
        model.set_is_last_backward()
    for name in TORCHS_METHODS:
        method = getattr(model, name)
        if method.__doc__ == "Not supported.":
            required = [each for each in arguments_of(method) if each[2] is inspect.Parameter.empty]
            with pytest.raises(NotImplementedError, match=name):
                method(*[None] * len(required))
    with pytest.raises(TypeError, match="shardine.save"):
        pickle.dumps(model)
    assert (
        type(shardine.fully_shard(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))[:1]) is nn.Sequential
    )

    def loop(trainee):
        if trainee.is_sharded:
            trainee.model.set_reshard_after_forward(False)
            trainee.model.first.set_gradient_divide_factor(1)
            trainee.model.set_requires_gradient_sync(False)
            trainee.loss(5).backward()
            trainee.model.reset_iter_state()
            trainee.model.set_requires_gradient_sync(True)
        trainee.loss(0).backward()
        for parameter in [] if trainee.is_sharded else trainee.model.first.parameters():
            parameter.grad *= 2

    assert_reference(mlp, loop)


@on_ranks(2, transports=ON_CPU)
def test_refuses_bad_arguments_and_leaves_the_model_alone():
    model = mlp()
    before = list(model.parameters())
    for options, error, message in [
        ({"shard_placement_fn": lambda _: Shard(2)}, ValueError, "cannot be sharded on dim 2"),
        ({"mesh": "world"}, TypeError, "expected a DeviceMesh"),
    ]:
        with pytest.raises(error, match=message):
            shardine.fully_shard(model, **options)
    with pytest.raises(ValueError, match="unknown strategy 'zero9'"):
        shardine.shard(model, "zero9")
    with pytest.raises(ValueError, match="do not implement forward"):
        shardine.fully_shard(nn.ModuleList([model]))
    with pytest.raises((ValueError, RuntimeError), match="'1.weight' is not initialized"):
        shardine.shard(
            nn.Sequential(model, nn.LazyLinear(2) if dist.get_rank() else nn.Linear(5, 2))
        )
    with pytest.raises(
        RuntimeError, match=r"rank 0 has '1.weight' as float\[2, 5\] where rank 1 has"
    ):
        shardine.shard(nn.Sequential(model, nn.Linear(5, 2 + dist.get_rank())))
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    with pytest.raises(ValueError, match="sharded already"):
        shardine.fully_shard(shardine.fully_shard(model))


@on_ranks(2, 3, transports=ON_CPU)
def test_shards_are_laid_out_as_fsdp2s():
    torch.manual_seed(0)
    ours = shard_marked(mlp())
    torch.manual_seed(0)
    theirs = shard_marked(
        mlp(), torch_fsdp.fully_shard, mesh=init_device_mesh("cpu", (dist.get_world_size(),))
    )
    for actual, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert isinstance(actual, nn.Parameter)
        assert (actual.placements, actual.shape, actual.stride()) == (
            expected.placements,
            expected.shape,
            expected.stride(),
        )
        assert torch.equal(actual.to_local(), expected.to_local())


@on_ranks(4, transports=ON_CPU)
def test_shards_over_a_part_of_the_world():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("job", "shard"))["shard"]
    torch.manual_seed(dist.get_rank() // 2)
    expected = mlp()
    torch.manual_seed(dist.get_rank() // 2)
    actual = shard_marked(mlp(), mesh=mesh)
    actual(batch(0, dist.get_rank())).sum().backward()
    for rank in mesh.mesh.tolist():
        (expected(batch(0, rank)).sum() / 2).backward()
    assert_close(
        [full_of(p.grad) for p in actual.parameters()], [p.grad for p in expected.parameters()]
    )


@on_ranks(2, transports=ON_CPU)
def test_the_users_hooks_run():
    def build():
        net = mlp()
        net.first.register_forward_pre_hook(lambda module, args: (args[0] + module.weight[0],))
        net.first.register_forward_hook(lambda module, _, output: output * module.bias)
        net.second.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * 2,))
        net.head.weight.register_hook(lambda gradient: gradient * torch.arange(7))
        return net

    def loop(trainee):
        def step(parameter):
            parameter.sub_(parameter.grad, alpha=0.1)
            parameter.grad = None

        trainee.model.second.bias.register_hook(lambda gradient: gradient * 3)
        trainee.model.first.weight.register_post_accumulate_grad_hook(step)
        trainee.model.head.bias.note = "kept"
        for index in range(3):
            trainee.loss(index).backward()

    assert assert_reference(build, loop).model.head.bias.note == "kept"


@on_ranks(2, transports=ON_CPU)
def test_a_deleted_model_gives_its_memory_back():
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:shardine"), len(
            list(Path("/proc/self/fd").iterdir())
        )

    kept = sharded(mlp)
    plain_loop(kept)
    gc.collect()
    before = mappings()
    for _ in range(3):
        trainee = sharded(mlp)
        trainee.model.head.register_forward_pre_hook(lambda *_, cycle=trainee.model: cycle and None)
        plain_loop(trainee)
        references = [weakref.ref(trainee.model), weakref.ref(trainee.model.first.weight)]
        trainee.loss(0)
        with torch.no_grad():
            trainee.loss(0)
        del trainee
        if dist.get_rank() == 0:
            gc.collect()
        plain_loop(kept)
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert all(now <= then for now, then in zip(mappings(), before, strict=True))


def units_of(model):
    return [
        name for name, module in model.named_modules() if isinstance(module, shardine.FSDPModule)
    ]


@on_ranks(3, transports=["shared"])
def test_shard_picks_repeated_blocks_named_blocks_or_large_modules():
    def stacked():
        return Net(
            lambda net, x, _: net.head(net.blocks(x)),
            blocks=nn.Sequential(Block(), Block()),
            head=nn.Linear(5, 2),
        )

    model = assert_reference(stacked, wrap=shardine.shard).model
    assert units_of(model) == ["", "blocks.0", "blocks.1"]
    table = shardine.describe(model)
    assert re.search(r"^blocks.1 +82 +328 B$", table, re.MULTILINE), table
    assert "strategy full, on cpu" in table
    assert "ranks 0-1 each hold 296 B of weights" in table

    towers = Net(None, left=stacked(), right=stacked())
    assert units_of(shardine.shard(towers))[1:] == [
        f"{side}.blocks.{i}" for side in ("left", "right") for i in (0, 1)
    ]
    assert units_of(shardine.shard(Net(None, only=Block(), _no_split_modules=["Block"]))) == [
        "",
        "only",
    ]
    large = nn.Sequential(
        nn.Embedding(600, 600),
        nn.Linear(600, 600),
        nn.LayerNorm(600),
        nn.Linear(600, 600),
        nn.Linear(600, 2),
    )
    assert units_of(shardine.shard(large)) == ["", "1", "3"]


@on_ranks(2, transports=ON_CPU)
def test_shard_trains_the_built_in_transformer():
    def build():
        return Net(
            lambda net, x, _: net.transformer(x[None], x.flip(0)[None]) * x,
            transformer=nn.Transformer(5, 1, 2, 2, 7, 0, batch_first=True),
        )

    expected, actual = unsharded(build), sharded(build, shardine.shard)
    assert len(units_of(actual.model)) == 5
    for trainee in (expected, actual):
        plain_loop(trainee)
    assert_same(actual, expected)
    with torch.no_grad():
        assert_close(actual.model.eval()(batch(0, 0)), expected.model.eval()(batch(0, 0)))
