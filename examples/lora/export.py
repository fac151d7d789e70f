"""Exports a model with LoRA, and the tokens of a text, for main.cpp.

usage: export.py TEXT FOLDER [MODEL]
"""

import sys
from pathlib import Path

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

text, folder, name, *_ = *map(Path, sys.argv[1:3]), *sys.argv[3:], "HuggingFaceTB/SmolLM2-135M"
base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
torch.manual_seed(0)
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
model = peft.get_peft_model(base, lora).train()
model.peft_config["default"].save_pretrained(folder / "adapter")

example = {"input_ids": torch.zeros(2, 16, dtype=torch.long)}
shapes = {"input_ids": [torch.export.Dim.DYNAMIC] * 2}
program = torch.export.export(model, (), example, dynamic_shapes=shapes)
torch.export.save(program, folder / "model.pt2")
tokens = AutoTokenizer.from_pretrained(name).encode(text.read_text("utf-8"))
np.save(folder / "tokens.npy", np.array(tokens, dtype=np.int32))
