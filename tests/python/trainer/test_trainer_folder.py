"""The folder of the C++ Trainer: other data, other runs, other jobs, and other file systems."""

import re
import shutil

import pytest

from programs import ROOT, finish
from training_job import contents_of, failure_of, fit, legend_in, rows_in, start_fit, weights_in


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return weights_in(fit(folder)), rows_in(folder)


@pytest.mark.parametrize(
    ("both", "changed_from"),
    [
        ({"ranks": 2}, 0),
        ({"augment": "torch"}, 0),
        ({"size": 200, "shuffle": 0, "steps": 64}, 100),
    ],
    ids=["all", "augmented", "second half"],
)
def test_other_samples_are_refused_and_change_nothing(tmp_path, both, changed_from):
    fit(tmp_path, **both)
    before = contents_of(tmp_path)
    assert "a run on other samples" in failure_of(tmp_path, changed_from=changed_from, **both)
    assert contents_of(tmp_path) == before


def test_other_samples_can_be_asked_for_and_then_count_as_the_runs(tmp_path):
    fit(tmp_path, steps=6)
    assert "resumed from" in fit(tmp_path, changed_from=0, compare_samples=0)
    assert "resumed from" in fit(tmp_path, changed_from=0, steps=13)
    assert "a run on other samples" in failure_of(tmp_path, steps=14)


def test_an_augmented_run_resumes_on_the_bits_of_one_with_no_folder(tmp_path):
    failure_of(tmp_path, augment="torch", fail_at=8)
    out = fit(tmp_path, augment="torch")
    assert "resumed from" in out
    assert weights_in(out) == weights_in(fit("", augment="torch"))


@pytest.mark.parametrize(
    ("first", "second"),
    [({"augment": "rarely"}, {"augment": "rarely"}), ({}, {"rounding": 1}), ({"ranks": 3}, {})],
)
def test_the_same_samples_are_not_refused(tmp_path, first, second):
    fit(tmp_path, **first)
    assert "resumed from" in fit(tmp_path, steps=13, **second)


def test_a_resume_reads_little_of_a_huge_dataset(tmp_path):
    fit(tmp_path, size=10**12)
    assert int(re.search(r"read (\d+) samples", fit(tmp_path, size=10**12))[1]) < 100


def test_a_folder_of_version_0_1_resumes(tmp_path, unbroken):
    shutil.copytree(ROOT / "tests/data/trainer-0.1", tmp_path, dirs_exist_ok=True)
    rows = rows_in(tmp_path)
    assert "resumed from" in fit(tmp_path)
    assert rows_in(tmp_path)[: len(rows)] == rows
    resumed, expected = (
        [row[3] for row in table if row[2] != "grad_norm"]  # which that version did not log
        for table in (rows_in(tmp_path), unbroken[1])
    )
    assert resumed == pytest.approx(expected, rel=1e-4)
    assert "a run on other samples" in failure_of(tmp_path, changed_from=0)


@pytest.mark.parametrize("lacks", ["", "rename"])
def test_a_new_run_keeps_all_that_an_earlier_one_left(tmp_path, unbroken, lacks):
    fit(tmp_path, changed_from=0, steps=20)
    shutil.rmtree(tmp_path / "checkpoints")
    earlier = {name: data for name, data in contents_of(tmp_path).items() if name[0] != "."}
    assert {name.split("/")[0] for name in earlier} > {"best", "loss.svg", "metrics.csv"}
    (tmp_path / "notes.txt").write_text("mine")
    out = fit(tmp_path, lacks=lacks)
    assert f"now in {tmp_path}/earlier-1" in out
    assert contents_of(tmp_path / "earlier-1") == earlier
    assert (weights_in(out), rows_in(tmp_path)) == unbroken
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert (tmp_path / "best").is_dir()


def paused_fit(folder, until, **settings):
    job = start_fit(folder, pause_at=8, until=until, **settings)
    assert "paused\n" in iter(job.stdout.readline, "")
    return job


