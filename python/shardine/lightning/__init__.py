"""Shardine as a strategy of Lightning's Trainer. Importing this registers the name "shardine", for
Fabric too, whose class is `shardine.lightning.fabric.ShardineStrategy`."""

try:
    from lightning.pytorch.strategies import StrategyRegistry
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "[shardine.lightning] this needs Lightning: pip install 'shardine[lightning]'."
    ) from error

from shardine.lightning import fabric
from shardine.lightning._checkpoints import load_from_checkpoint
from shardine.lightning._strategy import ShardineStrategy

__all__ = ["ShardineStrategy", "fabric", "load_from_checkpoint"]

StrategyRegistry.register("shardine", ShardineStrategy, "Sharded training", override=True)
