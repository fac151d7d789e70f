"""Refuses a torch that the extension was not built for, before the loader fails on a symbol."""

import torch

from shardine._build import TORCH

if torch.__version__.split(".")[:2] != TORCH.split("."):
    raise ImportError(
        f"Shardine was built for torch {TORCH}, but torch {torch.__version__} is installed; "
        "rebuild it in its source folder with `pip install scikit-build-core && pip install "
        "--no-build-isolation --force-reinstall --no-deps .`"
    )
