"""Runs the benchmarks one after the other, and then draws the charts. Nothing else should run."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

#: With the minutes that each takes on 2 cores.
BENCHMARKS = {
    "training": 10,
    "memory": 9,
    "meshes": 3,
    "qlora": 10,
    "loading": 3,
    "growth": 13,
    "network": 4,
    "many_ranks": 1,
    "largest": 60,
    "trainer": 2,
    "from_cpp": 2,
    "optimizers": 3,
    "small_state": 15,
    "muon": 1,
    "demo_losses": 22,
    "checkpoints": 4,
    "integrations": 8,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    names = [*parser.parse_args().only, "charts"]
    failed = []
    for index, name in enumerate(names):
        left = sum(BENCHMARKS.get(each, 0) for each in names[index:])
        print(f"== [{index + 1}/{len(names)}] {name}; about {left} minutes to go", flush=True)
        start = time.monotonic()
        if subprocess.call([sys.executable, "-u", Path(__file__).with_name(f"{name}.py")]) != 0:
            failed.append(name)
        print(f"   took {time.monotonic() - start:.0f} s")
    print(
        "== The figures are in build/bench" + (f"; failed: {', '.join(failed)}" if failed else "")
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