def test_a_second_job_is_refused_and_the_first_goes_on(tmp_path, unbroken):
    folder = tmp_path / "run"
    first = paused_fit(folder, tmp_path / "go")
    before = contents_of(folder)
    err = failure_of(folder, ranks=2)
    after = contents_of(folder)
    (tmp_path / "go").touch()
    assert (weights_in(finish(first)[1]), rows_in(folder)) == unbroken
    assert f"another job is training in {folder}" in err
    assert after == before
    assert (weights_in(fit(tmp_path / "own")), rows_in(tmp_path / "own")) == unbroken


def test_where_locks_are_local_to_a_host_the_first_job_gives_way(tmp_path, unbroken):
    folder = tmp_path / "run"
    first = paused_fit(folder, tmp_path / "go", lacks="locks")
    out = fit(folder, lacks="locks")
    before = contents_of(folder)
    (tmp_path / "go").touch()
    assert "another job has started in" in finish(first)[2]
    assert contents_of(folder) == before
    assert (weights_in(out), rows_in(folder)) == unbroken


def test_a_table_that_is_saved_again_during_the_run_gets_the_later_rows(tmp_path, unbroken):
    folder = tmp_path / "run"
    job = paused_fit(folder, tmp_path / "go")
    text = (folder / "metrics.csv").read_text()
    (tmp_path / "draft").write_text(text.replace(",", ";").replace(".", ",").rstrip())
    (tmp_path / "draft").replace(folder / "metrics.csv")
    (tmp_path / "go").touch()
    assert finish(job)[0] == 0
    fit(folder)
    assert rows_in(folder) == unbroken[1]


def test_it_needs_no_rename_even_if_killed_while_it_rewrites_the_table(tmp_path, unbroken):
    failure_of(tmp_path, lacks="rename", fail_at=8)
    table = tmp_path / "metrics.csv"
    table.write_bytes(table.read_bytes().replace(b"\n", b"\r\n"))
    failure_of(tmp_path, lacks="rename", killed="after_truncating")
    assert table.read_bytes() == b""
    assert (weights_in(fit(tmp_path, lacks="rename")), rows_in(tmp_path)) == unbroken
    assert legend_in(tmp_path) == {"loss", "val_loss"}


def test_a_mount_with_no_append_is_refused_before_training(tmp_path):
    status, out, err = finish(start_fit(tmp_path, mount=tmp_path, is_bucket=1))
    assert (status, "step" in out) == (1, False)
    assert "The Trainer appends to its logs" in err
    assert [path.name for path in tmp_path.iterdir()] == [".shardine-lock"]


def test_the_checkpoints_can_be_a_link_into_such_a_mount(tmp_path, unbroken):
    (bucket := tmp_path / "bucket").mkdir()
    (folder := tmp_path / "run").mkdir()
    (folder / "checkpoints").symlink_to(bucket)
    assert "the planted fault" in failure_of(folder, mount=bucket, is_bucket=1, fail_at=8)
    out = fit(folder, mount=bucket, is_bucket=1)
    assert "resumed from" in out
    assert (weights_in(out), rows_in(folder)) == unbroken


@pytest.mark.parametrize("folder", ["~/my run", "file://{home}/my run", "../my run/"])
def test_the_folder_is_the_one_that_was_meant(tmp_path, folder):
    (cwd := tmp_path / "cwd").mkdir()
    fit(folder.format(home=tmp_path), cwd=cwd, variables={"HOME": str(tmp_path)})
    assert {"best", "checkpoints", "loss.svg", "metrics.csv"} < {
        path.name for path in (tmp_path / "my run").iterdir()
    }
    assert not any(cwd.iterdir())


def test_a_url_is_refused_and_becomes_no_folder(tmp_path):
    assert "s3://bucket/run" in failure_of("s3://bucket/run", cwd=tmp_path)
    assert not any(tmp_path.iterdir())
