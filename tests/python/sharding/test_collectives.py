"""Buckets travel by the process group's own collectives, in an order that all ranks know."""

import contextlib
import functools
import math
import os
import pickle
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accelerator
import shardine
import simulated
from collectives import LIBRARIES, collectives_of, count, gloo_calls, sharded_by, tower
from ranks import ON_ACCELERATOR, on_ranks, run_ranks
from reference import (
    Block,
    Net,
    assert_reference,
    batch,
    full_of,
    mesh_of,
    mlp,
    shard_marked,
    unit,
)
from shardine import MixedPrecisionPolicy
from shardine._groups import world


def steady(step):
    """The first pass learns the order of the units, and the second the prefetching."""
    step()
    step()
    return step


def passes(model):
    x = batch(0, dist.get_rank())
    return lambda: model(x).float().square().mean().backward()


class Gated(Block):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.ones(5))
        self.is_gated = True

    def forward(self, x):
        return super().forward(x * self.gate if self.is_gated else x)


def ten_blocks(recomputes=False):
    def body(net, x, _):
        x = net.stem(x)
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=False) if recomputes else block(x)
        return x

    return Net(body, stem=nn.Linear(5, 5), blocks=nn.ModuleList(unit(Gated()) for _ in range(10)))


@on_ranks(2, 8, transports=["native"])
def test_a_step_calls_the_backend_about_as_often_as_fsdp2s():
    size = dist.get_world_size()
    mesh = mesh_of(size)

    def calls(library, recomputes=False, clips=False, has_unused=False):
        model = sharded_by(library, functools.partial(ten_blocks, recomputes), mesh=mesh)
        model.blocks[3].is_gated = not has_unused or dist.get_rank() % 2 == 0
        optim, utils = (
            (shardine.optim, shardine) if library is shardine else (torch.optim, nn.utils)
        )
        optimizer = optim.SGD(model.parameters(), lr=0.001)

        def step():
            passes(model)()
            if clips:
                utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()

        return gloo_calls(steady(step))

    for case in ({}, {"clips": True}, {"recomputes": True}, {"has_unused": True}):
        if "has_unused" not in case:  # FSDP2's ranks would then send buckets of different sizes
            theirs = calls(fsdp, **case)
        ours = calls(shardine, **case)
        assert theirs <= ours <= theirs + 4 + 10 * math.log2(size), (case, ours, theirs)


@on_ranks(2, transports=["gloo"])
def test_small_parameters_of_a_unit_share_their_messages():
    def calls(layers):
        def build():
            units = (unit(nn.Sequential(*(Block() for _ in range(layers)))) for _ in range(3))
            return nn.Sequential(*units)

        return gloo_calls(steady(passes(sharded_by(shardine, build))))

    assert calls(1) == calls(8) > 0


def flight_records(call):
    """Empty on a torch whose Gloo does not record."""

    def entries():
        dump = torch._C._distributed_c10d._dump_fr_trace(includeStackTraces=False)
        return pickle.loads(dump)["entries"]

    last = max((entry["record_id"] for entry in entries()), default=-1)
    call()
    fields = ("profiling_name", "input_sizes", "output_sizes", "input_dtypes", "output_dtypes")
    return [
        (entry["process_group"][0], *(entry[field] for field in fields))
        for entry in entries()
        if entry["record_id"] > last and not entry["is_p2p"]
    ]


@on_ranks(4, transports=["native"])
def test_the_collectives_are_fsdp2s_on_the_meshs_own_process_groups():
    bfloat16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.bfloat16)
    mixed = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    flat, hybrid = mesh_of(4), mesh_of(2, 2)
    other = DeviceMesh.from_group(dist.new_group([0, 1, 2, 3]), "cpu")
    for mesh, options, gathers in [
        (flat, {}, 9),
        (flat, {"mp_policy": mixed, "reshard_after_forward": False}, 5),
        (other, {"mp_policy": bfloat16}, 9),
        (hybrid, {}, 9),
        (hybrid, {"mp_policy": mixed}, 9),
        (hybrid["shard"], {}, 9),
    ]:
        steps = [steady(passes(sharded_by(each, mesh=mesh, **options))) for each in LIBRARIES]
        ours, theirs = map(collectives_of, steps)
        assert ours == theirs, (mesh, options, ours, theirs)
        kinds = [count(ours, kind) for kind in ("all-gather", "reduce-scatter", "all-reduce")]
        assert kinds == [gathers, 5, 5 * (mesh.ndim - 1)]

        ours, theirs = map(flight_records, steps)
        assert ours == theirs, (mesh, options, ours, theirs)
        groups = {group.group_name for group in mesh.get_all_groups()}
        assert {record[0] for record in ours} == (groups if theirs else set())


