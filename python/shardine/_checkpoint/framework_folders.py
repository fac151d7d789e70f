"""Lets a framework's own code write a folder whose files appear, and go, all at one instant."""

import contextlib
import glob
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch.distributed as dist

from shardine import _C, _groups
from shardine._checkpoint.ranks import failing_together, local_path
from shardine._checkpoint.staging import replacing
from shardine._checkpoint.subfolder import SUBFOLDER_FILES

_Path = str | os.PathLike[str]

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
#: The hidden folders of writes.
_PARTIAL = ".shardine-partial-*"

#: What each `writing` that is under way has yielded.
_open: list[Path] = []


def as_meant(path: _Path) -> str:
    """`~` and file:// are expanded and any other URL is refused. A plain path keeps its text."""
    local = local_path(path)
    return os.fspath(path if os.path.realpath(path) == os.path.realpath(local) else local)


@contextlib.contextmanager
def together(is_collective: bool = True) -> Iterator[None]:
    """Collective over the job: waits for all ranks, and an exception on one raises on all."""
    if not (is_collective and dist.is_initialized()):
        yield
        return
    with failing_together(_groups.world(), "failed"):
        yield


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


def _remove_files(folder: Path, patterns: Iterable[str]) -> None:
    for file in [each for pattern in patterns for each in folder.glob(pattern) if each.is_file()]:
        file.unlink()
        with contextlib.suppress(OSError):
            os.removedirs(file.parent)  # the write's hidden folder stops it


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
    for parent in (folder, beside or folder.parent) if is_first else ():
        for left in parent.glob(f"{_REMOVED}*"):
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
                elif is_first:
                    _remove_files(folder, superseded)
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


def has_any(folder: Path, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def shows_our_work(folder: Path) -> bool:
    """Whether a save of ours, or a removal, has begun there."""
    return has_any(folder, (*SUBFOLDER_FILES, f"{_PARTIAL}/in-place", f"{_REMOVED}*"))


def _is_in_use(folder: Path) -> bool:
    """A write of nothing clears up after the writes that have ended, and only after those."""
    if has_any(folder, [_PARTIAL]):
        with contextlib.suppress(RuntimeError), replacing(_C.Group(), folder, [_REMOVED]):
            pass
    return has_any(folder, [_PARTIAL])


def remove_folder(folder: Path, unmark: Callable[[], object], beside: Path | None = None) -> None:
    """Removes a framework's old checkpoint, so that a kill leaves it intact or out of sight.

    `beside` is where it is hidden meanwhile, if not in its parent. Where it cannot be renamed,
    `unmark` first removes the file that marks it as complete. One that a job writes to stays.
    """
    if folder.is_symlink() or _is_in_use(folder):
        return
    name = f"{_REMOVED}{secrets.token_hex(8)}"
    try:
        folder = folder.rename((beside or folder.parent) / name)
    except FileNotFoundError:
        return
    except OSError:
        entries = list(folder.iterdir())
        (folder / name).mkdir()  # it goes last, so that what a kill leaves is known for ours
        unmark()
        for each in entries:
            shutil.rmtree(each, ignore_errors=True)
            with contextlib.suppress(OSError):
                each.unlink()
    shutil.rmtree(folder, ignore_errors=True)
