"""Where the benchmarks leave their figures: one JSON file each, which names the machine too."""

import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

import shardine

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "build/bench"


def _machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.machine()),
        "instruction_set": shardine._C.instruction_set(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "shardine": shardine.__version__,
    }


def write(name: str, figures: Any) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    report = {"machine": _machine(), "arguments": sys.argv[1:], "figures": figures}
    (FOLDER / f"{name}.json").write_text(json.dumps(report, indent=1) + "\n")


def read(name: str) -> Any:
    """None if that benchmark has not run."""
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text())["figures"] if path.exists() else None
