"""Who waits for whom on an accelerator, and how edits are seen there without waiting."""

import functools
import gc
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accelerator
import shardine
from accelerator import counting, only_simulated
from programs import ROOT
from ranks import ON_ACCELERATOR, on_ranks
from reference import (
    Block,
    Net,
    assert_reference,
    batch,
    blocks,
    full_of,
    local,
    mlp,
    plain_loop,
    shard_marked,
    sharded,
    unit,
)
from shardine import CPUOffloadPolicy, MixedPrecisionPolicy

OFFLOAD = {"offload_policy": CPUOffloadPolicy()}
BFLOAT16 = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}


def on_accelerator(*sizes):
    return on_ranks(*sizes, transports=ON_ACCELERATOR)


def towers():
    """Two towers of two units run on two streams, as a model must without sharding too. A fifth
    unit runs on both and on the program's own, and a layer of the root runs on one."""
    own = [torch.Stream(accelerator.DEVICE) for _ in range(2)]

    def body(net, x, _):
        main, x, outputs = torch.accelerator.current_stream(), net.stem(x), []
        streams = own if isinstance(net, shardine.FSDPModule) else [main] * 2
        for stream, tower in zip(streams, net.towers, strict=True):
            stream.wait_stream(main)
            x.record_stream(stream)
            with stream:
                outputs.append(net.shared(tower(x if outputs else net.aside(x))))
        for stream, output in zip(streams, outputs, strict=True):
            main.wait_stream(stream)
            output.record_stream(main)
        return net.shared(outputs[0] * outputs[1].tanh())

    return Net(
        body,
        stem=nn.Linear(5, 5),
        aside=nn.Linear(5, 5),
        towers=nn.ModuleList(nn.Sequential(unit(Block()), unit(Block(8))) for _ in own),
        shared=unit(Block(9)),
    )


def branches():
    """Four units on four streams read the input. The loss of rank 1 leaves two of them out, so
    reductions are posted later than they are offered."""
    own = [torch.Stream(accelerator.DEVICE) for _ in range(4)]

    def body(net, x, rank):
        main, outputs = torch.accelerator.current_stream(), []
        streams = own if isinstance(net, shardine.FSDPModule) else [main] * 4
        for stream, branch in zip(streams, net.blocks, strict=True):
            stream.wait_stream(main)
            with stream:
                outputs.append(branch(x))
        for stream, output in zip(streams, outputs, strict=True):
            main.wait_stream(stream)
            output.record_stream(main)
        return sum(output.tanh() for output in (outputs[::3] if rank == 1 else outputs))

    return Net(body, blocks=nn.ModuleList(unit(nn.Linear(5, 5)) for _ in own))


@on_accelerator(1, 2)
def test_a_backward_joins_the_streams_that_end_in_a_weight():
    def loop(trainee):
        optimizer, x = trainee.sgd(), torch.empty(3, 5)
        for step in range(6):
            trainee.set_sync(step % 2 == 1)
            for rank in trainee.ranks:  # each backward reads the buffer that the next batch fills
                loss = trainee.model(x.copy_(batch(step, rank)), rank).square().mean()
                (loss / len(trainee.ranks)).backward()
            if step % 2 == 1:
                optimizer.step()
                optimizer.zero_grad()

    for options in ({}, {"reshard_after_forward": False}):
        assert_reference(branches, loop, wrap=functools.partial(shard_marked, **options))


def one_unit_on_two_streams():
    own = [torch.Stream(accelerator.DEVICE) for _ in range(2)]

    def body(net, x, _):
        main = torch.accelerator.current_stream()
        for stream in own:
            stream.wait_stream(main)
        with own[0]:
            first = net.other(net.shared(x))
        with own[1]:
            second = net.shared(x)
        for stream, output in zip(own, (first, second), strict=True):
            main.wait_stream(stream)
            output.record_stream(main)
        return first * second

    return Net(body, shared=unit(nn.Linear(5, 5)), other=unit(nn.Linear(5, 5)))


