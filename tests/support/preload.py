"""What the server of `ranks` imports, once, for all the ranks that it forks."""

import contextlib
import gc
import importlib
import os

names = [
    "hypothesis.strategies",
    "pytest",
    "s3fs",
    "shardine._shard",
    "torch.distributed.checkpoint.state_dict",
]
# Some of these start CUDA, which a forked rank could then not use.
if os.environ.get("SHARDINE_TEST_DEVICE", "simulated") == "simulated":
    names += [
        "lightning",
        "peft",
        "transformers.modeling_utils",
        "transformers.generation.utils",
        "transformers.trainer",
        "trl.trainer.dpo_trainer",
        "trl.trainer.grpo_trainer",
        "trl.trainer.sft_trainer",
    ]
for name in names:
    with contextlib.suppress(ModuleNotFoundError):  # scripts/gpu-check does without the frameworks
        importlib.import_module(name)

# Or each rank would copy all these pages in its first collection, and walk them in every later one.
gc.freeze()
