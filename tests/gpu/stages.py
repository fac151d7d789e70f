"""The checks of each stage, the most telling first, and how their ranks are started."""

import dataclasses
import json
import os
import re
import shutil
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from processes import GRACE_SECONDS, Outcome, run_processes

HERE = Path(__file__).resolve().parent
BUILD_SECONDS = 330
STAGE_SECONDS = {1: 130, 2: 400, 3: 360, 4: 220}
SUITE = [
    "optim/test_grid.py",
    *(f"sharding/test_{name}.py" for name in ("streams", "accelerator", "strategies", "precision")),
]


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclasses.dataclass
class Check:
    name: str
    seconds: int
    command: Sequence
    #: 0 for a program that is not a rank.
    ranks: int = 1
    variables: dict = dataclasses.field(default_factory=dict)
    shares_a_card: bool = False
    kills_rank_1: bool = False
    skipped_because: str = ""

    def _variables_of(self, rank, port):
        variables = {
            **dict.fromkeys(("RANK", "LOCAL_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), self.ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "OMP_NUM_THREADS": 1,
            "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
        }
        if self.shares_a_card:
            # NCCL refuses two ranks on one GPU only if it takes them to be on one host. It does not
            # support this, so the times of its transfers mean nothing.
            variables |= {
                "NCCL_HOSTID": f"host-{rank}",
                "NCCL_SOCKET_IFNAME": "lo",
                "NCCL_IB_DISABLE": 1,
            }
        return {name: str(value) for name, value in (variables | self.variables).items()}

    def run(self, logs, seconds):
        if self.skipped_because:
            return Outcome("skipped", note=self.skipped_because)
        port = _free_port()
        # So that a rank that waits raises, and names the late one, before it is stopped.
        deadline = {"SHARDINE_TIMEOUT": f"{seconds * 0.6:.0f}"}
        commands = [
            (self.command, self._variables_of(rank, port) | deadline) for rank in range(self.ranks)
        ]
        grace = seconds * 0.5 if self.kills_rank_1 else GRACE_SECONDS
        outcome = run_processes(commands or [(self.command, self.variables)], logs, seconds, grace)
        if self.kills_rank_1 and outcome.statuses[1:2] == [-signal.SIGKILL]:
            _judge_survivors(outcome, logs)
        elif self.kills_rank_1 and outcome.verdict == "passed":
            outcome.verdict, outcome.note = "failed", "rank 1 was not killed"
        if (figures := logs / "figures.json").exists():
            outcome.figures = json.loads(figures.read_text())
        return outcome


def _judge_survivors(outcome, logs):
    """All must end by themselves with an error, and one at least must name the dead rank."""
    text = "".join(log.read_text(errors="replace") for log in logs.glob("*.log"))
    named = set(re.findall(r"rank (\d+) (?:ended|has died)", text))
    if not all(outcome.statuses):
        outcome.note = f"a rank hung or went on; their statuses are {outcome.statuses}"
    elif named != {"1"}:
        outcome.note = f"the ranks that were named as dead are {sorted(named)}"
    else:
        outcome.verdict, outcome.note = "passed", ""


def checks_for(cards, is_rehearsal, build):
    """By stage."""
    cards = 1 if is_rehearsal else cards

    def on_ranks(name, command, ranks, seconds, **options):
        name = f"{name}, {ranks} ranks" if ranks > 1 else name
        return Check(name, seconds, command, ranks, shares_a_card=ranks > cards, **options)

    def job(name, function, ranks=1, seconds=70, **options):
        return on_ranks(
            name, [sys.executable, HERE / "job.py", function], ranks, seconds, **options
        )

    def cpp(name, ranks, *words, **options):
        device = os.environ["SHARDINE_TEST_DEVICE"]
        return on_ranks(name, [build / "tests/gpu/train", device, 1, *words], ranks, 50, **options)

    def sanitized(tool, function):
        # Without the caching allocator, the sanitizer sees the bounds of each tensor.
        check = job(
            f"compute-sanitizer's {tool}",
            function,
            seconds=120,
            variables={"PYTORCH_NO_CUDA_MEMORY_CACHING": 1},
        )
        options = [
            "--tool",
            tool,
            "--kernel-name",
            "kns=shardine",
            "--report-api-errors",
            "no",
            "--error-exitcode",
            1,
        ]
        if is_rehearsal:
            check.name += ", without the tool"
        elif shutil.which("compute-sanitizer"):
            check.command = ["compute-sanitizer", *options, *check.command]
        else:
            check.skipped_because = "compute-sanitizer is not on the PATH"
        return check

    workers = max(len(os.sched_getaffinity(0)) // 3, 2)
    suite = [HERE.parent / "python" / name for name in SUITE]
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-k",
        "accelerator",
        "-n",
        workers,
        "-p",
        "no:cacheprovider",
        *suite,
    ]
    return {
        1: [
            job("every rule against torch's", "results.rules"),
            job("a GPT on one rank", "results.one_rank"),
            job("edits through .data", "results.edits"),
            cpp("from C++", 1),
        ],
        2: [
            job("results beside FSDP2", "results.beside_fsdp2", 2),
            job("offload with a scaler", "results.offload_with_scaler", 2),
            job("a killed rank", "results.killed", 3, kills_rank_1=True),
            job("results beside FSDP2", "results.beside_fsdp2", max(4, cards), 90),
            job(
                "ordered sums on a Gloo-only group",
                "results.ordered",
                3,
                variables={"SHARDINE_COLLECTIVES": "ordered"},
            ),
            cpp("from C++", 4),
            cpp("a killed rank from C++", 2, "kill", kills_rank_1=True),
        ],
        3: [
            job("no host sync in a step", "races.no_host_sync", 2),
            job("a delay on each stream", "races.delays", 2, 100),
            sanitized("memcheck", "races.every_kernel"),
            sanitized("racecheck", "races.norm_kernel"),
            Check(
                "the accelerator's tests",
                200,
                pytest,
                0,
                {"SHARDINE_TEST_SECONDS": "60" if not is_rehearsal else "600"},
            ),
        ],
        4: [
            job("a bf16 step", "timings.training", cards, 100),
            job("rules in fp32", "timings.rules_in_fp32"),
            job("rules in bf16", "timings.rules_in_bf16"),
        ],
    }
