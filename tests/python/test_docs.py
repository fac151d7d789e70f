"""The manual: its code runs, its links lead somewhere, and its lists are complete.

A Python block runs on 2 ranks, with the names of `manual_names.py`. A comment right above it may
ask for something else:

    <!-- test: alone -->       one process with no process group
    <!-- test: program -->     a complete program, whose printed loss must fall
    <!-- test: torchrun -->    the same under torchrun itself, which takes much longer

A C++ block is compiled, as a function's body with the names of `manual_names.h`, or as it stands
if it has a `main`. The one that is marked as a program is also run.
"""

import ast
import contextlib
import fnmatch
import functools
import importlib
import inspect
import io
import json
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardine
from manual import PAGES, blocks_in, blocks_of, prose_of, rows_of
from programs import BUILD, ROOT, TORCHRUN, run
from ranks import run_alone, run_ranks

HEADERS = ROOT / "include/shardine"
JOB_PAGES = ["migrating.md", "larger-models.md", "fine-tuning.md", "gpus-and-hosts.md", "cpp.md"]


def compiled(block):
    # The blank lines make a traceback show the page's own.
    return compile("\n" * (block.line - 1) + block.code, block.page, "exec")


def check_that_the_loss_falls(output):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < 0.95 * losses[0], output


def execute(block):
    from manual_names import names_for

    exec(compiled(block), names_for(block.code))


