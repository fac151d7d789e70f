"""The table of all checks, as Markdown and as JSON, with their logs."""

import contextlib
import json
import re
import shutil
import tarfile
import tempfile
from pathlib import Path

TAIL_LINES = 40


def _cell(value):
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return re.sub(r"[\x00-\x1f]", " ", text).replace("|", "\\|")


def _figures(figures):
    return ", ".join(
        f"{name} {_cell(value)}" for name, value in figures.items() if value not in {None, ""}
    )


class Report:
    """It is written after each check, so that it outlives a script that is killed."""

    def __init__(self, folder, machine):
        self.folder, self.machine, self.has_failed = folder, machine, False
        folder.mkdir(parents=True, exist_ok=True)
        self._scratch = tempfile.TemporaryDirectory()
        self._logs = Path(self._scratch.name)
        self.rows = {}
        if (path := folder / "report.json").exists():
            earlier = json.loads(path.read_text())
            if earlier["machine"] == machine:
                self.rows = {row["check"]: row for row in earlier["checks"]}
                shutil.unpack_archive(folder / "logs.tar.gz", self._logs, filter="data")

    @contextlib.contextmanager
    def logs_of(self, check):
        """An empty folder for a check, which must `add` its outcome."""
        print(f"== {check}", flush=True)
        logs = self._logs / re.sub(r"[^\w+]+", "-", check)
        shutil.rmtree(logs, ignore_errors=True)
        yield logs
        row = self.rows[check]
        if row["verdict"] in {"failed", "timed out"}:
            for log in sorted(logs.rglob("*.log")):
                tail = log.read_text(errors="replace").splitlines()[-TAIL_LINES:]
                print(f"-- {log.relative_to(self._logs)}", *tail, sep="\n")
        print(f"   {row['verdict']} ({row['seconds']} s) {row['note']}", flush=True)
        self._write()

    def add(self, stage, check, outcome):
        self.has_failed |= outcome.verdict not in {"passed", "skipped"}
        self.rows[check] = {
            "stage": stage,
            "check": check,
            "verdict": outcome.verdict,
            "seconds": round(outcome.seconds),
            "note": outcome.note[:300],
            "figures": outcome.figures,
        }
        return outcome

    def _sorted_rows(self):
        return sorted(self.rows.values(), key=lambda row: row["stage"])

    def _table(self):
        facts = {**self.machine, "cards": "; ".join(self.machine["cards"])}
        title = "A rehearsal on the CPU, whose figures mean nothing. " * facts.pop("rehearsal")
        lines = [title + _figures(facts), ""]
        lines += ["| stage | check | result | s | details |", "|---|---|---|---|---|"]
        for row in self._sorted_rows():
            cells = [row["stage"], row["check"], row["verdict"], row["seconds"], row["note"]]
            lines.append(f"| {' | '.join(map(_cell, cells))} |")
            lines += [
                f"| | {name} | | | {_figures(each)} |" for name, each in row["figures"].items()
            ]
        return "\n".join(lines) + "\n"

    def _write(self):
        with tarfile.open(self.folder / "logs.tar.gz", "w:gz") as archive:
            for log in sorted(self._logs.rglob("*.log")):
                archive.add(log, log.relative_to(self._logs))
        (self.folder / "report.md").write_text(self._table())
        whole = {"machine": self.machine, "checks": self._sorted_rows()}
        (self.folder / "report.json").write_text(json.dumps(whole, indent=1) + "\n")

    def finish(self):
        """The script's exit status."""
        self._scratch.cleanup()
        print(f"\n{self._table()}\nThis table, its JSON and every rank's log are in {self.folder}")
        return int(self.has_failed or not self.rows)
