"""A run that FSDP2 saved with torch.distributed.checkpoint goes on here."""

import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import fully_shard

import shardine
from published import assert_equal, on_first
from ranks import on_ranks

SHARED = {"transports": ("shared",)}


def network(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Linear(5, 1))
    net[2].weight = net[0].weight
    return net.double()


def parts_for(model, cls=torch.optim.AdamW, order=list, **options):
    groups = [
        {"params": order(each for each in model.parameters() if each.dim() == n)} for n in (1, 2)
    ]
    optimizer = cls(groups, lr=0.1, **options)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)


def train(model, optimizer, scheduler):
    """All ranks get the same batch, so that their number does not matter."""
    for _ in range(2):
        model(torch.linspace(-1, 2, 20).view(4, 5).square().double()).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def assert_goes_on_alike(ours, theirs):
    train(*ours)
    expected = {k: getattr(v, "full_tensor", v.clone)() for k, v in theirs[0].state_dict().items()}
    torch.testing.assert_close(dict(shardine.full_tensors(ours[0])), expected, rtol=0, atol=1e-6)


def saved_by_fsdp2(folder, flatten=False):
    train(*(parts := parts_for(fully_shard(network(0)))))
    options = states.StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optimizer = states.get_state_dict(*parts[:2], options=options)
    state = {"optim": optimizer, "scheduler": parts[2], "step": 2}
    dcp.save(state | (model if flatten else {"app": {"model": model}}), checkpoint_id=folder)
    train(*parts)
    return parts


@on_ranks(3, **SHARED)
def test_load_resumes_under_any_layout():
    theirs = saved_by_fsdp2("run/step-2")
    saved_by_fsdp2("flat", flatten=True)
    backwards = lambda each: list(each)[::-1]  # noqa: E731
    for strategy, cls, order in [
        ("full", shardine.optim.AdamW, list),
        ("ddp", torch.optim.AdamW, backwards),
    ]:
        for folder in ("run", "flat"):
            ours = model, optimizer, scheduler = parts_for(
                shardine.shard(network(1), strategy), cls, order
            )
            state = {"optim": optimizer, "scheduler": scheduler, "step": 0}
            state |= {"app": {"model": model}} if folder == "run" else {"model": model}
            shardine.load(shardine.latest_checkpoint(folder), state)
            assert state["step"] == 2
            assert_goes_on_alike(ours, theirs)


@on_ranks(2, **SHARED)
def test_load_takes_an_optimizer_that_was_saved_by_position(bucket):
    bucket.connect()
    train(*(theirs := parts_for(fully_shard(network(0)))))
    names = "model", "optimizer", "scheduler"
    dcp.save(dict(zip(names, theirs, strict=True)), checkpoint_id="saved")
    with on_first() as is_first:
        is_first and bucket.connect().put("saved", bucket / "run/step-2", recursive=True)
    train(*theirs)
    ours = parts_for(shardine.shard(network(1)), shardine.optim.AdamW)
    shardine.load(shardine.latest_checkpoint(bucket / "run"), dict(zip(names, ours, strict=True)))
    assert_goes_on_alike(ours, theirs)


@on_ranks(2, **SHARED)
def test_dcp_load_fills_our_optimizer_and_keeps_its_own_options():
    theirs = saved_by_fsdp2("saved")
    ours = parts_for(shardine.shard(network(1)), shardine.optim.AdamW, max_grad_norm=1e9)
    model, optimizer = states.get_state_dict(*ours[:2])
    state = {"app": {"model": model}, "optim": optimizer, "scheduler": ours[2]}
    dcp.load(state, checkpoint_id="saved")
    states.set_state_dict(*ours[:2], model_state_dict=model, optim_state_dict=state["optim"])
    assert ours[1].param_groups[0]["max_grad_norm"] == 1e9
    assert_goes_on_alike(ours, theirs)


@on_ranks(2, **SHARED)
def test_the_latest_checkpoint_is_of_either_kind():
    for step in (10, 9):  # in the order in which a copy might write them
        dcp.save({"step": step}, checkpoint_id=f"run/step-{step}")
    Path("run/step-11").mkdir(exist_ok=True)
    assert shardine.latest_checkpoint("run") == Path("run/step-10")
    shardine.save("run/step-12", {"step": 12}, keep=1)
    assert shardine.latest_checkpoint("run") == Path("run/step-12")
    assert Path("run/step-9/.metadata").exists()


class Code:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@on_ranks(2, **SHARED)
def test_bad_folders_change_nothing_and_run_no_code():
    saved_by_fsdp2("saved")
    dcp.save({"value": Code()}, checkpoint_id="code")
    model = shardine.shard(network(1))
    before = dict(shardine.full_tensors(model))

    def refused(fault, state=None, folder="saved"):
        with pytest.raises(RuntimeError, match=fault):
            shardine.load(folder, state or {"app": {"model": model}})

    refused("saved: it holds no 'model', only .*app.model", {"model": model})
    refused("'value' is an object that weights_only does not read", {"value": 0}, "code")
    for cls in (shardine.optim.SGD, torch.optim.RAdam):
        state = {"app": {"model": model}, "optim": parts_for(model, cls)[1]}
        refused("'optim' is of another optimizer than .* only one of the two has amsgrad", state)
    wider = shardine.shard(nn.Sequential(nn.Linear(5, 7)))
    with pytest.raises(RuntimeError, match=r"saved: .*0.bias' is F64\[5\] there"):
        shardine.load("saved", {"app": {"model": wider}}, strict=False)
    for damage, fault in [
        (lambda: os.truncate("saved/__1_0.distcp", 100), "__1_0.distcp"),
        (lambda: Path("saved/__1_0.distcp").unlink(), "__1_0.distcp"),
        (lambda: Path("saved/.metadata").write_bytes(pickle.dumps(Code())), "names posix.mkdir"),
    ]:
        with on_first() as is_first:
            is_first and damage()
        refused(fault)
    assert not Path("ran").exists()
    assert_equal(shardine.full_tensors(model), before)
    dist.barrier()
