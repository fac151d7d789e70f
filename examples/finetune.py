"""Fine-tunes a Hugging Face language model, fully sharded.

torchrun --nproc-per-node=2 examples/finetune.py [--text FILE] [--output FOLDER]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardine

CONTEXT = 128
BATCH = 2  # windows per rank

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument(
    "--replicas", type=int, default=1, help="for hybrid sharding, such as one a host"
)
parser.add_argument("--output", type=Path, help="a folder for the result")
flags = parser.parse_args()

try:
    text = flags.text.read_text(encoding="utf-8-sig") if flags.text else "\n".join(topics.values())
except (OSError, UnicodeDecodeError) as error:
    parser.error(f"cannot read '{flags.text}' as UTF-8 text: {error}")
tokenizer = AutoTokenizer.from_pretrained(flags.model)
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < CONTEXT:
    parser.error(f"the text has {len(tokens)} tokens, and training needs at least {CONTEXT}")
windows = tokens.unfold(0, CONTEXT, 1)

dist.init_process_group("gloo")
show = print if dist.get_rank() == 0 else lambda *_: None
torch.manual_seed(dist.get_rank())

mesh = None
if flags.replicas != 1:
    if flags.replicas < 1 or dist.get_world_size() % flags.replicas:
        parser.error(f"--replicas must divide the {dist.get_world_size()} ranks")
    mesh = init_device_mesh("cpu", (flags.replicas, dist.get_world_size() // flags.replicas))
model = shardine.shard(AutoModelForCausalLM.from_pretrained(flags.model).train(), mesh=mesh)
optimizer = shardine.optim.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0)
show(shardine.describe(model))

for step in range(1, flags.steps + 1):
    batch = windows[torch.randint(len(windows), (BATCH,))]
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    show(f"step {step}  loss {loss.item():.3f}")

# Every rank generates, since each forward is collective.
sample = model.eval().generate(
    windows[:1, :8], max_new_tokens=40, do_sample=True, pad_token_id=tokenizer.eos_token_id
)
show(repr(tokenizer.decode(sample[0])))

if flags.output:
    shardine.export(model, flags.output)  # on every rank; from_pretrained opens the result
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(flags.output)
dist.destroy_process_group()
