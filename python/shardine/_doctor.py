"""What `shardine doctor` finds out. It tries each thing that it can."""

import os
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardine import _C, _build, optim

_VARIABLES = ("SHARDINE_", "GLOO_", "NCCL_", "ATEN_CPU_CAPABILITY", "OMP_NUM_THREADS")


def _attempt(action: Callable[[], object], faults: list[str], what: str) -> str:
    try:
        return str(action() or "works")
    except (OSError, RuntimeError) as error:
        faults.append(f"{what} fails: {error}")
        return "fails"


def _step_on(device: torch.device) -> str:
    parameter = torch.zeros(4, device=device)
    parameter.grad = torch.ones_like(parameter)
    optimizer = optim.SGD([parameter], lr=1)
    optimizer.step()
    if parameter.tolist() != [-1] * 4:
        raise RuntimeError(f"a step gave {parameter.tolist()}")
    return f"steps {optimizer.implementation}"


def _versions() -> dict[str, str]:
    versions = {
        "shardine": f"{_build.VERSION}, built for torch {_build.TORCH}",
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "linux": platform.release(),
    }
    for package in ("lightning", "transformers", "accelerate"):
        found = next(iter(metadata.distributions(name=package)), None)
        versions[package] = found.version if found else "not installed"
    return versions


def examine() -> dict[str, Any]:
    faults: list[str] = []
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator():
        devices += [
            torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())
        ]
    has_plugin = (Path(__file__).parent / "lib/libshardine_cuda.so").exists()
    if not dist.is_gloo_available():
        faults.append("this torch has no Gloo")
    return {
        "versions": _versions(),
        "cpu": {
            "instruction_set": _C.instruction_set(),
            "cores": len(os.sched_getaffinity(0)),
            "threads": torch.get_num_threads(),
        },
        "transports": {
            "shared_memory": _attempt(_C.try_shared_memory, faults, "shared memory"),
            "pagemap": "readable"
            if _C.can_read_page_map()
            else "not readable, so each pass compares all shared weights, which is slow",
            "gloo": "built in" if dist.is_gloo_available() else "missing",
            "cuda_plugin": "built" if has_plugin else "not built",
            "torch_nccl": "built in" if dist.is_nccl_available() else "missing",
        },
        "devices": {
            str(device): _attempt(lambda d=device: _step_on(d), faults, f"a step on {device}")  # type: ignore[misc]
            for device in devices
        },
        "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)},
        "faults": faults,
    }
