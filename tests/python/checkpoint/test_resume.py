"""What is saved comes back."""

import collections
import pathlib
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard as torch_fully_shard
from torch.testing import assert_close

import accelerator
import shardine
from checkpoints import (
    assert_equal,
    assert_refused,
    model_with_everything,
    new_state,
    rank,
    snapshot,
    train,
)
from optimizers import NAMES
from ranks import ON_ACCELERATOR, on_ranks, run_ranks
from reference import batch, full_of, local, mesh_of, mlp, plain_loop, shard_marked, sharded
from strategies import STRATEGIES

SHARED = ("shared",)


def draws():
    return torch.rand(2).tolist(), random.random(), np.random.rand()


@on_ranks(3)
def test_a_resumed_run_ends_on_the_same_bits():
    for optimizer, save in [
        (shardine.optim.AdamW, shardine.save),
        (torch.optim.NAdam, lambda *arguments: shardine.async_save(*arguments).wait()),
    ]:
        unbroken = new_state(0, optimizer=optimizer, dropout=0.3)
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(10 + rank())
        save("ckpt", train(unbroken, 2))
        expected = snapshot(train(unbroken, 3)), draws()

        resumed = new_state(1, optimizer=optimizer, dropout=0.3)
        shardine.load("ckpt", resumed)
        assert resumed["step"] == 2
        assert_equal(snapshot(train(resumed, 3)), expected[0])
        assert draws() == expected[1]
        model = resumed["model"]
        assert model.blocks[0].up.weight is model.blocks[1].up.weight
        assert model.gain.shape == ()


def save_and_step(folder):
    state = train(new_state(), 2, is_batch_shared=True)
    shardine.save(folder / "ckpt", state)
    snapshots = snapshot(state), snapshot(train(state, 1, is_batch_shared=True))
    if rank() == 0:
        torch.save(snapshots, folder / "expected")


def load_and_step(folder, settings):
    saved, stepped = torch.load(folder / "expected", weights_only=False)
    for strategy, shape in settings:
        state = new_state(1, strategy, **({"mesh": mesh_of(*shape)} if shape else {}))
        shardine.load(folder / "ckpt", state)
        assert_equal(snapshot(state), saved)
        shardine.save("again", state)
        other = new_state(2, None)
        shardine.load("again", other)
        assert_equal(snapshot(other), saved)
        # A bias before a batch norm has a gradient of pure rounding, which Adam makes large.
        after = snapshot(train(state, 1, is_batch_shared=True))["model"]
        assert_close(after["head.weight"], stepped["model"]["head.weight"])
        assert_close(after["blocks.0.up.weight"], stepped["model"]["blocks.0.up.weight"])


def test_it_opens_at_any_world_size_under_any_strategy(tmp_path):
    run_ranks(save_and_step, {"folder": tmp_path}, 4)
    for size, settings in [
        (3, [(name, None) for name in STRATEGIES]),
        (4, [("full", (2, 2))]),
        (1, [("full", None), (None, None)]),
    ]:
        run_ranks(load_and_step, {"folder": tmp_path, "settings": settings}, size)


@on_ranks(2, transports=SHARED)
def test_every_optimizer_swaps_its_state_with_torchs():
    for name in NAMES:
        kinds = [getattr(shardine.optim, name), getattr(torch.optim, name)]
        for saver, loader in (kinds, kinds[::-1]):
            strategy = None if name == "Rprop" else "full"  # torch's cannot step a DTensor
            first, second = train(new_state(0, strategy, saver), 2), new_state(1, strategy, loader)
            shardine.save("ckpt", first)
            shardine.load("ckpt", second)
            state = [snapshot(each)["optimizer"]["state"] for each in (first, second)]
            assert_equal({k: state[1][k] for k in state[0]}, state[0], name)
            heads = [snapshot(train(each, 1))["model"]["head.weight"] for each in (first, second)]
            assert_close(*heads)


@on_ranks(2, transports=SHARED)
def test_fp32_state_of_bf16_weights_comes_back_bit_for_bit():
    def build(optimizer, **options):
        trainee = sharded(lambda: mlp().bfloat16())
        return trainee, {"m": trainee.model, "o": optimizer(trainee.model.parameters(), **options)}

    trainee, first = build(shardine.optim.AdamW, master_weights=True)
    plain_loop(trainee, first["o"])
    shardine.save("ckpt", first)
    other, second = build(shardine.optim.AdamW)
    shardine.load("ckpt", second)
    assert second["o"].state[other.model.head.weight]["exp_avg"].dtype == torch.float32
    plain_loop(trainee, first["o"])
    plain_loop(other, second["o"])
    assert_equal(snapshot(second), snapshot(first))

    # torch's own loading would round these.
    trainee, first = build(torch.optim.SGD, lr=0.1)
    for parameter in trainee.model.parameters():
        first["o"].state[parameter]["moment"] = parameter.detach().float() / 3
    shardine.save("ckpt", first)
    _, second = build(torch.optim.SGD, lr=0.1)
    shardine.load("ckpt", second)
    assert_equal(snapshot(second), snapshot(first))


