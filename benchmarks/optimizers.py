"""Each optimizer beside the fastest mode that torch has for it, on 2 threads or a GPU."""

import argparse
import contextlib
import inspect
from collections.abc import Callable
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor

import results
import shardine
from turns import ratio, ratio_spread, spread, take_turns

NAMES = [
    "SGD",
    "Adam",
    "AdamW",
    "Adagrad",
    "NAdam",
    "RAdam",
    "Adamax",
    "Adadelta",
    "RMSprop",
    "Rprop",
    "ASGD",
]
GPT2_BLOCK = [
    (768,),
    (768,),
    (768, 2304),
    (2304,),
    (768, 768),
    (768,),
    (768,),
    (768,),
    (768, 3072),
    (3072,),
    (3072, 768),
    (768,),
]
SHAPES = {
    "large": [(50257, 768), (1024, 768), *GPT2_BLOCK * 12, (768,), (768,)],
    "small": [(1024,)] * 1000,
}


def fence_for(device: torch.device) -> Callable[[], object]:
    return (lambda: None) if device.type == "cpu" else torch.accelerator.synchronize


def rated_bandwidth(device: torch.device) -> float | None:
    """A card's bytes per second: its memory moves the bus's width twice per clock."""
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    return 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8


def new_parameters(shapes: list[tuple[int, ...]], device: str, dtype: torch.dtype) -> list[Tensor]:
    parameters = [
        torch.nn.Parameter(torch.randn(shape, device=device, dtype=dtype)) for shape in shapes
    ]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter) / 100
    return parameters


def figures_of(times: dict[str, list[float]]) -> dict[str, Any]:
    return {
        "torch_ms": spread(times["torch"]),
        "ms": spread(times["ours"]),
        "speedup": ratio_spread(times["torch"], times["ours"]),
    }


def compare(name: str, workload: str, parameters: list[Tensor]) -> dict[str, Any]:
    options = {"lr": 1e-4, **({"momentum": 0.9} if name == "SGD" else {})}
    modes = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
    if "fused" in inspect.signature(getattr(torch.optim, name)).parameters:
        modes["fused"] = {"fused": True}
    device = parameters[0].device
    repeats, fence = 1 if workload == "large" and device.type == "cpu" else 5, fence_for(device)

    def torchs(mode: str) -> torch.optim.Optimizer:
        return getattr(torch.optim, name)(parameters, **options, **modes[mode])

    trials = {}
    for mode in modes:
        # Some releases of torch have a fused mode that is not for every device.
        with contextlib.suppress(RuntimeError if mode == "fused" else ()):
            trials |= take_turns({mode: torchs(mode).step}, 2, repeats, fence)
    best = min(trials, key=lambda mode: min(trials[mode]))
    optimizer = getattr(shardine.optim, name)(parameters, **options)
    # The memory's bandwidth: one array is read and written in place, as most of a step's are.
    probe = torch.ones(2**27 if sum(map(torch.numel, parameters)) > 2**24 else 1, device=device)
    times = take_turns(
        {
            "torch": torchs(best).step,
            "ours": optimizer.step,
            "probe": lambda: probe.mul_(1.0),
        },
        21 if best == "fused" or workload == "small" else 7,
        repeats,
        fence,
    )
    row = figures_of(times) | {"torch_mode": best}
    line = f"  {name:9}{best:9}{median(times['torch']):9.2f}{median(times['ours']):10.2f}"
    line += f"{row['speedup']['median']:8.2f}x"
    if workload == "large":
        # A step reads the gradient, and reads and writes the parameter and each state tensor.
        passes = 3 + 2 * sum(state.dim() > 0 for state in optimizer.state[parameters[0]].values())
        moved = passes * sum(parameter.nbytes for parameter in parameters)
        share = ratio(times["probe"], times["ours"]) * moved / (2 * probe.nbytes)
        row["bandwidth_share"] = share
        line += f"{moved / median(times['ours']) / 1e6:8.1f}{share:10.0%}"
        rated = rated_bandwidth(device)
        row["rated_share"] = rated and moved / median(times["ours"]) * 1e3 / rated
        if rated:
            line += f"{row['rated_share']:6.0%} of the card's (aim: 85%)"
    if optimizer.implementation != "fused":
        line += f"  (Shardine ran {optimizer.implementation})"
    print(line, flush=True)
    return row


def compare_scaled_steps(parameters: list[Tensor]) -> dict[str, Any]:
    """torch unscales and clips in place, so each turn starts from fresh gradients, untimed."""
    optimizers = {
        "torch": torch.optim.AdamW(parameters, lr=1e-4, fused=True),
        "ours": shardine.optim.AdamW(parameters, lr=1e-4, max_grad_norm=1.0),
    }
    device = parameters[0].device.type
    scalers = {"torch": torch.amp.GradScaler(device), "ours": shardine.GradScaler(device)}
    scalers["torch"].scale(torch.ones((), device=device))
    scaled = [parameter.grad * 65536 for parameter in parameters]
    gradients = [parameter.grad for parameter in parameters]

    def step(name: str) -> None:
        if name == "torch":
            scalers[name].unscale_(optimizers[name])
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        scalers[name].step(optimizers[name])
        scalers[name].update()

    contenders = {}
    for name in optimizers:
        contenders[f"refill for {name}"] = lambda: torch._foreach_copy_(gradients, scaled)
        contenders[name] = lambda name=name: step(name)
    times = take_turns(contenders, 21, fence=fence_for(parameters[0].device))
    print(
        f"  unscale, check, clip and AdamW: torch {median(times['torch']):.1f} ms, "
        f"Shardine {median(times['ours']):.1f} ms, {ratio(times['torch'], times['ours']):.2f}x"
    )
    return figures_of(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--optimizers", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--device", default="cpu")
    flags = parser.parse_args()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {shardine._C.instruction_set()}")
    figures: dict[str, Any] = {}
    for workload in flags.workloads:
        parameters = new_parameters(SHAPES[workload], flags.device, torch.float32)
        print(
            f"{workload:11}torch's   torch ms  Shardine speed-up"
            + ("    GB/s  of probe" if workload == "large" else "")
        )
        rules = {name: compare(name, workload, parameters) for name in flags.optimizers}
        own = figures[workload] = {"rules": rules}
        averaged = [name for name in rules if workload == "small" or name not in NAMES[:4]]
        if averaged:
            own["mean"] = geometric_mean(rules[name]["speedup"]["median"] for name in averaged)
            print(f"  geometric mean of {len(averaged)}: {own['mean']:.2f}x")
        if workload == "large":
            own["scaled_step"] = compare_scaled_steps(parameters)
    results.write("optimizers" if flags.device == "cpu" else f"optimizers-{flags.device}", figures)


if __name__ == "__main__":
    main()
