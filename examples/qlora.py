"""Fine-tunes a language model with QLoRA, merges the adapter, and exports the result.

torchrun --nproc-per-node=2 examples/qlora.py --checkpoints s3://bucket/run --output tuned

If it is killed, the same command goes on from the last checkpoint.
"""

import argparse
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainingArguments

import shardine
from shardine.transformers import Trainer, get_last_checkpoint

CONTEXT = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--checkpoints", default="qlora-run", help="a folder or a URL")
parser.add_argument("--output", default="qlora-tuned", help="a folder for the merged model")
parser.add_argument("--steps", type=int, default=20)
flags = parser.parse_args()

arguments = TrainingArguments(
    flags.checkpoints,
    use_cpu=not torch.accelerator.is_available(),
    max_steps=flags.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    logging_steps=1,
    save_steps=max(1, flags.steps // 4),
    save_total_limit=2,
    disable_tqdm=True,
)
tokenizer = AutoTokenizer.from_pretrained(flags.model)
tokens = torch.tensor(tokenizer(topics["specialnames"], verbose=False).input_ids)
samples = [{"input_ids": each, "labels": each} for each in tokens.unfold(0, CONTEXT, CONTEXT)]

# Each rank quantizes one weight at a time, and keeps its part.
in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
base = shardine.from_pretrained(
    AutoModelForCausalLM, flags.model, dtype=torch.float32, quantization_config=in_4_bits
)
torch.manual_seed(0)
lora = peft.LoraConfig(r=8, target_modules="all-linear", lora_dropout=0.05, task_type="CAUSAL_LM")
trainer = Trainer(peft.get_peft_model(base, lora), arguments, train_dataset=samples)
trainer.train(get_last_checkpoint(flags.checkpoints))

# Merging into 4-bit weights would round most of the adapter away, so they are dequantized first.
adapter = f"{flags.output}-adapter"
trainer.save_model(adapter)
base = trainer.model.unload().dequantize()
shardine.export(peft.PeftModel.from_pretrained(base, adapter).merge_and_unload(), flags.output)
if trainer.is_world_process_zero():
    tokenizer.save_pretrained(flags.output)
torch.distributed.destroy_process_group()
