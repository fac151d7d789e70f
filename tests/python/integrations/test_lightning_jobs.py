"""The Trainer and Fabric under launchers, whose variables the tests set."""

import os
import signal
import socket
from pathlib import Path

import lightning
import pytest
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.trainer.connectors import signal_connector

from lightning_ranks import QUIET, Model, assert_equal, fitted, loader, weights
from ranks import on_ranks, run_alone

SHARED = ("shared",)

# A variable without a value gets the rank.
LAUNCHERS = {
    "srun": "SLURM_PROCID SLURM_LOCALID SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 "
    "SLURM_STEP_NUM_NODES=1 SLURM_STEP_NODELIST=localhost",
    "open_mpi": "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_SIZE=2 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2",
    "mpich": "PMI_RANK MPI_LOCALRANKID PMI_SIZE=2 MPI_LOCALNRANKS=2",
    "cray": "PMI_RANK PMI_SIZE=2",
    "lightning": "LOCAL_RANK NODE_RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1",
}


def launched_by(launcher, rank):
    for name, _, value in (each.partition("=") for each in LAUNCHERS[launcher].split()):
        os.environ[name] = value or str(rank)


def leave_group_for(launcher):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, rank = [str(server.getsockname()[1])], dist.get_rank()
    dist.broadcast_object_list(port)
    dist.destroy_process_group()
    launched_by(launcher, rank)
    os.environ["MASTER_PORT"] = port[0]
    return rank


def listening():
    """The addresses of this process's servers, by inode, as the kernel prints them."""
    own = {os.path.realpath(each).rpartition("/")[2] for each in Path("/proc/self/fd").iterdir()}
    tables = filter(Path.exists, (Path("/proc/net", name) for name in ("tcp", "tcp6")))
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {
        row[9]: row[1].partition(":")[0]
        for row in rows
        if row[3] == "0A" and f"socket:[{row[9]}]" in own
    }


@pytest.mark.parametrize("launcher", LAUNCHERS)
@on_ranks(2, transports=SHARED)
def test_the_trainers_tasks_form_one_group_on_loopback(launcher):
    expected, before = fitted(Model(), "ddp", max_epochs=1), listening()
    rank = leave_group_for(launcher)
    devices = 2 if launcher in {"lightning", "mpich"} else "auto"
    trainer = lightning.Trainer(strategy="shardine", devices=devices, **QUIET | {"max_epochs": 1})
    trainer.fit(model := Model(seed=rank), loader())
    assert (trainer.global_rank, trainer.world_size, trainer.num_devices) == (rank, 2, 2)
    assert_equal(weights(model), expected)
    assert {address for inode, address in listening().items() if inode not in before} == {
        "0100007F"
    }


@pytest.mark.parametrize("launcher", ["srun", "cray", "lightning"])
@on_ranks(2, transports=SHARED)
def test_fabrics_tasks_form_one_group_on_loopback(launcher):
    before = listening()
    rank = leave_group_for(launcher)
    devices = 2 if launcher == "lightning" else 1
    fabric = lightning.Fabric(accelerator="cpu", strategy="shardine", devices=devices)
    fabric.launch()
    assert fabric.all_gather(rank).tolist() == [0, 1]
    assert next(iter(fabric.setup_dataloaders(loader(range(4))))).tolist() == [rank, 2 + rank]
    assert {address for inode, address in listening().items() if inode not in before} == {
        "0100007F"
    }


@on_ranks(2, transports=SHARED)
def test_a_job_of_srun_is_requeued():
    class Signalled(Model):
        def on_train_batch_end(self, *_):
            if self.global_step == 1:
                signal.raise_signal(signal.SIGUSR1)

    rank, commands = leave_group_for("srun"), []
    signal_connector.call = commands.append
    lightning.Trainer(strategy="shardine", **QUIET).fit(Signalled(), loader())
    assert commands == ([["scontrol", "requeue", "7"]] if rank == 0 else [])


def refusals():
    os.environ["PMIX_RANK"] = "1"
    with pytest.raises(RuntimeError, match="PMIX_RANK says that this is rank 1"):
        lightning.Trainer(strategy="shardine", **QUIET)
    launched_by("open_mpi", 1)
    with pytest.raises(ValueError, match="devices=3 and num_nodes=1 do not fit this job of 2"):
        lightning.Trainer(strategy="shardine", devices=3, **QUIET)
    assert lightning.Trainer(strategy="ddp", **QUIET).world_size == 1
    own = LightningEnvironment()
    trainer = lightning.Trainer(strategy="shardine", plugins=[own], **QUIET)
    trainer.fit(Model(), loader())
    assert (trainer.strategy.cluster_environment, dist.get_world_size()) == (own, 1)


def test_a_task_trains_alone_only_if_its_environment_plugin_says_so():
    run_alone(refusals, {})


@on_ranks(2, transports=SHARED)
def test_a_process_group_that_lightning_does_not_count_is_refused():
    with pytest.raises(ValueError, match="has 2 ranks, and Lightning counts 1"):
        lightning.Trainer(strategy="shardine", **QUIET).fit(Model(), loader())
