"""The `shardine` command."""

import argparse
import contextlib
import datetime
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from shardine import _C, __version__, _doctor, _plan

_Report = dict[str, Any]
_EXIT_CODES = """exit status: 0 if all is well, 1 for a damaged or missing checkpoint or any other
fault, 2 for wrong usage, 130 after Ctrl-C"""


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _printable(text: object) -> str:
    """A name from a file must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def _print_table(rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console  # here, since scripts/gpu-check imports this module without it
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(_printable, row))
    # Names are plain text, and are never wrapped or shortened.
    console = Console(width=sys.maxsize, markup=False, emoji=False, highlight=False)
    with console.capture() as text:
        console.print(table)
    print(*map(str.rstrip, text.get().splitlines()), sep="\n")


@contextlib.contextmanager
def _progress(verb: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = *Progress.get_default_columns(), DownloadColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(verb, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _inspect(flags: argparse.Namespace) -> _Report:
    return dict(json.loads(_C.inspect_checkpoint(os.fsencode(flags.checkpoint))))


def _show_inspection(report: _Report, flags: argparse.Namespace) -> None:
    seconds = min(report["saved_at"] // 10**6, 2**37)
    saved = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    print(
        f"{_printable(report['path'])}: {_size(report['bytes'])}, format version "
        f"{report['version']}, saved at {saved:%Y-%m-%d %H:%M:%S} UTC, world size "
        f"{report['world_size']}\n"
    )
    rows = [("name", "kind", "type", "holds")]
    for name, item in report["items"].items():
        holds = f"{item['tensors']} tensor{'s' * (item['tensors'] != 1)}, {_size(item['bytes'])}"
        if "value" in item:
            text = json.dumps(item["value"], ensure_ascii=False)
            holds = text if len(text) <= 60 else f"{text[:57]}..."
        by_rank = ", differs by rank" * item["differs_by_rank"]
        rows.append((name, item["kind"], item["type"], holds + by_rank))
    _print_table(rows)
    if flags.tensors:
        print()
        _print_table((key, each["dtype"], each["shape"]) for key, each in report["tensors"].items())


def _verify(flags: argparse.Namespace) -> _Report:
    with _progress("verifying") as progress:
        return dict(json.loads(_C.verify_checkpoint(os.fsencode(flags.checkpoint), progress)))


def _show_verification(report: _Report, _: argparse.Namespace) -> None:
    verdict = "damaged" if report["faults"] else f"intact: {_size(report['bytes'])} checked"
    print(f"{_printable(report['path'])} is {verdict}")


def _export(flags: argparse.Namespace) -> _Report:
    from shardine._checkpoint.paths import path_of

    source, folder = os.fsencode(flags.checkpoint), os.fsencode(flags.folder)
    with _progress("exporting") as progress:
        _C.export_checkpoint(
            source, os.fsencode(flags.model), folder, flags.max_file_bytes, progress
        )
    written = path_of(flags.folder, "export")
    return {"path": flags.folder, "files": sorted(each.name for each in written.iterdir())}


def _show_export(report: _Report, _: argparse.Namespace) -> None:
    print(_printable(f"{report['path']} now holds {', '.join(report['files'])}"))


def _show_doctor(report: _Report, _: argparse.Namespace) -> None:
    _print_table(
        (part if index == 0 else "", name, value)
        for part, facts in report.items()
        if isinstance(facts, dict)
        for index, (name, value) in enumerate(facts.items())
    )


def _show_plan(report: _Report, flags: argparse.Namespace) -> None:
    activations = _size(report["strategies"]["full"]["activation_bytes"])
    memory = f"includes {activations} of activations" if flags.tokens else "leaves out activations"
    print(f"A model, not a measurement. Memory {memory}; traffic is per step.")
    if not flags.no_shared_memory:
        print("It is for CPU ranks, which share memory. For GPUs, pass --no-shared-memory.")
    print()
    rows = [
        ("", "memory/rank", "of it shards", "sent/rank", "messages", "leaves a host", "link busy")
    ]
    for name, each in report["strategies"].items():
        rows.append(
            (
                name,
                _size(each["shard_bytes"] + each["buffer_bytes"] + each["activation_bytes"]),
                _size(each["shard_bytes"]),
                _size(each["sent_bytes"]),
                f"{each['messages']:,.0f}",
                _size(each["link_bytes"]),
                f"{each['link_seconds']:.2f} s",
            )
        )
    _print_table(rows)


def _byte_count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**63):
        raise argparse.ArgumentTypeError(f"expected a positive number of bytes, got {text!r}")
    return int(text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(_printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "shardine",
        description="Checkpoints, plans for jobs, and the state of this installation.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"shardine {__version__}")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, run: object, show: object) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        own.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object"
        )
        own.set_defaults(run=run, show=show, refuse=own.error)
        return own

    inspect = command("inspect", "list what a checkpoint holds", _inspect, _show_inspection)
    verify = command(
        "verify", "read and check every byte of a checkpoint", _verify, _show_verification
    )
    export = command(
        "export", "write a checkpoint's model in Hugging Face's layout", _export, _show_export
    )
    for own in (inspect, verify, export):
        own.add_argument("checkpoint", help="its folder")
    inspect.add_argument("--tensors", action="store_true", help="list each tensor too")
    export.add_argument("folder", help="its weights are replaced, and its other files stay")
    export.add_argument("--model", default="", help="which, if the checkpoint holds several")
    export.add_argument("--max-file-bytes", type=_byte_count, default=5_000_000_000, metavar="N")
    summary = "show versions, instruction set, transports and devices"
    command("doctor", summary, lambda _: _doctor.examine(), _show_doctor)
    summary = "estimate each strategy's memory and traffic"
    _plan.add_arguments(command("plan", summary, _plan.estimate, _show_plan))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.parse_args(arguments)
    try:
        report, has_run = flags.run(flags), True
    except argparse.ArgumentError as error:
        flags.refuse(str(error))
        raise
    except (RuntimeError, ValueError, OSError) as error:
        report, has_run = {"faults": [str(error)]}, False
    except KeyboardInterrupt:
        return 130
    faults = report.get("faults", [])
    try:
        if flags.json:
            print(json.dumps({**report, "ok": not faults, "faults": faults}, indent=2))
        elif has_run:
            flags.show(report, flags)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; Python would complain when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    for fault in () if flags.json else faults:
        print(_printable(fault), file=sys.stderr)
    return 1 if faults else 0