@contextlib.contextmanager
def noting_agreements(counts):
    before = world().agreements
    yield
    counts.append(world().agreements - before)


@on_ranks(2)
def test_a_steady_step_agrees_no_more_often_for_more_units():
    def agreements(depth, **options):
        model, counts = sharded_by(shardine, functools.partial(tower, depth), **options), []
        for _ in range(3):
            with noting_agreements(counts):
                passes(model)()
                with torch.no_grad():  # an evaluation has a schedule of its own
                    model(batch(0, 0))
        return counts[-1]

    for options in ({}, {"reshard_after_forward": False}):
        assert agreements(2, **options) == agreements(12, **options) == 6


class PlannedError(Exception):
    pass


def fail(*_):
    raise PlannedError


def in_order(*path):
    return lambda net, x, _: functools.reduce(lambda x, index: net.blocks[index](x), path, x)


usual = in_order(0, 1, 2, 3)


def with_detour(detour):
    """`detour(net, x, rank)` comes between the second block and the third."""
    return lambda net, x, rank: in_order(2, 3)(
        net, detour(net, in_order(0, 1)(net, x, rank), rank), rank
    )


def with_graphs_by_rank(turn):
    """Every rank runs all blocks, but its backward ends early, or passes over one of them."""

    def body(net, x, rank):
        for index, block in enumerate(net.blocks):
            choice = (turn + 2 * rank + index) % 7
            y = block(x.detach() if choice == 0 else x)
            x = x if choice == 3 else y
        return x * net.gain if (rank + turn) % 3 == 0 else x

    return body


def failing_forward(_net, x, rank):
    return fail() if rank == 1 else x


def failing_backward(_net, x, rank):
    if rank == 1:
        x.register_hook(fail)
    return x


def own_collective(_net, x, _rank):
    def ranks():
        one = torch.ones((), device="cpu")
        dist.all_reduce(one)
        return one.item()

    x = x / ranks()
    x.register_hook(lambda gradient: gradient * ranks())
    return x


def other_model(net, x, _rank):
    return net.others[0](x)


def other_model_without_gradients(net, x, _rank):
    with torch.no_grad():
        target = net.others[0](x)
    return x - target


def norm_of_other_model(net, x, _rank):
    return x / net.others[0].head.weight.detach().norm().item()


def repeated(body):
    return [body] * 4


#: Each has the bodies of its steps, which come between usual ones.
DISTURBANCES = {
    "branches": [in_order(3, 2, 1, 0), in_order(0, 3), usual, in_order(1, 1, 0, 2, 1, 3)],
    "another branch for good": repeated(in_order(2, 0, 3)),
    "graphs that change": [with_graphs_by_rank(turn) for turn in (0, 1, 2, 0, 5, 3, 3, 4)],
    "graphs that differ for good": repeated(with_graphs_by_rank(1)),
    "a failing forward": [with_detour(failing_forward)],
    "a failing backward": [with_detour(failing_backward)],
    "failures in a row": [with_detour(failing_backward), with_detour(failing_forward)] * 2,
    "the program's collective": repeated(with_detour(own_collective)),
    "another model": repeated(with_detour(other_model)),
    "a teacher": repeated(with_detour(other_model_without_gradients)),
    "an agreement": repeated(with_detour(norm_of_other_model)),
}
FAILING = {"a failing forward", "a failing backward", "failures in a row"}


