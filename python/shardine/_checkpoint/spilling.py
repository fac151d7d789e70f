"""Keeps full tensors in files where the host has no room for them."""

import contextlib
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor


def fits_in_memory(tensors: Iterable[Tensor]) -> bool:
    lines = Path("/proc/meminfo").read_text().splitlines()
    available = next(int(line.split()[1]) << 10 for line in lines if "MemAvailable" in line)
    with contextlib.suppress(OSError, ValueError):  # a container's limit; "max" where it has none
        limit, used = (Path("/sys/fs/cgroup", f"memory.{name}") for name in ("max", "current"))
        available = min(available, int(limit.read_text()) - int(used.read_text()))
    return 2 * sum(each.numel() * each.element_size() for each in tensors) < available


def in_file(tensor: Tensor, folder: Path) -> Tensor:
    """A copy in a mapped file that has no name, whose pages the kernel may drop."""
    if not tensor.numel():
        return tensor
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    with tempfile.TemporaryFile(dir=nearest) as file:
        file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
        path = f"/proc/self/fd/{file.fileno()}"
        mapped = torch.from_file(path, size=tensor.numel(), dtype=tensor.dtype, device="cpu")
    return mapped.view(tensor.shape)
