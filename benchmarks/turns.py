"""Timing by turns. Speeds drift on shared machines, so contenders alternate, and ratios are taken
within a round."""

import statistics
import time
from collections.abc import Callable


def take_turns(
    contenders: dict[str, Callable[[], object]],
    rounds: int,
    repeats: int = 1,
    fence: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Each contender's milliseconds per call, by round. A first round warms up and is dropped."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, call in contenders.items():
            fence()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            fence()
            times[name].append((time.perf_counter() - start) * 1000 / repeats)
    return {name: values[1:] for name, values in times.items()}


def ratio(slow: list[float], fast: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def spread(values: list[float]) -> dict[str, float]:
    """The median and the quartiles."""
    low, median, high = statistics.quantiles(values, method="inclusive")
    return {"median": median, "low": low, "high": high}


def ratio_spread(slow: list[float], fast: list[float]) -> dict[str, float]:
    return spread([a / b for a, b in zip(slow, fast, strict=True)])


def shown(figure: dict[str, float], digits: int = 0) -> str:
    return "{median:.{d}f} ({low:.{d}f} to {high:.{d}f})".format(d=digits, **figure)
