"""Two hosts of two ranks each, in network namespaces."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from programs import BUILD, run
from ranks import run_ranks
from strategies import assert_same_bits

HOSTS = Path(__file__).parent.parent / "support/two_hosts"
FAULTS = BUILD / "tests/cpp/faults"


@pytest.fixture(autouse=True)
def _namespaces():
    if not (shutil.which("unshare") and shutil.which("nsenter") and shutil.which("ip")):
        pytest.skip("unshare, nsenter and ip are needed to make network namespaces")
    status, _, err = run(HOSTS, "true")
    if status != 0:
        pytest.skip(f"network namespaces cannot be made here: {err.strip()}")


def save_weights(path):
    weights = assert_same_bits([{}])
    if dist.get_rank() == 0:
        torch.save(weights, path)


def test_every_strategy_ends_on_the_bits_of_one_host(tmp_path):
    run_ranks(save_weights, {"path": tmp_path / "weights"}, 4)
    status, out, err = run(
        HOSTS, sys.executable, HOSTS.with_name("across_hosts.py"), tmp_path / "weights"
    )
    assert (status, out.count("same bits")) == (0, 4), out + err


def test_the_cpp_tests_pass():
    status, out, err = run(
        HOSTS,
        BUILD / "tests/cpp/shardine_tests",
        "--gtest_brief=1",
        "--gtest_filter=Group.*:*OnDevice*:Models.Share*:Checkpoint.Res*",
    )
    assert (status, out.count("[  PASSED  ]")) == (0, 4), out + err


@pytest.mark.parametrize("form", ["ordered", "native"])
@pytest.mark.parametrize(
    ("fault", "each", "replicas", "says"),
    [
        ("die", 2, 1, "ended"),
        ("die_in_backward", 2, 2, "ended"),
        ("die_with_child", 1, 1, "ended"),
        ("late", 2, 2, "missed the deadline"),
    ],
)
def test_a_fault_on_one_host_is_named_and_ends_both(form, fault, each, replicas, says):
    variables = {"RANKS_PER_HOST": str(each), "REPLICAS": str(replicas)}
    if fault == "late":
        variables["SHARDINE_TIMEOUT"] = "5"
    status, out, err = run(HOSTS, FAULTS, 1, fault, SHARDINE_COLLECTIVES=form, **variables)
    assert out.count("gloo as") == 2 * each
    assert status != 0
    assert set(re.findall(rf"\] rank (\d) {says}", err)) == {str(2 * each - 1)}, err


def test_ranks_connect_at_first_use_and_do_not_hang_there_on_a_dead_one():
    status, out, err = run(HOSTS, FAULTS, 1, "unconnected", RANKS_PER_HOST="4")
    # To the store, and to ranks 5 and 7 of the four on the other host.
    assert "rank 1 has 3 connections" in out
    assert status != 0
    assert "rank 5 ended while rank 0 waited for it in a first message" in err


def test_every_interface_carries_data():
    program = HOSTS.with_name("two_cables.py")
    status, out, err = run(HOSTS, sys.executable, program, RANKS_PER_HOST="1", CABLES="2")
    assert status == 0, err
    counts = [[int(count) for count in line.split()] for line in out.splitlines()]
    assert len(counts) == 2
    assert all(min(cables) > max(cables) / 2 > 100_000 for cables in counts), counts
