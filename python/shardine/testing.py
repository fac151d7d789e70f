"""A check that sharding gives your model DDP's result, and of what it costs."""

from shardine._parity import Parity, compare

__all__ = ["Parity", "compare"]
