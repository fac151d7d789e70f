"""`step_in_backward` ends on the bits of the usual step, or raises."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardine
from given_gradients import drawn, full
from ranks import on_ranks
from shardine.optim import AdamW, Muon

SHARED = {"transports": ("shared",)}
SMALL = {"state_dtype": torch.int8, "stochastic_rounding": True}


class Net(nn.Module):
    """The second layer is tied to the last, and runs twice. Some ranks skip `extra`."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(5))
        self.layers[4].weight = self.layers[1].weight
        self.layers[2].extra = nn.Parameter(torch.ones(32))
        self.layers[3].unused = nn.Parameter(torch.ones(3))
        self.layers[2].register_forward_hook(self.add_extra)
        self.head = nn.Linear(32, 1)
        self.recomputes = False
        for seed, each in enumerate(self.parameters()):
            each.data.copy_(drawn(each.shape, seed) / 5)

    @staticmethod
    def add_extra(layer, _, output):
        return output + layer.extra if dist.is_initialized() and dist.get_rank() == 0 else output

    def forward(self, x):
        for index in (0, 1, 2, 1, 3, 4):
            layer = self.layers[index]
            x = (checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)).tanh()
        return self.head(x).float().square().mean()


def sharded(model, **options):
    return shardine.shard(model, **options)


def batch(number, dtype=torch.float32):
    return drawn((4, 32), 10 * number + (dist.get_rank() if dist.is_initialized() else 0)).to(dtype)


def weights_of(model):
    return [full(each) for each in model.parameters()]


def trained(in_backward, layout, dtype=torch.float32, micro_batches=1, recomputes=False, **options):
    model = Net().to(dtype)
    model.recomputes = recomputes
    model = sharded(model, **layout)
    options |= {"lr": 0.01, "step_in_backward": in_backward}
    groups = [[each for each in model.parameters() if each.dim() == dim] for dim in (1, 2)]
    optimizers = [AdamW([{"params": each} for each in groups], **options)]
    if recomputes:
        optimizers = [AdamW(each, **options) for each in groups]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
    for step in range(3):
        for micro in range(micro_batches):
            model.set_requires_gradient_sync(micro == micro_batches - 1)
            model(batch(step * micro_batches + micro, dtype)).backward()
        assert all(each.grad is None for each in model.parameters()) == in_backward
        for each in [*optimizers, *schedulers]:
            each.step()
        model.zero_grad()
    return weights_of(model)


@on_ranks(1, 2, 4)
def test_it_ends_on_the_same_bits():
    cases = [({"strategy": each}, {}) for each in ("full", "zero2", "zero1", "ddp")]
    cases += [({"strategy": each}, {"micro_batches": 2}) for each in ("full", "zero1", "ddp")]
    cases += [
        ({}, {"dtype": torch.bfloat16, **SMALL}),
        ({}, {"recomputes": True}),
        ({"reshard_after_forward": False}, {}),
        ({"offload_policy": CPUOffloadPolicy(pin_memory=False)}, {}),
        ({"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}, {}),
    ]
    if dist.get_world_size() == 4:
        device = torch.get_default_device().type
        cases.append(({"mesh": init_device_mesh(device, (2, 2), mesh_dim_names=("a", "b"))}, {}))
    for layout, options in cases:
        early, usual = (trained(each, layout, **options) for each in (True, False))
        assert_close(early, usual, rtol=0, atol=0, msg=f"{layout} {options}")


@on_ranks(2, transports=("shared", "gloo"))
def test_late_layers_are_stepped_before_the_backward_reaches_early_ones():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))
    optimizer = AdamW(model.parameters(), step_in_backward=True)  # before the sharding
    for unit in [*model, model]:
        shardine.fully_shard(unit)
    stepped = []
    start = torch.ones(1, 1024, requires_grad=True)
    start.register_hook(lambda _: stepped.append(len(optimizer.state)))
    model(start).sum().backward()
    assert stepped[0] >= 16
    assert len(optimizer.state) == 32


@on_ranks(2, transports=("shared", "gloo"))
def test_a_penalty_on_the_weights_is_part_of_the_step():
    runs = []
    for in_backward in (True, False):
        model = sharded(Net())
        optimizer = AdamW(model.parameters(), lr=0.01, step_in_backward=in_backward)
        for step in range(3):
            (model(batch(step)) + sum(x.square().sum() for x in model.parameters()) / 99).backward()
            optimizer.step()
            optimizer.zero_grad()
        runs.append(weights_of(model))
    assert_close(*runs, rtol=0, atol=0)


