"""The largest GPT that 2 ranks can build and train within a cap on the host's memory."""

import argparse
import functools
import time
from statistics import median
from typing import Any

import results
from host import MEMORY_STEPS, host_memory, import_everything, run_watched
from workloads import Workload, new_step, parameter_count

CONTENDERS = ["Shardine", "FSDP2", "DDP"]
#: For what a job takes between passing the cap and being killed, in MB.
HEADROOM = 2000


def gpt_of(layers: int) -> Workload:
    return Workload(2048, layers, 8192, 1, 128)


def train(name: str, layers: int, steps: int) -> float:
    """The median seconds of a step, without the first, which makes the optimizer's state."""
    step = new_step(name, gpt_of(layers))
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return median(seconds[1:])


def attempt(name: str, layers: int, steps: int, cap: float) -> tuple[float | None, float]:
    seconds, peak = run_watched(functools.partial(train, name, layers, steps), cap=cap)
    outcome = f"{peak:.0f} MB" if seconds else "too large"
    print(f"  {name}, {layers} layers, {steps} steps: {outcome}", flush=True)
    return seconds, peak


def most_for_two_steps(name: str, cap: float) -> int:
    """Ends once some number of layers has fitted, and one more has not."""
    peaks: dict[int, float] = {}
    too_many, layers = None, 1
    while too_many != max(peaks, default=0) + 1:
        seconds, peak = attempt(name, layers, 2, cap)
        if seconds:
            peaks[layers] = peak
        else:
            too_many = layers
        most = max(peaks, default=0)
        if len(peaks) < 2:
            layers = 4 * most
        else:
            per_layer = (peaks[most] - peaks[1]) / (most - 1)
            layers = most + max(int((cap - peaks[most]) / per_layer), 1)
        layers = min(layers, too_many - 1) if too_many else layers
    return max(peaks, default=0)


def find_largest(name: str, cap: float, steps: int, at_most: int | None) -> dict[str, Any]:
    """Short runs give a bound, and long ones go down from there."""
    for layers in range(at_most or most_for_two_steps(name, cap), 0, -1):
        seconds, peak = attempt(name, layers, steps, cap)
        if seconds:
            count = parameter_count(gpt_of(layers))
            return {"layers": layers, "parameters": count, "peak_mb": peak, "step_seconds": seconds}
    raise RuntimeError(f"{name} fits no layer in {cap:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=float, help="in MB; by default, what the host can spare")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--steps", type=int, default=MEMORY_STEPS)
    parser.add_argument("--at-most", type=int, help="layers, if an earlier run has shown a bound")
    flags = parser.parse_args()
    import_everything()
    spare = (host_memory(("MemAvailable:",)) / 1e6 - HEADROOM) // 1000 * 1000
    if flags.cap and flags.cap > spare:
        parser.error(f"this host can spare {spare:.0f} MB")
    cap = flags.cap or spare
    rows = {name: find_largest(name, cap, flags.steps, flags.at_most) for name in flags.contenders}
    print(f"within {cap:.0f} MB")
    for name, row in rows.items():
        print(
            f"  {name:10}{row['parameters'] / 1e6:6.0f}M parameters{row['peak_mb']:7.0f} MB"
            f"{row['step_seconds']:6.1f} s a step"
        )
    results.write("largest", {"cap_mb": cap, "contenders": rows})


if __name__ == "__main__":
    main()
