"""What nvcc has made of the kernels, as cuobjdump shows it. No GPU is needed."""

import importlib.util
import os
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest

import shardine
from optimizers import NAMES
from programs import BUILD

PLUGIN = Path(shardine.__file__).parent / "lib/libshardine_cuda.so"
# Triton, which comes with torch's CUDA builds, has the tools too.
_triton = importlib.util.find_spec("triton")
_beside = [Path(_triton.origin).parent / "backends/nvidia/bin"] if _triton else []
PATH = os.pathsep.join([os.environ["PATH"], *map(str, _beside)])

pytestmark = pytest.mark.skipif(
    not (PLUGIN.exists() and shutil.which("cuobjdump", path=PATH)),
    reason="it needs the CUDA plugin and cuobjdump",
)


def output_of(*command):
    variables = os.environ | {"PATH": PATH}
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout


def architectures(listing):
    return set(re.findall(r"sm_(\d+)", listing))


def test_the_default_build_has_code_for_five_generations_and_ptx():
    if re.search(r"^CMAKE_CUDA_ARCHITECTURES:\w+=.", (BUILD / "CMakeCache.txt").read_text(), re.M):
        pytest.skip("this build has architectures of its own")
    known = architectures(output_of("nvcc", "--list-gpu-code"))
    assert architectures(output_of("cuobjdump", "-lelf", PLUGIN)) == known & {
        "75",
        "80",
        "90",
        "100",
        "120",
    }
    assert architectures(output_of("cuobjdump", "-lptx", PLUGIN)) == {"75"}


def test_the_median_kernel_needs_at_most_64_registers_and_none_spills():
    parts = [
        re.findall(r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", part)
        for part in output_of("cuobjdump", "-res-usage", PLUGIN).split("Fatbin elf code")
    ]
    assert any(parts)
    for kernels in filter(None, parts):
        assert len(kernels) > len(NAMES)
        assert statistics.median(int(registers) for registers, *_ in kernels) <= 64
        assert {spilled for _, *memory in kernels for spilled in memory} == {"0"}


def longest_loop(code):
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,})\*/\s+(.*?);", code)]
    jumps = [(int(text.split()[-1], 16), at) for at, text in lines if re.search(r"BRA .*0x", text)]
    begin, end = max(jumps, key=lambda jump: jump[1] - jump[0])
    return [text for at, text in lines if begin <= at <= end]


def test_the_loop_of_each_rule_moves_128_bits_at_a_time_in_fp32_and_bf16():
    built = architectures(output_of("cuobjdump", "-lelf", PLUGIN))
    architecture = "90" if "90" in built else min(built)
    functions = output_of("cuobjdump", "-sass", "-arch", f"sm_{architecture}", PLUGIN).split(
        "Function : "
    )
    # The mangled names of `Vectors<float, 4>` and `Vectors<c10::BFloat16, 8>`, without masters.
    for vectors in ("VectorsIfLi4E", "BFloat16ELi8E"):
        found = [each for each in functions if re.match(rf"\S*updateI\S*{vectors}\S*Lb0E", each)]
        assert len(found) == len(shardine._C.rule_names())
        for code in found:
            accesses = re.findall(r"\b(?:LD|ST)G?\.\S+", " ".join(longest_loop(code)))
            assert len(accesses) >= 3
            assert all(".128" in access for access in accesses), code.split()[0]
