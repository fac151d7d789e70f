"""Random models, units and training scripts, against one unsharded process.

A seed stands for a program, a world size and a transport. SHARDINE_TEST_PROGRAMS sets how many are
run, and SHARDINE_TEST_FIRST_SEED where they begin. With `-s` the outcomes are printed.
"""

import collections
import os
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import accelerator
from random_programs import run_against_reference
from ranks import run_ranks

# Small worlds come up more often, since they are cheaper.
WORLDS = [
    *[(1, "shared")] * 6,
    *[(1, "accelerator")] * 2,
    *[(2, "shared")] * 11,
    *[(2, "gloo")] * 3,
    *[(2, "accelerator")] * 2,
    *[(3, "shared")] * 3,
    (3, "gloo"),
    (3, "accelerator"),
    (4, "shared"),
    (4, "gloo"),
    (4, "accelerator"),
]
FIRST_SEED = int(os.environ.get("SHARDINE_TEST_FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("SHARDINE_TEST_PROGRAMS", "64")))
PROGRAMS_PER_GROUP = 200

MATCHED = "matched the reference"
#: What Shardine may refuse of a program that runs unsharded. Any other error is a fault.
REFUSALS = [
    "is tied to a weight of a unit with another strategy",
    "its parameters are on the meta device",
]


def outcome_of(seed):
    try:
        run_against_reference(seed, f"program-{seed}")
    except (RuntimeError, ValueError) as error:
        for refusal in REFUSALS:
            if refusal in str(error):
                return f"refused on every rank: {refusal}"
        raise
    return MATCHED


def run_programs(seeds, log):
    warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
    for seed in seeds:
        outcome = outcome_of(seed)
        assert not (races := accelerator.races()), races[:2000]
        outcomes = [None] * dist.get_world_size()
        with torch.device("cpu"):
            dist.all_gather_object(outcomes, outcome)
        assert set(outcomes) == {outcome}
        if dist.get_rank() == 0:
            with Path(log).open("a") as file:
                print(outcome, file=file)


@pytest.fixture(scope="module")
def outcomes():
    counts = collections.Counter()
    yield counts
    print(f"\n{counts.total()} programs ran")
    for outcome, count in counts.most_common():
        print(f"{count:7} {outcome}")


@pytest.mark.parametrize(("size", "transport"), dict.fromkeys(WORLDS))
def test_any_program_ends_as_it_would_unsharded(size, transport, outcomes, tmp_path):
    seeds = [seed for seed in SEEDS if WORLDS[seed % len(WORLDS)] == (size, transport)]
    log, failures = tmp_path / "outcomes", []
    while some := seeds[:PROGRAMS_PER_GROUP]:
        log.write_text("")
        failure = None
        try:
            run_ranks(run_programs, {"seeds": some, "log": log}, size, transport)
        except pytest.fail.Exception as error:
            failure = error
        ended = log.read_text().splitlines()
        if failure:  # a new group goes on with the next seed
            seed = some[min(len(ended), len(some) - 1)]
            failures.append(f"SHARDINE_TEST_FIRST_SEED={seed} SHARDINE_TEST_PROGRAMS=1\n{failure}")
            ended = [*ended[: len(some) - 1], "FAILED"]
        outcomes.update(ended)
        del seeds[: len(ended)]
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
