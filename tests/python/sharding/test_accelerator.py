"""What an accelerator holds, and what crosses to it."""

import gc
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import accelerator
import shardine
from accelerator import bytes_in_use, counting, only_simulated
from ranks import ON_ACCELERATOR, on_ranks
from reference import (
    Block,
    Net,
    assert_reference,
    batch,
    blocks,
    local,
    mesh_of,
    mlp,
    plain_loop,
    sharded,
)
from shardine import CPUOffloadPolicy, MixedPrecisionPolicy

OFFLOAD = {"offload_policy": CPUOffloadPolicy()}


def on_accelerator(*sizes):
    return on_ranks(*sizes, transports=ON_ACCELERATOR)


def tower(**options):
    """Sixteen units of 88 kB each. A weight of five rows is padded when it is all-gathered."""
    with torch.device("cpu"):
        model = Net(
            lambda net, x, _: net.blocks(x), blocks=nn.Sequential(*(Block(2000) for _ in range(16)))
        )
    return shardine.shard(model, mesh=mesh_of(dist.get_world_size()), **options)


UNIT_BYTES = 88_020
PADDED_BYTES = {2: 96_024, 4: 112_032}


def step(model, optimizer, x):
    model(x).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@only_simulated
@pytest.mark.parametrize("has_kernels", [True, False])
@on_accelerator(1, 2)
def test_a_step_never_waits_for_the_device_and_a_scaler_does_once(has_kernels):
    accelerator.library.simulated_offer_kernels(has_kernels)
    for strategy in ("ddp", "full"):
        model = tower(strategy=strategy, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        optimizer = shardine.optim.AdamW(model.parameters(), max_grad_norm=0.1)
        assert optimizer.implementation == ("fused" if has_kernels else "foreach")
        x = batch(0, 0)
        model(x)
        with counting() as passes:
            model(x).sum().backward()
        with counting() as stepping:
            shardine.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        assert (passes.host_syncs, passes.event_waits, passes.bytes_to_device) == (0, 0, 0)
        assert (stepping.host_syncs, stepping.event_waits, stepping.bytes_to_host) == (0, 0, 0)
        # Two norms, the update, and that of the elements after each last vector.
        assert stepping.kernels == (4 if has_kernels else 0)

        scaler = shardine.GradScaler()
        with counting() as scaled:
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaled.host_syncs == 1


@on_accelerator(2)
def test_step_counts_stay_on_the_host_through_save_load_and_teardown():
    def devices(optimizer):
        return {
            (key, local(value).device.type)
            for state in optimizer.state.values()
            for key, value in state.items()
        }

    def expected(device):
        return {("step", "cpu"), ("mu_product", "cpu"), ("exp_avg", device), ("exp_avg_sq", device)}

    trainee = sharded(blocks, shardine.shard)
    first, second = (shardine.optim.NAdam(trainee.model.parameters()) for _ in range(2))
    plain_loop(trainee, first)
    saved = first.state_dict()
    for state in saved["state"].values():
        state["step"] = state["step"].to(accelerator.DEVICE)  # as torch's fused optimizers leave it
    second.load_state_dict(saved)
    assert devices(second) == expected(accelerator.DEVICE)
    second.move_state_to_host()
    assert devices(second) == expected("cpu")
    plain_loop(trainee, second)
    assert devices(second) == expected(accelerator.DEVICE)
    assert {state["step"].item() for state in second.state.values()} == {6}


@only_simulated
@on_accelerator(2)
def test_the_device_holds_what_the_strategy_says_and_few_units_more():
    x = batch(0, 0)[:1]
    for options, states, unsharded in [({}, 3, 0), ({"strategy": "zero2"}, 3, 16), (OFFLOAD, 0, 0)]:
        gc.collect()
        before = bytes_in_use()
        model = tower(**options)
        optimizer = shardine.optim.Adam(model.parameters())
        step(model, optimizer, x)
        with counting() as counts:
            step(model, optimizer, x)
        # At rest: the shards and two moments.
        own = sum(local(parameter).nbytes for parameter in model.parameters())
        resting = bytes_in_use()
        assert resting - before == states * own + unsharded * PADDED_BYTES[2]
        # Beside the gradients' shards. Three of these are activations.
        assert (
            counts.peak_bytes - resting < 16 * PADDED_BYTES[2] // 2 * (states > 0) + 8 * UNIT_BYTES
        )
        del model, optimizer


@only_simulated
@on_accelerator(4)
def test_a_number_for_reshard_after_forward_keeps_that_share():
    x = batch(0, 0)
    held = {}
    for value in (True, 2, False):
        model = tower(reshard_after_forward=value)
        model(x).sum().backward()
        before = bytes_in_use()
        loss = model(x).sum()
        held[value] = (bytes_in_use() - before) / UNIT_BYTES
        loss.backward()
        del loss
        assert bytes_in_use() == before
    # Five rows do not halve evenly.
    assert 7 < held[2] - held[True] < 9
    assert round((held[False] - held[True]) * UNIT_BYTES / PADDED_BYTES[4]) == 16


@on_accelerator(2)
def test_offload_keeps_everything_pinned_and_steps_on_the_host():
    model = tower(**OFFLOAD)
    optimizer = shardine.optim.Adam(model.parameters())
    model(batch(0, 0)).sum().backward()
    optimizer.step()
    assert optimizer.implementation == "fused"
    assert "offloaded" in shardine.describe(model)
    for parameter in model.parameters():
        state = optimizer.state[parameter]
        for tensor in (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]):
            assert local(tensor).is_cpu
            assert local(tensor).is_pinned()
    with pytest.raises(RuntimeError, match="is offloaded, but its shard was moved"):
        model.to(accelerator.DEVICE)(batch(0, 0))


