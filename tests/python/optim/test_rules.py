"""Each rule against torch.optim."""

import inspect
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import shardine
from optimizers import (
    NAMES,
    PATHS,
    every_optimizer,
    new_parameters,
    options_of,
    ours,
    set_gradients,
    take_steps,
    theirs,
)

LAYOUTS = {
    "contiguous": torch.clone,
    "transposed": lambda t: (
        t.transpose(0, -1).clone(memory_format=torch.contiguous_format).transpose(0, -1)
    ),
    "gaps": lambda t: torch.stack([t, t, t], -1)[..., 1],
}
shapes = st.lists(st.sampled_from([1, 2, 5, 7, 33, 0]), max_size=3).map(tuple)
layouts = st.sampled_from(list(LAYOUTS))
tensors = st.tuples(shapes, layouts, layouts, st.sets(st.integers(0, 7), max_size=3))


@every_optimizer
@given(
    st.data(),
    st.lists(tensors, min_size=1, max_size=4),
    st.sampled_from([torch.float64, torch.complex128]),
    st.sampled_from(list(PATHS)),
)
def test_follows_torch_for_any_options_shapes_and_strides(name, data, specs, dtype, path):
    groups = [data.draw(options_of(name)) for _ in range(2)]
    if path == "foreach":
        groups = [group | {"lr": float(group["lr"])} for group in groups]
    # torch reads this one from the constructor alone.
    common = {
        key: group.pop(key)
        for group in groups
        for key in group.keys() & {"initial_accumulator_value"}
    }
    torch.manual_seed(0)
    expected = [torch.randn(shape, dtype=dtype) for shape, *_ in specs]
    actual = [
        LAYOUTS[spec[1]](tensor) if tensor.dim() else tensor.clone()
        for tensor, spec in zip(expected, specs, strict=True)
    ]
    reference = theirs(
        name, [{"params": expected[i::2], **groups[i]} for i in range(2)], **common, foreach=False
    )
    optimizer = ours(
        name, [{"params": actual[i::2], **groups[i]} for i in range(2)], **common, **PATHS[path]
    )
    assert optimizer.implementation == path
    for step in range(8):
        for a, b, (_, _, layout, idle) in zip(actual, expected, specs, strict=True):
            b.grad = None if step in idle else torch.randn_like(b)
            a.grad = (
                None if step in idle else LAYOUTS[layout](b.grad) if b.dim() else b.grad.clone()
            )
        optimizer.step()
        reference.step()
    # torch keeps NAdam's and ASGD's scalars in float32.
    tolerance = 1e-6 if name in {"NAdam", "ASGD"} else 1e-10
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    for a, b in zip(actual, expected, strict=True):
        assert_close(optimizer.state[a], reference.state[b], rtol=tolerance, atol=tolerance)


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rounds_one_float32_step_to_the_parameters_dtype(name, dtype, layout):
    wide = torch.promote_types(dtype, torch.float32)
    actual = [LAYOUTS[layout](p.detach()) for p in new_parameters(dtype, [(41, 29), (3,)])]
    expected = [p.to(wide, copy=True) for p in actual]
    optimizer = take_steps(ours(name, actual, lr=0.125), [0])
    take_steps(theirs(name, expected, lr=0.125), [0])
    assert_close(actual, [p.to(dtype) for p in expected])
    assert {t.dtype for t in optimizer.state[actual[0]].values() if t.dim()} == {dtype}


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("path", PATHS)
def test_master_weights_follow_a_float32_run(name, dtype, path):
    actual = new_parameters(dtype, [(41, 29), ()])
    expected = [p.detach().float() for p in actual]
    optimizer = take_steps(ours(name, actual, master_weights=True, **PATHS[path]), range(8))
    take_steps(theirs(name, expected), range(8))
    masters = [optimizer.state[p]["master"] for p in actual]
    assert_close(masters, expected)
    assert_close(actual, [master.to(dtype) for master in masters], rtol=0, atol=0)


@pytest.mark.parametrize("path", PATHS)
def test_master_weights_lose_no_write(path):
    weight = torch.ones(3, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    optimizers = [
        shardine.optim.SGD([weight], lr=lr, master_weights=True, **PATHS[path])
        for lr in (1e-4, 3e-4)
    ]
    for step in range(1000):
        if step == 500:
            weight.data[0] = 0.25
        for optimizer in optimizers:
            optimizer.step()
    assert_close(
        optimizers[0].state[weight]["master"], torch.tensor([0.05, 0.6, 0.6]), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0}),
        ("SGD", {"nesterov": True}),
        ("Adagrad", {"lr_decay": 0.1, "maximize": True}),
    ],
)
@pytest.mark.parametrize("path", PATHS)
def test_sparse_gradients_work_where_torchs_do(name, options, path):
    tables = []
    for make, extra in ((ours, PATHS[path]), (theirs, {})):
        torch.manual_seed(0)
        table = torch.nn.Embedding(9, 4, sparse=True)
        optimizer = make(name, table.parameters(), lr=0.1, **options, **extra)
        for rows in ([1, 1, 3], [3, 8], [], [0]):
            optimizer.zero_grad()
            table(torch.tensor(rows, dtype=torch.long)).square().sum().backward()
            optimizer.step()
        tables.append(table.weight)
    assert_close(*tables)


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"SGD", "Adagrad"}))
def test_other_rules_refuse_sparse_gradients_and_change_nothing(name):
    layer = torch.nn.Linear(3, 3)
    optimizer = ours(name, layer.named_parameters())
    layer.weight.grad, layer.bias.grad = torch.ones(3, 3), torch.ones(3).to_sparse()
    before = layer.weight.clone()
    with pytest.raises(RuntimeError, match="parameter 'bias'.*does not support sparse gradients"):
        optimizer.step()
    assert torch.equal(layer.weight, before)
    assert not optimizer.state


