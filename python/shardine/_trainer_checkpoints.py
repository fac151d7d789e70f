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
from shardine._checkpoint.paths import AnyPath, PathLike, Url, as_path
from shardine._checkpoint.subfolder import SUBFOLDER, SUBFOLDER_FILES, is_superseded
from shardine._checkpoint.transfers import origin_of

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


#: For each `output_dir` that was a URL, by the local folder that the Trainer has in its place.
_remote_outputs: dict[Path, Url] = {}


def local_output(output_dir: str) -> str:
    """Where the Trainer, its callbacks and its loggers write their own files."""
    if not isinstance(url := as_path(meant := framework_folders.as_meant(output_dir)), Url):
        return meant
    local = Path("trainer_output", url.text.partition("://")[2].lstrip("/")).absolute()
    _remote_outputs[local] = url
    return os.fspath(local)


def as_meant(folder: PathLike) -> str:
    """Checkpoints and models that are meant for such a local folder go to its URL."""
    meant = framework_folders.as_meant(folder)
    path = Path(meant)
    for local in (path, *path.parents):
        if url := _remote_outputs.get(local):
            return os.fspath(url if local == path else url / path.relative_to(local))
    return meant


def _is_complete(folder: AnyPath) -> bool:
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
    folder = as_path(path)
    return (
        bool(_NAME.fullmatch(folder.name)) and not _is_complete(folder) and shows_our_work(folder)
    )


def has_sharded_optimizer(folder: str | os.PathLike[str]) -> bool:
    own = origin_of(folder)
    return (own / SUBFOLDER).exists() and not is_superseded(own, _OPTIMIZER)


def to_resume(wanted: Any, output_dir: str) -> Any:
    """The folder that `resume_from_checkpoint` means."""
    if folder := _complete_one(wanted, output_dir):
        has_sharded_optimizer(folder)  # if it raises, then before the weights are loaded
    return folder


def _numbered(output_dir: AnyPath) -> list[str]:
    """The names of the checkpoints in it, from the highest number down."""
    names = filter(None, (_NAME.fullmatch(each.name) for each in output_dir.iterdir()))
    return [name[0] for name in sorted(names, key=lambda match: int(match[1]), reverse=True)]


def get_last_checkpoint(folder: PathLike) -> str | None:
    """The complete checkpoint with the highest number in a Trainer's folder or URL, if any."""
    path = as_path(meant := as_meant(folder))
    names = _numbered(path) if path.exists() else []
    name = next((name for name in names if _is_complete(path / name)), None)
    return name and os.path.join(meant, name)  # noqa: PTH118


def _complete_one(wanted: Any, output_dir: str) -> Any:
    if wanted is True:
        if last := get_last_checkpoint(output_dir):
            return last
        raise ValueError(
            f"[shardine.transformers] No valid checkpoint found in {as_meant(output_dir)!r}."
        )
    if not wanted:
        return wanted
    folder = as_meant(wanted)
    if as_path(folder).is_dir() and not _is_complete(as_path(folder)):
        raise ValueError(
            f"[shardine.transformers] {folder!r} is not a complete checkpoint: its {_STATE} or "
            "its optimizer is missing or cut short, as after a killed save. Pass "
            "resume_from_checkpoint=True, which takes the newest complete one."
        )
    return folder


def _remove(path: str, **_: object) -> None:
    folder = as_path(path)
    with contextlib.suppress(OSError, RuntimeError):  # as the Trainer does
        framework_folders.remove_folder(folder, lambda: (folder / _STATE).unlink(missing_ok=True))


def _remote_by_age(output_dir: Url) -> list[str]:
    """In the spelling of `pathlib`, by which the Trainer knows its best checkpoint."""
    folders = [output_dir / name for name in reversed(_numbered(output_dir))]
    folders.sort(key=lambda each: (each / _STATE).stat().st_mtime if _is_complete(each) else 0)
    return [str(Path(each)) for each in folders]


def keep_only_best(trainer: Any) -> None:
    """What the Trainer does at its end under `save_total_limit=1`, for a URL."""
    best = trainer.state.best_model_checkpoint
    if best and trainer.args.should_save and trainer.args.save_total_limit == 1:
        output = as_path(best).parent
        for each in _remote_by_age(output) if isinstance(output, Url) else ():
            if as_path(each) != as_path(best) and has_any(as_path(each), _OWN_FILES):
                _remove(each)


@contextlib.contextmanager
def removing_atomically() -> Iterator[None]:
    """Meanwhile the Trainer removes each checkpoint at one instant, and unfinished ones first.

    It does not see a folder that has only weights, or only the user's files.
    """
    files = types.SimpleNamespace(**vars(shutil) | {"rmtree": _remove})
    by_age = trainer_utils.sort_checkpoints

    def unfinished_first(output_dir: str, *args: Any, **kwargs: Any) -> list[str]:
        try:
            if isinstance(url := as_path(output_dir), Url):
                found = _remote_by_age(url)
            else:
                found = by_age(output_dir, *args, **kwargs)
            found = [x for x in found if has_any(as_path(x), _OWN_FILES) or _is_unfinished(x)]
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
    state, run = trainer.state, as_meant(trainer._get_output_dir(trial=trial))

    def folder_of(step: int) -> str:
        return os.path.join(run, f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-{step}")  # noqa: PTH118

    folder, best = folder_of(state.global_step), state.best_model_checkpoint
    if state.best_global_step and trainer.args.save_strategy in ("steps", "epoch", "best"):
        candidate = folder_of(state.best_global_step)
        best = candidate if candidate == folder or as_path(candidate).exists() else best

    with (
        framework_folders.writing(
            folder,
            is_collective=True,
            protected=[_STATE] if _is_complete(as_path(folder)) else [],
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
