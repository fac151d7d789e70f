"""Stage 4: how fast is it, and in how much memory?"""

import functools
import gc
import importlib.util
from statistics import median

import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import card
import shardine
from programs import ROOT
from small_gpt import BFLOAT16, RANK, RANKS, SHAPE, batch, loss_of, sharded
from turns import take_turns
from workloads import Gpt, Workload

# By its path, since the tests have a module of that name too.
_spec = importlib.util.spec_from_file_location("benchmark", ROOT / "benchmarks/optimizers.py")
benchmark = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(benchmark)


def _rules_in(dtype):
    """On GPT-2's parameters. The aim is 85% of the card's bandwidth, and torch's speed at least."""
    parameters = benchmark.new_parameters(
        benchmark.SHAPES["large"] if card.IS_REAL else [(64, 64)], card.DEVICE, dtype
    )
    figures = {}
    for name in benchmark.NAMES:
        row = benchmark.compare(name, "large", parameters)
        figures[name] = {
            "ms": row["ms"]["median"],
            f"torch's {row['torch_mode']}": row["torch_ms"]["median"],
            "speed-up": row["speedup"]["median"],
            "share of the card's bandwidth": row["rated_share"],
            "of a copy's": row["bandwidth_share"],
        }
    return figures


rules_in_fp32 = functools.partial(_rules_in, torch.float32)
rules_in_bf16 = functools.partial(_rules_in, torch.bfloat16)


def _measure(library, shape, mesh):
    gc.collect()
    card.finish()
    before, _ = card.memory()
    torch.manual_seed(0)
    with torch.device(card.DEVICE):
        model = Gpt(shape)
    for unit in [*model.blocks, model] if library else ():
        library.fully_shard(unit, mesh=mesh, **BFLOAT16)
    optimizer = (shardine.optim if library is shardine else torch.optim).AdamW(
        model.parameters(), lr=1e-5, fused=True
    )
    tokens, losses = batch(0, RANK, shape), []

    def step():
        with torch.autocast(card.DEVICE, torch.bfloat16, enabled=library is None):
            loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    step()
    step()
    card.memory()
    times = take_turns({"step": step}, 7, 3, card.module.synchronize)["step"]
    return {
        "ms": median(times),
        "peak GB": (card.memory()[1] - before) / 1e9,
        "last loss": losses[-1].item(),
    }


def training():
    """One rank for each card. The plain model runs under autocast, and averages nothing."""
    sharded()  # picks the device
    mesh = init_device_mesh(card.DEVICE, (RANKS,))
    layers = min(max(card.capacity() >> 32, 2), 16)
    shape = Workload(2048, layers, 32768, 4, 1024) if card.IS_REAL else SHAPE
    figures = {"GPT": shape._asdict()}
    for name, library in {"Shardine": shardine, "plain": None, "FSDP2": fsdp}.items():
        figures[name] = _measure(library, shape, mesh)
    gc.collect()
    card.forget_races()
    ours, theirs = (figures[name]["last loss"] for name in ("Shardine", "FSDP2"))
    assert abs(ours - theirs) < 0.05 * theirs, f"the losses differ: {figures}"
    return figures
