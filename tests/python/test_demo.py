"""The C++ examples."""

import codecs
import math
import re
from pydoc_data.topics import topics

import pytest

from programs import BUILD, ROOT, run

GPT = BUILD / "examples/gpt/gpt"
TEXT = "Déjà vu 🙂\n" + topics["assignment"]


def held_out_loss(path, *flags):
    status, out, err = run(GPT, "--text", path, *flags)
    assert status == 0, err
    assert re.search(r"tokens/s +\d+ MB", out)
    return float(re.fullmatch(r"held-out loss: (\d\.\d+)", out.splitlines()[-1])[1])


def test_the_demo_learns(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    assert held_out_loss(path, "--steps", 30, "--ranks", 3) < 0.6 * math.log(256)


def test_the_demo_reads_the_same_text_however_it_was_saved(tmp_path):
    windows = TEXT.replace("\n", "\r\n")
    losses = set()
    for content in (TEXT.encode(), codecs.BOM_UTF8 + windows.encode(), windows.encode("utf-16")):
        path = tmp_path / "mon texte é.txt"
        path.write_bytes(content)
        losses.add(held_out_loss(path, "--steps", 2))
    assert len(losses) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", "missing.txt"], "'missing.txt' cannot be read: No such file"),
        (["--text", "empty.txt"], "'empty.txt' is empty"),
        (["--text", "short.txt"], "'short.txt' is too short: it has 5 bytes"),
        (["--text", "huge.txt"], "larger than 1 GiB"),
        (["--text", "."], "not a regular file"),
        (["--text"], "--text needs a value"),
        (["--texts", "short.txt"], "unknown flag '--texts'"),
        (["--text", "short.txt", "--steps", "1e3"], "--steps takes a whole number"),
        (["short.txt"], "unexpected argument 'short.txt'"),
        ([], "--text FILE is required"),
    ],
)
def test_the_demo_refuses_bad_input(tmp_path, flags, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("short")
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(2**30 + 1)
    status, _, err = run(GPT, *flags, cwd=tmp_path)
    assert status == 2
    assert message in err
    assert len(err.splitlines()) == 1


def test_the_minimal_example_trains_and_stands_in_the_readme():
    status, out, err = run(BUILD / "examples/minimal/minimal")
    assert status == 0, err
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", out)]
    assert losses[-1] < losses[0] / 100
    source = (ROOT / "examples/minimal/main.cpp").read_text()
    assert len(source.splitlines()) < 50
    assert source in (ROOT / "README.md").read_text()
