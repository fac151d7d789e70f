"""An exported model's step from C++ beside the same model's from Python, and the memory of
`recompute` and of a builder."""

import argparse
import functools
import os
import socket
import subprocess
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn import functional

import results
import shardine
from host import run_ranks
from turns import ratio_spread, shown, spread, take_turns
from workloads import WORKLOADS, new_model

PROGRAM = results.ROOT / "build/benchmarks/bench_from_cpp"
#: With the batch, the tokens and the rounds of each.
MODELS = {"wide": (1, 128, 21), "deep": (1, 32, 51), "SmolLM2-135M with LoRA": (2, 64, 15)}


def build(name: str) -> nn.Module:
    if name in WORKLOADS:
        return new_model(WORKLOADS[name])
    base = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M", dtype=torch.float32, use_cache=False
    )
    torch.manual_seed(0)
    return peft.get_peft_model(
        base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    ).train()


def time_steps(name: str) -> dict[str, Any]:
    rows, length, rounds = MODELS[name]
    tokens, model = torch.arange(rows * length).view(rows, length), build(name)
    if dist.get_rank() == 0:
        torch.export.save(torch.export.export(model, (tokens,)), "model.pt2")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = torch.tensor(free.getsockname()[1])
    dist.broadcast(port, 0)
    optimizer = shardine.optim.AdamW(shardine.shard(model).parameters())
    losses = {}

    def in_python() -> None:
        output = model(tokens)
        loss = functional.cross_entropy(
            getattr(output, "logits", output).flatten(0, 1), tokens.flatten()
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses["Python"] = loss.item()

    with subprocess.Popen(
        [PROGRAM, Path("model.pt2"), str(rows), str(length)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"MASTER_PORT": str(port.item())},
    ) as twin:

        def in_cpp() -> None:
            print(file=twin.stdin, flush=True)
            losses["C++"] = float(twin.stdout.readline())

        times = take_turns({"Python": in_python, "C++": in_cpp}, rounds, fence=dist.barrier)
    if abs(losses["Python"] - losses["C++"]) > 1e-3:
        raise RuntimeError(f"They ended on different losses: {losses}.")
    return {key: spread(x) for key, x in times.items()} | {
        "ratio": ratio_spread(times["Python"], times["C++"])
    }


def megabytes(*arguments: str) -> list[int]:
    output = subprocess.run(
        [PROGRAM, *arguments], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    return [round(float(line) / 1e6) for line in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    figures: dict[str, Any] = {}
    for name in parser.parse_args().models:
        row = figures[name] = run_ranks(functools.partial(time_steps, name))
        print(
            f"{name}: Python {shown(row['Python'])} ms, C++ {shown(row['C++'])} ms, "
            f"{shown(row['ratio'], 2)}x"
        )
    for title, arguments in {
        "busy, after the forward and at the peak": ["activations"],
        "the same with recompute": ["activations", "recompute"],
        "building 550M parameters, then sharding": ["build"],
        "the same with a builder": ["build", "early"],
    }.items():
        figures[title] = megabytes(*arguments)
        print(f"{title}: {figures[title]} MB a rank", flush=True)
    results.write("from_cpp", figures)


if __name__ == "__main__":
    main()
