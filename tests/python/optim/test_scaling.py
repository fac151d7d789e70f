"""The loss scaler and clipping, against torch's."""

import copy
import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import shardine
from optimizers import new_parameters, ours, set_gradients, theirs

SETTINGS = {
    "init_scale": 1000.0,
    "growth_factor": 3.0,
    "backoff_factor": 0.25,
    "growth_interval": 2,
}
overflows = st.lists(
    st.tuples(st.sampled_from([1, 1, 1, math.inf, math.nan]), st.sampled_from([1, 1, -math.inf])),
    min_size=1,
    max_size=8,
)


def train(scaler_class, make, factors, clipping):
    parameters = new_parameters()
    in_step = {"max_grad_norm": 0.5} if clipping == "in the step" and make is ours else {}
    optimizers = [
        make("SGD", parameters[:1], lr=0.1, **in_step),
        make("AdamW", parameters[1:], lr=0.1),
    ]
    scaler = scaler_class("cpu", **SETTINGS)
    states = []
    for first, second in factors:
        losses = scaler.scale(
            [
                parameters[0].sin().sum() * first,
                (parameters[1].cos().sum() + parameters[2]) * second,
            ]
        )
        torch.autograd.backward(losses)
        if clipping and not in_step:
            scaler.unscale_(optimizers[0])
            torch.nn.utils.clip_grad_norm_(parameters[:1], 0.5)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        states.append(scaler.state_dict())
    return parameters, states, [state["step"] for state in optimizers[1].state.values()]


@pytest.mark.parametrize(
    ("scaler_class", "make"),
    [(shardine.GradScaler, ours), (shardine.GradScaler, theirs), (torch.amp.GradScaler, ours)],
)
@given(overflows, st.sampled_from([None, "before the step", "in the step"]))
def test_either_scaler_drives_either_optimizer_as_torch_does(scaler_class, make, factors, clipping):
    assert_close(
        train(scaler_class, make, factors, clipping),
        train(torch.amp.GradScaler, theirs, factors, clipping),
    )


def wrap_step(optimizer):
    optimizer.step = functools.wraps(optimizer.step)(lambda step=optimizer.step: step())


@pytest.mark.parametrize(
    ("prepare", "gradient"),
    [
        (lambda _: None, 8),
        (lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 9), 8),
        (lambda optimizer: optimizer.register_step_pre_hook(lambda *_: None), 1),
        (lambda optimizer: optimizer.register_step_post_hook(lambda *_: None), 1),
        (wrap_step, 1),
    ],
)
def test_the_step_unscales_by_itself_unless_other_code_may_read_the_gradients(prepare, gradient):
    weight = torch.zeros(3, requires_grad=True)
    optimizer = shardine.optim.SGD([weight], lr=1)
    prepare(optimizer)
    scaler = shardine.GradScaler("cpu", init_scale=8)
    scaler.scale(weight.sum()).backward()
    seen = []
    rule = optimizer._rule

    class Watched:
        def step(self, *arguments):
            seen.append(weight.grad[0].item())
            return rule.step(*arguments)

    optimizer._rule = Watched()
    scaler.step(optimizer)
    assert (weight[0], seen, weight.grad[0]) == (-1, [gradient], 1)


def test_float16_gradients_are_unscaled_in_the_step_but_not_in_place():
    weight = torch.zeros(3, dtype=torch.float16, requires_grad=True)
    optimizer = shardine.optim.SGD([weight], lr=1e9, master_weights=True)
    scaler = shardine.GradScaler("cpu")
    scaler.scale(weight.float().sum() * 1e-9).backward()
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert weight[0].item() == pytest.approx(-1, abs=0.01)


def test_state_dicts_swap_with_torchs_scaler():
    scaler, reference = shardine.GradScaler("cpu", **SETTINGS), torch.amp.GradScaler("cpu")
    scaler.set_growth_interval(7)
    scaler.update(torch.tensor(64.0))
    reference.load_state_dict(scaler.state_dict())
    resumed = shardine.GradScaler("cpu")
    resumed.load_state_dict(reference.state_dict())
    for each in (reference, copy.deepcopy(resumed)):
        assert (
            each.get_scale(),
            each.get_growth_factor(),
            each.get_backoff_factor(),
            each.get_growth_interval(),
        ) == (64, 3, 0.25, 7)
    with pytest.raises(RuntimeError, match="disabled"):
        resumed.load_state_dict(shardine.GradScaler(enabled=False).state_dict())


