"""The `checkpoint-N` folders of Hugging Face's Trainer: each is made and removed atomically.

The Trainer has no hook between its writes and its removals, so some of its calls are put off.
"""

import contextlib
import json
import os
import re
import shutil
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import trainer as trainer_module
from transformers import trainer_utils

from shardine import _C
from shardine._checkpoint import framework_folders
from shardine._checkpoint.framework_folders import has_any, shows_our_work, together
from shardine._checkpoint.subfolder import SUBFOLDER, SUBFOLDER_FILES, is_superseded

#: It is written last, once all ranks have written theirs.
_STATE = trainer_module.TRAINER_STATE_NAME
_OPTIMIZER = trainer_module.OPTIMIZER_NAME
_NAME = re.compile(rf"{trainer_utils.PREFIX_CHECKPOINT_DIR}-(\d+)")
_OWN_FILES = (
    _STATE,
    _OPTIMIZER,
    "scheduler.pt",
    "scaler.pt",
    "rng_state.pth",
    "rng_state_[0-9]*.pth",
    *SUBFOLDER_FILES,
)


def _is_complete(folder: Path) -> bool:
    _C.finish_killed_writes(os.fsencode(folder))
    try:
        json.loads((folder / _STATE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    ours = folder / SUBFOLDER
    return (
        not ours.exists() or _C.has_checkpoint(os.fsencode(ours)) or (folder / _OPTIMIZER).exists()
    )


def _is_unfinished(path: str) -> bool:
    folder = Path(path)
    return (
        bool(_NAME.fullmatch(folder.name)) and not _is_complete(folder) and shows_our_work(folder)
    )


def has_sharded_optimizer(folder: str | os.PathLike[str]) -> bool:
    return Path(folder, SUBFOLDER).exists() and not is_superseded(Path(folder), _OPTIMIZER)


def to_resume(wanted: Any, output_dir: str) -> Any:
    """The folder that `resume_from_checkpoint` means."""
    if folder := _complete_one(wanted, output_dir):
        has_sharded_optimizer(folder)  # if it raises, then before the weights are loaded
    return folder


def _complete_one(wanted: Any, output_dir: str) -> Any:
    if wanted is True:
        names = filter(None, (_NAME.fullmatch(each.name) for each in Path(output_dir).iterdir()))
        for name in sorted(names, key=lambda match: int(match[1]), reverse=True):
            if _is_complete(Path(output_dir, name[0])):
                return os.path.join(output_dir, name[0])  # noqa: PTH118
        raise ValueError(
            f"[shardine.transformers] No valid checkpoint found in {str(output_dir)!r}."
        )
    if not wanted:
        return wanted
    folder = framework_folders.as_meant(wanted)
    if Path(folder).is_dir() and not _is_complete(Path(folder)):
        raise ValueError(
            f"[shardine.transformers] {folder!r} is not a complete checkpoint: its {_STATE} or "
            "its optimizer is missing or cut short, as after a killed save. Pass "
            "resume_from_checkpoint=True, which takes the newest complete one."
        )
    return folder


def _remove(path: str, **_: object) -> None:
    folder = Path(path)
    with contextlib.suppress(OSError, RuntimeError):  # as the Trainer does
        framework_folders.remove_folder(folder, lambda: (folder / _STATE).unlink(missing_ok=True))


@contextlib.contextmanager
def removing_atomically() -> Iterator[None]:
    """Meanwhile the Trainer removes each checkpoint at one instant, and unfinished ones first.

    It does not see a folder that has only weights, or only the user's files.
    """
    files = types.SimpleNamespace(**vars(shutil) | {"rmtree": _remove})
    by_age = trainer_utils.sort_checkpoints

    def unfinished_first(*args: Any, **kwargs: Any) -> list[str]:
        try:
            found = by_age(*args, **kwargs)
            found = [x for x in found if has_any(Path(x), _OWN_FILES) or _is_unfinished(x)]
            return sorted(found, key=_is_unfinished, reverse=True)
        except FileNotFoundError:  # another job is removing them
            return []

    with (
        patch.multiple(trainer_module, shutil=files, sort_checkpoints=unfinished_first),
        patch.multiple(trainer_utils, shutil=files, sort_checkpoints=unfinished_first),
    ):
        yield


def save_checkpoint(trainer: Any, trial: Any, original: Callable[[], None]) -> None:
    """Collective: runs the Trainer's `_save_checkpoint` on a hidden folder."""
    state, run = trainer.state, trainer._get_output_dir(trial=trial)

    def folder_of(step: int) -> str:
        return os.path.join(run, f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-{step}")  # noqa: PTH118

    folder, best = folder_of(state.global_step), state.best_model_checkpoint
    if state.best_global_step and trainer.args.save_strategy in ("steps", "epoch", "best"):
        candidate = folder_of(state.best_global_step)
        best = candidate if candidate == folder or Path(candidate).exists() else best

    with (
        framework_folders.writing(
            folder,
            is_collective=True,
            protected=[_STATE] if _is_complete(Path(folder)) else [],
            superseded=_OWN_FILES,
        ) as written,
        patch.object(trainer, "_get_output_dir", return_value=os.fspath(written.parent)),
        patch.object(trainer, "_push_from_checkpoint") as push,
        patch.object(trainer_module, "rotate_checkpoints") as rotate,
    ):
        try:
            with together(), patch.object(state, "save_to_json") as save_state:
                original()
        finally:
            state.best_model_checkpoint = best
        if save_state.called:
            state.save_to_json(os.fspath(written / _STATE))
    if push.called:
        trainer._push_from_checkpoint(folder)
    if rotate.called:
        with removing_atomically():
            real = {"output_dir": run, "best_model_checkpoint": best}
            trainer_module.rotate_checkpoints(**{**rotate.call_args.kwargs, **real})
