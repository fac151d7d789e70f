"""Draws the charts of docs/performance.md from the JSON that the benchmarks left."""

from collections.abc import Callable

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import results

FOLDER = results.ROOT / "docs/charts"
OURS, THEIRS, LIMIT = "#1b6ca8", "#9aa5b1", "#dde3e9"
RIVALS = ["compute alone", "Shardine", "DDP", "FSDP2, no reshard", "FSDP2"]


def draw_bars(axes: Axes, title: str, rows: dict[str, dict[str, float]], digits: int = 0) -> None:
    """A bar at each median, with a whisker from `low` to `high`."""
    for position, (name, row) in enumerate(rows.items()):
        colour = {"Shardine": OURS, "compute alone": LIMIT}.get(
            name, THEIRS if name in RIVALS else OURS
        )
        axes.barh(position, row["median"], color=colour)
        axes.plot([row["low"], row["high"]], [position, position], color="black", linewidth=0.8)
        axes.text(row["high"], position, f" {row['median']:.{digits}f}", va="center")
    axes.set_yticks(range(len(rows)), rows)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlim(0, 1.25 * max(row["high"] for row in rows.values()))
    axes.set_xticks([])
    axes.set_title(title, loc="left", fontsize=10)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def training() -> Figure | None:
    runs = {name: results.read(f"training-{name}") for name in ("wide", "deep", "busy")}
    memory = results.read("memory-wide")
    if not (memory and all(runs.values())):
        return None
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    *panels, last = figure.subplots(2, 2).flat
    for axes, (name, run) in zip(panels, runs.items(), strict=True):
        rows = run["contenders"]
        draw_bars(
            axes, f"{name}: ms a step", {key: rows[key]["ms"] for key in RIVALS if key in rows}
        )
    peaks = {key: memory[key]["peak_mb"] for key in RIVALS if key in memory}
    draw_bars(last, "wide: peak memory of the host, MB", peaks)
    return figure


def optimizers() -> Figure | None:
    workloads = results.read("optimizers")
    if not workloads:
        return None
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels = figure.subplots(1, len(workloads), squeeze=False).flat
    for axes, (name, workload) in zip(panels, workloads.items(), strict=True):
        rows = {rule: row["speedup"] for rule, row in workload["rules"].items()}
        draw_bars(axes, f"{name}: speed-up over torch's best", rows, digits=1)
    return figure


def main() -> None:
    mpl.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "shardine"})
    FOLDER.mkdir(exist_ok=True)
    charts: list[Callable[[], Figure | None]] = [training, optimizers]
    for chart in charts:
        if figure := chart():
            path = FOLDER / f"{chart.__name__}.svg"
            figure.savefig(path, metadata={"Date": None, "Creator": None})
            print("drew", path.relative_to(results.ROOT))
        else:
            print(f"no chart of {chart.__name__}: its benchmarks have not all run")


if __name__ == "__main__":
    main()
