"""The rest of torch, around a sharded model."""

import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.fsdp as torch_fsdp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardine
from optimizers import NAMES, ours, theirs
from programs import ROOT, TORCHRUN, run
from ranks import ON_CPU, on_ranks
from reference import (
    Block,
    Net,
    assert_reference,
    assert_same,
    mlp,
    plain_loop,
    shard_marked,
    sharded,
    unit,
    unsharded,
)


@pytest.mark.parametrize("engine", ["torch", "shardine"])
@on_ranks(3, transports=["shared"])
def test_every_optimizer_steps_dtensors_of_either_engine(engine):
    mesh = init_device_mesh("cpu", (3,))

    def build():
        torch.manual_seed(0)
        return mlp().double()

    for name in NAMES:

        def loop(trainee, name=name):
            if trainee.is_sharded:
                optimizer = ours(name, trainee.model.parameters(), max_grad_norm=0.05)
                assert optimizer.implementation == "fused"
            else:
                optimizer = theirs(name, trainee.model.parameters())
            scaler = shardine.GradScaler("cpu")
            for step in range(3):
                scaler.scale(trainee.loss(step)).backward()
                if not trainee.is_sharded:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(trainee.model.parameters(), 0.05)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

        fully_shard = (torch_fsdp if engine == "torch" else shardine).fully_shard
        assert_reference(
            build,
            loop,
            1e-7,
            lambda model, fully_shard=fully_shard: shard_marked(model, fully_shard, mesh=mesh),
        )


@on_ranks(4, transports=["shared"])
def test_clips_inside_the_step_on_fsdp2s_two_dimensional_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))

    def build():
        torch.manual_seed(0)
        return mlp()

    def loop(trainee):
        optimizer = shardine.optim.SGD(trainee.model.parameters(), lr=1, max_grad_norm=0.05)
        plain_loop(trainee, optimizer)
        return optimizer.grad_norm

    assert_reference(
        build, loop, wrap=lambda model: shard_marked(model, torch_fsdp.fully_shard, mesh=mesh)
    )


@pytest.mark.parametrize("package", ["torch", "shardine"])
@on_ranks(3, transports=ON_CPU)
def test_resumes_through_torch_distributed_checkpoint(package):
    def build():
        return Net(
            lambda net, x, _: net.mlp(x) * net.gain, mlp=mlp(), gain=nn.Parameter(torch.tensor(1.5))
        )

    def optimizer_of(trainee, lr):
        return (torch.optim if package == "torch" else shardine.optim).AdamW(
            trainee.model.parameters(), lr=lr
        )

    expected, first, second = unsharded(build), sharded(build), sharded(build)
    optimizers = [optimizer_of(expected, 0.1), optimizer_of(first, 0.1), optimizer_of(second, 9)]
    plain_loop(expected, optimizers[0])
    plain_loop(first, optimizers[1])
    dcp.save(state_of(first, optimizers[1]), checkpoint_id="saved")
    state = state_of(second, optimizers[2])
    dcp.load(state, checkpoint_id="saved")
    set_state_dict(
        second.model,
        optimizers[2],
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )
    plain_loop(expected, optimizers[0])
    plain_loop(second, optimizers[2])
    assert_same(second, expected, 1e-4)
    full_state = get_model_state_dict(second.model, options=StateDictOptions(full_state_dict=True))
    assert_close(full_state, expected.model.state_dict(), rtol=1e-4, atol=1e-4)


@on_ranks(2, transports=["shared"])
def test_torchs_staging_for_an_asynchronous_checkpoint_keeps_the_shards():
    state = sharded(mlp).model.state_dict()
    staged = DefaultStager(StagingOptions(False, False, False, False)).stage(state)
    # As it reaches a process that writes it.
    received = pickle.loads(ForkingPickler.dumps(staged))
    for name, shard in state.items():
        assert torch.equal(received[name].to_local(), shard.to_local())


def state_of(trainee, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(trainee.model, optimizer), strict=True))


@on_ranks(2, transports=ON_CPU)
def test_an_optimizer_loads_the_full_state_of_an_unsharded_one():
    expected = unsharded(mlp)
    optimizer = torch.optim.Adam(expected.model.parameters(), lr=0.1)
    plain_loop(expected, optimizer)

    def build():
        model = mlp()
        model.load_state_dict(expected.model.state_dict())
        return model

    actual = sharded(build)
    resumed = shardine.optim.Adam(actual.model.parameters())
    resumed.load_state_dict(optimizer.state_dict())
    plain_loop(expected, optimizer)
    plain_loop(actual, resumed)
    assert_same(actual, expected, 1e-4)


@on_ranks(2, transports=ON_CPU)
def test_blocks_run_compiled():
    for how in ("before", "wrapper", "after", "model"):  # in one process, since starting is slow
        torch.compiler.reset()
        assert_runs_compiled(how)


def assert_runs_compiled(how):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def build():
        blocks = (unit(nn.Sequential(nn.Linear(5, 5), nn.GELU(), Block())) for _ in range(3))
        return Net(lambda net, x, _: net.blocks(x), blocks=nn.Sequential(*blocks))

    def wrap(model):
        for index, block in enumerate(model.blocks):
            if how == "before":
                block.compile(backend=backend, fullgraph=True)
            model.blocks[index] = shardine.fully_shard(
                torch.compile(block, backend=backend, fullgraph=True) if how == "wrapper" else block
            )
            if how == "after":
                block.compile(backend=backend, fullgraph=True)
        shardine.fully_shard(model)
        return torch.compile(model, backend=backend) if how == "model" else model

    expected, actual = unsharded(build), sharded(build, wrap)
    plain_loop(expected)
    plain_loop(actual)
    assert_close(
        [p.full_tensor() for p in actual.model.parameters()], list(expected.model.parameters())
    )
    assert 1 <= len(graphs) <= 6


@on_ranks(2, transports=["shared"])
def test_compiled_code_steps_reduces_and_writes_shards():
    def step(weight, gradient):
        weight.sub_(gradient / gradient.norm())

    def clear_rows(gradient):
        gradient[:5] = 0
        return gradient.norm()

    def loop(trainee):
        trainee.loss(0).backward()
        weight, options = trainee.model.first.weight, {"backend": "aot_eager"}
        if not trainee.is_sharded:
            options["disable"] = True
        torch.compile(step, fullgraph=True, **options)(weight.detach(), weight.grad)
        return torch.compile(clear_rows, **options)(weight.grad).item()

    assert_reference(mlp, loop)


@on_ranks(2, transports=ON_CPU)
def test_trains_beside_forked_dataloader_workers():
    def loop(trainee):
        optimizer = trainee.sgd()
        for _ in range(2):
            for step in DataLoader(
                range(3), batch_size=None, num_workers=2, multiprocessing_context="fork"
            ):
                optimizer.zero_grad()
                trainee.loss(step).backward()
                optimizer.step()

    trainee = assert_reference(mlp, loop)
    if (child := os.fork()) == 0:
        try:
            trainee.loss(0)
        except RuntimeError as error:
            os._exit(0 if "forked child" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()
    plain_loop(trainee)


@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "fork", "none"])
def test_uses_the_process_group_however_it_was_made(launcher, tmp_path):
    script = [ROOT / "tests/support/launched.py", launcher, tmp_path / "store"]
    status, out, err = run(
        *([*TORCHRUN, "--nproc-per-node=2"] if launcher == "torchrun" else [sys.executable]),
        *script,
    )
    assert status == 0, err
    assert out.count("matches") == (1 if launcher == "none" else 2)
