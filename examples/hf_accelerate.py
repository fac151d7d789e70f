"""Fine-tunes distilgpt2 in a plain Accelerate loop, sharded.

torchrun --standalone --nproc-per-node=2 examples/hf_accelerate.py
"""

from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardine.accelerate import Accelerator  # was: from accelerate import Accelerator

NAME = "distilbert/distilgpt2"

accelerator = Accelerator(gradient_accumulation_steps=2)
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokens = tokenizer(topics["specialnames"], return_tensors="pt", verbose=False).input_ids[0]
model = AutoModelForCausalLM.from_pretrained(NAME).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
model, optimizer, loader = accelerator.prepare(
    model, optimizer, DataLoader(tokens.unfold(0, 64, 64)[:24])
)

for batch in loader:
    with accelerator.accumulate(model):
        loss = model(input_ids=batch, labels=batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            accelerator.print(f"loss {loss.item():.3f}")
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_model(model, "runs/hf-accelerate")  # on every rank
accelerator.end_training()
