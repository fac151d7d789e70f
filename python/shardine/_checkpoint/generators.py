"""Random generators in a checkpoint: those that the state names, and Python's and NumPy's own."""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from shardine._checkpoint.entries import Entry, ObjectEntry


def is_generator(thing: object) -> bool:
    if isinstance(thing, torch.Generator | random.Random):
        return not isinstance(thing, random.SystemRandom)  # which has no state
    numpys = sys.modules.get("numpy.random")
    return numpys is not None and isinstance(thing, numpys.Generator | numpys.RandomState)


def generator_entry(name: str, generator: Any) -> Entry:
    get: Callable[[], Any]
    put: Callable[[Any], object]
    if isinstance(generator, torch.Generator):
        get, put = generator.get_state, generator.set_state
    elif isinstance(generator, random.Random):
        get, put = generator.getstate, generator.setstate
    elif hasattr(generator, "bit_generator"):
        state = generator.bit_generator, "state"
        get, put = functools.partial(getattr, *state), functools.partial(setattr, *state)
    else:
        get, put = functools.partial(generator.get_state, legacy=False), generator.set_state
    entry = ObjectEntry(name, "object", get, put)
    entry.type = "Generator"
    return entry


def _python_random_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state: dict[str, Any] = {"random": (version, torch.tensor(words, device="cpu"), gauss)}
    if "numpy" in sys.modules:
        state["numpy"] = sys.modules["numpy"].random.get_state(legacy=False)
    return state


def _set_python_random_state(state: dict[str, Any]) -> None:
    version, words, gauss = state["random"]
    random.setstate((version, tuple(words.tolist()), gauss))
    if "numpy" in state and "numpy" in sys.modules:
        sys.modules["numpy"].random.set_state(state["numpy"])


def python_random_entry() -> Entry:
    return ObjectEntry("$python_random", "random", _python_random_state, _set_python_random_state)
