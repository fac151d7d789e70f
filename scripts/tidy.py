"""Runs clang-tidy on every file that the build compiles. usage: tidy.py JOBS [PART OF A PATH]"""

import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> int:
    entries = json.loads((ROOT / "build/compile_commands.json").read_text())
    # The kernels are one source, compiled for several instruction sets.
    # nvcc's file only launches optim/grid/grid.h, which is checked where the tests include it.
    entries = {
        entry["file"]: entry for entry in entries if not re.search(r"/_deps/|\.cu$", entry["file"])
    }
    for entry in entries.values():
        entry["command"] = re.sub(
            r" -(Wno-maybe-uninitialized|fno-semantic-interposition)", "", entry["command"]
        )
    files = [file for file in entries if all(part in file for part in sys.argv[2:])]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(int(sys.argv[1])) as pool:
        Path(folder, "compile_commands.json").write_text(json.dumps(list(entries.values())))
        # A unity file includes the sources, so they count as headers.
        own = f"^{re.escape(str(ROOT))}/(benchmarks|examples|include|python/bindings|src|tests)/"
        command = [
            "clang-tidy",
            "--quiet",
            "-p",
            folder,
            f"--config-file={ROOT}/.clang-tidy",
            f"--header-filter={own}",
            # libstdc++ 12 calls its own deprecated function in stable_sort.
            "--extra-arg=-Wno-deprecated-declarations",
        ]
        results = list(
            pool.map(
                lambda file: subprocess.run(
                    [*command, file], capture_output=True, text=True, check=False
                ),
                files,
            )
        )
    failed = [result for result in results if result.returncode != 0]
    for result in failed:
        print(result.stdout, result.stderr)
    print(f"clang-tidy: {len(failed)} of {len(files)} files have findings")
    return 1 if failed or not files else 0


if __name__ == "__main__":
    sys.exit(main())