@on_ranks(2, transports=SHARED)
def test_a_frozen_parameter_keeps_its_state_and_an_unused_one_stays_fresh():
    for optimizer in (shardine.optim.AdamW, torch.optim.AdamW):
        first = train(new_state(optimizer=optimizer), 1)
        first["model"].head.requires_grad_(False)
        shardine.save("ckpt", train(first, 1))
        second = new_state(1, optimizer=optimizer)
        model, state = second["model"], second["optimizer"].state
        state[model.nothing]["stale"] = 1
        shardine.load("ckpt", second)
        state = second["optimizer"].state
        assert (state[model.head.weight]["step"], state[model.gain]["step"]) == (1, 2)
        assert model.nothing not in state
        assert_equal(snapshot(second), snapshot(first))


@on_ranks(2, transports=SHARED)
def test_state_finds_its_parameter_by_name_in_any_number_of_optimizers():
    def build(order):
        trainee = sharded(mlp)
        parameters = list(trainee.model.parameters())
        optimizers = [shardine.optim.Adam(parameters[::order]), torch.optim.Adafactor(parameters)]
        return trainee, {"model": trainee.model, "optimizers": optimizers}

    trainee, first = build(1)
    plain_loop(trainee, first["optimizers"][0])
    first["optimizers"][1].state[trainee.model.head.weight].update(step=1, row_var=torch.rand(5, 1))
    shardine.save("ckpt", first)
    other, second = build(-1)
    shardine.load("ckpt", second)
    assert second["optimizers"][1].state[other.model.head.weight]["row_var"].shape == (5, 1)
    plain_loop(trainee, first["optimizers"][0])
    plain_loop(other, second["optimizers"][0])
    assert_equal(snapshot({"model": other.model}), snapshot({"model": trainee.model}))


@on_ranks(2, transports=SHARED)
def test_wrappers_and_torchs_fsdp_share_one_format():
    def wrapped():
        model = mlp()
        model.first = checkpoint_wrapper(model.first)
        return torch.compile(shard_marked(model))

    source = sharded(mlp).model
    expected = [full_of(parameter) for parameter in source.parameters()]
    shardine.save("ckpt", {"model": source.state_dict()})
    for build in (
        wrapped,
        lambda: shard_marked(mlp(), torch_fully_shard),
        lambda: nn.parallel.DistributedDataParallel(mlp()),
    ):
        model = build()
        shardine.load("ckpt", {"model": model})
        assert_close([full_of(each) for each in model.parameters()], expected, rtol=0, atol=0)
        shardine.save("ckpt", {"model": model})
    state = sharded(mlp).model.state_dict()
    shardine.load("ckpt", {"model": state})
    assert_close([full_of(each) for each in state.values()], expected, rtol=0, atol=0)


@on_ranks(2, transports=("shared", "accelerator"))
def test_a_model_on_the_meta_device_gets_memory_and_each_ranks_buffers():
    first = train(new_state(), 2)
    shardine.save("ckpt", first)
    mesh = mesh_of(2)
    with torch.device("meta"):
        model = shardine.shard(model_with_everything(), mesh=mesh)
    shardine.load("ckpt", {"model": model})
    x = batch(0, rank())
    assert torch.equal(model.eval()(x), first["model"].eval()(x))
    assert model.blocks[0].up.weight is model.blocks[1].up.weight


@accelerator.only_simulated
@on_ranks(2, transports=ON_ACCELERATOR)
def test_state_goes_to_where_the_step_runs_and_step_counts_stay_on_the_host():
    shardine.save("ckpt", train(new_state(), 1))
    for policy, device in [
        (shardine.OffloadPolicy(), "simulated"),
        (shardine.CPUOffloadPolicy(), "cpu"),
    ]:
        state = new_state(1, offload_policy=policy)
        shardine.load("ckpt", state)
        for own in state["optimizer"].state.values():
            assert (local(own["exp_avg"]).device.type, own["step"].device.type) == (device, "cpu")
        train(state, 1)


