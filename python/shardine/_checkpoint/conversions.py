"""Published weights have other names and layouts than the models of transformers have in memory.

transformers keeps the rules for both directions. This module only decides when each one runs, so
that no more than one converted weight is unsharded at a time.
"""

import contextlib
import copy
import re
from collections.abc import Callable, Container, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from shardine._checkpoint.hugging_face import require_recent

#: Ends the name of a file's tensor from which one of the model's is yet to be made.
_RAW = " (not converted)"


def _library() -> Any:
    require_recent("transformers")
    from transformers import core_model_loading

    return core_model_loading


def _default_rules(model: Any, **options: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return list(get_model_conversion_mapping(model, **options))


def _results(converter: Any, name: str, model: Any) -> dict[str, Tensor]:
    made = converter.convert(name, model=model, config=model.config)
    return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}


class Importer:
    """From the keys of published weights to a model with these names."""

    def __init__(self, model: Any, names: Container[str]) -> None:
        loading = _library()
        self._model, self._names, self._rules = model, names, _default_rules(model)
        self._renamings = [x for x in self._rules if isinstance(x, loading.WeightRenaming)]
        self._converters = [x for x in self._rules if isinstance(x, loading.WeightConverter)]
        self._modules = {path for path, _ in model.named_modules(remove_duplicate=False) if path}
        #: By the key of each tensor that needs a converter: the first name it makes, its pattern.
        self._planned: dict[str, tuple[str, str]] = {}

    @property
    def may_convert(self) -> bool:
        return bool(self._converters)

    @property
    def converts(self) -> bool:
        """Whether `rename` has met a key that needs a converter."""
        return bool(self._planned)

    def _spellings(self, key: str) -> list[str]:
        prefix = f"{self._model.base_model_prefix}."
        return [key, prefix + key, key.removeprefix(prefix)]

    def rename(self, key: str) -> str | None:
        """The model's name for a key, or None for one that it ignores."""
        renamed, pattern = _library().rename_source_key(key, self._renamings, self._converters)
        name = next((each for each in self._spellings(renamed) if each in self._names), None)
        if name and pattern:
            self._planned[key] = name, pattern
            return key + _RAW
        candidates = [*self._spellings(renamed), *self._spellings(key)]
        name = next((each for each in candidates if each in self._names), None)
        ignored = [
            *(self._model._keys_to_ignore_on_load_unexpected or ()),
            r"rotary_emb\.inv_freq$",  # buffers that were once saved, and are now computed
            r"(^|\.)position_ids$",
        ]
        if name or any(re.search(each, text) for each in ignored for text in (key, renamed)):
            return name
        # A load hook of the module that it names may know it.
        return next((x for x in candidates if x.rpartition(".")[0] in self._modules), key)

    def converted(self, weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Takes the tensors that need a converter out of `weights`, and yields what they make."""
        by_pattern = {key: rule for rule in self._converters for key in rule.source_patterns}
        groups: dict[str, Any] = {}
        for key in sorted(self._planned, key=_library().dot_natural_key):
            name, pattern = self._planned[key]
            if name not in groups:
                groups[name] = copy.deepcopy(by_pattern[pattern])
            groups[name].add_tensor(name, key, pattern, weights.pop(key + _RAW))
        for name, converter in groups.items():
            try:
                made = _results(converter, name, self._model)
            except (IndexError, RuntimeError, ValueError) as error:
                raise RuntimeError(
                    f"[shardine.load] the files' tensors for {name!r} do not fit together: "
                    f"{error}. Nothing was loaded."
                ) from error
            yield from made.items()

    def remember(self) -> None:
        """As `from_pretrained` does, so that a save gives back the names of these files."""
        self._model._weight_conversions = [rule for rule in self._rules if rule.was_used()]


class Exporter:
    """From a model's state dict to the published names and layouts."""

    def __init__(self, model: Any, state: dict[str, Any]) -> None:
        self._model, self._state = model, state
        #: By the id of each placeholder: its published name, and the names that it is made from.
        self._sources: dict[int, tuple[str, tuple[str, ...]]] = {}
        self._last: tuple[tuple[str, ...], dict[str, Tensor]] = (), {}

    def _reverted(self, state: dict[str, Any]) -> dict[str, Any]:
        return dict(_library().revert_weight_conversion(self._model, state))

    def published_state(self) -> dict[str, Any]:
        """A tensor that is only renamed stays itself. A converted one is a placeholder."""
        loading = _library()
        rules = getattr(self._model, "_weight_conversions", None)
        rules = _default_rules(self._model, add_legacy=False) if rules is None else rules
        converters = [
            rule.reverse_transform()
            for rule in reversed(rules)
            if isinstance(rule, loading.WeightConverter)
        ]
        groups: dict[str, list[str]] = {}
        renamed = {}
        for name, each in self._state.items():
            first, pattern = loading.rename_source_key(name, [], converters)
            if pattern is None:
                renamed[name] = each
            else:
                groups.setdefault(first, []).append(name)
        # transformers sorts them, and of two tied names the model's first must stay the first.
        marks = {name: torch.empty(0) for name in renamed}
        new_names = {id(mark): name for name, mark in self._reverted(marks).items()}
        published = {new_names[id(marks[name])]: each for name, each in renamed.items()}
        for names in groups.values():
            shapes = {
                name: torch.empty(
                    self._state[name].shape, dtype=self._state[name].dtype, device="meta"
                )
                for name in names
            }
            for name, like in self._reverted(shapes).items():
                blank = torch.empty((), dtype=like.dtype, device="cpu").expand(like.shape)
                published[name], self._sources[id(blank)] = blank, (name, tuple(names))
        return published

    def value_of(self, placeholder: Tensor, gather: Callable[[Any], Tensor]) -> Tensor | None:
        """Collective. None for any other tensor."""
        if id(placeholder) not in self._sources:
            return None
        name, sources = self._sources[id(placeholder)]
        if self._last[0] != sources:
            self._last = (), {}
            self._last = sources, self._reverted({x: gather(self._state[x]) for x in sources})
        return self._last[1][name]


@contextlib.contextmanager
def storing(store: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Meanwhile `store` replaces each tensor that a converter of transformers makes."""
    cls = _library().WeightConverter
    convert = cls.convert

    def stored(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
        made = convert(*args, **kwargs).items()
        return {key: store(each[0] if isinstance(each, list) else each) for key, each in made}

    with patch.object(cls, "convert", stored):
        yield
