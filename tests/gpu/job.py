"""usage: job.py MODULE.FUNCTION

One rank of a check. What the function returns on rank 0 goes into the report.
"""

import importlib
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import card

module, function = sys.argv[1].split(".")
figures = getattr(importlib.import_module(f"{module}_jobs"), function)()
card.finish()
if figures and os.environ["RANK"] == "0":
    Path("figures.json").write_text(json.dumps(figures))
if dist.is_initialized():
    dist.destroy_process_group()