@on_ranks(4, transports=SHARED)
def test_a_slice_of_the_mesh_saves_on_its_own():
    mesh = mesh_of(2, 2)["shard"]
    torch.manual_seed(rank())
    first, second = (shard_marked(mlp(), mesh=mesh) for _ in range(2))
    with pytest.raises(RuntimeError, match="sharded over other ranks"):
        shardine.save("ckpt", {"model": first}, mesh=mesh_of(2, 2)["replicate"])
    shardine.async_save(f"half-{rank() // 2}", {"model": first}, mesh=mesh).wait()
    shardine.load(f"half-{rank() // 2}", {"model": second}, mesh=mesh)
    assert_equal(snapshot({"m": second}), snapshot({"m": first}))


def save_own_values(folder):
    torch.manual_seed(rank())
    state = {"own": {"rank": rank(), "seen": torch.arange(rank() + 1)}, "same": torch.ones(1000)}
    shardine.save(folder, state)
    loaded = {"own": {}, "same": None}
    shardine.load(folder, loaded)
    assert_equal(loaded, state)


def load_own_values(folder):
    torch.manual_seed(100)
    state = {"own": None}
    shardine.load(folder, state, random_state=True)
    assert state["own"]["rank"] == 0
    assert torch.initial_seed() == (rank() if rank() < 2 else 100)


def test_values_are_each_ranks_own_and_at_another_size_the_first_ranks(tmp_path):
    run_ranks(save_own_values, {"folder": tmp_path}, 2)
    assert b"same" not in max(tmp_path.glob("shard-*")).read_bytes()
    run_ranks(load_own_values, {"folder": tmp_path}, 3)


def test_values_keep_their_types(tmp_path):
    values = {
        "z": [1, 2.0, -0.0, 1e-320, None, True, 'é\n"\0🙂', b"\xff", 1 + 2j, float("-inf"), 2**200],
        "a": {"b.c": torch.ones(1), "b": {"c": torch.zeros(2)}},
        "keys": {1: "int", (2, "x"): "tuple", "$tensor": 0},
        "others": ({3}, collections.Counter("aab"), pathlib.Path("a b"), torch.bfloat16),
        "numpy": [np.float32(0.1), np.int64(3), torch.device("cpu")],
    }
    shardine.save(tmp_path, {"values": values, "array": np.arange(3.0)[::-1]})
    state = {"values": (own := {"old": 1}), "array": None}
    shardine.load(tmp_path, state)
    assert state["values"] is own
    assert repr(own) == repr(values)
    assert state["array"].tolist() == [2, 1, 0]


def test_filling_in_place_neither_adds_nor_writes_one_tensor_twice(tmp_path):
    model = nn.Linear(2, 2)
    saved = {"model": model, "best": nn.Linear(2, 2).state_dict(), "seen": collections.Counter(a=5)}
    shardine.save(tmp_path, saved)
    shardine.load(tmp_path, {"seen": (seen := collections.Counter(a=7))})
    assert seen == {"a": 5}
    assert_refused(tmp_path, {"model": model, "best": model.state_dict()}, "are one tensor")


def test_every_dtype_and_layout_comes_back(tmp_path):
    dtypes = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 "
    dtypes += "float64 complex64 complex128 float8_e4m3fn float8_e5m2"
    values = {name: (torch.rand(3, 5) * 2).to(getattr(torch, name)).T for name in dtypes.split()}
    values |= {
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "expanded": torch.rand(1).expand(4, 2),
        "scalar": torch.tensor(1 + 2j, dtype=torch.complex128),
        "empty": torch.ones(3, 0),
        "blocks": torch.rand(3, 900_001),
    }
    shardine.save(tmp_path, values)
    loaded = dict.fromkeys(values)
    shardine.load(tmp_path, loaded)
    for name, tensor in values.items():
        assert (loaded[name].dtype, loaded[name].tolist()) == (tensor.dtype, tensor.tolist()), name


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


class Fussy:
    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        if getattr(self, "refuses", False):
            self.refuses = False
            raise KeyError("not this one")


@on_ranks(2, transports=SHARED)
def test_an_object_that_refuses_on_one_rank_undoes_the_load_on_all():
    def build(seed):
        own = shardine.shard(Counting(2, 2))
        own.count = seed
        return new_state(seed) | {"own": own, "fussy": Fussy()}

    first, second = train(build(0), 2), train(build(1), 1)
    shardine.save("ckpt", first)
    second["fussy"].refuses = rank() == 1
    assert_refused("ckpt", second, "not this one", error=KeyError if rank() else RuntimeError)
    shardine.load("ckpt", second)
    assert_equal(snapshot(second), snapshot(first))


def test_ctrl_c_before_the_first_commit_undoes_the_load(tmp_path):
    class Interrupted(dict):
        def __setitem__(self, key, value):
            raise KeyboardInterrupt

    def new_optimizer(lr):
        return torch.optim.SGD([nn.Parameter(torch.ones(2))], lr=lr)

    shardine.save(tmp_path / "ckpt", {"optimizer": new_optimizer(0.5), "step": 7})
    state = Interrupted(optimizer=new_optimizer(0.25), step=0)
    with pytest.raises(KeyboardInterrupt):
        shardine.load(tmp_path / "ckpt", state)
    assert (state["optimizer"].param_groups[0]["lr"], state["step"]) == (0.25, 0)


