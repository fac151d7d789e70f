"""Opens files of weights as full tensors. See Note [Load hooks] in mapped_weights.h."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from shardine import _C
from shardine._checkpoint import pickled, transfers
from shardine._checkpoint.paths import AnyPath

Rename = Callable[[str], str | None]


def _local(stack: contextlib.ExitStack, group: _C.Group, path: AnyPath) -> Path:
    if path.name.endswith(".json"):  # an index, whose files are beside it
        return stack.enter_context(transfers.downloaded(group, path.parent)) / path.name
    return stack.enter_context(transfers.downloaded(group, path))


def load(
    group: _C.Group,
    path: AnyPath,
    files: Sequence[AnyPath],
    fill: Callable[[list[dict[str, Tensor]], "_C.LoadTransaction"], "_C.ModelFit"],
    strict: bool,
    rename: Rename,
    may_lack: Callable[[str], bool],
) -> None:
    """Collective: calls `fill` with the tensors of each of `files`. It downloads a URL."""
    with contextlib.ExitStack() as stack:
        local = [_local(stack, group, each) for each in files]
        pickles = [pickled.find(each) for each in local]

        def fill_all(
            mapped: list[dict[str, Tensor]], transaction: "_C.LoadTransaction"
        ) -> "_C.ModelFit":
            rest = iter(mapped)
            states = [pickled.read(Path(each), rename) if each else next(rest) for each in pickles]
            return fill(states, transaction)

        names = [os.fsencode(x) for x, pickle in zip(local, pickles, strict=True) if not pickle]
        _C.load_mapped(group, os.fsencode(path), names, fill_all, strict, rename, may_lack)
