"""The installed package."""

import shutil
import sys
from pathlib import Path

import torch

import shardine
from programs import ROOT, run


def test_another_torch_version_gets_a_sentence_on_how_to_rebuild():
    status, _, err = run(
        sys.executable, "-c", "import torch; torch.__version__ = '2.99.0'; import shardine"
    )
    built_for = ".".join(torch.__version__.split(".")[:2])
    assert status == 1
    assert (
        f"ImportError: Shardine was built for torch {built_for}, but torch 2.99.0 is installed; "
        "rebuild" in err
    )


def test_every_public_name_resolves_and_is_typed():
    assert all(getattr(shardine, name) is not None for name in shardine.__all__)
    assert (Path(shardine.__file__).parent / "py.typed").exists()


def test_a_copy_of_the_minimal_example_builds_against_the_package(tmp_path):
    project = shutil.copytree(ROOT / "examples/minimal", tmp_path / "my project")
    cmake = Path(sys.executable).with_name("cmake")
    for command in (
        [
            cmake,
            "-S",
            project,
            "-B",
            project / "build",
            f"-DCMAKE_PREFIX_PATH={shardine.cmake_prefix_path}",
            f"-DPython_EXECUTABLE={sys.executable}",
        ],
        [cmake, "--build", project / "build"],
        [project / "build/minimal"],
    ):
        status, out, err = run(*command)
        assert status == 0, out + err
    assert "step 200" in out
