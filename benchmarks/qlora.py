"""The host's peak memory while 2 ranks build a Llama of 7B in 4 bits, and train its adapters."""

import argparse
import functools
import math
import time
from typing import Any

import bitsandbytes
import peft
import torch
import torch.distributed as dist
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import results
import shardine
from host import host_memory, import_everything, run_watched

CONTEXT = 128


@functools.cache
def _scales(rows: int, columns: int) -> dict[str, torch.Tensor]:
    """Those of a weight that is drawn as transformers draws it, with double quantization."""
    weight = torch.randn(rows, columns, dtype=torch.bfloat16).mul_(0.02)
    _, state = bitsandbytes.functional.quantize_4bit(
        weight, compress_statistics=True, quant_type="nf4"
    )
    return state.as_dict(packed=True)


def random_4bit(linear: nn.Linear) -> nn.Module:
    """As `from_pretrained` makes it from a 4-bit file, with random bytes for the file's."""
    rows, columns = linear.weight.shape
    layer = bitsandbytes.nn.Linear4bit(
        columns, rows, False, torch.float32, quant_type="nf4", device="meta"
    )
    packed = torch.empty(rows * columns // 16, dtype=torch.int64).random_(-(2**63), None)
    scales = {name: each.clone() for name, each in _scales(rows, columns).items()}
    layer.weight = bitsandbytes.nn.Params4bit.from_prequantized(
        packed.view(torch.uint8)[:, None], scales, device="cpu", module=layer
    )
    return layer


def build(layers: int) -> nn.Module:
    """Each layer is sharded before the next is made, so no rank holds the whole model."""
    torch.manual_seed(0)
    config = LlamaConfig(num_hidden_layers=layers, use_cache=False)  # its defaults are those of 7B
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    model.is_loaded_in_4bit = True
    for layer in model.model.layers:
        for name, module in list(layer.named_modules()):
            if isinstance(module, nn.Linear):
                layer.set_submodule(name, random_4bit(module))
            elif not list(module.children()) and hasattr(module, "weight"):
                module.weight = nn.Parameter(torch.ones(module.weight.shape))
        layer.is_loaded_in_4bit = True
        names = [n for n, each in layer.named_modules() if isinstance(each, nn.Linear)]
        peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules=names), layer)
        shardine.fully_shard(layer)
    inner = model.model
    inner.rotary_emb = type(inner.rotary_emb)(config)
    for module in (inner.embed_tokens, inner.norm, model.lm_head):
        nn.init.normal_(module.to_empty(device="cpu").weight, float(module is inner.norm), 0.02)
        shardine.fully_shard(module.requires_grad_(False))
    model.gradient_checkpointing_enable()
    return shardine.fully_shard(model)


def train(layers: int, steps: int) -> dict[str, Any]:
    model = build(layers)
    adapters = [each for each in model.parameters() if each.requires_grad]
    optimizer = shardine.optim.AdamW(adapters, lr=2e-4, max_grad_norm=1.0)
    torch.manual_seed(1 + dist.get_rank())
    tokens = torch.randint(model.config.vocab_size, (1, CONTEXT))
    losses, seconds = [], 0.0
    for _ in range(steps):
        start = time.perf_counter()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds = time.perf_counter() - start
    return {"losses": losses, "seconds": seconds, "trained": sum(map(torch.numel, adapters))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--steps", type=int, default=2)
    flags = parser.parse_args()
    import_everything()
    before = host_memory() / 1e6
    figures, rise = run_watched(functools.partial(train, flags.layers, flags.steps))
    if not all(map(math.isfinite, figures["losses"])):
        raise RuntimeError(f"the losses were {figures['losses']}.")
    figures |= {"rise_mb": rise, "peak_mb": before + rise}
    print(
        "{trained:,} trained parameters; the host peaks at {peak_mb:.0f} MB, a rise of "
        "{rise_mb:.0f} MB; the last step takes {seconds:.0f} s; losses {losses}".format(**figures)
    )
    results.write("qlora", figures)


if __name__ == "__main__":
    main()
