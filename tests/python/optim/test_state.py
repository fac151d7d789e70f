"""State dicts, and the rest of what a torch.optim.Optimizer offers."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler
from torch.testing import assert_close

import shardine
from optimizers import every_optimizer, new_parameters, options_of, ours, take_steps, theirs
from reference import TORCH_IS_NEW


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def weights(optimizer):
    return optimizer.param_groups[0]["params"]


@every_optimizer
@pytest.mark.parametrize(("first", "second"), [(ours, theirs), (theirs, ours)])
@settings(max_examples=6)
@given(st.data(), st.integers(0, 3))
def test_state_dicts_swap_with_torch(name, first, second, data, steps):
    options = data.draw(options_of(name))
    if name == "Adagrad" and not TORCH_IS_NEW:  # its own makes state only in the constructor
        steps += 1
    original = take_steps(first(name, new_parameters(torch.float64), **options), range(steps))
    resumed = second(
        name,
        copy.deepcopy(weights(original)),
        **{key: options[key] for key in options.keys() & {"initial_accumulator_value"}},
    )
    resumed.load_state_dict(through_a_file(original.state_dict()))
    assert_close(
        *(weights(take_steps(optimizer, range(5, 9))) for optimizer in (resumed, original)),
        rtol=1e-6,
        atol=1e-6,
    )


@every_optimizer
def test_loads_an_old_state_dict(name):
    original = take_steps(theirs(name, new_parameters()), range(2))
    saved = through_a_file(original.state_dict())
    for key in (
        "maximize",
        "foreach",
        "fused",
        "capturable",
        "differentiable",
        "decoupled_weight_decay",
        "amsgrad",
    ):
        saved["param_groups"][0].pop(key, None)
    for state in saved["state"].values():
        state.update({key: state[key].item() for key in state.keys() & {"eta", "mu", "mu_product"}})
        state.update({key: int(state[key]) for key in state.keys() & {"step"}})
    resumed = ours(name, copy.deepcopy(weights(original)), maximize=True)
    resumed.load_state_dict(saved)
    assert_close(*(weights(take_steps(optimizer, [7])) for optimizer in (resumed, original)))


def test_loading_keeps_how_the_step_runs_and_what_it_does_not_know():
    original = take_steps(theirs("Adam", new_parameters(), foreach=False), [0])
    original.state[weights(original)[0]]["note"] = "mine"
    original.param_groups[0].update(capturable=True, name="decayed", max_grad_norm=None, lr=-1e-9)
    resumed = ours("Adam", new_parameters(), max_grad_norm=2.0)
    resumed.load_state_dict(original.state_dict())
    assert resumed.implementation == "fused"
    assert (
        resumed.param_groups[0].items()
        >= {"max_grad_norm": 2.0, "name": "decayed", "capturable": False}.items()
    )
    assert resumed.state[weights(resumed)[0]]["note"] == "mine"
    take_steps(resumed, [1])
    assert original.state[weights(original)[0]]["step"] == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda saved: saved["state"][1].update(exp_avg=torch.ones(9)),
            r"parameter 'bias' has 'exp_avg' of shape \[9\], expected \[3\]",
        ),
        (lambda saved: saved["state"][1].pop("exp_avg_sq"), "parameter 'bias' lacks 'exp_avg_sq'"),
        (lambda saved: saved["state"][1].update(step=-1), "parameter 'bias' has -1 for 'step'"),
        (
            lambda saved: saved["state"][1].update(exp_avg=torch.ones(3) * 1j),
            "parameter 'bias' has 'exp_avg' of dtype",
        ),
        (
            lambda saved: saved["state"][1].update(mu_product=1.0),
            "parameter 'bias' has 'mu_product'",
        ),
        (lambda saved: saved["param_groups"][0].pop("betas"), "lacks 'betas'"),
        (lambda saved: saved["param_groups"][0].update(eps=-1), "Invalid epsilon"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"sizes \[1\]"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(damage, message):
    layer = torch.nn.Linear(2, 3)
    saved = take_steps(theirs("Adam", layer.parameters(), lr=0.5), [0, 1]).state_dict()
    optimizer = take_steps(ours("Adam", layer.named_parameters()), [2])
    before = copy.deepcopy(optimizer.state_dict())
    damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_float32_state_of_bfloat16_weights_comes_back_bit_for_bit():
    original = take_steps(
        ours("AdamW", new_parameters(torch.bfloat16), master_weights=True), range(3)
    )
    resumed = take_steps(
        ours("AdamW", copy.deepcopy(weights(original)), lr=0, master_weights=True), [0]
    )
    held = resumed.state_dict()
    resumed.load_state_dict(through_a_file(original.state_dict()))
    assert_close(
        *(take_steps(optimizer, [4]).state_dict()["state"] for optimizer in (resumed, original)),
        rtol=0,
        atol=0,
    )
    assert held["state"][0]["step"] == 1


@every_optimizer
def test_state_follows_its_parameter_and_counts_stay_on_the_host(name):
    layer = torch.nn.Linear(2, 3)
    optimizer = take_steps(ours(name, layer.parameters()), [0])
    saved = copy.deepcopy(optimizer.state_dict())

    def places():
        return {
            (value.device.type, value.dtype, value.dim() > 0)
            for value in optimizer.state[layer.bias].values()
        }

    counts = set() if name == "SGD" else {("cpu", torch.float32, False)}
    layer.double()
    take_steps(optimizer, [1]).move_state_to_host()
    assert places() == {("cpu", torch.float64, True)} | counts

    # The meta device stands for one that has no kernel.
    for parameter in layer.parameters():
        parameter.grad = None
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter.detach().to("meta")))
    assert take_steps(optimizer, [2]).implementation == "foreach"
    assert places() == {("meta", torch.float64, True)} | counts
    optimizer.load_state_dict(saved)
    assert places() == {("meta", torch.float64, True)} | counts


@every_optimizer
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))]
)
def test_a_copy_goes_on_as_the_original(name, duplicate):
    original = take_steps(ours(name, new_parameters(), max_grad_norm=1.0), [0])
    twin = duplicate(original)
    assert_close(
        *(weights(take_steps(optimizer, [1, 2])) for optimizer in (twin, original)), rtol=0, atol=0
    )


def test_runs_hooks_and_a_closure():
    (weight,) = new_parameters(shapes=[()])
    optimizer = shardine.optim.SGD([weight], lr=0.25)
    calls = []
    for kind in (
        "step_pre",
        "step_post",
        "state_dict_pre",
        "load_state_dict_pre",
        "load_state_dict_post",
    ):
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))

    def closure():
        calls.append("closure")
        loss = weight.square()
        loss.backward()
        return loss

    before = weight.item()
    with torch.no_grad():
        assert optimizer.step(closure).item() == pytest.approx(before**2)
    assert weight.item() == before / 2
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [
        "step_pre",
        "closure",
        "step_post",
        "state_dict_pre",
        "load_state_dict_pre",
        "load_state_dict_post",
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("lr", [float, torch.tensor])
def test_torchs_schedulers_work_unchanged(name, lr):
    results = []
    for make in (ours, theirs):
        optimizer = make(name, new_parameters(), lr=lr(0.1))
        optimizer.add_param_group({"params": new_parameters(), "weight_decay": 0.5, "lr": lr(0.2)})
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=8)
        for seed in range(7):
            take_steps(optimizer, [seed])
            scheduler.step()
        results.append([group["params"] for group in optimizer.param_groups])
    assert_close(*results)


def test_adamw_stays_decoupled_after_loading_adams_state():
    saved = take_steps(theirs("Adam", new_parameters(), weight_decay=0.5), range(2)).state_dict()
    actual, expected = ours("AdamW", new_parameters()), theirs("AdamW", new_parameters())
    for optimizer in (actual, expected):
        optimizer.load_state_dict(copy.deepcopy(saved))
        assert take_steps(optimizer, range(2)).param_groups[0]["decoupled_weight_decay"]
    assert_close(weights(actual), weights(expected))


@every_optimizer
def test_a_parameter_that_is_listed_twice_warns_and_steps_twice_as_in_torch(name):
    def stepped(make):
        parameters = new_parameters()
        with pytest.warns(UserWarning, match="duplicate parameters"):
            optimizer = make(name, [*parameters, parameters[0]], foreach=False)
        return weights(take_steps(optimizer, range(3)))

    assert_close(stepped(ours), stepped(theirs))
