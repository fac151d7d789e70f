"""Shardine as a strategy of Lightning's Trainer. Importing this registers the name "shardine", for
Fabric too, whose class is `shardine.lightning.fabric.ShardineStrategy`."""

try:
    from lightning.pytorch.strategies import StrategyRegistry
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "[shardine.lightning] this needs Lightning: pip install 'shardine[lightning]'."
    ) from error

from shardine.lightning import fabric  # noqa: F401
from shardine.lightning._checkpoints import load_from_checkpoint
from shardine.lightning._strategy import ShardineStrategy

__all__ = ["ShardineStrategy", "load_from_checkpoint"]

StrategyRegistry.register("shardine", ShardineStrategy, "Sharded training", override=True)
