"""The places in which modules keep their tensors."""

from typing import NamedTuple

from torch import Tensor, nn

#: The attribute of a module that has the keys of its ignored parameters.
IGNORED = "_shardine_ignored"


class Slot(NamedTuple):
    """Where a module keeps a parameter or a buffer."""

    name: str
    module: nn.Module
    key: str
    tensor: Tensor


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