def survives_disturbances(output):
    def build():
        net = Net(
            lambda net, x, rank: net.middle(net, net.stem(x), rank),
            stem=nn.Linear(5, 5),
            blocks=nn.ModuleList(unit(Block(7 + index)) for index in range(4)),
            gain=nn.Parameter(torch.full((5,), 0.9)),
        )
        net.others = [mlp()]  # in a list, so that it is no submodule
        return net

    def wrap(net):
        shard_marked(net.others[0])
        return shard_marked(net)

    def loop(trainee):
        net = trainee.model
        parameters = [*net.parameters(), *net.others[0].parameters()]
        optimizer = torch.optim.SGD(parameters, lr=0.01, weight_decay=0.1)
        counts, weights = [], {}

        def step(body, fails=False):
            net.middle = body
            optimizer.zero_grad()
            with noting_agreements(counts):
                if not fails:
                    trainee.loss(len(counts)).backward()
                elif trainee.is_sharded:
                    with pytest.raises(
                        PlannedError if dist.get_rank() == 1 else shardine.PeerError
                    ):
                        trainee.loss(len(counts)).backward()
            if not fails:
                optimizer.step()

        for _ in range(3):
            step(usual)
        steady_count = counts[-1]
        for name, bodies in DISTURBANCES.items():
            for body in bodies:
                step(body, fails=name in FAILING)
            if bodies == repeated(bodies[0]):
                # A detour may agree by itself, but not once for each unit.
                assert counts[-1] <= steady_count + 2, (name, steady_count, counts[-4:])
            for _ in range(3):
                step(usual)
            assert counts[-1] == steady_count, (name, steady_count, counts[-3:])
            weights[name] = [full_of(each.detach()).cpu().clone() for each in parameters]
        if trainee.is_sharded and dist.get_rank() == 0:
            torch.save(weights, output)
        return weights

    assert_reference(build, loop, wrap=wrap)


@pytest.mark.parametrize(
    "transports", [("shared", "gloo"), ("native",), ON_ACCELERATOR], ids="-".join
)
def test_a_pass_may_leave_the_schedule_and_later_ones_follow_it_again(transports, tmp_path):
    for transport in transports:
        run_ranks(survives_disturbances, {"output": tmp_path / transport}, 3, transport)
    if len(transports) > 1:
        assert_close(*(torch.load(tmp_path / each) for each in transports), rtol=0, atol=0)


@on_ranks(4, transports=["native"])
def test_a_sum_in_float16_keeps_what_fsdp2s_keeps():
    # A quarter of the first is zero, and four times the second is infinite.
    values = torch.tensor([2.0**-23, 30000, 1]).repeat(4)
    policy = MixedPrecisionPolicy(torch.float16, reduce_dtype=torch.float16)

    def build():
        return Net(lambda net, x, _: net.weight * x, weight=nn.Parameter(torch.ones(12)))

    for mesh in (mesh_of(4), mesh_of(2, 2)):
        for library in LIBRARIES:
            model = sharded_by(library, build, mesh=mesh, mp_policy=policy)
            model(values).backward(torch.ones(12, dtype=torch.float16))
            assert_close(full_of(model.weight.grad), values, rtol=0, atol=0)


@on_ranks(2, transports=["shared", "gloo", *ON_ACCELERATOR])
def test_a_bad_choice_of_collectives_is_refused_on_every_rank_and_changes_nothing():
    model = mlp()
    before = list(model.parameters())
    for settings, message in [
        (["fast", "fast"], "SHARDINE_COLLECTIVES must be native or ordered, got 'fast'"),
        (["native", "Native"], "SHARDINE_COLLECTIVES must be native or ordered, got 'Native'"),
        (
            ["native", "ordered"],
            "rank 0 has SHARDINE_COLLECTIVES native, and rank 1 has .* ordered",
        ),
    ]:
        os.environ["SHARDINE_COLLECTIVES"] = settings[dist.get_rank()]
        for shard in (shardine.fully_shard, shardine.shard):
            with pytest.raises(RuntimeError, match=message):
                shard(model)
            assert not isinstance(model, shardine.FSDPModule)
            assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    os.environ["SHARDINE_COLLECTIVES"] = "ordered"
    assert_reference(mlp)


@accelerator.only_simulated
@on_ranks(4, transports=ON_ACCELERATOR)
def test_an_accelerator_gets_torchs_backend_where_the_programs_groups_have_only_gloo():
    made = []

    def stand_in(store, rank, size, options):
        """What the class `ProcessGroupNCCL` is to CUDA."""
        made.append((rank, size, options._timeout))
        return simulated.new_backend(accelerator.library, store, *made[-1])

    stand_in.Options = types.SimpleNamespace
    dist.ProcessGroupSTANDIN = stand_in
    dist.Backend.default_device_backend_map[accelerator.DEVICE] = "standin"
    accelerator.library.simulated_offer_backend(False)

    mesh = mesh_of(2, 2)
    for _ in range(2):
        model = assert_reference(mlp, wrap=lambda model: shard_marked(model, mesh=mesh)).model
    assert "through simulated (native)" in shardine.describe(model)
    # One for the shard group and one for the replicas, which the second model uses too.
    expected = [(index, 2, timedelta(seconds=120)) for index in mesh.get_coordinate()]
    assert sorted(made) == sorted(expected)
    step = passes(model)
    step()
    with accelerator.counting() as counts:
        step()
    assert counts.host_syncs == 0
