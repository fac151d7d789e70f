"""The C++ examples."""

import codecs
import csv
import math
import os
import pty
import re
import signal
import subprocess
from pydoc_data.topics import topics
from xml.etree import ElementTree

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from programs import BUILD, ROOT, finish, run, start

GPT = BUILD / "examples/gpt/gpt"
TEXT = "Déjà vu 🙂\n" + topics["assignment"]


def held_out_loss(path, *flags):
    status, out, err = run(GPT, "--text", path, *flags, cwd=path.parent)
    assert status == 0, err
    assert re.search(r"tokens/s +\d+ MB", out)
    return float(re.fullmatch(r"held-out loss: (\d\.\d+)", out.splitlines()[-1])[1])


def losses_in(folder):
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["name"] == "loss"]
    return {int(row["step"]): float(row["value"]) for row in rows}


def test_the_demo_learns_and_after_sigterm_resumes_on_the_same_bits(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    assert (expected := held_out_loss(path, "--steps", 30)) < 0.6 * math.log(256)

    folder = tmp_path / "my run"
    job = start(GPT, "--text", path, "--steps", 30, "--out", folder)
    assert "step  3/30" in [job.stdout.readline() for _ in range(4)][-1]
    job.terminate()
    status, _, err = finish(job)
    assert (status, err.count("Run again to resume")) == (128 + signal.SIGTERM, 1), err
    assert held_out_loss(path, "--steps", 30, "--out", folder) == expected
    assert losses_in(folder) == losses_in(tmp_path / "runs/gpt-1")

    events = EventAccumulator(str(folder)).Reload()
    assert {each.step: each.value for each in events.Scalars("loss")} == pytest.approx(
        losses_in(folder)
    )
    assert [round(each.value, 3) for each in events.Scalars("val_loss")] == [expected]
    curve = ElementTree.parse(folder / "loss.svg").find("{*}polyline")
    assert len(curve.get("points").split()) == 30

    for other in (TEXT * 2, TEXT[::-1]):
        path.write_text(other, encoding="utf-8")
        status, _, err = run(GPT, "--text", path, "--out", folder)
        assert (status, "Use another folder for other data" in err) == (1, True), err


@pytest.mark.parametrize("flags", ["--muon", "--bf16 --int8-state --step-in-backward"])
def test_the_demo_learns_with_muon_and_in_little_memory(tmp_path, flags):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    assert held_out_loss(path, "--steps", 20, *flags.split()) < 0.65 * math.log(256)


def test_demos_that_start_at_once_get_a_folder_each(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    jobs = [start(GPT, "--text", "text.txt", "--steps", n, cwd=tmp_path) for n in (1, 2)]
    folders = [re.search(r"loss curve: (.*)/loss.svg", finish(job)[1])[1] for job in jobs]
    assert sorted(folders) == ["runs/gpt-1", "runs/gpt-2"]
    assert [list(losses_in(tmp_path / folder)) for folder in folders] == [[1], [1, 2]]


def test_a_terminal_gets_a_bar(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    terminal, program_end = pty.openpty()
    command = [GPT, "--text", "text.txt", "--steps", "2", "--ranks", "3"]
    subprocess.run(command, stdout=program_end, cwd=tmp_path, check=True, timeout=200)
    assert "\r\033[K[############] step 2/2  loss" in os.read(terminal, 4096).decode(
        errors="replace"
    )
    os.close(terminal)
    os.close(program_end)


def test_the_gan_learns_its_ring():
    status, out, err = run(BUILD / "examples/gan/gan")
    assert status == 0, err
    mean, spread = map(float, re.search(r"Samples have (\S+) \+- (\S+)", out).groups())
    assert abs(mean - 2) < 0.2
    assert spread < 0.4


def test_the_demo_reads_the_same_text_however_it_was_saved(tmp_path):
    windows = TEXT.replace("\n", "\r\n")
    losses = set()
    for content in (
        TEXT.encode(),
        codecs.BOM_UTF8 + windows.encode(),
        codecs.BOM_UTF16_LE + windows.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    ):
        path = tmp_path / "mon texte é.txt"
        path.write_bytes(content)
        losses.add(held_out_loss(path, "--steps", 2))
    assert len(losses) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", "missing.txt"], "'missing.txt' cannot be read: No such file"),
        (["--text", "\033[2J"], "'?[2J' cannot be read"),
        (["--text", "empty.txt"], "'empty.txt' is empty"),
        (["--text", "short.txt"], "'short.txt' is too short: it has 5 bytes"),
        (["--text", "huge.txt"], "larger than 1 GiB"),
        (["--text", "."], "not a regular file"),
        (["--text"], "'--text' requires an argument"),
        (["--texts", "short.txt"], "unrecognized option '--texts'"),
        (["--\033[2J"], "the flag '--?[2J' has a character that is not printable"),
        (["--text", "odd.txt"], "'odd.txt' starts as UTF-16, but"),
        (["--text", "short.txt", "--steps", "1e3"], "--steps takes a whole number"),
        (["short.txt"], "unexpected argument 'short.txt'"),
        ([], "--text FILE is required"),
    ],
)
def test_the_demo_refuses_bad_input(tmp_path, flags, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("short")
    (tmp_path / "odd.txt").write_bytes(TEXT.encode("utf-16")[:-1])
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(2**30 + 1)
    status, _, err = run(GPT, *flags, cwd=tmp_path)
    assert status == 2
    assert message in err
    assert len(err.splitlines()) <= 2  # the second points to --help


def test_the_demo_lists_its_flags():
    status, out, _ = run(GPT, "--help")
    assert status == 0
    assert all(f"--{flag}=" in out for flag in ("text", "out", "ranks", "steps", "seed"))


def test_the_minimal_example_trains_and_stands_in_the_readme():
    status, out, err = run(BUILD / "examples/minimal/minimal")
    assert status == 0, err
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", out)]
    assert losses[-1] < losses[0] / 100
    source = (ROOT / "examples/minimal/main.cpp").read_text()
    assert len(source.splitlines()) < 50
    assert source in (ROOT / "README.md").read_text()
