"""What transformers needs to open a model by a name that may be a URL: a local folder."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardine import _C
from shardine._checkpoint import transfers
from shardine._checkpoint.paths import PathLike, Url, as_path, path_of

_ADAPTER, _BASE = "adapter_config.json", "base_model_name_or_path"


def url_in(name: object) -> Url | None:
    path = as_path(name) if isinstance(name, str | Path | Url) and str(name) else None
    return path if isinstance(path, Url) else None


@contextlib.contextmanager
def _with_local_base(group: _C.Group, folder: Any, names: dict[str, str]) -> Iterator[Any]:
    """An adapter's folder says where its base model is."""
    config = {}
    with contextlib.suppress(OSError, RecursionError, ValueError):  # transformers reports those
        config = json.loads(Path(folder, _ADAPTER).read_bytes())
    if not isinstance(config, dict) or (url := url_in(config.get(_BASE))) is None:
        yield folder
        return
    with transfers.downloaded(group, url) as base, tempfile.TemporaryDirectory() as copy:
        for each in Path(folder).iterdir():
            if each.name != _ADAPTER:
                Path(copy, each.name).symlink_to(each.absolute())
        Path(copy, _ADAPTER).write_text(json.dumps(config | {_BASE: str(base)}))
        names |= {str(base): str(url), copy: names.get(str(folder), str(folder))}
        yield copy


def _rename(model: Any, names: dict[str, str]) -> None:
    """Adapters record these, and a temporary folder is gone by then."""
    for module in model.modules():
        config, adapters = vars(module).get("config"), vars(module).get("peft_config", {})
        holders = [(module, "name_or_path"), (config, "_name_or_path")]
        for holder, key in [*holders, *((each, _BASE) for each in adapters.values())]:
            if (name := names.get(str(getattr(holder, key, None)))) is not None:
                setattr(holder, key, name)


@contextlib.contextmanager
def local_model(
    group: _C.Group, name: PathLike, options: dict[str, Any]
) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """Collective: what to give `from_pretrained`, and a function that gives the loaded model its
    true name. For a URL, it takes `subfolder` out of the options."""
    names: dict[str, str] = {}
    with contextlib.ExitStack() as stack:
        source: Any = name
        if url := url_in(name):
            url = url / inner if (inner := options.pop("subfolder", "")) else url
            source = stack.enter_context(transfers.downloaded(group, url))
            names[str(source)] = str(url)
        elif str(name).startswith(("~", "file:")):
            source = path_of(name, "load")
        source = stack.enter_context(_with_local_base(group, source, names))
        try:
            yield source, lambda model: _rename(model, names)
        except (OSError, ValueError) as error:
            for local, true in names.items():
                error.args = tuple(
                    each.replace(local, true) if isinstance(each, str) else each
                    for each in error.args
                )
            raise