def test_a_load_neither_turns_clipping_off_nor_adds_it_to_torchs_optimizer(tmp_path):
    def loaded(saved, optimizer):
        shardine.save(tmp_path / "ckpt", {"optimizer": saved})
        shardine.load(tmp_path / "ckpt", {"optimizer": optimizer})
        return optimizer.param_groups[0]

    weights = [nn.Parameter(torch.ones(2))]
    clipping = shardine.optim.SGD(weights, lr=0.5, max_grad_norm=2.0, foreach=False)
    group = loaded(clipping, torch.optim.SGD(weights, foreach=True))
    assert (group["lr"], group["foreach"], "max_grad_norm" in group) == (0.5, True, False)
    group = loaded(shardine.optim.SGD(weights, lr=0.25), clipping)
    assert (group["lr"], group["foreach"], group["max_grad_norm"]) == (0.25, False, 2.0)


def test_random_state_comes_back_with_an_optimizer_or_on_request(tmp_path):
    state = new_state(0, None)
    torch.manual_seed(5)
    shardine.save(tmp_path, state | {"generator": torch.Generator().manual_seed(7)})
    for part, options, seed in [
        ({"model": state["model"]}, {}, 6),
        ({"model": state["model"]}, {"random_state": True}, 5),
        (state, {}, 5),
        (state, {"random_state": False}, 6),
    ]:
        torch.manual_seed(6)
        shardine.load(tmp_path, part, **options)
        assert torch.initial_seed() == seed
    shardine.load(tmp_path, {"generator": (generator := torch.Generator())})
    assert generator.initial_seed() == 7
    assert not dist.is_initialized()


def peak_rise(action):
    def read(field):
        status = dict(
            line.split(":") for line in Path("/proc/self/status").read_text().splitlines()
        )
        return int(status[field].split()[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    action()
    return read("VmHWM") - before


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@on_ranks(4, transports=("gloo",))
def test_a_rank_holds_and_reads_only_its_part():
    shardine.save("warm", warm := new_state())
    shardine.load("warm", warm)
    with torch.device("meta"):
        model = shardine.shard(nn.Sequential(*(nn.Linear(1024, 4096) for _ in range(8))))
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        local(parameter).detach().fill_(rank())
    size, state = 8 * 1024 * 4096 * 4, {"model": model}
    assert peak_rise(lambda: shardine.save("ckpt", state)) < 0.1 * size
    assert peak_rise(lambda: shardine.export(model, "out")) < 0.4 * size
    for load in (
        lambda: shardine.load("ckpt", state),
        lambda: shardine.load_pretrained(model, "out"),
    ):
        before = bytes_read()
        assert peak_rise(load) < 0.35 * size
        assert bytes_read() - before < 0.3 * size


@pytest.mark.parametrize("version", ["1", "2", "2-staged"])
def test_the_committed_checkpoint_of_each_version_opens(version):
    state = new_state(1, None)
    folder = Path(__file__).parent.parent.parent / f"data/version-{version}"
    shardine.load(folder, state)
    if version != "1":
        shardine.load(folder, tagged := {"tagged": None})
        assert_equal(tagged["tagged"], {"set": frozenset([1]), "text": "\udce9"})
    assert (state["step"], state["schedule"].last_epoch, state["scaler"].get_scale()) == (2, 2, 1)
    for index, parameter in enumerate(state["model"].parameters()):
        assert parameter.flatten().tolist() == [index + i / 64 for i in range(parameter.numel())]
        if parameter.numel():
            own = state["optimizer"].state[parameter]
            assert own["step"] == 2
            assert torch.equal(own["exp_avg"], -parameter)


@on_ranks(2, transports=("shared",))
def test_a_load_runs_the_programs_pre_hook_and_its_override():
    calls = []

    class Overriding(nn.Linear):
        def load_state_dict(self, *args, **kwargs):
            calls.append("override")
            return super().load_state_dict(*args, **kwargs)

    saved, hooked = shardine.fully_shard(nn.Linear(3, 4)), nn.Linear(3, 4)
    shardine.save("run", {"model": saved})
    hooked.register_load_state_dict_pre_hook(lambda *_: calls.append("hook"))
    for model in (hooked, Overriding(3, 4)):
        shardine.load("run", {"model": shardine.fully_shard(model)})
        assert torch.equal(model.weight.to_local(), saved.weight.to_local())
    assert calls == ["hook", "override"]
