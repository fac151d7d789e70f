"""What the server of `ranks` imports, once, for all the ranks that it forks."""

import contextlib
import gc
import importlib

for name in (
    "hypothesis.strategies",
    "lightning",
    "peft",
    "pytest",
    "shardine._shard",
    "torch.distributed.checkpoint.state_dict",
    "transformers.modeling_utils",
    "transformers.generation.utils",
    "transformers.trainer",
):
    with contextlib.suppress(ModuleNotFoundError):  # scripts/gpu-check does without the frameworks
        importlib.import_module(name)

# Or each rank would copy all these pages in its first collection, and walk them in every later one.
gc.freeze()
