"""scikit-build-core, told to build for the torch that the package will run with.

The extension works with one minor version of torch. An isolated build would fetch the newest, so
this backend takes the torch of the environment that pip installs into, and asks for one only where
there is none. The wheel then requires the version that it was built for.
"""

import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401  # hooks that need no change
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

OLDEST = "2.11"
ANY_TORCH = f"torch>={OLDEST}"
PROBE = """
from importlib import metadata, util
print(metadata.version("torch"))
print(util.find_spec("torch").submodule_search_locations[0])
"""

Settings = dict[str, Any] | None


class Torch(NamedTuple):
    version: str  # major and minor
    folder: str


def numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def find_torch() -> Torch | None:
    # pip isolates a build through PYTHONPATH, so with -E the interpreter sees its own environment.
    for flags in ([], ["-E"]):
        probe = subprocess.run(
            [sys.executable, *flags, "-c", PROBE], capture_output=True, text=True, check=False
        )
        if probe.returncode == 0:
            full_version, folder = probe.stdout.splitlines()[-2:]
            return Torch(".".join(full_version.split(".")[:2]), folder)
    return None


def require_torch() -> Torch:
    torch = find_torch()
    if torch is None or numbers(torch.version) < numbers(OLDEST):
        found = f"torch {torch.version}" if torch else "none"
        sys.exit(
            f"Shardine needs torch {OLDEST} or later, and this environment has {found}: "
            f"first run `pip install '{ANY_TORCH}'`."
        )
    return torch


def missing_torch() -> list[str]:
    return [] if find_torch() else [ANY_TORCH]


def with_torch_root(settings: Settings) -> Settings:
    return {**(settings or {}), "cmake.define.SHARDINE_TORCH_ROOT": require_torch().folder}


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + missing_torch()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + missing_torch()


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return build.build_wheel(wheel_directory, with_torch_root(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = with_torch_root(config_settings)
    return build.build_editable(wheel_directory, settings, metadata_directory)


class TorchMetadata:
    """The version and the dependencies. An sdist takes any torch; a wheel names its own in both."""

    def build_state(self, state: str) -> None:
        self.is_sdist = state == "sdist"

    def dynamic_metadata(self, _settings: Mapping, _project: Mapping) -> dict[str, Any]:
        project = Path("CMakeLists.txt").read_text("utf-8")
        (version,) = re.findall(r"project\(shardine VERSION (\S+)", project)
        if self.is_sdist:
            return {"version": version, "dependencies": [ANY_TORCH, "rich>=13"]}
        torch = require_torch().version
        return {
            "version": f"{version}+torch{torch}",
            "dependencies": [f"torch=={torch}.*", "rich>=13"],
        }

    def dynamic_wheel(self, _settings: Mapping) -> dict[str, bool]:
        return {"dependencies": True}
