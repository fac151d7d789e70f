"""The Trainer and Accelerate under launchers other than torchrun, which variables stand in for."""

import os
import socket
import sys
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.testing import assert_close
from torch.utils.data import default_collate

from hugging_face_draws import Plain, samples
from hugging_face_job import train
from ranks import on_ranks, run_alone, run_ranks

LAUNCHERS = {
    "srun": {
        "SLURM_PROCID": "{rank}",
        "SLURM_LOCALID": "{rank}",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NODELIST": "localhost",
    },
    "Open MPI": {
        "OMPI_COMM_WORLD_RANK": "{rank}",
        "OMPI_COMM_WORLD_LOCAL_RANK": "{rank}",
        "OMPI_COMM_WORLD_SIZE": "2",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    },
    "MPICH": {
        "PMI_RANK": "{rank}",
        "MPI_LOCALRANKID": "{rank}",
        "PMI_SIZE": "2",
        "MPI_LOCALNRANKS": "2",
    },
    "Cray": {"PMI_RANK": "{rank}", "PMI_SIZE": "2"},
}


def task(kind, launcher, port):
    rank = dist.get_rank()
    dist.destroy_process_group()  # the test's own, which has told this process its rank
    os.environ.update({key: value.format(rank=rank) for key, value in LAUNCHERS[launcher].items()})
    os.environ.update(MASTER_PORT=port, OMP_NUM_THREADS="1")
    assert "shardine.accelerate" not in sys.modules
    report = train(kind)
    assert report["place"] == [rank, 2]
    assert report["addresses"] == ["127.0.0.1"]

    torch.manual_seed(0)
    model, data = Plain(), samples("text", 8)
    sum(model(**default_collate(half))["loss"] / 2 for half in (data[:4], data[4:])).backward()
    assert_close(torch.tensor(report["weights"]), model.head.bias - 0.5 * model.head.bias.grad)


@pytest.mark.parametrize(
    ("kind", "launcher"),
    [
        *((kind, launcher) for kind in ("trainer", "accelerate") for launcher in LAUNCHERS),
        ("arguments first", "srun"),
    ],
)
def test_the_tasks_of_a_job_train_together_and_listen_on_loopback(kind, launcher):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    run_ranks(task, {"kind": kind, "launcher": launcher, "port": port}, 2)


def task_that_cannot_join():
    from shardine.accelerate import Accelerator
    from shardine.transformers import Trainer

    os.environ.update({key: value.format(rank=1) for key, value in LAUNCHERS["srun"].items()})
    with pytest.raises(ValueError, match="2 processes, and each would train alone"):
        Trainer(Plain(), hf.TrainingArguments("out"))
    with pytest.raises(ValueError, match="2 processes, and each would train alone"):
        Accelerator(cpu=False)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the task would join with its GPU")
def test_a_task_never_trains_alone_unasked():
    run_alone(task_that_cannot_join, {})


@on_ranks(2, transports=("shared",))
def test_a_process_group_that_accelerate_does_not_see_is_refused():
    from shardine.accelerate import Accelerator

    with pytest.raises(ValueError, match="set RANK, LOCAL_RANK and WORLD_SIZE"):
        Accelerator()


def import_with_old_libraries():
    with (
        mock.patch.object(accelerate, "__version__", "1.9.0"),
        pytest.raises(ImportError, match="accelerate 1.15 or later, and 1.9.0 is installed"),
    ):
        import shardine.accelerate
    with (
        mock.patch.object(sys.modules["transformers"], "__version__", "4.57.1"),
        pytest.raises(ImportError, match="transformers 5.17 or later, and 4.57.1 is installed"),
    ):
        import shardine.transformers  # noqa: F401


def test_old_libraries_are_refused():
    run_alone(import_with_old_libraries, {})