@only_simulated
@on_accelerator(1, 2)
def test_under_offload_a_training_forward_waits_for_no_upload_but_a_write_after_it_does():
    model = tower(**OFFLOAD)
    x, weight = batch(0, 0), list(model.parameters())[-1]
    ours, torchs = (kind.SGD(model.parameters(), lr=0.01) for kind in (shardine.optim, torch.optim))
    state = {key: value.clone() for key, value in model.state_dict().items()}
    for _ in range(2):
        model(x).sum().backward()
    for write in [
        ours.step,
        torchs.step,
        lambda: weight.data.mul_(0.5),
        lambda: weight.to_local().detach().mul_(0.5),
        lambda: nn.init.zeros_(weight),
        lambda: model.load_state_dict(state),
    ]:
        with counting() as counts:
            model(x)
            assert weight.shape
        assert (counts.host_syncs, counts.event_waits) == (0, 0)
        with counting() as counts:
            write()
        assert (counts.event_waits, accelerator.races()) == (1, "")


@only_simulated
@on_accelerator(2)
def test_offload_copies_each_shard_twice_up_and_once_down_beside_the_compute():
    model = tower(**OFFLOAD)
    optimizer, x = shardine.optim.Adam(model.parameters()), batch(0, 0)
    step(model, optimizer, x)
    with counting() as counts:
        step(model, optimizer, x)
    own = sum(local(parameter).nbytes for parameter in model.parameters())
    checksums = 2 * 8 * len(list(model.parameters()))
    assert (counts.bytes_to_device, counts.bytes_to_host - checksums) == (2 * own, own)
    assert (counts.bytes_on_default_stream, counts.host_syncs) == (0, 0)


@only_simulated
@on_accelerator(2)
def test_the_next_unit_is_on_its_way_in_forward_and_in_backward():
    model = tower(**OFFLOAD)
    x = batch(0, 0).requires_grad_()
    model(x).sum().backward()
    own = sum(local(parameter).nbytes for parameter in model.blocks[0].parameters())
    uploaded = []

    def note(*_):
        uploaded.append((accelerator.library.simulated_counts().bytes_to_device - before) // own)

    model.blocks[0].up.register_forward_pre_hook(note)
    model.blocks[15].up.register_full_backward_pre_hook(note)
    before = accelerator.library.simulated_counts().bytes_to_device
    model(x).sum().backward()
    assert uploaded == [2, 18]


@on_accelerator(2)
def test_a_model_on_the_cpu_goes_to_the_meshs_device_with_its_buffers_and_inputs():
    with torch.device("cpu"):
        model = Net(lambda net, x, _: net.layer(x) * net.scale, layer=nn.Linear(5, 5))
        model.register_buffer("scale", torch.tensor([1.0 + dist.get_rank()]))
        x = torch.ones(5)
    assert shardine.fully_shard(model, mesh=mesh_of(2))(x).device.type == accelerator.DEVICE
    assert (model.scale.device.type, model.scale.item()) == (accelerator.DEVICE, 1)
    with pytest.raises(ValueError, match=f"'weight' is on {accelerator.DEVICE}:., but .* on cpu"):
        shardine.fully_shard(nn.Linear(5, 5), mesh=mesh_of(2, device="cpu"))


@only_simulated
@pytest.mark.parametrize(("setting", "link"), [("0", "simulated"), ("1", "the host")])
@on_accelerator(2)
def test_tensors_travel_through_the_programs_backend_or_the_host(setting, link):
    os.environ["SHARDINE_THROUGH_HOST"] = setting
    assert f"on simulated:{dist.get_rank() + 1} through {link}" in shardine.describe(
        assert_reference(mlp).model
    )
