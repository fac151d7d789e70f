"""Fine-tunes distilgpt2 with Hugging Face's Trainer, sharded.

torchrun --standalone --nproc-per-node=2 examples/hf_trainer.py
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from shardine.transformers import Trainer  # was: from transformers import Trainer

NAME = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
tokens = tokenizer(topics["specialnames"], return_tensors="pt", verbose=False).input_ids[0]
samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)]

trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(NAME),
    TrainingArguments(
        "runs/hf-trainer",
        use_cpu=not torch.accelerator.is_available(),
        max_steps=10,
        per_device_train_batch_size=1,
        logging_steps=2,
        save_strategy="no",
    ),
    train_dataset=samples[4:],
    eval_dataset=samples[:4],
    processing_class=tokenizer,
)
trainer.train()
trainer.evaluate()
trainer.save_model()  # on every rank; from_pretrained("runs/hf-trainer") opens it
