"""Lets a framework's own code write a folder whose files appear, and go, all at one instant."""

import contextlib
import glob
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from shardine import _C, _groups
from shardine._checkpoint.ranks import local_path
from shardine._checkpoint.staging import replacing

_Path = str | os.PathLike[str]

#: In a folder of `save_state` or of the Trainer, the checkpoint of what is sharded.
SUBFOLDER = "shardine"

_STEMS = ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model")
_PARTS = "-" + "[0-9]" * 5 + "-of-" + "[0-9]" * 5
_WEIGHTS_FILE = re.compile(
    rf"({'|'.join(_STEMS)})(\.[^.]+?)?(?:-\d{{5}}-of-\d{{5}})?\.(safetensors|bin)"
)
#: Patterns for the weights files of Hugging Face's libraries.
WEIGHTS = tuple(
    f"{stem}{middle}.{extension}"
    for stem in _STEMS
    for middle in ("", _PARTS, ".*")
    for extension in ("safetensors", "bin")
)

#: Starts the name of a folder while it is being removed.
_REMOVED = ".shardine-removed-"

#: What each `writing` that is under way has yielded.
_open: list[Path] = []


def as_meant(path: _Path) -> str:
    """`~` and file:// are expanded and any other URL is refused. A plain path keeps its text."""
    local = local_path(path)
    return os.fspath(path if os.path.realpath(path) == os.path.realpath(local) else local)


def _first_failure(own: str) -> str:
    # This comes first, since it raises if a rank is in another call, where torch's would wait.
    _groups.world().broadcast(torch.zeros(3, dtype=torch.bool, device="cpu"))
    failures = [own] * dist.get_world_size()
    dist.all_gather_object(failures, own)
    return next((f"rank {rank} failed: {text}" for rank, text in enumerate(failures) if text), "")


@contextlib.contextmanager
def together(is_collective: bool = True) -> Iterator[None]:
    """Collective over the job: waits for all ranks, and an exception on one raises on all."""
    if not (is_collective and dist.is_initialized()):
        yield
        return
    try:
        yield
    except Exception as error:
        with contextlib.suppress(RuntimeError):  # the others may be gone, or in another call
            _first_failure(f"{type(error).__name__}: {error}")
        raise
    if failure := _first_failure(""):
        raise RuntimeError(f"[shardine.save] {failure}")


def _other_splits(written: Path) -> Iterator[str]:
    """Patterns for the weights in that folder, in any number of files.

    `from_pretrained` would prefer an earlier single file to the new parts. Weights of another
    name, variant or format are not superseded.
    """
    for file in written.iterdir():
        if match := _WEIGHTS_FILE.fullmatch(file.name):
            stem, variant, extension = map(glob.escape, match.groups(""))
            yield f"{stem}{variant}.{extension}"
            yield f"{stem}{variant}{_PARTS}.{extension}"
            yield f"{stem}.{extension}.index{variant}.json"


def _move_entries(source: Path, target: Path) -> None:
    for entry in list(source.iterdir()):
        moved = target / entry.name
        if entry.is_dir() and not entry.is_symlink() and moved.is_dir():
            _move_entries(entry, moved)
            continue
        if moved.is_symlink():  # or `move` would go through it
            moved.unlink()
        shutil.move(entry, moved)
    source.rmdir()


@contextlib.contextmanager
def _with_model_card(folder: Path, written: Path) -> Iterator[None]:
    """peft and huggingface_hub keep the text of a README.md that they find, or write their own."""
    card, copy = folder / "README.md", written / "README.md"
    if not card.is_file():
        yield
        return
    copy.write_bytes(text := card.read_bytes())
    yield
    if copy.is_file() and copy.read_bytes() == text:
        copy.unlink()


@contextlib.contextmanager
def writing(
    path: _Path,
    *,
    is_collective: bool,
    protected: Iterable[str],
    superseded: Iterable[str] = (),
    operation: str = "save",
    beside: Path | None = None,
) -> Iterator[Path]:
    """`replacing`, for code that we did not write: on all the job's ranks, or on this one alone.

    The folder that it yields has the name of the real one, since hooks parse it, and what they put
    next to it ends up next to the real one. Inside another `writing` it adds nothing.

    Files that match `superseded` go unless they are written again, as do other splits of the new
    weights. With no rename, a folder that has a file which matches `protected` is refused.
    """
    folder = local_path(path, operation)
    if any(map(folder.is_relative_to, _open)):
        yield folder
        return

    group = _groups.world() if is_collective else _C.Group()
    is_first = not (is_collective and dist.is_initialized() and dist.get_rank())
    for place in (folder, beside or folder.parent) if is_first else ():
        for left in place.glob(f"{_REMOVED}*"):
            shutil.rmtree(left, ignore_errors=True)
    patterns = list(protected)
    with replacing(group, folder, patterns, operation, beside) as hidden:
        is_hidden = hidden.resolve() != folder.resolve()
        name = Path(os.path.normpath(folder)).name or "root"
        written = hidden / ".parent" / name if is_hidden else folder
        with contextlib.ExitStack() as stack:
            with together(is_collective):
                written.mkdir(parents=True, exist_ok=True)
                if is_first and is_hidden:
                    stack.enter_context(_with_model_card(folder, written))
            _open.append(written)
            stack.callback(_open.remove, written)
            with together(is_collective):
                yield written
        if not is_hidden:
            patterns += [*WEIGHTS, *superseded]  # there they are what gets synced
        elif is_first:
            patterns[:] = [*superseded, *_other_splits(written)]
            _move_entries(written, hidden)
            _move_entries(written.parent, folder.parent)


def remove_folder(folder: Path, unmark: Callable[[], object], beside: Path | None = None) -> None:
    """Removes a framework's old checkpoint, so that a kill leaves it whole or out of sight.

    `beside` is where it is hidden meanwhile, if not in its parent. Where it cannot be renamed,
    `unmark` first removes the file that marks it as whole.
    """
    if folder.is_symlink():
        return
    try:
        folder = folder.rename((beside or folder.parent) / f"{_REMOVED}{secrets.token_hex(8)}")
    except OSError:
        unmark()
    shutil.rmtree(folder, ignore_errors=True)
