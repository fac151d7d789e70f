"""Lets a framework's own code write a folder whose files appear, and go, all at one instant."""

import contextlib
import fnmatch
import glob
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch.distributed as dist

from shardine import _C, _groups
from shardine._checkpoint import remote, transfers
from shardine._checkpoint.paths import AnyPath, Url, path_of
from shardine._checkpoint.ranks import failing_together
from shardine._checkpoint.staging import replacing
from shardine._checkpoint.subfolder import SUBFOLDER, SUBFOLDER_FILES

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
    """`~` and file:// are expanded. A plain path keeps its text."""
    if isinstance(local := path_of(path), Url):
        return local.text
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


def _remove_files(folder: AnyPath, patterns: Iterable[str]) -> None:
    for file in [each for pattern in patterns for each in folder.glob(pattern) if each.is_file()]:
        file.unlink()
        if isinstance(file, Path):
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
def _with_model_card(folder: AnyPath, written: Path) -> Iterator[None]:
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
def _handed_over(
    folder: AnyPath, written: Path, removed: Iterable[str], is_first: bool, is_collective: bool
) -> Iterator[None]:
    """Around the code that writes."""
    with contextlib.ExitStack() as stack:
        with together(is_collective):
            written.mkdir(parents=True, exist_ok=True)
            if is_first:
                _remove_files(folder, removed)
            if is_first and written != folder:
                stack.enter_context(_with_model_card(folder, written))
        _open.append(written)
        stack.callback(_open.remove, written)
        with together(is_collective):
            yield


def upload_written(written: Path, is_collective: bool = True) -> None:
    """If `writing` has yielded it for a URL, moves there what each rank has written so far.

    The files by which readers take a folder for complete go last, after those of all ranks.
    """
    if not isinstance(url := transfers.origin_of(written), Url):
        return
    files = sorted(each for each in written.parent.rglob("*") if each.is_file())
    is_first = not (dist.is_initialized() and dist.get_rank())

    def turn_of(file: Path) -> int:
        is_weights = bool(_WEIGHTS_FILE.fullmatch(file.name))
        return 3 if file.name == "trainer_state.json" else 2 * (".index." in file.name) + is_weights

    for turn in range(4):
        with together(is_collective):
            for file in (each for each in files if turn_of(each) == turn):
                above = written if file.is_relative_to(written) else written.parent
                target = url if above == written else url.parent
                transfers.upload(file, target / file.relative_to(above), is_first)


@contextlib.contextmanager
def reading(path: _Path, left_out: Iterable[str] = ()) -> Iterator[str]:
    """Collective: the folder itself, or for a URL a local copy, without our own checkpoint in it
    and without the files that match `left_out`."""
    if not isinstance(url := path_of(path, "load"), Url):
        yield os.fspath(path)
        return
    patterns = [SUBFOLDER, _PARTIAL, *left_out]

    def is_wanted(each: Url) -> bool:
        return not any(fnmatch.fnmatchcase(each.name, pattern) for pattern in patterns)

    with transfers.downloaded(_groups.world(), url, is_wanted) as local:
        yield os.fspath(local)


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
    So it is for a URL, where each rank gets a temporary folder whose files are then uploaded.
    """
    folder = path_of(path, operation)
    if isinstance(folder, Path) and any(map(folder.is_relative_to, _open)):
        yield folder
        return

    group = _groups.world() if is_collective else _C.Group()
    is_first = not (is_collective and dist.is_initialized() and dist.get_rank())
    patterns = list(protected)
    if isinstance(folder, Url):
        with (
            replacing(group, folder, patterns, operation),
            transfers.standing_in(folder) as written,
        ):
            with _handed_over(folder, written, superseded, is_first, is_collective):
                yield written
            upload_written(written, is_collective)
        return
    for parent in (folder, beside or folder.parent) if is_first else ():
        for left in parent.glob(f"{_REMOVED}*"):
            shutil.rmtree(left, ignore_errors=True)
    with replacing(group, folder, patterns, operation, beside) as hidden:
        is_hidden = hidden.resolve() != folder.resolve()
        name = Path(os.path.normpath(folder)).name or "root"
        written = hidden / ".parent" / name if is_hidden else folder
        with _handed_over(
            folder, written, () if is_hidden else superseded, is_first, is_collective
        ):
            yield written
        if not is_hidden:
            patterns += [*WEIGHTS, *superseded]  # there they are what gets synced
        elif is_first:
            patterns[:] = [*superseded, *_other_splits(written)]
            _move_entries(written, hidden)
            _move_entries(written.parent, folder.parent)


def has_any(folder: AnyPath, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def shows_our_work(folder: AnyPath) -> bool:
    """Whether a save of ours, or a removal, has begun there."""
    return has_any(folder, (*SUBFOLDER_FILES, f"{_PARTIAL}/in-place", f"{_REMOVED}*"))


def _is_in_use(folder: AnyPath) -> bool:
    """A write of nothing clears up after the writes that have ended, and only after those."""
    if has_any(folder, [_PARTIAL]):
        with contextlib.suppress(RuntimeError), replacing(_C.Group(), folder, [_REMOVED]):
            pass
    return has_any(folder, [_PARTIAL])


def remove_folder(
    folder: AnyPath, unmark: Callable[[], object], beside: Path | None = None
) -> None:
    """Removes a framework's old checkpoint, so that a kill leaves it intact or out of sight.

    `beside` is where it is hidden meanwhile, if not in its parent. Where it cannot be renamed,
    `unmark` first removes the file that marks it as complete. One that a job writes to stays.
    """
    if folder.is_symlink() or _is_in_use(folder):
        return
    name = f"{_REMOVED}{secrets.token_hex(8)}"
    if isinstance(folder, Url):
        entries = list(folder.iterdir())
        with folder.requesting("remove"):
            remote.Upload((folder / name).text).finish()  # as the folder below does
        unmark()
        for each in (*entries, folder / name, folder):
            transfers.remove_all(each)
        return
    try:
        folder = folder.rename((beside or folder.parent) / name)
    except FileNotFoundError:
        return
    except OSError:
        members = list(folder.iterdir())
        (folder / name).mkdir()  # it goes last, so that what a kill leaves is known for ours
        unmark()
        for member in members:
            shutil.rmtree(member, ignore_errors=True)
            with contextlib.suppress(OSError):
                member.unlink()
    shutil.rmtree(folder, ignore_errors=True)
