"""Strategies and meshes change what is kept where, and not the result."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import shardine
from ranks import ON_CPU, on_ranks
from reference import assert_reference, blocks, full_of, local, mesh_of, mlp, shard_marked, sharded
from strategies import STRATEGIES, assert_same_bits, trained


@on_ranks(2, 3, 4)
def test_all_strategies_end_on_the_same_bits():
    size = dist.get_world_size()
    settings = [{"strategy": name} for name in STRATEGIES]
    settings += [{"reshard_after_forward": value} for value in (False, True, 1, size)]
    settings += [{"mesh": mesh_of(size, 1)}]
    if size == 4:
        settings += [{"reshard_after_forward": 2}]
        settings += [{"strategy": name, "mesh": mesh_of(2, 2)} for name in STRATEGIES]
    assert_same_bits(settings)


@on_ranks(6, transports=["shared"])
def test_many_replicas_sum_in_stages():
    assert_same_bits([{}, {"strategy": "ddp"}, {"mesh": mesh_of(3, 2)}])


@pytest.mark.parametrize("strategy", STRATEGIES)
@on_ranks(4)
def test_each_strategy_accumulates_and_clips_to_the_reference(strategy):
    def loop(trainee):
        optimizer = shardine.optim.SGD(trainee.model.parameters(), lr=0.1, max_grad_norm=0.05)
        norms = []
        for step in range(2):
            optimizer.zero_grad()
            for part in range(3):
                trainee.set_sync(part != 1)
                trainee.loss(3 * step + part).backward()
            optimizer.step()
            norms += [
                optimizer.grad_norm,
                shardine.clip_grad_norm_(trainee.model.parameters(), 9, 1),
            ]
        return norms

    for mesh in (None, mesh_of(2, 2)):
        assert_reference(
            blocks, loop, wrap=lambda model, mesh=mesh: shardine.shard(model, strategy, mesh=mesh)
        )


@on_ranks(2, transports=ON_CPU)
def test_every_strategy_ends_on_the_same_bits_as_ddp():
    torch.manual_seed(dist.get_rank())
    expected = trained(nn.parallel.DistributedDataParallel(blocks()), clips=False)
    for strategy in STRATEGIES:
        model = sharded(
            blocks, lambda model, strategy=strategy: shardine.shard(model, strategy)
        ).model
        assert_close(trained(model, clips=False), expected, rtol=0, atol=0)


@on_ranks(2)
def test_strategies_keep_what_they_say():
    for strategy in STRATEGIES:
        trainee = sharded(blocks, lambda model, strategy=strategy: shardine.shard(model, strategy))
        weight = trainee.model.blocks[0].up.weight
        optimizer = shardine.optim.Adam(trainee.model.parameters())
        trainee.set_sync(False)
        trainee.loss(0).backward()
        assert isinstance(weight.grad, DTensor) == (strategy == "zero2")
        trainee.set_sync(True)
        trainee.loss(1).backward()
        optimizer.step()
        rows = (
            weight.shape[0]
            if strategy == "ddp"
            else len(torch.empty(weight.shape).chunk(2)[dist.get_rank()])
        )
        assert [
            len(local(t)) for t in (weight, weight.grad, optimizer.state[weight]["exp_avg"])
        ] == [rows] * 3
        assert f"strategy {strategy}" in shardine.describe(trainee.model)


@on_ranks(4, transports=ON_CPU)
def test_a_two_dimensional_mesh_is_laid_out_as_fsdp2s():
    # Shard groups whose ranks are not adjacent.
    mesh = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("replicate", "shard"))
    ours = assert_reference(mlp, wrap=lambda model: shard_marked(model, mesh=mesh)).model
    theirs = shard_marked(mlp(), fsdp.fully_shard, mesh=mesh)
    for actual, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert actual.placements == expected.placements == (Replicate(), Shard(0))
        assert local(actual).shape == local(expected).shape
    assert "in 2 replicas of 2 shards" in shardine.describe(ours)


@on_ranks(4)
def test_replicas_that_initialize_at_random_take_the_first_ones_values():
    for options in ({"strategy": "ddp"}, {"mesh": mesh_of(2, 2)}):
        device = torch.get_default_device()
        with torch.device("meta"):
            model = shardine.shard(blocks(), **options)
        model.to_empty(device=device)
        torch.manual_seed(dist.get_rank())
        for parameter in model.parameters():
            local(parameter).detach().normal_(std=0.1)
        outputs = [None] * 4
        output = model(torch.ones(1, 5)).tolist()
        with torch.device("cpu"):
            dist.all_gather_object(outputs, output)
        assert outputs == [output] * 4


@on_ranks(2)
def test_models_of_different_strategies_share_a_backward():
    def wrap(model):
        shardine.shard(model.blocks[0], "ddp")
        shardine.shard(model.blocks[1], "zero2")
        return shardine.shard(model)

    assert_reference(blocks, wrap=wrap)


@on_ranks(2)
def test_an_overflow_in_one_replica_skips_the_step_on_all():
    trainee = sharded(blocks, lambda model: shardine.shard(model, "ddp"))
    optimizer, scaler = shardine.optim.SGD(trainee.model.parameters(), lr=1), shardine.GradScaler()
    before = full_of(trainee.model.gain).clone()
    scaler.scale(trainee.loss(0)).backward()
    if dist.get_rank() == 1:
        local(trainee.model.head.bias.grad)[0] = float("inf")
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 32768
    assert torch.equal(full_of(trainee.model.gain), before)


@on_ranks(2)
def test_replicas_that_a_forward_edits_apart_are_refused():
    class Renorms(nn.Embedding):
        def forward(self, rows):
            return nn.functional.embedding(rows, self.weight, max_norm=0.1)

    model = shardine.shard(Renorms(7, 5), "ddp")
    with pytest.raises(RuntimeError, match="'weight' of unit 'Renorms' was edited"):
        model(torch.tensor([dist.get_rank()]))


@on_ranks(4, transports=ON_CPU)
def test_bad_or_different_options_raise_on_every_rank_and_change_nothing():
    model = blocks()
    before = list(model.parameters())
    is_odd = dist.get_rank() == 3
    square, line, backwards = mesh_of(2, 2), mesh_of(4), DeviceMesh("cpu", [3, 2, 1, 0])
    half = shardine.MixedPrecisionPolicy(torch.bfloat16)
    for options, message in [
        ({"strategy": "zero9"}, "unknown strategy 'zero9'"),
        ({"strategy": "zero9" if is_odd else "full"}, "unknown strategy 'zero9'"),
        ({"strategy": "ddp" if is_odd else "full"}, "strategy=full where rank 3 has strategy=ddp"),
        ({"mesh": backwards if is_odd else line}, "has a mesh with the order of ranks 3, 2, 1, 0"),
        ({"mesh": init_device_mesh("cpu", (1, 2, 2))}, r"got one of shape \(1, 2, 2\)"),
        ({"mesh": square if is_odd else line}, "shards=4 where rank 3 has a mesh with shards=2"),
        ({"reshard_after_forward": 3}, "must divide the 4 ranks"),
        ({"reshard_after_forward": "yes"}, "must be a bool, an int or None"),
        ({"reshard_after_forward": is_odd}, "=false where rank 3 has reshard_after_forward=true"),
        (
            {"strategy": "zero2", "reshard_after_forward": True},
            "'zero2' keeps the weights unsharded",
        ),
        ({"mp_policy": half} if is_odd else {}, "unset where rank 3 has param_dtype=BFloat16"),
        ({"mp_policy": shardine.MixedPrecisionPolicy(torch.int8)}, "param_dtype must be fp32"),
        (
            {"offload_policy": shardine.CPUOffloadPolicy()} if is_odd else {},
            "rank 3 has offload=on",
        ),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            shardine.shard(model, **options)
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    assert_reference(blocks, wrap=shardine.shard)
