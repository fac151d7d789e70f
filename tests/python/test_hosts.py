"""Two hosts of two ranks each, in network namespaces."""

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


def test_a_death_on_one_host_ends_both():
    status, out, err = run(HOSTS, BUILD / "tests/cpp/faults", "4", "die")
    assert out.count("trains over shared memory and gloo") == 4
    assert status != 0
    assert "rank 3 ended" in err