def execute_program(block):
    from manual_names import snapshot_download

    is_rank_0 = torch.distributed.get_rank() == 0
    with (
        mock.patch("huggingface_hub.snapshot_download", snapshot_download),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        exec(compiled(block), {})
    if is_rank_0:
        check_that_the_loss_falls(output.getvalue())


@pytest.mark.parametrize("block", blocks_in("python"), ids=str)
def test_a_python_block_runs(block, tmp_path):
    if block.how == "torchrun":
        (tmp_path / "train.py").write_text(block.code)
        command = [*TORCHRUN, "--nproc-per-node=2", "train.py"]
        status, out, err = run(*command, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
        assert status == 0, out + err
        check_that_the_loss_falls(out)
    elif block.how == "alone":
        run_alone(execute, {"block": block})
    else:
        run_ranks({None: execute, "program": execute_program}[block.how], {"block": block}, 2)


def source_of_the_cpp_blocks():
    """All in one file, since torch's headers take most of the time."""
    includes, bodies = [f'#include "{ROOT}/tests/support/manual_names.h"'], []
    for index, block in enumerate(blocks_in("cpp")):
        includes += re.findall(r"(?m)^#include .*", block.code)
        code = re.sub(r"(?m)^#include .*", "", block.code)
        # Nothing calls an inline function here, so the names that it uses need no definition.
        is_complete = "int main(" in code
        scope = f"namespace block{index}" if is_complete else f"inline void block{index}()"
        bodies.append(f'{scope} {{\n#line {block.line} "{block.page}"\n{code}}}')
        if block.how == "program":
            bodies.append(f"int main() {{ return block{index}::main(); }}")
    return "\n".join([*includes, *bodies, ""])


def test_the_cpp_blocks_compile_and_the_program_trains(tmp_path):
    source, program = tmp_path / "blocks.cpp", tmp_path / "train"
    source.write_text(source_of_the_cpp_blocks())

    commands = json.loads((BUILD / "compile_commands.json").read_text())
    (example,) = (each for each in commands if each["file"].endswith("examples/minimal/main.cpp"))
    words = shlex.split(example["command"])
    flags = ["-O0", "-Werror", "-Wno-unused", "-lshardine", "-ltorch_cpu", "-lc10"]
    for folder in (BUILD / "src", Path(torch.__file__).parent / "lib"):
        flags += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    status, _, err = run(*words[: words.index("-o")], source, *flags, "-o", program)
    assert status == 0, err

    status, out, err = run(program, cwd=tmp_path)
    assert status == 0, err
    check_that_the_loss_falls(out)


@pytest.mark.parametrize("name", JOB_PAGES)
def test_a_job_page_opens_with_a_program(name):
    assert blocks_of(ROOT / "docs" / name)[0].how in {"program", "torchrun"}


def test_no_block_escapes_under_another_name():
    known = {"python", "cpp", "sh", "cmake", "text", ""}
    blocks = [block for page in PAGES for block in blocks_of(page)]
    assert [str(block) for block in blocks if block.language not in known] == []


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each relative link."""
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    targets = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert [page.name for page in ROOT.glob("docs/*.md") if page.resolve() not in linked] == []


@functools.cache
def product_source():
    """With the string literals that follow each other joined."""
    paths = [
        path
        for folder in ("src", "python/bindings", "python/shardine")
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in {".cpp", ".h", ".py"}
    ]
    return re.sub(r'(?<= )",?\s+f?"', "", "\n".join(path.read_text() for path in paths))


def error_rows():
    """Those above the first heading are about types of exception."""
    rows = rows_of("errors.md")
    return rows[next(index for index, row in enumerate(rows) if row[1][:1] == ["failed in"]) :]


def test_every_family_of_errors_has_a_remedy():
    before = r'\[shardine\.|\b(?:error_text|as_error|require)\(\s*"|\bStages \w+\([\w.]+, "'
    families = set(re.findall(rf"(?:{before})(\w+)", product_source()))
    assert {"forward", "save", "lightning"} < families
    assert families - {name for row in error_rows() for name in row[0]} == set()


def test_every_message_with_a_remedy_is_in_the_code():
    parts = [part for row in error_rows() for each in row[1] for part in each.split(" … ")]
    assert [part for part in parts if part not in product_source()] == []


def check_python_reference():
    entries = [entry for row in rows_of("python-api.md") for entry in row[0]]
    entries = [entry for entry in entries if not entry.startswith("shardine ")]  # commands
    public = set(shardine.__all__)
    for name in ("accelerate", "lightning", "optim", "testing", "transformers"):
        public |= {f"{name}.{each}" for each in importlib.import_module(f"shardine.{name}").__all__}
    missing = public - {entry.partition("(")[0] for entry in entries}
    assert not missing, f"python-api.md lacks {missing}"

    for entry in entries:
        name, bracket, parameters = entry.partition("(")
        thing = functools.reduce(getattr, name.split("."), shardine)
        if bracket:
            signature = ast.parse(f"def f({parameters}: ...").body[0].args
            written = {node.arg for node in ast.walk(signature) if isinstance(node, ast.arg)}
            actual = set(inspect.signature(thing).parameters) - {"self"}
            assert written == actual, f"python-api.md is wrong about {name}: {written ^ actual}"


def test_the_python_reference_has_every_name_and_parameter():
    run_alone(check_python_reference, {})  # where the frameworks are imported already


def test_the_cpp_reference_has_every_header_type_and_function():
    rows = rows_of("cpp-api.md")
    patterns = ["shardine.h", *(pattern for row in rows for pattern in row[0])]
    words = set(re.findall(r"\w+", " ".join(each for row in rows for cell in row for each in cell)))
    missing = []
    for path in HEADERS.rglob("*.h"):
        header = str(path.relative_to(HEADERS))
        if header.startswith("detail/"):
            continue
        if not any(fnmatch.fnmatch(header, pattern) for pattern in patterns):
            missing.append(header)
        public = re.sub(
            r"(?ms)^namespace (c10|\S*(?:detail|rules)) \{.*?namespace \1$", "", path.read_text()
        )
        names = re.findall(r"(?m)^(?:class|struct|enum class|using) (\w+)", public)
        names += re.findall(r"(?m)^[\w\[][^(\n]* (\w+)\(", re.sub(r"(?m)^template.*", "", public))
        missing += [f"{header}: {name}" for name in names if name not in words]
    assert missing == []
