"""An accelerator's memory: its peak beside FSDP2's, and giving all of it back."""

import functools
import gc
import itertools
import math
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import accelerator
import shardine
from accelerator import bytes_in_use, counting, only_simulated
from ranks import ON_ACCELERATOR, on_ranks, run_ranks
from reference import Net, assert_reference, batch, blocks, mesh_of, shard_marked, unit
from shardine import CPUOffloadPolicy, MixedPrecisionPolicy

WIDTH = 64
POLICIES = {
    "fp32": {},
    "bf16": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)},
    "bf16, reduced in fp32": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
}


def language_model(vocabulary):
    def block():
        return unit(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.Tanh(), nn.Linear(4 * WIDTH, WIDTH))
        )

    with torch.device("cpu"):
        return Net(
            lambda net, x, _: net.head(net.blocks(net.tokens(x))),
            tokens=nn.Embedding(vocabulary, WIDTH),
            blocks=nn.Sequential(*(block() for _ in range(6))),
            head=nn.Linear(WIDTH, vocabulary, bias=False),
        )


def steady_step(library, vocabulary, syncs, **options):
    """Its counts. `syncs` has each micro-batch's gradient sync."""
    gc.collect()
    before = bytes_in_use()
    model = shard_marked(language_model(vocabulary), library.fully_shard, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    x = torch.arange(4)
    for _ in range(3):
        with counting() as counts:
            for is_on in syncs:
                model.set_requires_gradient_sync(is_on)
                model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    counts.peak_bytes -= before
    return counts


@only_simulated
@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize("shape", [(1,), (2,), (2, 2)], ids=str)
def test_the_peak_and_the_host_syncs_are_at_most_those_of_fsdp2(shape, offloads):
    run_ranks(
        compare_with_fsdp2, {"shape": shape, "offloads": offloads}, math.prod(shape), "accelerator"
    )


def compare_with_fsdp2(shape, offloads):
    """FSDP2's own code runs on the simulated accelerator too."""
    mesh = mesh_of(*shape)
    for group in set(mesh.get_all_groups()) - {dist.group.WORLD}:
        accelerator.library.simulated_attach(group.group_name.encode())
    offload = {"offload_policy": CPUOffloadPolicy()} if offloads else {}
    # The root is smaller than a block, or as large as all of them.
    grid = list(
        itertools.product(
            POLICIES, (32, 1536), ([True], [True, True], [False, False, True]), (None, False)
        )
    )
    if os.environ.get("SHARDINE_TEST_LONG") != "1":
        grid = random.Random(f"{shape}{offloads}").sample(grid, 5)
    above = []
    for policy, vocabulary, syncs, reshards in grid:
        options = {"mesh": mesh, "reshard_after_forward": reshards, **POLICIES[policy], **offload}
        ours = steady_step(shardine, vocabulary, syncs, **options)
        assert accelerator.races() == ""
        theirs = steady_step(fsdp, vocabulary, syncs, **options)
        gc.collect()
        accelerator.races()  # they are not ours
        syncs_of = [each.host_syncs + each.event_waits for each in (ours, theirs)]
        if ours.peak_bytes > theirs.peak_bytes or syncs_of[0] > syncs_of[1]:
            above.append(
                (policy, vocabulary, syncs, reshards, ours.peak_bytes, theirs.peak_bytes, syncs_of)
            )
        if dist.get_rank() == 0:
            case = f"{shape} {offloads=} {policy} {vocabulary=} {syncs=} {reshards=}"
            print(
                f"{case}: {ours.peak_bytes / theirs.peak_bytes:.3f} of the peak, syncs {syncs_of}"
            )
    assert not above, "\n".join(map(str, above))


@only_simulated
@on_ranks(1, 2, transports=ON_ACCELERATOR)
def test_a_program_gives_all_memory_back_between_steps_and_goes_on():
    def loop(trainee, keeps):
        model, scaler = trainee.model, shardine.GradScaler()
        optimizer = shardine.optim.AdamW(model.parameters(), lr=0.01, eps=0.1, max_grad_norm=0.5)
        description = shardine.describe(model) if trainee.is_sharded else ""

        def make_room():
            if trainee.is_sharded:
                model.unshard(async_op=True)
                model.cpu()
                optimizer.move_state_to_host()
                assert bytes_in_use() == before
                if "offloaded" not in description:
                    model.to(accelerator.DEVICE)

        if trainee.is_sharded and keeps:
            model.set_reshard_after_backward(False)
            model.set_is_last_backward(False)
        for step in range(6):
            trainee.set_sync(step % 2 == 1)
            scaler.scale(trainee.loss(step)).backward()
            make_room()  # with gradients, reduced or not
            if step % 2 == 1:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                with torch.no_grad():
                    trainee.loss(step)
                make_room()

    def wrap(model, **options):
        nonlocal before
        gc.collect()
        before = bytes_in_use() - sum(each.nbytes for each in model.parameters())
        return shardine.shard(model, **options)

    before = 0
    for options, keeps in [
        ({}, False),
        ({}, True),
        ({"strategy": "zero1"}, False),
        ({"strategy": "ddp"}, False),
        ({"offload_policy": CPUOffloadPolicy()}, True),
        (POLICIES["bf16, reduced in fp32"], False),
    ]:
        tolerance = 0.01 if "mp_policy" in options else 1e-5
        assert_reference(
            blocks,
            functools.partial(loop, keeps=keeps),
            tolerance,
            functools.partial(wrap, **options),
        )


@on_ranks(2, transports=ON_ACCELERATOR)
def test_a_model_on_the_host_still_runs_but_not_the_backward_of_an_earlier_forward():
    model, x = shardine.shard(blocks(), "zero2"), batch(0, 0)
    expected = model(x).detach().cpu()
    torch.testing.assert_close(model.cpu()(x.cpu()), expected)
    loss = model.to(accelerator.DEVICE)(x).sum()
    model.cpu()
    with pytest.raises(RuntimeError, match="was moved between forward and backward"):
        loss.backward()
