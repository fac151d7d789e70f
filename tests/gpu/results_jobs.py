"""Stages 1 and 2: are the results right?"""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import card
import shardine
from small_gpt import (
    BFLOAT16,
    OFFLOAD,
    RANK,
    RANKS,
    SHAPE,
    batch,
    gap,
    loss_of,
    sharded,
    trained,
    trained_alone,
    trained_by_fsdp2,
    weights_of,
)
from workloads import new_model

RULES = shardine._C.rule_names()
# Less than a vector, a tail, and several blocks with a tail.
SIZES = [1, 7, 1027, 3 * 16384 + 5]


def stepped(optim, name, device, dtype, **options):
    """The implementation, and the weights in fp32 on the host. The last is not aligned."""
    generator = torch.Generator().manual_seed(0)

    def drawn(size):  # every dtype holds these exactly
        values = torch.randint(-128, 128, (size,), generator=generator) / 64
        return values.to(device, dtype)

    parameters = [*map(drawn, SIZES), drawn(40)[1:]]
    options |= {"momentum": 0.9} if name == "SGD" else {}
    optimizer = getattr(optim, name)(parameters, lr=0.01, **options)
    for _ in range(3):
        for parameter in parameters:
            parameter.grad = drawn(len(parameter))
        optimizer.step()
    return getattr(optimizer, "implementation", None), torch.cat(parameters).float().cpu()


def rules():
    for name in RULES:
        _, torchs = stepped(torch.optim, name, card.DEVICE, torch.float32)
        for dtype, options, tolerance in [
            (torch.float32, {}, 1e-5),
            (torch.float64, {}, 1e-5),
            (torch.bfloat16, {}, 0.04),
            (torch.bfloat16, {"master_weights": True}, 0.01),
            (torch.float16, {"master_weights": True}, 0.002),
        ]:
            print(name, dtype, options)
            implementation, ours = stepped(shardine.optim, name, card.DEVICE, dtype, **options)
            assert implementation == "fused", f"{name} ran {implementation}"
            assert_close(ours, torchs, rtol=0, atol=tolerance)
            on_host = stepped(shardine.optim, name, "cpu", dtype, **options)[1]
            assert_close(ours, on_host, rtol=0, atol=0, msg=lambda text: f"beside the CPU: {text}")


def checked_gap(actual, expected, options):
    found = gap(actual, expected)
    assert found < (0.02 if "mp_policy" in options else 2e-5), f"the weights are {found} apart"
    return found


def resumes(folder, **options):
    def job():
        model = sharded(**options)
        return {
            "model": model,
            "optimizer": shardine.optim.AdamW(model.parameters(), max_grad_norm=1.0),
        }

    def step(state, number):
        loss_of(state["model"], batch(number, RANK)).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()

    unbroken, resumed = job(), job()
    step(unbroken, 0)
    saving = shardine.async_save(folder, unbroken)
    step(unbroken, 1)
    saving.wait()
    shardine.load(folder, resumed)
    step(resumed, 1)
    assert_close(weights_of(resumed["model"]), weights_of(unbroken["model"]), rtol=0, atol=1e-4)


def one_rank():
    expected, figures = trained_alone(), {}
    for name, options in {"fp32": {}, "bf16": BFLOAT16, "offload": OFFLOAD}.items():
        print(name)
        figures[name] = checked_gap(trained(sharded(**options)), expected, options)
        resumes(name, **options)
    return {"largest gap to the unsharded model": figures}


def edits():
    """The checksum kernel sees two rows trade places, and nothing where there is nothing."""

    def swap_rows(module, _):
        module.weight.data[:2] = module.weight.data[:2].flip(0)

    for width in (5, 1024):
        model = shardine.fully_shard(nn.Embedding(width, width).to(card.DEVICE), **BFLOAT16)
        x = torch.arange(2, device=card.DEVICE)
        for _ in range(3):
            model(x).sum().backward()
        before = weights_of(model)["weight"]
        model.state_dict()
        model.register_forward_pre_hook(swap_rows)
        with pytest.raises(RuntimeError, match="was edited through"):  # noqa: PT012
            model(x)
            card.module.synchronize()
            model(x)
        model(x)
        assert_close(weights_of(model)["weight"][:2], before[:2].flip(0), rtol=0.01, atol=0)


def first_model():
    """It has the device of this rank's own, and its process group has the device's backend."""
    model = sharded()
    assert card.module.current_device() == RANK % card.module.device_count()
    assert dist.get_backend_config().startswith(f"cpu:gloo,{card.DEVICE}:")
    assert "(native)" in shardine.describe(model), shardine.describe(model)
    return model


def beside_fsdp2():
    model = first_model()
    expected = trained_alone()
    checked_gap(trained(model), expected, {})
    assert_close(model.head.weight.full_tensor().cpu(), expected["head.weight"], rtol=0, atol=2e-5)
    flat = {"mesh": init_device_mesh(card.DEVICE, (RANKS,))}
    cases = {"fp32": flat, "bf16": flat | BFLOAT16}
    if RANKS > 2 and RANKS % 2 == 0:
        names = ("replicate", "shard")
        cases["hybrid"] = {
            "mesh": init_device_mesh(card.DEVICE, (2, RANKS // 2), mesh_dim_names=names)
        }
    figures = {}
    for name, options in cases.items():
        print(name)
        ours = trained(sharded(**options))
        figures[f"largest gap in {name}"] = {
            "to one process": checked_gap(ours, expected, options),
            "to FSDP2": checked_gap(ours, trained_by_fsdp2(**options), options),
        }
    resumes("checkpoint", **flat)
    return figures


def ordered():
    """Shardine makes the device's backend itself, and every strategy ends on the same bits."""
    dist.init_process_group("gloo")
    models = [shardine.shard(new_model(SHAPE).to(card.DEVICE), each) for each in ("full", "ddp")]
    assert "the host" not in shardine.describe(models[0]), shardine.describe(models[0])
    full, replicated = map(trained, models)
    checked_gap(full, trained_alone(), {})
    assert_close(full, replicated, rtol=0, atol=0)
    assert_close(models[0].head.weight.full_tensor().cpu(), full["head.weight"], rtol=0, atol=0)


def offload_with_scaler():
    """The last rank's loss overflows in the second step, which all must skip."""
    first_model()
    model = sharded(
        mp_policy=shardine.MixedPrecisionPolicy(torch.float16, torch.float32), **OFFLOAD
    )
    reference = new_model(SHAPE).to(card.DEVICE)
    optimizer = shardine.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, max_grad_norm=0.5)
    torchs = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    scaler, scales = shardine.GradScaler(card.DEVICE, init_scale=256.0), []
    for step in range(4):
        factor = torch.inf if (step, RANK) == (1, RANKS - 1) else 1
        scaler.scale(loss_of(model, batch(step, RANK)) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
        if step != 1:
            (sum(loss_of(reference, batch(step, rank)) for rank in range(RANKS)) / RANKS).backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
            torchs.step()
            torchs.zero_grad()
    assert scales == [256, 128, 128, 128], scales
    assert_close(weights_of(model), weights_of(reference), rtol=0, atol=1e-3)


def killed():
    """Rank 1 dies in the middle of a backward, while the others have collectives queued."""
    model = first_model()
    trained(model)
    if RANK == 1:
        model.blocks[1].up.register_full_backward_pre_hook(
            lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        )
    trained(model)