def test_it_needs_no_sharding_and_follows_changes_of_the_optimizer():
    runs = []
    for in_backward in (True, False):
        model = Net()
        model.head.requires_grad_(False)
        AdamW(model.parameters(), lr=9, step_in_backward=True)
        gc.collect()
        optimizer = AdamW(model.named_parameters(), step_in_backward=in_backward)
        for step in range(5):
            if step == 2:
                model, optimizer = copy.deepcopy((model.requires_grad_(), optimizer))
            model(batch(step)).backward()
            assert step == 2 or all(x.grad is None for x in model.parameters()) == in_backward
            optimizer.step()
            optimizer.zero_grad()
        runs.append(weights_of(model))
    assert_close(*runs, rtol=0, atol=0)


@on_ranks(2, **SHARED)
def test_what_needs_all_gradients_is_refused_by_name():
    def fresh(**layout):
        model = sharded(Net(), **layout)
        return model, AdamW(model.parameters(), step_in_backward=True)

    with pytest.raises(ValueError, match="step_in_backward.*max_grad_norm|max_grad_norm.*step_in"):
        AdamW(Net().parameters(), step_in_backward=True, max_grad_norm=1)
    with pytest.raises(ValueError, match="step_in_backward cannot go with a rule that needs full"):
        Muon([nn.Linear(3, 3).weight], step_in_backward=True)
    for scaler in (shardine.GradScaler("cpu"), torch.amp.GradScaler("cpu")):
        model, optimizer = fresh()
        with pytest.raises(RuntimeError, match="step_in_backward cannot go with a GradScaler"):
            scaler.scale(model(batch(0))).backward()
        assert not optimizer.state
    for module in (shardine, torch.nn.utils):
        for clip in (module.clip_grad_norm_, module.clip_grad_value_):
            with pytest.raises(RuntimeError, match="step_in_backward cannot go with clipping"):
                clip(model.parameters(), 1.0)
    model, optimizer = fresh(strategy="zero2")
    model.set_requires_gradient_sync(False)
    with pytest.raises(RuntimeError, match="cannot accumulate gradients under the strategy zero2"):
        model(batch(0)).backward()
    assert not optimizer.state
    model, optimizer = fresh()
    model(batch(0)).backward()
    with pytest.raises(RuntimeError, match="second gradient before step.*turn gradient sync off"):
        model(batch(1)).backward()
    for option in ("lr", "weight_decay"):
        model, optimizer = fresh()
        model(batch(0)).backward()
        optimizer.param_groups[0][option] = 0.5
        with pytest.raises(RuntimeError, match="Set it before the backward"):
            optimizer.step()
    theirs = nn.parallel.DistributedDataParallel(nn.Linear(32, 1))
    optimizer = AdamW(theirs.parameters(), step_in_backward=True)
    with pytest.raises(RuntimeError, match="would step an unsharded parameter"):
        theirs(batch(0)).sum().backward()


class Refusing:
    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        raise RuntimeError("it refuses")


@on_ranks(1, 2, transports=("shared", "gloo"))
def test_a_half_stepped_model_neither_trains_nor_is_saved_until_a_load():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12)))
    for unit in [*model, model]:
        shardine.fully_shard(unit)
    optimizer = AdamW(model.parameters(), step_in_backward=True)
    state = {"model": model, "optimizer": optimizer}

    def step(fails=False):
        start = torch.ones(1, 1024, requires_grad=True)
        start.register_hook(lambda _: 1 / (not fails) and None)
        model(start).sum().backward()
        optimizer.step()

    step()
    shardine.save("whole", state | {"rest": Refusing()})
    step()
    expected = weights_of(model)
    with pytest.raises(ZeroDivisionError):
        step(fails=True)
    with pytest.raises(RuntimeError, match="refuses"):
        shardine.load("whole", state | {"rest": Refusing()})
    for action in (
        optimizer.step,
        optimizer.state_dict,
        step,
        lambda: shardine.save("half", state),
        lambda: shardine.save("half", {"model": model}),
        lambda: shardine.export(model, "half"),
    ):
        with pytest.raises(RuntimeError, match="[Ll]oad"):
            action()
    shardine.load("whole", state)
    step()
    assert_close(weights_of(model), expected, rtol=0, atol=0)


@on_ranks(2)
def test_a_weight_in_two_reentrant_checkpoints_gets_the_step_of_a_run_without_them():
    def run(call, in_backward):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32))
        model.forward = lambda x: call(model[0], call(model[0], x))
        for unit in (model[0], model):
            shardine.fully_shard(unit)
        optimizer = AdamW(model.parameters(), step_in_backward=in_backward)
        for step in range(3):
            model(batch(step).requires_grad_()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model)

    early = run(lambda layer, x: checkpoint(layer, x, use_reentrant=True), True)
    assert_close(early, run(lambda layer, x: layer(x), False), rtol=0, atol=0)
