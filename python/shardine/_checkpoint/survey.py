"""A quick look through nested values, before anything is built from them."""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

MOST_NESTING = 64
MOST_VALUES = 50_000_000

_LEAVES = frozenset({type(None), bool, int, float, complex, str, bytes, Tensor})
#: A smaller container is quicker to look through again than to remember.
_WORTH_REMEMBERING = 64


class Size(NamedTuple):
    #: A container counts as often as it occurs. Counting ends once it is past the limit.
    values: int
    has_found: bool


class Survey:
    """Counts values, and finds the things that `is_wanted` picks. It does not look into those."""

    def __init__(self, is_wanted: Callable[[Any], bool] = lambda _: False) -> None:
        self.found: list[Any] = []
        self._is_wanted = is_wanted
        self._above: set[int] = set()
        self._known: dict[int, tuple[Size, Any]] = {}

    def size_of(self, thing: Any) -> Size:
        if self._is_wanted(thing):
            self.found.append(thing)
            return Size(1, True)
        if id(thing) in self._known:
            return self._known[id(thing)][0]
        is_container = isinstance(thing, list | tuple | set | frozenset | Mapping)
        if not is_container or id(thing) in self._above or len(self._above) > MOST_NESTING:
            return Size(1, False)
        self._above.add(id(thing))
        size = self._size_of_members(thing.values() if isinstance(thing, Mapping) else thing)
        self._above.remove(id(thing))
        if size.values > _WORTH_REMEMBERING:
            self._known[id(thing)] = size, thing  # which keeps its id from being used again
        return size

    def _size_of_members(self, members: Collection[Any]) -> Size:
        values, has_found = 1 + len(members), False
        if values <= MOST_VALUES and (others := set(map(type, members)) - _LEAVES):
            for member in itertools.compress(members, map(others.__contains__, map(type, members))):
                size = self.size_of(member)
                values, has_found = values + size.values - 1, has_found or size.has_found
                if values > MOST_VALUES:
                    break
        return Size(values, has_found)


def check_count(values: int, name: str) -> None:
    if values > MOST_VALUES:
        raise ValueError(
            f"[shardine.checkpoint] with {name!r:.200}, the state has more values than the limit "
            f"of {MOST_VALUES}. Pass long lists of numbers as tensors or arrays."
        )