def test_a_disabled_scaler_passes_everything_through():
    weight = torch.zeros((), requires_grad=True)
    scaler = shardine.GradScaler(enabled=False)
    scaler.scale(weight * 2).backward()
    scaler.step(shardine.optim.SGD([weight], lr=1))
    scaler.update()
    assert (weight, scaler.get_scale(), scaler.is_enabled()) == (-2, 1, False)


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        (["unscale_", "unscale_"], "has already been called on this optimizer"),
        (["step", "unscale_"], "is being called after step"),
        (["step", "step"], "step.. has already been called"),
    ],
)
def test_refuses_calls_out_of_order(calls, message):
    optimizer = ours("SGD", new_parameters())
    scaler = shardine.GradScaler("cpu")
    with pytest.raises(RuntimeError, match="No inf checks"):
        scaler.update()
    getattr(scaler, calls[0])(optimizer)
    with pytest.raises(RuntimeError, match=message):
        getattr(scaler, calls[1])(optimizer)


@pytest.mark.parametrize("norm_type", [2, 1, 0, 0.5, 3, -1, math.inf, -math.inf, "inf"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("max_norm", [1e-3, 1e6])
def test_clips_by_norm_as_torch_does(norm_type, dtype, max_norm):
    results = []
    for clip in (shardine.clip_grad_norm_, torch.nn.utils.clip_grad_norm_):
        parameters = new_parameters(dtype)
        set_gradients(parameters[:2], 0)
        results.append((clip(iter(parameters), max_norm, norm_type), [p.grad for p in parameters]))
    assert_close(*results)


@pytest.mark.parametrize("norm_type", [2, 1, math.inf])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_refuses_a_norm_that_is_not_finite_and_changes_nothing(norm_type, value):
    parameters = new_parameters()
    set_gradients(parameters, 0)
    parameters[1].grad[5] = value
    before = parameters[0].grad.clone()
    with pytest.raises(RuntimeError, match="non-finite"):
        shardine.clip_grad_norm_(parameters, 1, norm_type, error_if_nonfinite=True)
    assert torch.equal(parameters[0].grad, before)


def test_clips_by_value_as_torch_does():
    actual, expected = new_parameters(), new_parameters()
    for parameters, clip in (
        (actual, shardine.clip_grad_value_),
        (expected, torch.nn.utils.clip_grad_value_),
    ):
        set_gradients(parameters, 0)
        clip(parameters, 0.3)
    assert_close([p.grad for p in actual], [p.grad for p in expected])


@pytest.mark.parametrize("factor", [1, math.inf])
def test_gradients_are_unscaled_after_a_step_as_torch_leaves_them(factor):
    def gradients(scaler_class, make):
        parameters = new_parameters()
        optimizer, scaler = make("AdamW", parameters), scaler_class("cpu")
        scaler.scale(parameters[0].sin().sum() + parameters[2] * factor).backward()
        scaler.step(optimizer)
        return [parameter.grad for parameter in parameters]

    assert_close(gradients(shardine.GradScaler, ours), gradients(torch.amp.GradScaler, theirs))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("case", ["plain", "twice", "shared", "lazy", "strided", "bfloat16"])
def test_a_step_that_stores_unscaled_gradients_unscales_each_once(case):
    dtypes = [torch.float32, torch.bfloat16 if case == "bfloat16" else torch.float32]
    first, second = (torch.zeros(37, dtype=dtype, requires_grad=True) for dtype in dtypes)
    parameters = [first, second, first] if case == "twice" else [first, second]
    optimizer = shardine.optim.SGD(parameters, lr=1, max_grad_norm=1e9)
    scaler = shardine.GradScaler("cpu", init_scale=4)
    scaler.scale(first.sum() + second.sum()).backward()
    original = first.grad
    if case == "shared":
        second.grad = first.grad
    elif case == "lazy":
        first.grad = original._lazy_clone()
    elif case == "strided":
        first.grad = torch.full((37, 2), 4.0)[:, 0]
    version = first.grad._version
    scaler.step(optimizer)
    assert first.tolist() == [-2 if case == "twice" else -1] * 37
    assert second.tolist() == [-1] * 37
    assert first.grad._version > version
    if case != "shared":  # torch too would unscale that one twice
        assert first.grad.tolist() == second.grad.tolist() == [1] * 37
    if case == "lazy":
        assert original.tolist() == [4] * 37
