"""The check that includes point one way."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HEADERS = [
    "include/shardine/sharded.h",
    "python/bindings/bindings.h",
    "src/comm/sum.h",
    "src/compat/autograd.h",
    "src/engine/engine.h",
    "src/optim/cuda/kernels.h",
    "src/sharding/shard_spec.h",
    "src/train/session.h",
]


def check(root):
    command = [sys.executable, ROOT / "scripts/check_includes.py", root]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode, result.stdout + result.stderr


def check_planted(root, source, header):
    for name in [*HEADERS, source]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / source).write_text(f"#pragma once\n#include {header}\n")
    return check(root)


def test_this_tree_passes():
    status, output = check(ROOT)
    assert status == 0, output


@pytest.mark.parametrize(
    ("source", "header", "fault"),
    [
        ("src/device/a.cpp", '"comm/sum.h"', "device may not depend on comm"),
        ("src/engine/a.cpp", '"train/session.h"', "engine may not depend on train"),
        ("src/optim/cpu/a.h", '"engine/engine.h"', "optim may not depend on engine"),
        ("src/optim/a.h", '"../engine/engine.h"', "optim may not depend on engine"),
        ("src/checkpoint/a.h", "<shardine/sharded.h>", "checkpoint may not depend on frontend"),
        ("include/shardine/group.h", "<shardine/sharded.h>", "comm may not depend on frontend"),
        ("src/base/a.cpp", '"compat/autograd.h"', "base may not depend on compat"),
        ("src/compat/a.cpp", '"comm/sum.h"', "compat may not depend on comm"),
        ("src/comm/a.cpp", '"sharding/shard_spec.h"', "comm may not depend on sharding"),
        ("src/sharding/a.cpp", '"engine/engine.h"', "sharding may not depend on engine"),
        ("src/checkpoint/a.cpp", '"engine/engine.h"', "checkpoint may not depend on engine"),
        ("src/frontend/a.cpp", '"train/session.h"', "frontend may not depend on train"),
        ("include/shardine/unit.h", '"comm/sum.h"', "a public header may include no private one"),
        ("src/device/a.cpp", "<c10/cuda/CUDAStream.h>", "may name CUDA's headers"),
        ("src/optim/a.cpp", '"optim/cuda/kernels.h"', "may name CUDA's headers"),
        ("python/bindings/a.cpp", "<nccl.h>", "may name CUDA's headers"),
        ("src/train/a.cpp", "<pybind11/stl.h>", "must build without Python"),
        ("src/train/a.cpp", '"../../python/bindings/bindings.h"', "none of its clients"),
    ],
)
def test_a_planted_include_is_named_with_its_line(tmp_path, source, header, fault):
    status, output = check_planted(tmp_path, source, header)
    assert status == 1
    assert output.startswith(f"{source}:2: includes {header[1:-1]}, but ")
    assert fault in output


@pytest.mark.parametrize("source", ["include/shardine/new.h", "src/new/a.cpp"])
def test_a_file_must_have_a_layer(tmp_path, source):
    status, output = check_planted(tmp_path, source, "<vector>")
    assert status == 1
    assert output.startswith(f"{source}: it is in no layer")


@pytest.mark.parametrize(
    "code",
    [
        "torch::autograd::impl::hooks(tensor);",
        "at::_foreach_abs(tensors);",
        "tensor._version();",
        "tensor.unsafeGetTensorImpl()->bump_version();",
        "#if TORCH_VERSION_MINOR < 13",
        'tensor.attr("_spec");',
    ],
)
@pytest.mark.parametrize("folder", ["src/optim", "python/bindings", "src/compat"])
def test_only_compat_may_use_private_interfaces_of_torch(tmp_path, folder, code):
    status, output = check_planted(tmp_path, f"{folder}/a.cpp", f"<vector>\n{code}")
    is_named = output.startswith(f"{folder}/a.cpp:3: ") and "private to torch" in output
    assert (status, is_named) == ((0, False) if folder == "src/compat" else (1, True))
