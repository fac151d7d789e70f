"""Runs training_job.cpp, and reads the folder that it writes."""

import csv
from xml.etree import ElementTree

from programs import BUILD, finish, start


def start_fit(folder, cwd=None, variables=(), **settings):
    words = [f"{key}={value}" for key, value in {"folder": folder, **settings}.items()]
    return start(BUILD / "tests/cpp/training_job", *words, cwd=cwd, **dict(variables))


def fit(folder, **settings):
    """Its output."""
    status, out, err = finish(start_fit(folder, **settings))
    assert status == 0, err
    return out


def failure_of(folder, **settings):
    status, _, err = finish(start_fit(folder, **settings))
    assert status != 0
    return err


def weights_in(out):
    assert out.splitlines()[-1].startswith("weights")
    return out.splitlines()[-1]


def rows_in(folder):
    """Those that do not depend on the machine."""
    with (folder / "metrics.csv").open(encoding="utf-8", newline="") as file:
        return [
            (int(row["step"]), int(row["epoch"]), row["name"], float(row["value"]))
            for row in csv.DictReader(file)
            if row["name"] not in ("samples_per_second", "memory_mb")
        ]


def legend_in(folder):
    texts = ElementTree.parse(folder / "loss.svg").findall("{*}text[@fill]")
    return {each.text for each in texts}


def contents_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
