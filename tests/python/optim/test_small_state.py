"""`state_dtype` and `stochastic_rounding`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import accelerator
import shardine
from given_gradients import assert_same_bits, drawn, full, on_shards, outcome, stepped, weights
from optimizers import NAMES, ours
from ranks import ON_ACCELERATOR, on_ranks
from shardine.optim import SGD, AdamW

BF16, INT8 = torch.bfloat16, torch.int8
SMALL = [
    (BF16, {"state_dtype": INT8, "stochastic_rounding": True}),
    (BF16, {"state_dtype": INT8, "master_weights": True}),
    (BF16, {"stochastic_rounding": True}),
    (torch.float32, {"state_dtype": INT8}),
    (torch.float32, {"state_dtype": BF16}),
]
WITH_CODES = ["SGD", "Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "RMSprop", "Lion"]
SHARED = {"transports": ("shared",)}


def error_of(got, exact):
    start = list(weights())
    gap = sum((a - b).square().sum() for a, b in zip(outcome(got)[0], exact, strict=True))
    return (gap / sum((a - b).square().sum() for a, b in zip(start, exact, strict=True))).sqrt()


@pytest.mark.parametrize("dtype", [BF16, INT8], ids=str)
@pytest.mark.parametrize("name", [*NAMES, "Lion"])
def test_a_rule_follows_its_fp32_run_or_says_why_it_cannot(name, dtype):
    if name == "ASGD" or (dtype == INT8 and name not in WITH_CODES):
        with pytest.raises(ValueError, match="state_dtype"):
            ours(name, weights(), state_dtype=dtype)
        return
    exact = outcome(stepped(ours(name, weights()), range(20)))[0]
    for path in ({}, {"foreach": True}):
        optimizer = stepped(ours(name, weights(), state_dtype=dtype, **path), range(20))
        assert 0 < error_of(optimizer, exact) < (0.1 if name == "Lion" else 0.03)


def test_the_state_takes_a_byte_a_number_and_a_step_is_one_pass():
    optimizer = stepped(AdamW(weights(BF16, [(64, 1024)]), **SMALL[0][1]), range(2))
    (state,) = optimizer.state.values()
    assert sum(each.nbytes for each in state.values()) < 2.04 * 64 * 1024
    with torch.profiler.profile() as recording:
        optimizer.step()
    assert not [each.name for each in recording.events() if each.name.startswith("aten::")]


@pytest.mark.parametrize("path", [{}, {"foreach": True}], ids=["fused", "foreach"])
def test_small_updates_add_up_only_when_rounded_at_random(path):
    for is_random, expected in ((True, 0.9), (False, 1.0)):
        weight = torch.ones(4096, dtype=BF16, requires_grad=True)
        optimizer = SGD([weight], lr=1e-4, stochastic_rounding=is_random, **path)
        weight.grad = torch.ones_like(weight)
        for _ in range(1000):
            optimizer.step()
        assert weight.double().mean().item() == pytest.approx(expected, abs=0.002)


def test_squares_that_are_tiny_beside_their_block_do_not_blow_a_step_up():
    weight = torch.zeros(4, 256, requires_grad=True)
    optimizer = AdamW([weight], lr=1, weight_decay=0, state_dtype=INT8)
    for step in range(200):
        before = weight.detach().clone()
        weight.grad = torch.logspace(0, -12, 256).repeat(4, 1) * (step % 10 == 0)
        optimizer.step()
        assert (weight - before).abs().max() < 3


@pytest.mark.parametrize("factor", [1e2, 1e3, 1e4])
def test_weights_beside_an_outlier_move_about_as_far_as_with_fp32_state(factor):
    def distance(**options):
        optimizer = AdamW([weight := torch.zeros(4, 256)], weight_decay=0, **options)
        for step in range(200):
            weight.grad = drawn((4, 256), step) + 1
            weight.grad[:, 0] *= factor
            optimizer.step()
        return weight[:, 1:].mean().item()

    assert distance(state_dtype=INT8) == pytest.approx(
        distance(), rel={1e2: 0.05, 1e3: 0.15, 1e4: 0.3}[factor]
    )


def test_the_number_of_threads_changes_no_bit():
    threads, runs = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        model = weights(BF16, [(100_003,), (301, 700), (2, 70_001)])
        runs.append(stepped(AdamW(model, **SMALL[0][1]), range(2)))
    torch.set_num_threads(threads)
    assert_same_bits(*runs)


@on_ranks(1, transports=ON_ACCELERATOR)
def test_the_accelerator_gives_the_bits_of_the_cpu():
    for name in WITH_CODES:
        for dtype, options in SMALL:
            runs = []
            for device in (accelerator.DEVICE, "cpu"):
                torch.set_default_device(device)
                runs.append(stepped(ours(name, weights(dtype), **options), range(3)))
            assert runs[0].implementation == "fused"
            assert_same_bits(*runs)


@on_ranks(2, 4, **SHARED)
def test_neither_the_ranks_nor_a_resume_under_another_layout_change_a_bit():
    hybrid = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("a", "b"))
    for index, (dtype, options) in enumerate(SMALL):
        alone = stepped(AdamW(weights(dtype), **options), range(4))
        model = on_shards(weights(dtype))
        optimizer = stepped(AdamW(model.parameters(), **options), range(2))
        shardine.save(f"at-{index}", {"model": model, "optimizer": optimizer})
        assert_same_bits(stepped(optimizer, range(2, 4)), alone)
        for layout in ({"mesh": hybrid}, {"strategy": "ddp"}):
            model = on_shards(weights(dtype), **layout)
            optimizer = AdamW(model.parameters(), **options)
            shardine.load(f"at-{index}", {"model": model, "optimizer": optimizer})
            assert_same_bits(stepped(optimizer, range(2, 4)), alone)


@on_ranks(2, **SHARED)
def test_the_state_converts_to_and_from_fp32_and_torchs():
    model = on_shards(weights())
    makers = {
        "int8": lambda: AdamW(model.parameters(), state_dtype=INT8),
        "bf16": lambda: AdamW(model.parameters(), state_dtype=BF16),
        "fp32": lambda: AdamW(model.parameters()),
        "torch": lambda: torch.optim.AdamW(model.parameters()),
    }
    exact = full(stepped(makers["torch"](), range(3)).state_dict()["state"])
    for saved, make_source in makers.items():
        source = stepped(make_source(), range(3))
        shardine.save(saved, {"optimizer": source})
        for kind, make in makers.items():
            by_file, by_dict, plain = make(), make(), makers["torch"]()
            shardine.load(saved, {"optimizer": by_file})
            by_dict.load_state_dict(copy.deepcopy(source.state_dict()))
            for optimizer in (by_file, by_dict):
                mean = optimizer.state_dict()["state"][1]["exp_avg"]
                stored = (mean["codes"] if isinstance(mean, dict) else mean).dtype
                assert stored == {"int8": INT8, "bf16": BF16}.get(kind, torch.float32)
                plain.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                for index, state in full(plain.state_dict()["state"]).items():
                    for key, value in state.items():
                        assert (value - exact[index][key]).norm() <= 0.05 * value.norm()
                stepped(optimizer, [3])


@on_ranks(2, **SHARED)
def test_torchs_distributed_checkpoints_keep_the_small_form():
    import torch.distributed.checkpoint as dcp

    model = on_shards(weights())
    first = stepped(AdamW(model.parameters(), state_dtype=INT8), range(2))
    dcp.save({"optim": states.get_optimizer_state_dict(model, first)}, checkpoint_id="saved")
    second, third = (AdamW(model.parameters(), state_dtype=INT8) for _ in range(2))
    model.zero_grad()
    wanted = {"optim": states.get_optimizer_state_dict(model, second)}
    dcp.load(wanted, checkpoint_id="saved")
    states.set_optimizer_state_dict(model, second, wanted["optim"])
    assert_same_bits(second, first)
    shardine.load("saved", {"optim": third})
    assert_same_bits(third, first)


def test_bad_options_and_bad_codes_are_refused():
    for model, options, fault in [
        (weights(), {"state_dtype": torch.float16}, "state_dtype"),
        (weights(torch.float64), {"state_dtype": INT8}, "parameter 0 is fp64"),
        (weights(torch.float16), {"stochastic_rounding": True}, "parameter 0 is fp16"),
        (weights(), {"state_dtype": INT8, "differentiable": True}, "differentiable"),
    ]:
        with pytest.raises(ValueError, match=fault):
            AdamW(model, **options)
    with pytest.raises(TypeError, match="must be a torch.dtype"):
        AdamW(weights(), state_dtype="int8")
    optimizer = stepped(AdamW(weights(), state_dtype=INT8), range(1))
    before, saved = outcome(optimizer), copy.deepcopy(optimizer.state_dict())
    saved["state"][1]["exp_avg"]["scales"] = torch.ones(7, 2)
    for each in (optimizer, torch.optim.AdamW(weights())):
        with pytest.raises(ValueError, match="scales.*Nothing was loaded"):
            each.load_state_dict(saved)
    assert_close(outcome(optimizer), before, rtol=0, atol=0)
