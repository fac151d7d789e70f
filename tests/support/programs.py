"""The programs that the build makes."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
BUILD = Path(os.environ.get("SHARDINE_TEST_BUILD", ROOT / "build"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def start(*command, cwd=None, **variables):
    return subprocess.Popen(
        [str(word) for word in command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        env=os.environ | variables,
        cwd=cwd,
        start_new_session=True,
    )


def finish(process):
    """Its status, output and errors. Its input stays open until it has ended."""
    stdin, process.stdin = process.stdin, None
    try:
        out, err = process.communicate(timeout=200)
    finally:
        process.kill()
        stdin.close()
    return process.returncode, out, err


def run(*command, **variables):
    return finish(start(*command, **variables))
