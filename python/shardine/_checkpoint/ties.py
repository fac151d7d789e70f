"""Some published weights, such as Flan-T5's, differ where the model's configuration ties them."""

import contextlib
import copy
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardine import _C
from shardine._checkpoint import hugging_face, mapped, pickled, unsharded
from shardine._checkpoint.paths import AnyPath
from shardine._compat.modules import own_parameters


def _differing(
    group: _C.Group, path: AnyPath, model: Any, rename: Callable[[str], str | None]
) -> list[str]:
    """Collective: the later names of the ties that the files hold twice, with other values."""
    if not (hugging_face.is_pretrained(model) and model.all_tied_weights_keys):
        return []
    tensors = dict(model.named_parameters(remove_duplicate=False))
    names: set[str | None] = set(tensors)
    if not pickled.find(path):
        names = set(map(rename, _C.keys_of_weights(group, os.fsencode(path))))
    ties = [
        (later, first)
        for later, first in model.all_tied_weights_keys.items()
        if {later, first} <= names and later in tensors and tensors[later] is tensors.get(first)
    ]
    if not ties:
        return []
    is_first = unsharded.is_first(group, "load_pretrained")
    differs = torch.zeros(len(ties), dtype=torch.bool, device="cpu")

    def compare(weights: list[dict[str, Tensor]], _: object) -> "_C.ModelFit":
        for index, tie in enumerate(ties if is_first else ()):
            if weights[0].keys() >= set(tie):
                differs[index] = not torch.equal(*(weights[0][n].to(tensors[n].dtype) for n in tie))
        return _C.ModelFit([], [], [], True)

    mapped.load(group, path, [path], compare, False, rename, bool)
    return [tie[0] for tie, does in zip(ties, group.broadcast(differs), strict=True) if does]


@contextlib.contextmanager
def untying(
    group: _C.Group, path: AnyPath, model: Any, rename: Callable[[str], str | None]
) -> Iterator[None]:
    """Collective: unties those weights, as `from_pretrained` does, unless the load within fails."""
    names = _differing(group, path, model, rename)
    with contextlib.ExitStack() as undo:
        for name in names:
            owner, _, key = name.rpartition(".")
            slots = own_parameters(model.get_submodule(owner))
            undo.callback(slots.update, {key: slots[key]})
            slots[key] = copy.deepcopy(slots[key])
        yield
        undo.pop_all()
    for name in names:
        first = model.all_tied_weights_keys.pop(name)
        warnings.warn(
            f"[shardine.load] {name!r} and {first!r} differ in the files, so they are no longer "
            "tied, as with from_pretrained. Create the optimizer after this load.",
            stacklevel=4,
        )
