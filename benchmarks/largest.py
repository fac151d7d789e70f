"""The largest GPT that 2 ranks can build and train within a cap on the host's memory."""

import argparse
import functools
import time
from typing import Any

import results
from host import host_memory, import_everything, run_watched
from workloads import Workload, new_step, parameter_count

CONTENDERS = ["Shardine", "FSDP2", "DDP"]
#: For what a job takes between passing the cap and being killed, in MB.
HEADROOM = 2000


def gpt_of(layers: int) -> Workload:
    return Workload(2048, layers, 8192, 1, 128)


def train(name: str, layers: int) -> float:
    """The seconds of the second step, which is the first to begin with the optimizer's state."""
    step = new_step(name, gpt_of(layers))
    step()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def find_largest(name: str, cap: float) -> dict[str, Any]:
    """Ends once some number of layers has fitted, and one more has not."""
    fitted: dict[int, tuple[float, float]] = {}
    too_many, layers = None, 1
    while too_many != max(fitted, default=0) + 1:
        seconds, peak = run_watched(functools.partial(train, name, layers), cap=cap)
        print(
            f"  {name}, {layers} layers:", f"{peak:.0f} MB" if seconds else "too large", flush=True
        )
        if seconds:
            fitted[layers] = (seconds, peak)
        else:
            too_many = layers
        most = max(fitted, default=0)
        if len(fitted) < 2:
            layers = 4 * most
        else:
            per_layer = (fitted[most][1] - fitted[1][1]) / (most - 1)
            layers = most + max(int((cap - fitted[most][1]) / per_layer), 1)
        layers = min(layers, too_many - 1) if too_many else layers
    if not fitted:
        raise RuntimeError(f"{name} fits no layer in {cap:.0f} MB.")
    seconds, peak = fitted[most]
    parameters = parameter_count(gpt_of(most))
    return {"layers": most, "parameters": parameters, "peak_mb": peak, "step_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=float, help="in MB; by default, what the host can spare")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    flags = parser.parse_args()
    import_everything()
    spare = (host_memory(("MemAvailable:",)) / 1e6 - HEADROOM) // 1000 * 1000
    if flags.cap and flags.cap > spare:
        parser.error(f"this host can spare {spare:.0f} MB")
    cap = flags.cap or spare
    rows = {name: find_largest(name, cap) for name in flags.contenders}
    print(f"within {cap:.0f} MB")
    for name, row in rows.items():
        print(
            f"  {name:10}{row['parameters'] / 1e6:6.0f}M parameters{row['peak_mb']:7.0f} MB"
            f"{row['step_seconds']:6.1f} s a step"
        )
    results.write("largest", {"cap_mb": cap, "contenders": rows})


if __name__ == "__main__":
    main()