def accumulating(trainee):
    optimizer = torch.optim.SGD(trainee.model.parameters(), lr=0.01)
    for step in range(9):
        trainee.set_sync(step % 3 != 1)
        trainee.loss(step).backward()
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                trainee.loss(step)


@on_accelerator(1, 2)
def test_a_model_may_run_its_units_on_streams_of_its_own():
    for options in ({}, {"reshard_after_forward": False}, OFFLOAD):
        assert_reference(towers, accumulating, wrap=functools.partial(shard_marked, **options))
    assert_reference(towers, accumulating, 0.05, functools.partial(shard_marked, **BFLOAT16))
    for strategy in ("ddp", "zero2"):
        assert_reference(
            towers, accumulating, wrap=functools.partial(shardine.shard, strategy=strategy)
        )


@only_simulated
@on_accelerator(2)
def test_taking_out_any_one_wait_is_a_race():
    def step(model, optimizer):
        x = batch(1, 0)
        model(x, dist.get_rank()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def writes_between_passes(options):
        model = sharded(blocks, functools.partial(shardine.shard, **options)).model
        optimizer = shardine.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(batch(0, 0)).sum().backward()
            step(model, optimizer)
            model(batch(2, 0))
            model.head.weight.detach().mul_(0.5)
            model.unshard(async_op=True)
            local(model.head.weight).detach().mul_(0.5)

    def past_a_frozen_unit():
        model = sharded(branches).model
        model.blocks[2].requires_grad_(False)
        for _ in range(3):
            model(batch(0, 0).requires_grad_(), dist.get_rank()).sum().backward()

    def on_streams(build, wrap):
        model = sharded(build, wrap).model
        for _ in range(3):
            step(model, shardine.optim.SGD(model.parameters(), lr=0.01))

    runs = [
        *(functools.partial(writes_between_passes, each) for each in ({}, OFFLOAD)),
        functools.partial(on_streams, towers, functools.partial(shardine.shard, strategy="zero2")),
        functools.partial(on_streams, branches, shard_marked),
        past_a_frozen_unit,
        functools.partial(
            on_streams,
            one_unit_on_two_streams,
            functools.partial(shard_marked, reshard_after_forward=False),
        ),
    ]

    def races_of(run):
        run()
        accelerator.library.simulated_synchronize()
        gc.collect()
        return "".join(_over_ranks(accelerator.races()))

    for run in runs:
        assert not (races := races_of(run)), f"{run}: {races}"
    asked = accelerator.library.simulated_waits().decode().split()
    waits = (
        r"streams_\.wait\((?!Role::kCompute, entry)|wait_on_host\((?!const)"
        r"|s_\.finish\(\)|take_over\((?!Prog)\w"
    )
    in_the_source = [
        path.name
        for folder in ("device", "engine")
        for path in (ROOT / "src" / folder).rglob("*.*")
        for _ in re.findall(waits, path.read_text())
    ]
    assert sorted(name.split(":")[0] for name in asked) == sorted(in_the_source), (
        asked,
        in_the_source,
    )
    for name in asked:
        accelerator.library.simulated_drop_wait(name.encode())
        assert any(map(races_of, runs)), f"nothing needs the wait at {name}"


def _over_ranks(value):
    values = [None] * dist.get_world_size()
    with torch.device("cpu"):
        dist.all_gather_object(values, value)
    return values


def recomputing():
    def body(net, x, _):
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return net.head(x)

    return Net(body, blocks=nn.ModuleList(unit(Block()) for _ in range(3)), head=nn.Linear(5, 2))


@only_simulated
@on_accelerator(1, 2)
def test_a_steady_pass_checks_its_weights_beside_the_compute_and_never_waits():
    for build, keeps in [(mlp, False), (mlp, True), (recomputing, False)]:
        model = sharded(build, functools.partial(shard_marked, **BFLOAT16)).model
        model.set_reshard_after_backward(not keeps)
        x, weights = batch(0, 0), 2 * sum(each.numel() for each in model.parameters())
        for _ in range(3):
            with counting() as training:
                model(x).sum().backward()
            with counting() as accumulation:
                model(x).sum().backward()
            with counting() as evaluation, torch.no_grad():
                model(x)
        for counts in (training, accumulation, evaluation):
            assert (counts.host_syncs, counts.event_waits) == (0, 0), (build, keeps, counts)
            assert counts.bytes_checked_on_default_stream == 0, (build, keeps, counts)
            assert counts.bytes_checked_elsewhere >= weights


def swap_rows(weight):
    weight.copy_(weight[[1, 0, *range(2, len(weight))]])


def swap_columns(weight):
    weight[:, :2] = weight[:, :2].flip(1)


EDITS = [
    swap_rows,
    swap_columns,
    lambda weight: weight[:2, 0].neg_(),
    lambda weight: weight[-1, -1].add_(1),
]


class Edited(nn.Linear):
    """Its bytes are neither whole vectors, nor in bf16 whole words."""

    def __init__(self, edit=None):
        super().__init__(5, 5)
        self.edit = edit

    def forward(self, x):
        if self.edit:
            self.edit(self.weight.data)
        return super().forward(x)


def with_edit(edit=None):
    return lambda: Net(
        lambda net, x, _: net.head(net.layer(x)), layer=unit(Edited(edit)), head=nn.Linear(5, 2)
    )


@on_accelerator(2)
def test_an_edit_through_data_that_begins_with_the_first_forward_is_kept():
    def loop(trainee):
        optimizer = trainee.sgd()
        for step in range(3):  # the same batch on all ranks, so that the reference edits once
            optimizer.zero_grad()
            trainee.model(batch(step, 0)).square().mean().backward()
            optimizer.step()

    for edit in EDITS:
        assert_reference(with_edit(edit), loop)


@pytest.mark.parametrize("has_kernels", [True, False])
@on_accelerator(1, 2)
def test_a_later_edit_through_data_is_refused_by_name_and_kept_from_then_on(has_kernels):
    if accelerator.IS_SIMULATED:
        accelerator.library.simulated_offer_kernels(has_kernels)
    message = "'layer.weight' of unit 'layer' was edited through `.data`"
    for edit in EDITS:
        trainee = sharded(with_edit(), functools.partial(shard_marked, **BFLOAT16))
        model = trainee.model
        plain_loop(trainee)
        before = full_of(model.layer.weight.detach()).clone()
        model.layer.edit = edit
        with pytest.raises(RuntimeError, match=message):  # noqa: PT012
            model(batch(0, 0))
            if dist.get_rank() == 0:  # so that it is the first to know
                torch.accelerator.synchronize()
            model(batch(0, 0))
        assert torch.equal(full_of(model.layer.weight.detach()), before)
        model(batch(0, 0))
        edit(before)
        assert_close(full_of(model.layer.weight.detach()), before, rtol=0.01, atol=0.01)


@only_simulated
@on_accelerator(2)
def test_a_lost_edit_is_raised_by_a_later_pass_or_by_a_save_or_is_printed_at_the_end():
    def after_an_edit():
        trainee = sharded(with_edit())
        plain_loop(trainee)
        trainee.model.layer.edit = swap_rows
        trainee.loss(0)
        trainee.model.layer.edit = None
        return trainee

    trainee = after_an_edit()
    accelerator.library.simulated_synchronize()
    with pytest.raises(RuntimeError, match="was edited through"):
        trainee.loss(0)
    with pytest.raises(RuntimeError, match="was edited through"):
        shardine.save("checkpoint", {"model": after_an_edit().model})
    assert shardine.latest_checkpoint(".") is None

    errors = Path(f"errors {dist.get_rank()}")
    with errors.open("w") as file:
        os.dup2(file.fileno(), 2)
    trainee = after_an_edit()
    del trainee
    gc.collect()
    assert "was edited through" in errors.read_text()
