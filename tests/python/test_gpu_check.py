"""scripts/gpu-check. The whole rehearsal is `scripts/gpu-check --rehearse`."""

import json
import sys
import tarfile

import pytest
import torch

from programs import ROOT, run

sys.path.append(str(ROOT / "tests/gpu"))
from processes import Outcome
from report import Report
from stages import BUILD_SECONDS, STAGE_SECONDS, Check


def gpu_check(*arguments):
    return run(ROOT / "scripts/gpu-check", *arguments, PYTHON=sys.executable)


def test_stages_that_are_called_alone_add_to_one_report(tmp_path):
    for stage, text in [(2, "a killed rank from"), (1, "edits")]:
        status, out, err = gpu_check(
            "--rehearse", "--no-build", "--out", tmp_path, "--only", text, stage
        )
        assert status == 0, out + err
    rows = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert [(row["stage"], row["verdict"]) for row in rows] == [(1, "passed"), (2, "passed")]
    assert (tmp_path / "report.md").read_text() in out
    with tarfile.open(tmp_path / "logs.tar.gz") as logs:
        assert len(logs.getnames()) == 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="this host has a GPU")
def test_it_says_that_there_is_no_gpu():
    status, _, err = gpu_check()
    assert (status, "sees no GPU" in err) == (1, True)


def test_the_stages_fit_their_time():
    assert max(BUILD_SECONDS + STAGE_SECONDS[1], *STAGE_SECONDS.values()) < 9.5 * 60
    assert BUILD_SECONDS + sum(STAGE_SECONDS.values()) < 24.5 * 60


HANGS = """
import os, time
def waits_for_ever(): time.sleep(1000)
print("rank", os.environ["RANK"], "is here")
waits_for_ever()
"""


def test_a_time_out_keeps_each_ranks_traceback(tmp_path):
    outcome = Check("hangs", 0, [sys.executable, "-c", HANGS], ranks=2).run(tmp_path, 5)
    assert outcome.verdict == "timed out"
    for rank in range(2):
        log = (tmp_path / f"{rank}.log").read_text()
        assert f"rank {rank} is here" in log
        assert "in waits_for_ever" in log


@pytest.mark.parametrize(
    ("survivor", "note"),
    [("pass", "hung or went on"), ("raise SystemExit('rank 2 ended')", "named as dead are ['2']")],
)
def test_the_survivors_of_a_kill_must_fail_and_name_the_dead_rank(tmp_path, survivor, note):
    program = f"import os\nif os.environ['RANK'] == '1': os.kill(os.getpid(), 9)\n{survivor}"
    check = Check("kill", 0, [sys.executable, "-c", program], ranks=2, kills_rank_1=True)
    outcome = check.run(tmp_path, 100)
    assert (outcome.verdict, note in outcome.note) == ("failed", True)


def test_an_errors_text_stays_in_its_cell(tmp_path):
    report = Report(tmp_path, {"cards": ["H100"], "rehearsal": False})
    with report.logs_of("a check"):
        report.add(1, "a check", Outcome("failed", note="a | b\nc"))
    assert report.finish() == 1
    assert (tmp_path / "report.md").read_text().endswith("| failed | 0 | a \\| b c |\n")
