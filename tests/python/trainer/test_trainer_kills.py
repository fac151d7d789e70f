"""The C++ Trainer, killed at random moments. SHARDINE_TEST_KILLS=200 makes the long run."""

import contextlib
import os
import random
import re
import signal
import time

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import shardine
from programs import finish
from shardine._command import main
from training_job import legend_in, rows_in, start_fit, weights_in

KILLS = int(os.environ.get("SHARDINE_TEST_KILLS", "8"))
SETTINGS = {"ranks": 2, "steps": 40, "augment": "torch"}


def lines_of(job, count):
    """Unbuffered, since `finish` reads the rest from the descriptor."""
    lines = b""
    while lines.count(b"\n") < count and (byte := os.read(job.stdout.fileno(), 1)):
        lines += byte
    return lines.decode()


def started_fit(folder, **settings):
    """The job, and its ranks' processes, as the fit begins."""
    job = start_fit(folder, **SETTINGS, **settings)
    return job, [int(line.split()[-1]) for line in lines_of(job, SETTINGS["ranks"]).splitlines()]


def saved_in(path):
    """The step of a checkpoint, all of which is checked, and its best loss."""
    if path is None:
        return 0, float("inf")
    assert main(["verify", str(path)]) == 0
    shardine.load(path, state := {"step": None, "trainer.best": None})
    return state["step"], state["trainer.best"]


def test_after_kills_a_run_ends_on_the_bits_and_rows_of_an_unbroken_one(tmp_path):
    unbroken = tmp_path / "unbroken"
    job, _ = started_fit(unbroken)
    start = time.monotonic()
    assert any(line.startswith("read ") for line in job.stdout)
    duration = time.monotonic() - start
    weights, rows = weights_in(job.stdout.read()), rows_in(unbroken)
    assert finish(job)[0] == 0

    generator = random.Random(KILLS)
    kills = 0
    while kills < KILLS:
        folder, step = tmp_path / f"after-{kills}", 0
        lacks = generator.choice(["", "rename"])
        while True:
            job, ranks = started_fit(folder, lacks=lacks)
            out = ""
            if kills < KILLS:
                # Counting lines spreads the kills over the run, however busy the machine is.
                out = lines_of(job, generator.randrange(6))
                time.sleep(generator.uniform(0, duration / 10))
                with contextlib.suppress(ProcessLookupError):
                    os.kill(generator.choice([-job.pid, *ranks]), signal.SIGKILL)
            status, rest, err = finish(job)
            if re.search("^weights.*\n", out := out + rest, re.MULTILINE):
                break
            assert status in (-signal.SIGKILL, 128 + signal.SIGKILL) or "SIGKILL" in err, err
            kills += 1
            earlier, (step, _) = step, saved_in(shardine.latest_checkpoint(folder / "checkpoints"))
            assert step >= earlier
            if step > 0:
                logged = rows_in(folder)
                assert logged == rows[: len(logged)]
                assert len(logged) >= sum(row[0] <= step for row in rows)
                assert lacks == "rename" or "loss" in legend_in(folder)
            if step >= 4:
                assert saved_in(folder / "best")[0] >= 4

        assert (weights_in(out), rows_in(folder)) == (weights, rows)
        assert saved_in(folder / "best") == saved_in(unbroken / "best")
        assert (folder / "loss.svg").read_text() == (unbroken / "loss.svg").read_text()
        assert saved_in(folder / "checkpoints/step-39")[0] == 39
        events = EventAccumulator(str(folder)).Reload().Scalars("loss")
        assert [each.step for each in events] == [row[0] for row in rows if row[2] == "loss"]
