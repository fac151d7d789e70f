"""What the C++ Trainer adds to a loop written by hand. trainer.cpp does the timing."""

import argparse
import subprocess

import results
from turns import ratio_spread, shown, spread


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    lines = subprocess.check_output(results.ROOT / "build/benchmarks/bench_trainer", text=True)
    pairs = (map(float, line.split()) for line in lines.splitlines())
    trainer, by_hand = map(list, zip(*pairs, strict=True))
    row = {
        "rounds": len(trainer),
        "trainer_ms": spread(trainer),
        "by_hand_ms": spread(by_hand),
        "ratio": ratio_spread(trainer, by_hand),
    }
    print(
        f"wide, ms: Trainer {shown(row['trainer_ms'])}, by hand {shown(row['by_hand_ms'])}, "
        f"ratio {shown(row['ratio'], 3)}"
    )
    results.write("trainer", row)


if __name__ == "__main__":
    main()
