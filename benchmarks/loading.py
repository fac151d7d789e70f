"""Time and the host's peak memory while 2 ranks load a bf16 Llama of 3B into shards."""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import results
import shardine
from host import import_everything, run_watched

#: Those of Llama 3.2 3B.
SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "dtype": torch.bfloat16,
}


def on_meta(config: hf.LlamaConfig) -> nn.Module:
    with torch.device("meta"):
        return hf.AutoModelForCausalLM.from_config(config)


def publish(folder: str, layers: int) -> None:
    model = on_meta(hf.LlamaConfig(num_hidden_layers=layers, **SHAPE)).to_empty(device="cpu")
    model.tie_weights()
    for each in model.parameters():
        nn.init.constant_(each, 0.01)
    model.save_pretrained(folder, max_shard_size="2GB")


def with_fsdp2(folder: str) -> nn.Module:
    model = on_meta(hf.AutoConfig.from_pretrained(folder))
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def by_from_pretrained(folder: str) -> nn.Module:
    return shardine.from_pretrained(hf.AutoModelForCausalLM, folder)


def by_load_pretrained(folder: str) -> nn.Module:
    model = shardine.shard(on_meta(hf.AutoConfig.from_pretrained(folder)))
    shardine.load_pretrained(model, folder)
    return model


def by_torchs_reader(folder: str) -> nn.Module:
    model = with_fsdp2(folder).to_empty(device="cpu")
    state = dict(model.named_parameters())
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(folder))
    return model


def by_broadcast(folder: str) -> nn.Module:
    """What Accelerate's `cpu_ram_efficient_loading` does too: rank 0 reads for all."""
    model = with_fsdp2(folder)
    full = {} if dist.get_rank() else hf.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, full, options=options)
    return model


CONTENDERS = {
    "shardine.from_pretrained": by_from_pretrained,
    "shardine.load_pretrained": by_load_pretrained,
    "FSDP2, HuggingFaceStorageReader": by_torchs_reader,
    "FSDP2, broadcast from rank 0": by_broadcast,
}


def timed(load: Callable[[str], nn.Module], folder: str) -> tuple[float, float]:
    """Seconds for the load, and for Shardine also up to the end of a first forward of one token,
    which moves the shards into shared memory."""
    start = time.perf_counter()
    model = load(folder)
    dist.barrier()
    loaded = time.perf_counter() - start
    if not all(each.to_local()[-1].eq(0.01).all() for each in model.parameters()):
        raise RuntimeError("a weight was not loaded.")
    if isinstance(model, shardine.FSDPModule):
        with torch.no_grad():
            model(torch.ones(1, 1, dtype=torch.long))
    return loaded, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    import_everything()
    hf.logging.disable_progress_bar()
    shardine.from_pretrained, hf.LlamaForCausalLM  # noqa: B018  # their imports are not timed
    results.FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=results.FOLDER) as folder:
        run_watched(functools.partial(publish, folder, flags.layers), ranks=1)
        os.sync()
        size = sum(each.stat().st_size for each in Path(folder).glob("*.safetensors")) / 1e6
        runs = [
            {
                name: run_watched(functools.partial(timed, load, folder))
                for name, load in CONTENDERS.items()
            }
            for _ in range(flags.rounds)
        ]
    figures = {"size_mb": size}
    for name in CONTENDERS:
        figures[name] = own = {
            "seconds": statistics.median(run[name][0][0] for run in runs),
            "with_first_forward": statistics.median(run[name][0][1] for run in runs),
            "peak_over_size": max(run[name][1] for run in runs) / size,
        }
        print(f"{name:34}", "  ".join(f"{key} {value:.2f}" for key, value in own.items()))
    results.write("loading", figures)


if __name__ == "__main__":
    main()
