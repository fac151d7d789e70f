"""The logs of the C++ Trainer: tables that a spreadsheet has saved, and users' text."""

import codecs
import csv
import io
import os
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from training_job import failure_of, fit, legend_in, rows_in

NAMES = ['=loss, "a";<b>&', "损失 loss", "précision loss", "\033[2J\x9b loss\n"]
SHOWN = ['=loss, "a";<b>&', "损失 loss", "précision loss", r"\x1b[2J\x9b loss\x0a"]
METRICS = {f"metric{index}": name for index, name in enumerate(NAMES)} | {
    "metric2": os.fsdecode(NAMES[2].encode("latin-1"))
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run that has logged step 8, and saved step 6; and the rows of one that ends."""
    folder, unbroken = tmp_path_factory.mktemp("saved"), tmp_path_factory.mktemp("unbroken")
    failure_of(folder, fail_at=8, **METRICS)
    fit(unbroken, **METRICS)
    return folder, rows_in(unbroken)


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def with_numbers(rows, count, value):
    header, *rest = rows
    return [header] + [[count(int(a)), count(int(b)), c, value(float(d))] for a, b, c, d in rest]


def german(number):
    return f"{number:,.12f}".translate(str.maketrans(",.", ".,"))


def saved_during_the_run(change):
    def save(rows):
        early = [change(index, row) for index, row in enumerate(rows[:4])]
        return (written(early) + written(rows[4:], lineterminator="\n")).encode()

    return save


SPREADSHEETS = {
    "with pandas' index, during the run": saved_during_the_run(lambda i, row: [i or "", *row]),
    "names first, during the run": saved_during_the_run(lambda _, row: [row[2], *row[:2], row[3]]),
    "Excel's UTF-8": lambda rows: codecs.BOM_UTF8 + written(rows).encode(),
    "Excel's Unicode text": lambda rows: written(rows, delimiter="\t").encode("utf-16"),
    "German": lambda rows: written(with_numbers(rows, german, german), delimiter=";").encode(),
    "quoted, scientific, with no last line end": lambda rows: (
        written(with_numbers(rows, "{:.3f}".format, "{:.12E}".format), quoting=csv.QUOTE_ALL)
        .rstrip()
        .encode()
    ),
    "sorted, with a title and notes": lambda rows: written(
        [["My run"], []]
        + [["Note", *map(str.title, rows[0][::-1])]]
        + [["a note\nof two lines", *row[::-1]] for row in sorted(rows[1:], key=lambda r: r[2])]
    ).encode(),
}


@pytest.mark.parametrize("spreadsheet", SPREADSHEETS)
def test_a_table_that_a_spreadsheet_has_saved_resumes_with_all_rows(tmp_path, saved, spreadsheet):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    table = tmp_path / "metrics.csv"
    with table.open(encoding="utf-8", newline="") as file:
        theirs = SPREADSHEETS[spreadsheet](list(csv.reader(file)))
    table.write_bytes(theirs)
    table.chmod(0o600)
    assert "resumed from" in fit(tmp_path, **METRICS)
    assert sorted(rows_in(tmp_path)) == [pytest.approx(row) for row in sorted(saved[1])]
    assert (tmp_path / "earlier-1/metrics.csv").read_bytes() == theirs
    assert table.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("row", ['"1,000",0,far,0.5', "1.000;0;far;0.5", "1 000;0;far;0,5"])
def test_a_step_may_have_its_thousands_set_apart(tmp_path, saved, row):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    text = "step,epoch,name,value\n2,0,near,1\n".replace(",", ";" if ";" in row else ",")
    (tmp_path / "metrics.csv").write_text(text + row)
    fit(tmp_path, steps=6, **METRICS)
    # The other row is past the checkpoint.
    assert [row for row in rows_in(tmp_path) if row[0] != 6] == [(2, 0, "near", 1)]


@pytest.mark.parametrize(
    "start",
    [
        "epoch,step,name,value\n0,2,saved,1\n",
        "epoch,step,name,value,note\n0,2,saved,1,\n",
        "note,step,name,value,epoch\n,2,saved,1,0\n",
    ],
)
def test_rows_added_after_the_columns_were_moved_keep_their_step(tmp_path, saved, start):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "metrics.csv").write_text(start + "4,1,added,0.5\n")
    fit(tmp_path, steps=6, **METRICS)
    earlier = [row for row in rows_in(tmp_path) if row[0] != 6]
    assert earlier == [(2, 0, "saved", 1), (4, 1, "added", 0.5)]


@pytest.mark.parametrize("rest", ["1", "10,0,loss,0.", '10,0,"a'])
def test_a_line_that_a_kill_cut_short_is_dropped(tmp_path, saved, rest):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write(rest)
    fit(tmp_path, **METRICS)
    assert rows_in(tmp_path) == saved[1]
    assert not (tmp_path / "earlier-1").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,age\nAda,36\n", "it has no header with step, epoch, name and value"),
        ("step,epoch,name,value\n2-Jan,0,loss,1\n", "in line 2 the step '2-Jan' is not a whole"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_and_stays(tmp_path, text, message):
    (tmp_path / "metrics.csv").write_text(text)
    assert f"{tmp_path}/metrics.csv: {message}" in failure_of(tmp_path)
    assert (tmp_path / "metrics.csv").read_text() == text


def test_a_name_stays_text_everywhere(tmp_path):
    folder = tmp_path / "\033[2J"
    err = failure_of(folder, fail_at=8, **METRICS | {"metric0": "\033\x9b"})
    assert r"the planted fault in \x1b\x9b" in err
    shutil.rmtree(folder)
    out = fit(folder, steps=6, **METRICS) + fit(folder, **METRICS)
    assert all(line.isprintable() for line in out.split("\n"))
    assert all(f"  {name} {index + 0.5}" in out for index, name in enumerate(SHOWN))
    assert {name for _, _, name, _ in rows_in(folder)} > {f"'{SHOWN[0]}", *SHOWN[1:]}
    assert legend_in(folder) == {
        prefix + name for name in ("loss", *SHOWN) for prefix in ("", "val_")
    }
    events = EventAccumulator(str(folder)).Reload()
    for index, name in enumerate(SHOWN):
        logged = [(each.step, each.value) for each in events.Scalars(name)]
        assert logged == [(step, index + 0.5) for step in range(2, 13, 2)]


def test_a_name_in_an_error_cannot_steer_the_terminal(tmp_path):
    fit(tmp_path, steps=3)
    err = failure_of(tmp_path, module="\033[2J\x9b")
    assert r"[2J\x9b" in err
    assert all(line.isprintable() for line in err.split("\n"))
