"""Which of a host's accelerators a rank takes, and the process group that it gets."""

import os
import re
import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import accelerator
import shardine
from accelerator import only_simulated
from programs import BUILD, ROOT, TORCHRUN, finish, run, start
from ranks import ON_ACCELERATOR, on_ranks, run_ranks
from reference import assert_reference, blocks, full_of, local, mesh_of, mlp, plain_loop, sharded
from shardine._job import backends_for

pytestmark = only_simulated

PROGRAMS = {
    "c++": [BUILD / "tests/gpu/train", "simulated", "1"],
    "python": [sys.executable, ROOT / "tests/support/on_accelerator.py"],
}
NAME = f"devices{os.getpid()}"
#: Each has a rank's variables, but for its local rank, and the name of that one.
LAUNCHERS = {
    "srun": (
        lambda rank: {
            "SLURM_PROCID": rank,
            "SLURM_STEP_NUM_TASKS": "2",
            "SLURM_STEP_NODELIST": "node07",
            "SLURM_JOB_ID": NAME,
        },
        "SLURM_LOCALID",
    ),
    "open mpi": (
        lambda rank: {
            "OMPI_COMM_WORLD_RANK": rank,
            "OMPI_COMM_WORLD_SIZE": "2",
            "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
            "PMIX_NAMESPACE": NAME,
        },
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ),
    "mpich": (
        lambda rank: {"PMI_RANK": rank, "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2", "PMI_JOBID": NAME},
        "MPI_LOCALRANKID",
    ),
}


def devices_in(output):
    return sorted(re.findall(r"rank (\d) matches on simulated:(\d)", output))


@pytest.mark.parametrize("language", PROGRAMS)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_rank_takes_the_device_of_the_local_rank_that_its_launcher_tells(launcher, language):
    variables, local_rank = LAUNCHERS[launcher]
    ranks = [
        start(*PROGRAMS[language], **variables(rank), **{local_rank: index})
        for rank, index in [("0", "3"), ("1", "10")]
    ]
    outputs = "".join(out + err for _, out, err in map(finish, ranks))
    assert devices_in(outputs) == [("0", "3"), ("1", "2")], outputs


@pytest.mark.parametrize(
    "command",
    [
        [*TORCHRUN, "--nproc-per-node=2", PROGRAMS["python"][1]],
        [*TORCHRUN, "--nproc-per-node=2", "--no-python", *PROGRAMS["c++"]],
        [*PROGRAMS["c++"][:2], "2"],
    ],
    ids=["torchrun, python", "torchrun, c++", "launch"],
)
def test_ranks_take_a_device_each(command):
    status, out, err = run(*command)
    assert (status, devices_in(out)) == (0, [("0", "0"), ("1", "1")]), out + err


def ends_on(expected, current=None, weights=None, through_host=False):
    """Each is a device's index by rank."""
    rank = dist.get_rank()
    os.environ["SHARDINE_THROUGH_HOST"] = str(int(through_host))
    accelerator.library.simulated_set_device(current[rank] if current else 0)
    models = [
        blocks().to(f"simulated:{weights[rank]}" if weights else "simulated") for _ in range(2)
    ]
    for model in models:
        model.register_buffer("count", torch.zeros((), device=model.gain.device))
    device = torch.device("simulated", expected[rank])
    for model in models:  # both were built before the first was sharded
        shardine.shard(model)
        assert {local(each).device for each in model.state_dict().values()} == {device}
    assert torch.ones(1).device == device
    assert_reference(blocks, wrap=shardine.shard)


@pytest.mark.parametrize(
    "case",
    [
        {"expected": [0, 1, 2]},
        {"expected": [2, 1, 0], "current": [2, 1, 0]},
        {"expected": [5, 0, 3], "weights": [5, 0, 3]},
        {"expected": [4, 5, 6], "current": [4, 5, 6], "weights": [0, 0, 0]},
        {"expected": [0, 0, 0], "through_host": True},
    ],
    ids=str,
)
def test_without_a_launcher_ranks_count_themselves_unless_the_program_has_chosen(case):
    run_ranks(ends_on, case, 3, "accelerator")


@on_ranks(2, transports=ON_ACCELERATOR)
def test_a_weight_on_a_third_device_is_refused_and_so_is_a_tensor_there():
    with pytest.raises(ValueError, match="is on simulated:7, but the model is to compute on"):
        shardine.shard(mlp().to("simulated:7"))
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2) + torch.ones(2, device="simulated:7")


@on_ranks(4, transports=ON_ACCELERATOR)
def test_full_tensor_works_on_a_mesh_whose_groups_have_only_gloo():
    trainee = sharded(mlp, lambda model: shardine.shard(model, mesh=mesh_of(2, 2)))
    plain_loop(trainee)
    for parameter in trainee.model.parameters():
        assert_close(parameter.full_tensor(), full_of(parameter), rtol=0, atol=0)


@on_ranks(2, transports=ON_ACCELERATOR)
def test_a_model_that_has_moved_to_the_host_can_use_collectives_there():
    model = shardine.fully_shard(torch.nn.Linear(3, 2, bias=False))
    model(torch.ones(3)).sum().backward()
    model.zero_grad()
    model.cpu()
    model.set_all_reduce_hook(lambda flat: flat.mul_(3))
    for _ in range(2):
        model(torch.ones(3, device="cpu")).sum().backward()
    assert local(model.weight.grad).tolist() == [[6, 6, 6]]


def test_cuda_gets_nccl_beside_gloo():
    expected = "cpu:gloo,cuda:nccl" if dist.is_nccl_available() else "gloo"
    assert (backends_for("cuda"), backends_for("cpu")) == (expected, "gloo")
