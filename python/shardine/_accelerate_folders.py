"""The folders of `save_state`: each appears atomically, and an old one goes only after that.

With automatic naming, Accelerate would remove old ones before it writes, and would take every name
in `checkpoints` for one. So the names are chosen here, by its rules.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from shardine import _C, _groups
from shardine._checkpoint import framework_folders
from shardine._checkpoint.framework_folders import WEIGHTS, as_meant, has_any, together
from shardine._checkpoint.paths import AnyPath, as_path, path_of
from shardine._checkpoint.ranks import text_of_first
from shardine._checkpoint.subfolder import SUBFOLDER, is_superseded

_NAME = re.compile(r"checkpoint_\d+")
_OPTIMIZER = "optimizer.bin"
_OWN_FILES = (
    *(
        f"{stem}{index}.bin"
        for stem in ("optimizer", "scheduler", "sampler", "dl_state_dict")
        for index in ("", "_[0-9]", "_[0-9][0-9]")
    ),
    "scaler.pt",
    "random_states_[0-9]*.pkl",
    "custom_checkpoint_[0-9]*.pkl",
)


def _is_complete(folder: AnyPath) -> bool:
    """Of one that DDP wrote, the optimizer's file is the only sign."""
    _C.finish_killed_writes(os.fsencode(folder))
    return _C.has_checkpoint(os.fsencode(folder / SUBFOLDER)) or (folder / _OPTIMIZER).exists()


def _is_unfinished(folder: AnyPath) -> bool:
    """Accelerate alone writes the weights before the rest."""
    lacks_weights = has_any(folder, ["random_states_*.pkl"]) and not has_any(folder, WEIGHTS)
    return not _is_complete(folder) and (lacks_weights or framework_folders.shows_our_work(folder))


def _number(folder: AnyPath) -> int:
    return int(folder.name.rpartition("_")[2])


def _parent(accelerator: Any) -> AnyPath:
    return as_path(as_meant(accelerator.project_dir)) / "checkpoints"


def _numbered(parent: AnyPath) -> dict[AnyPath, bool]:
    """Collective: whether rank 0 finds each complete. Unfinished ones, then oldest first."""
    found = sorted(
        (not _is_unfinished(each), _number(each), each.name, _is_complete(each))
        for each in parent.glob("*")
        if _NAME.fullmatch(each.name) and each.is_dir()
        if has_any(each, _OWN_FILES) or framework_folders.shows_our_work(each)
    )
    found = json.loads(text_of_first(_groups.world(), json.dumps(found)))
    return {parent / name: is_complete for _, _, name, is_complete in found}


def to_load(accelerator: Any, input_dir: Any) -> str | None:
    """Collective."""
    folder = _meant(accelerator, input_dir)
    if (
        folder
        and (as_path(folder) / SUBFOLDER).exists()
        and is_superseded(as_path(folder), _OPTIMIZER)
    ):
        raise ValueError(
            f"[shardine.accelerate] Accelerate's own save_state has written over {folder!r}, so "
            f"its folder {SUBFOLDER} is of an earlier save than the other files. Load it with "
            "accelerate.Accelerator, or pass another folder. Nothing was loaded."
        )
    return folder


def _meant(accelerator: Any, input_dir: Any) -> str | None:
    if input_dir is not None:
        _C.finish_killed_writes(os.fsencode(path_of(input_dir, "load")))
        return as_meant(input_dir)
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        return None
    parent = _parent(accelerator)
    if complete := [folder for folder, is_complete in _numbered(parent).items() if is_complete]:
        return os.fspath(complete[-1])
    raise FileNotFoundError(
        f"[shardine.accelerate] there is no complete checkpoint in {str(parent)!r}."
    )


def _writing(
    folder: AnyPath, beside: Path | None = None
) -> contextlib.AbstractContextManager[Path]:
    return framework_folders.writing(
        folder,
        is_collective=True,
        protected=_OWN_FILES if _is_complete(folder) else (),
        superseded=_OWN_FILES,
        beside=beside,
    )


def _remove(folder: AnyPath, beside: Path | None) -> None:
    def unmark() -> None:
        _C.remove_checkpoint(os.fsencode(folder / SUBFOLDER))
        (folder / _OPTIMIZER).unlink(missing_ok=True)

    framework_folders.remove_folder(folder, unmark, beside)


@contextlib.contextmanager
def saving(accelerator: Any, output_dir: Any) -> Iterator[tuple[Path, AnyPath]]:
    """Collective: yields the folder to give to Accelerate, and the one where its files end up."""
    project = accelerator.project_configuration
    if not project.automatic_checkpoint_naming:
        with _writing(folder := as_path(as_meant(output_dir))) as written:
            yield written, folder
        return

    parent = _parent(accelerator)
    beside = None
    if isinstance(parent, Path):
        parent.mkdir(parents=True, exist_ok=True)
        # Other programs list `checkpoints` as Accelerate does, so nothing hidden goes there.
        beside = parent.parent if os.access(parent.parent, os.W_OK) else None
    folder, found = parent / f"checkpoint_{accelerator.save_iteration}", _numbered(parent)
    older = [each for each, is_complete in found.items() if is_complete or each != folder]
    excess = 0 if project.total_limit is None else max(0, len(older) + 1 - project.total_limit)
    if folder in older[excess:]:
        raise ValueError(
            f"[shardine.accelerate] the checkpoint {str(folder)!r} already exists. After "
            "load_state, set accelerator.project_configuration.iteration to the next free number."
        )
    kept = [_number(each) for each in older[excess:] if found[each]]
    if project.total_limit is not None and max(kept, default=-1) > project.iteration:
        # The numbers have restarted. The limit and load_state would prefer the earlier run's.
        project.iteration = max(map(_number, found)) + 1
        folder = parent / f"checkpoint_{project.iteration}"
    with (
        _writing(folder, beside) as written,
        patch.object(project, "automatic_checkpoint_naming", new=False),
    ):
        yield written, folder
    with together():
        for each in older[:excess] if accelerator.is_main_process else ():
            if each != folder:
                _remove(each, beside)
