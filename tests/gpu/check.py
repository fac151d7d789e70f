"""Builds Shardine offline against the installed torch, and tests and times it on this host's GPUs.

Stages:
  1  build; every rule against torch's; a sharded GPT on one rank, with checkpoints
  2  several ranks over NCCL, beside FSDP2; offload with a scaler; a killed rank; the same from C++
  3  races: compute-sanitizer, the sync debug mode, delays on each stream; the accelerator's tests
  4  timings: each rule beside torch's best; a bf16 step and its memory beside FSDP2

Each stage takes under 10 minutes, and all four under 25. A check that fails or runs out of time
keeps every rank's log, and the stage goes on. It needs nvcc, CMake and Ninja, and the Python
packages nlohmann-json, pytest, pytest-xdist and Hypothesis.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from processes import Outcome, run_processes
from report import Report
from stages import BUILD_SECONDS, STAGE_SECONDS, checks_for

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
#: For a stage that has to build first.
MOST_SECONDS = 570

TEST_PACKAGES = {"pytest": "pytest", "xdist": "pytest-xdist", "hypothesis": "hypothesis"}
ASK_TORCH = """
import json, torch
cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
has_nccl = torch.distributed.is_nccl_available()
print(json.dumps({
    "torch": torch.__version__,
    "cards": [f"{c.name} (sm_{c.major}{c.minor}, {c.total_memory >> 30} GiB)" for c in cards],
    "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
}))
"""


def output_of(*command):
    """Empty if there is no such program."""
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, check=False
    ).stdout.strip()


def machine():
    facts = output_of(sys.executable, "-c", ASK_TORCH)
    if not facts:
        sys.exit(f"{sys.executable} cannot import torch. Set PYTHON to one that can.")
    return json.loads(facts) | {
        "python": sys.version.split()[0],
        "nvcc": output_of("nvcc", "--version").rpartition(", V")[2].partition("\n")[0],
        "driver": output_of(
            "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        ).partition("\n")[0],
        "commit": output_of("git", "describe", "--always", "--dirty"),
    }


def check_tools():
    """Before minutes go into a build."""
    missing = [name for name in ("cmake", "ninja") if not shutil.which(name)]
    if not (importlib.util.find_spec("nlohmann_json") or Path("/usr/include/nlohmann").exists()):
        missing.append("nlohmann-json")
    missing += [
        name for module, name in TEST_PACKAGES.items() if not importlib.util.find_spec(module)
    ]
    if missing:
        sys.exit(
            f"These are not installed: {' '.join(missing)}. `pip install` them. Without a network, "
            "`pip install --target DIR` them elsewhere, copy that folder, and put it on PYTHONPATH."
        )


def build(folder, is_rehearsal, logs):
    """The package goes to a folder of its own, so that a developer's build stays as it is."""
    package = folder / "site/shardine"
    shutil.rmtree(package, ignore_errors=True)
    built = shutil.ignore_patterns("_C.*.so", "_build.py", "lib", "include", "__pycache__")
    shutil.copytree(ROOT / "python/shardine", package, ignore=built)
    options = {
        "Python_EXECUTABLE": sys.executable,
        "FETCHCONTENT_FULLY_DISCONNECTED": "ON",
        "CMAKE_CUDA_ARCHITECTURES": os.environ.get("CUDAARCHS", "90" if is_rehearsal else "native"),
        "SHARDINE_CUDA": "AUTO" if is_rehearsal else "ON",
        "SHARDINE_PYTHON": "ON",
        "SHARDINE_EXAMPLES": "OFF",
        "SHARDINE_GPU_CHECK": "ON",
    }
    deadline = time.monotonic() + (3600 if is_rehearsal else BUILD_SECONDS)
    start = time.monotonic()
    for name, command in {
        "configure": [
            "-S",
            ROOT,
            "-B",
            folder,
            "-G",
            "Ninja",
            *(f"-D{k}={v}" for k, v in options.items()),
        ],
        "compile": ["--build", folder, "-j", len(os.sched_getaffinity(0))],
        "install": ["--install", folder, "--prefix", package],
    }.items():
        outcome = run_processes(
            [(["cmake", *command], {})], logs / name, deadline - time.monotonic()
        )
        if outcome.verdict != "passed":
            shutil.rmtree(package)
            break
    outcome.seconds = time.monotonic() - start
    return outcome


def arguments():
    parser = argparse.ArgumentParser(
        "scripts/gpu-check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", type=int, metavar="STAGE", help="default: all four")
    parser.add_argument(
        "--only", metavar="TEXT", default="", help="just the checks with this in their name"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="on the CPU, with the simulated accelerator"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "build/gpu/report",
        help="for report.md, report.json and logs.tar.gz (default: build/gpu/report);\n"
        "stages that are called one after another add to one report",
    )
    parser.add_argument("--no-build", action="store_true", help="use what `make test` has built")
    flags = parser.parse_args()
    if set(flags.stages) - set(STAGE_SECONDS):
        parser.error("the stages are 1, 2, 3 and 4")
    return flags


def main():
    flags = arguments()
    # A virtual environment has CMake and Ninja beside its Python.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    facts = machine() | {"rehearsal": flags.rehearse}
    if not (facts["cards"] or flags.rehearse):
        sys.exit(
            f"torch {facts['torch']} sees no GPU. To try this script on the CPU, pass --rehearse."
        )
    check_tools()
    folder = ROOT / ("build" if flags.no_build else "build/gpu")
    site = ROOT / "python" if flags.no_build else folder / "site"
    paths = [
        site,
        ROOT / "tests/support",
        ROOT / "benchmarks",
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "SHARDINE_TEST_BUILD": str(folder),
        "SHARDINE_TEST_DEVICE": "simulated" if flags.rehearse else "cuda",
    }
    report = Report(flags.out.resolve(), facts)
    checks = checks_for(len(facts["cards"]), flags.rehearse, folder)
    for stage in sorted(set(flags.stages or STAGE_SECONDS)):
        start = time.monotonic()
        if not flags.no_build and (stage == 1 or not (site / "shardine/_build.py").exists()):
            with report.logs_of("build") as logs:
                outcome = report.add(1, "build", build(folder, flags.rehearse, logs))
            if outcome.verdict != "passed":
                break
        deadline = min(time.monotonic() + STAGE_SECONDS[stage], start + MOST_SECONDS)
        for check in checks[stage]:
            if flags.only not in check.name:
                continue
            # A rehearsal has far fewer cores than a host with GPUs.
            left = 600 if flags.rehearse else min(check.seconds, deadline - time.monotonic())
            with report.logs_of(check.name) as logs:
                outcome = (
                    check.run(logs, left)
                    if left > 5
                    else Outcome("not run", note="the stage ran out of time")
                )
                report.add(stage, check.name, outcome)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
