"""Checks that includes point one way, and that only src/compat uses torch's private interfaces.

usage: check_includes.py [ROOT]
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

#: The folders of src/. Each may include itself and those of the rows before its own.
ROWS = [
    {"base"},
    {"compat"},
    {"device"},
    {"comm"},
    {"sharding"},
    {"checkpoint", "engine", "optim"},
    {"frontend"},
    {"train"},
]
#: The layer that implements each header, or folder of headers, of include/shardine/.
PUBLIC = {
    "base": ["error.h"],
    "comm": ["group.h"],
    "sharding": ["shard.h"],
    "engine": ["policies.h"],
    "optim": ["detail/options.h", "optim"],
    "frontend": [
        "autocast.h",
        "checkpoint.h",
        "detail/call.h",
        "detail/cast_arguments.h",
        "detail/find_tensors.h",
        "detail/recomputation.h",
        "detail/unit_module.h",
        "detail/variable.h",
        "exported.h",
        "launch.h",
        "sharded.h",
        "summary.h",
        "unit.h",
    ],
    "train": ["detail/task.h", "shardine.h", "train"],
}
CUDA_FOLDERS = ["src/comm/nccl", "src/optim/cuda"]

LIBRARY = ["include", "src"]
CLIENTS = ["benchmarks", "examples", "python/bindings", "tests"]
INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')
CUDA_HEADER = re.compile(r"cuda|cublas|cudnn|nccl|^cub/|^thrust/", re.IGNORECASE)
PYTHON_HEADER = re.compile(r"pybind|python", re.IGNORECASE)
#: Comparing the pointer of `unsafeGetTensorImpl()` is fine anywhere. Calling through it is not.
PRIVATE = re.compile(
    r"""\b(at|c10|torch)::(\w+::)*(impl|detail)\b
    | (\.|->|\bat::)_[a-z]\w*(?=\()
    | unsafeGet\w+Impl\(\)->
    | \bDispatchKey | \bkey_set\b | TORCH_VERSION_\w+
    | (attr|interned)\("_[a-z]\w*"\)""",
    re.VERBOSE,
)
ROW_OF = {layer: index for index, row in enumerate(ROWS) for layer in row}


def is_in(path: Path, folders: list[str]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def layer_of(path: Path) -> str | None:
    for layer in ROW_OF:
        headers = [f"include/shardine/{name}" for name in PUBLIC.get(layer, [])]
        if is_in(path, [f"src/{layer}", *headers]):
            return layer
    return None


def find_header(root: Path, source: Path, name: str) -> Path | None:
    """The file of this tree that the compiler would take, if any."""
    for folder in (source.parent, *LIBRARY):
        path = (root / folder / name).resolve()
        if path.is_file() and path.is_relative_to(root):
            return path.relative_to(root)
    return None


def fault_of(source: Path, name: str, header: Path | None) -> str | None:
    is_cuda = is_in(header, CUDA_FOLDERS) if header else CUDA_HEADER.search(name)
    if is_cuda and not is_in(source, CUDA_FOLDERS):
        return f"only {' and '.join(CUDA_FOLDERS)} may name CUDA's headers"
    if not is_in(source, LIBRARY):
        return None
    if header is None:
        return "the library must build without Python" if PYTHON_HEADER.search(name) else None
    if is_in(source, ["include"]) and not is_in(header, ["include"]):
        return "a public header may include no private one"
    if not is_in(header, LIBRARY):
        return "the library may include none of its clients"
    own, other = layer_of(source), layer_of(header)
    if own and other and own != other and ROW_OF[other] >= ROW_OF[own]:
        return f"{own} may not depend on {other}"
    return None


def faults_in(root: Path, source: Path) -> Iterator[str]:
    if is_in(source, LIBRARY) and layer_of(source) is None:
        yield f"{source}: it is in no layer. Give it one in scripts/check_includes.py."
    may_use_private = is_in(source, ["src/compat"]) or not is_in(
        source, [*LIBRARY, "python/bindings"]
    )
    for number, line in enumerate((root / source).read_text("utf-8").splitlines(), 1):
        if match := INCLUDE.match(line):
            name = match[1]
            if fault := fault_of(source, name, find_header(root, source, name)):
                yield f"{source}:{number}: includes {name}, but {fault}."
        elif not may_use_private and (match := PRIVATE.search(line.partition("//")[0])):
            yield f"{source}:{number}: {match[0]} is private to torch. Use it through src/compat."


def main() -> int:
    root = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent.parent).resolve()
    sources = sorted(
        path.relative_to(root)
        for folder in LIBRARY + CLIENTS
        for path in (root / folder).rglob("*")
        if path.suffix in {".cpp", ".cu", ".h"}
    )
    faults = [fault for source in sources for fault in faults_in(root, source)]
    print(*faults, f"includes: {len(faults)} findings in {len(sources)} files", sep="\n")
    return 1 if faults or not sources else 0


if __name__ == "__main__":
    sys.exit(main())