@every_optimizer
def test_a_differentiable_step_has_the_right_derivatives(name):
    def two_steps(start, gradient, lr):
        parameter = start.clone()
        optimizer = ours(
            name, [parameter], lr=0.1 if name in {"Rprop", "ASGD"} else lr, differentiable=True
        )
        for _ in range(2):
            parameter.grad = gradient * parameter.clone()
            optimizer.step()
        assert optimizer.implementation == "loop"
        return parameter

    inputs = [
        torch.tensor(value, dtype=torch.float64, requires_grad=True)
        for value in ([0.7, -1.3], [0.4, 0.9], 0.1)
    ]
    expected = inputs[0].detach().clone()
    reference = theirs(name, [expected], lr=0.1)
    for _ in range(2):
        expected.grad = inputs[1].detach() * expected
        reference.step()
    assert_close(two_steps(*inputs), expected)
    assert torch.autograd.gradcheck(two_steps, inputs)


def test_a_differentiable_nadam_has_torchs_derivative_for_its_mu_product():
    def derivative(make):
        parameter = torch.tensor([0.7, -1.3], dtype=torch.float64, requires_grad=True).clone()
        product = torch.tensor(0.6, dtype=torch.float64, requires_grad=True)
        optimizer = make("NAdam", [parameter], lr=0.1, differentiable=True)
        optimizer.state[parameter] = {
            "step": torch.tensor(3.0),
            "mu_product": product.clone(),
            "exp_avg": torch.full_like(parameter, 0.2),
            "exp_avg_sq": torch.full_like(parameter, 0.3),
        }
        parameter.grad = parameter.detach().sin()
        optimizer.step()
        return parameter, torch.autograd.grad(parameter.sum(), product)

    assert_close(derivative(ours), derivative(theirs))


@every_optimizer
@pytest.mark.parametrize("path", PATHS)
def test_max_grad_norm_is_torchs_clipping_before_the_step(name, path):
    actual, expected = new_parameters(), new_parameters()
    optimizer = ours(
        name, [{"params": actual[:1]}, {"params": actual[1:]}], max_grad_norm=8.5, **PATHS[path]
    )
    reference = theirs(name, expected)
    norms = []
    for seed in range(6):
        take_steps(optimizer, [seed])
        set_gradients(expected, seed)
        assert torch.equal(actual[0].grad, expected[0].grad)
        norms.append(torch.nn.utils.clip_grad_norm_(expected, 8.5).item())
        reference.step()
        assert optimizer.grad_norm == pytest.approx(norms[-1])
    assert min(norms) < 8.5 < max(norms)
    assert_close(actual, expected)


@every_optimizer
def test_has_torchs_signature(name):
    def described(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    assert described(getattr(shardine.optim, name))[:-5] == described(getattr(torch.optim, name))
    assert (
        ours(name, new_parameters()).defaults.items()
        >= theirs(name, new_parameters()).defaults.items()
    )


def torchs_cases(name):
    from torch.testing._internal.common_optimizers import optim_db

    return next(info for info in optim_db if info.optim_cls.__name__ == name)


@every_optimizer
@pytest.mark.parametrize("path", PATHS)
def test_follows_torch_on_torchs_own_inputs(name, path):
    cases = torchs_cases(name).optim_inputs_func(device="cpu", dtype=torch.float32)
    assert cases
    for case in cases:
        actual, expected = new_parameters(), new_parameters()
        take_steps(getattr(shardine.optim, name)(actual, **case.kwargs, **PATHS[path]), range(8))
        take_steps(getattr(torch.optim, name)(expected, **case.kwargs), range(8))
        assert_close(actual, expected, msg=lambda text, case=case: f"{case.desc}: {text}")


@every_optimizer
def test_raises_on_torchs_own_error_cases(name):
    cases = torchs_cases(name).optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert cases
    for case in cases:
        given_input = case.optimizer_error_input
        parameters = new_parameters() if given_input.params is None else given_input.params
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(case.error_type, match=case.error_regex):
                getattr(shardine.optim, name)(parameters, **given_input.kwargs).step()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_grad_norm": -1}, ValueError, "Invalid max_grad_norm value: -1"),
        ({"max_grad_norm": float("nan")}, ValueError, "max_grad_norm must be a number or None"),
        ({"lr": "0.1"}, TypeError, "lr must be a number"),
        ({"betas": (0.9,)}, ValueError, "betas must be a pair"),
        ({"fused": True, "foreach": True}, RuntimeError, "cannot be `True` together"),
        ({"capturable": True}, ValueError, "step counts stay on the host"),
    ],
)
def test_refuses_bad_options_in_any_group(options, error, message):
    with pytest.raises(error, match=message):
        shardine.optim.Adam(new_parameters(), **options)
    optimizer = shardine.optim.Adam(new_parameters())
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": new_parameters(), **options})
    assert len(optimizer.param_groups) == 1
