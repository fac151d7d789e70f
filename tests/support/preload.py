"""What the server of `ranks` imports, once, for all the ranks that it forks."""

import importlib

for name in (
    "hypothesis.strategies",
    "peft",
    "pytest",
    "shardine._shard",
    "torch.distributed.checkpoint.state_dict",
    "transformers.modeling_utils",
    "transformers.generation.utils",
):
    importlib.import_module(name)
