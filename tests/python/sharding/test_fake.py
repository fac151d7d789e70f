"""One rank of 1,024, on torch's `fake` backend, where nothing travels."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardine
from collectives import collectives_of, events_of, sharded_by
from ranks import run_alone
from reference import batch, local, mesh_of

RANKS = 1024


def operations(step):
    """The calls of ATen and c10d operators that the profiler sees, without those that an operator
    makes itself: a fake all-gather makes four for each rank."""
    found = end = 0
    for event in events_of(step):
        if event.name().startswith(("aten::", "c10d::")) and event.start_ns() >= end:
            found, end = found + 1, event.end_ns()
    return found


def steady_step(library, mesh):
    model = sharded_by(library, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)
    x = batch(0, 0)

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()
    return model, step


def compare_steps(rank, form):
    if form:
        os.environ["SHARDINE_COLLECTIVES"] = form
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    for mesh in (mesh_of(RANKS), mesh_of(RANKS // 8, 8)):
        (ours, our_step), (theirs, their_step) = (
            steady_step(library, mesh) for library in (shardine, fsdp)
        )
        assert [local(each).shape for each in ours.parameters()] == [
            local(each).shape for each in theirs.parameters()
        ]
        counts = operations(our_step), operations(their_step)
        assert 0 < counts[0] <= counts[1], (mesh.shape, counts)
        our_collectives, their_collectives = collectives_of(our_step), collectives_of(their_step)
        assert len(their_collectives) == 9 + 5 * mesh.ndim
        if form == "native":
            assert our_collectives == their_collectives
        else:  # the CPU reduces the root's last layer when it is done, and its first one later
            assert len(our_collectives) == len(their_collectives) + mesh.ndim
    with pytest.raises(RuntimeError, match="has no other ranks"):
        shardine.save("checkpoint", {"model": ours})


@pytest.mark.parametrize(("rank", "form"), [(0, "native"), (1003, "native"), (1003, None)])
def test_a_step_makes_no_more_operations_than_fsdp2s(rank, form):
    run_alone(compare_steps, {"rank": rank, "form": form})
