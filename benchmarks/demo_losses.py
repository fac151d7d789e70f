"""The demo's held-out loss with each option that saves memory, without clipping, over seeds."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import results

ROOT = Path(__file__).resolve().parent.parent
#: --step-in-backward alone gives the bits of the first.
RUNS = ["", "--bf16 --int8-state --step-in-backward", "--int8-state", "--bf16"]


def held_out_loss(text: Path, *flags: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [ROOT / "build/examples/gpt/gpt", "--text", text, "--out", folder, *flags]
        output = subprocess.check_output([*map(str, command), "--no-clipping"], text=True)
    return float(output.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    text = ROOT / "build/python-docs.txt"
    subprocess.run([sys.executable, ROOT / "examples/gpt/python_docs.py", text], check=True)
    losses = {}
    for run in RUNS:
        own = losses[run] = [held_out_loss(text, "--seed", seed, *run.split()) for seed in seeds]
        print(f"  {run or 'fp32':40}{own}{mean(own) / mean(losses['']) - 1:+8.2%}", flush=True)
    results.write("demo-losses", losses)


if __name__ == "__main__":
    main()
