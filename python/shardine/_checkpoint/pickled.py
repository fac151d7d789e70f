"""Weights that `torch.save` wrote. `weights_only` reads them, so nothing in a file runs as code."""

import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardine._checkpoint.paths import AnyPath, first_bytes

_INDEX = ".bin.index.json"
_NAMES = [
    stem + ending
    for stem in ("pytorch_model", "diffusion_pytorch_model")
    for ending in (".bin", _INDEX)
]
_ZIP = b"PK\x03\x04"
_LONGEST_INDEX = 100_000_000


def find(path: AnyPath) -> AnyPath | None:
    """The pickled file or the index that a path means. In a folder, safetensors come first."""
    if path.is_dir():
        names = [each.name for each in path.iterdir()]
        if any(x.startswith(("model.", "diffusion_")) and ".safetensors" in x for x in names):
            return None
        return next((path / name for name in _NAMES if name in names), None)
    if not path.is_file():
        return None
    try:
        start = first_bytes(path, 9)
    except OSError:  # the reader of safetensors reports it, on all ranks
        return None
    # A safetensors file may start with any bytes, but its ninth opens a JSON object.
    is_pickle = start.startswith((_ZIP, b"\x80")) and start[8:] != b"{"
    return path if is_pickle or path.name.endswith(_INDEX) else None


def _refusal(file: Path, fault: str) -> RuntimeError:
    return RuntimeError(f"[shardine.load] {file} {fault}. Nothing was loaded.")


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and any(isinstance(each, Tensor) for each in value.values())
        and all(
            isinstance(key, str) and (isinstance(each, Tensor) or key.endswith("_extra_state"))
            for key, each in value.items()
        )
    )


def _state_in(file: Path) -> Mapping[str, Any]:
    """Mapped, unless it has the format from before torch 1.6."""
    try:
        is_zip = first_bytes(file, 4) == _ZIP
        saved = torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        cause = next((x for x in str(error).splitlines() if "Unsupported" in x), str(error))
        raise _refusal(
            file,
            f"is refused by weights_only: {cause.strip().partition('. ')[0]:.300}. If you trust "
            "it, load it yourself and save the state dict alone",
        ) from error
    except Exception as error:
        raise _refusal(file, f"cannot be read: {error!s:.300}") from error
    if _is_state_dict(saved):
        return saved  # type: ignore[no-any-return]
    members = saved.items() if isinstance(saved, Mapping) else ()
    inner = {key: each for key, each in members if _is_state_dict(each)}
    names = {name for each in inner.values() for name in each}
    inner |= {key: x for key, x in members if isinstance(x, Mapping) and names & x.keys()}
    if len(inner) != 1:
        found = f"the state dicts {list(inner)}" if inner else "no state dict"
        raise _refusal(file, f"holds {found}. Save the one of the model alone")
    return next(iter(inner.values()))  # type: ignore[no-any-return]


def _files_of(index: Path) -> list[Path]:
    try:
        if index.stat().st_size > _LONGEST_INDEX:
            raise ValueError(f"it has more bytes than the limit of {_LONGEST_INDEX}")
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise ValueError("it names a file outside its folder")
    except (AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError) as error:
        raise _refusal(index, f"is not an index of weights: {error}") from error
    return [index.parent / name for name in names]


def read(path: Path, rename: Callable[[str], str | None]) -> dict[str, Any]:
    """By the model's names. `path` is what `find` has returned."""
    state: dict[str, Any] = {}
    for file in _files_of(path) if path.name.endswith(_INDEX) else [path]:
        state.update(_state_in(file))
    keys: dict[str, str] = {}
    for key in state:
        if (name := rename(key)) is not None and keys.setdefault(name, key) != key:
            raise _refusal(path, f"has two tensors that would be {name!r}: {keys[name]!r}, {key!r}")
    return {name: state[key] for name, key in keys.items()}
