"""The installed package."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import shardine
from programs import ROOT, finish, run, start

CMAKE = Path(sys.executable).with_name("cmake")


@pytest.mark.parametrize(
    ("record", "source"),
    [
        (
            {"url": "file:///code/shardine", "vcs_info": {"vcs": "git", "commit_id": "0a1b"}},
            "git+file:///code/shardine@0a1b",
        ),
        ({"url": "file:///code/shardine", "dir_info": {}}, "file:///code/shardine"),
        ({"url": "file:///shardine-1.whl", "archive_info": {}}, "<Shardine's source>"),
        (None, "<Shardine's source>"),
    ],
)
def test_another_torch_version_gets_the_command_that_rebuilds(tmp_path, record, source):
    info = tmp_path / "shardine-1.dist-info"
    info.mkdir()
    if record:
        (info / "direct_url.json").write_text(json.dumps(record))
    # A stand-in for torch, which the check reaches before anything else does.
    (tmp_path / "torch.py").write_text("__version__ = '2.99.0'")
    status, _, err = finish(start(sys.executable, "-c", "import shardine", cwd=tmp_path))
    built_for = ".".join(torch.__version__.split(".")[:2])
    assert status == 1
    assert err.splitlines()[-1] == (
        f"ImportError: Shardine was built for torch {built_for}, but torch 2.99.0 is installed; "
        f"rebuild it with `pip install --force-reinstall --no-deps --no-cache-dir {source}`"
    )


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_another_system_is_refused_before_a_compiler_is_needed(tmp_path, system):
    status, _, err = run(
        CMAKE, "-S", ROOT, "-B", tmp_path, f"-DCMAKE_SYSTEM_NAME={system}", CXX="missing"
    )
    assert status == 1
    assert "Shardine runs on Linux only" in err


def test_every_public_name_resolves_and_is_typed():
    assert all(getattr(shardine, name) is not None for name in shardine.__all__)
    assert (Path(shardine.__file__).parent / "py.typed").exists()


def test_a_copy_of_the_minimal_example_builds_against_the_package(tmp_path):
    project = shutil.copytree(ROOT / "examples/minimal", tmp_path / "my project")
    for command in (
        [
            CMAKE,
            "-S",
            project,
            "-B",
            project / "build",
            f"-DCMAKE_PREFIX_PATH={shardine.cmake_prefix_path}",
            f"-DPython_EXECUTABLE={sys.executable}",
        ],
        [CMAKE, "--build", project / "build"],
        [project / "build/minimal"],
    ):
        status, out, err = run(*command)
        assert status == 0, out + err
    assert "step 200" in out
