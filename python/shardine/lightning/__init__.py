"""Shardine as a strategy of Lightning's Trainer. Importing this registers the name "shardine", for
Fabric too, whose class is `shardine.lightning.fabric.ShardineStrategy`."""

try:
    import lightning as _lightning
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "[shardine.lightning] this needs Lightning: pip install 'shardine[lightning]'."
    ) from error

from packaging.version import Version as _Version

if _Version(_lightning.__version__).release < (2, 6, 6):
    raise ImportError(
        f"[shardine.lightning] this needs Lightning 2.6.6 or later, got {_lightning.__version__}, "
        "where a checkpoint can name code to run: pip install --upgrade 'lightning>=2.6.6'."
    )

from lightning.pytorch.strategies import StrategyRegistry

from shardine.lightning import fabric  # noqa: F401
from shardine.lightning._loading import load_from_checkpoint
from shardine.lightning._strategy import ShardineStrategy

__all__ = ["ShardineStrategy", "load_from_checkpoint"]

StrategyRegistry.register("shardine", ShardineStrategy, "Sharded training", override=True)
