"""Refuses a torch that the extension was not built for, before the loader fails on a symbol."""

import json
import shlex
from importlib import metadata

import torch

from shardine._build import TORCH


def _source() -> str:
    """What pip built this package from, if it kept a record of that."""
    installed = next(iter(metadata.distributions(name="shardine")), None)
    record = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    url: str = record.get("url", "")
    if vcs := record.get("vcs_info"):
        return shlex.quote(f"{vcs['vcs']}+{url}@{vcs['commit_id']}")
    return shlex.quote(url) if url and not url.endswith(".whl") else "<Shardine's source>"


if torch.__version__.split(".")[:2] != TORCH.split("."):
    raise ImportError(
        f"Shardine was built for torch {TORCH}, but torch {torch.__version__} is installed; "
        f"rebuild it with `pip install --force-reinstall --no-deps --no-cache-dir {_source()}`"
    )
