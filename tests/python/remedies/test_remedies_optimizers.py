"""After an error of an optimizer, a clip or a scaler, each remedy steps as torch does."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardine
from ranks import on_ranks
from reference import assert_reference, full_of, mlp, plain_loop


def refused(message):
    return pytest.raises((RuntimeError, ValueError), match=message)


def leaf(values=None):
    return nn.Parameter(torch.arange(4.0) if values is None else values)


def stepped(optimizer):
    optimizer.zero_grad()
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    sum((each - 5).abs().square().sum() for each in parameters).backward()
    optimizer.step()
    return [each.detach().clone() for each in parameters]


def assert_steps_as_torch(optimizer):
    """For an Adam without state."""
    copies = [leaf(each.detach().clone()) for each in optimizer.param_groups[0]["params"]]
    assert_close(stepped(optimizer), stepped(torch.optim.Adam(copies)))


def an_odd_parameter_is_cloned_or_cast():
    for message, values, mend in [
        ("share one memory location. Clone it", torch.ones(1).expand(4), torch.clone),
        ("Optimizers update plain dense", (torch.ones(4) * 1j).conj(), torch.clone),
        ("Optimizers update plain dense", torch.ones(4).to(torch.float8_e5m2), torch.Tensor.float),
    ]:
        print(message, values.dtype)
        weight = leaf(values)
        weight.grad = torch.ones(4).to(values.dtype)
        with refused(message):
            shardine.optim.Adam([weight]).step()
        assert_steps_as_torch(shardine.optim.Adam([leaf(mend(weight.detach()))]))


def a_resized_parameter_gets_new_gradients_and_a_new_optimizer():
    weight = leaf()
    optimizer = shardine.optim.Adam([weight])
    weight.sum().backward()
    weight.data = torch.ones(6)
    with refused("but its gradient has.*Call zero_grad"):
        optimizer.step()
    assert_steps_as_torch(optimizer)
    weight.data = torch.ones(3)
    with refused("but its state has.*Make a new optimizer"):
        stepped(optimizer)
    assert_steps_as_torch(shardine.optim.Adam([weight]))


def a_sparse_gradient_gets_another_optimizer_or_becomes_dense():
    def after_a_step(package, name, is_dense=False, **options):
        weight = leaf(torch.ones(4, 2))
        nn.functional.embedding(torch.tensor([1, 1, 3]), weight, sparse=True).sum().backward()
        weight.grad = weight.grad.to_dense() if is_dense else weight.grad
        getattr(package.optim, name)([weight], lr=0.1, **options).step()
        return weight

    for name, options in [("Adam", {}), ("Adagrad", {"weight_decay": 0.1})]:
        with refused("has a sparse gradient.*Use SGD, or Adagrad without weight_decay, or.*dense"):
            after_a_step(shardine, name, **options)
    for name, is_dense in [("SGD", False), ("Adagrad", False), ("Adam", True)]:
        assert_close(after_a_step(shardine, name, is_dense), after_a_step(torch, name, True))


def a_differentiable_step_gets_a_clone():
    def step(weight):
        weight.grad = torch.ones(4)
        shardine.optim.SGD([weight], lr=0.5, weight_decay=0.5, differentiable=True).step()
        return weight

    weight = leaf()
    with refused("a differentiable step cannot change in place. Pass a clone"):
        step(weight)
    (after := step(weight.clone())).sum().backward(inputs=[weight])
    assert_close(after, 0.75 * weight - 0.5)
    assert_close(weight.grad, torch.full((4,), 1.75))  # it was 1 before


def a_refused_option_is_left_out():
    for message, wrong, right in [
        ("capturable=True is not supported", {"capturable": True}, {}),
        ("Leave foreach out", {"foreach": True}, {"lr": torch.tensor(1e-3)}),
    ]:
        with refused(message):
            shardine.optim.Adam([leaf()], **wrong, **right)
        assert_steps_as_torch(shardine.optim.Adam([leaf()], **right))


def the_state_of_the_same_kind_and_order_is_loaded():
    weights = [leaf(), leaf(torch.ones(3))]
    optimizer = shardine.optim.Adam(weights)
    for kind, order in [(torch.optim.SGD, 1), (torch.optim.Adam, -1)]:
        stepped(other := kind(copy.deepcopy(weights)[::order]))
        with refused("another kind of optimizer|the saved state of"):
            optimizer.load_state_dict(other.state_dict())
    stepped(same := torch.optim.Adam(weights, lr=0.3))
    optimizer.load_state_dict(copy.deepcopy(same.state_dict()))
    expected = stepped(copy.deepcopy(same))
    assert_close(stepped(optimizer), expected)


def odd_gradients_are_clipped_by_norm():
    for gradient in (torch.ones(4) * 1j, torch.ones(4).to_sparse()):
        weight = leaf(torch.ones(4, dtype=gradient.dtype))
        weight.grad = gradient.clone()
        with refused("cannot be clipped by value. Clip by norm"):
            shardine.clip_grad_value_([weight], 0.1)
        assert shardine.clip_grad_norm_([weight], 1.0) == 2
        assert_close(weight.grad.to_dense(), gradient.to_dense() / 2)


def a_step_with_a_non_finite_norm_is_skipped_or_allowed():
    def loop(trainee):
        parameters = list(trainee.model.parameters())
        clip = shardine.clip_grad_norm_ if trainee.is_sharded else nn.utils.clip_grad_norm_
        for is_skipped in (True, False):
            (trainee.loss(0) * torch.nan).backward()
            with refused("non-finite"):
                clip(parameters, 1.0, error_if_nonfinite=True)
            if not is_skipped:
                assert full_of(clip(parameters, 1.0, error_if_nonfinite=False)).isnan()
            plain_loop(trainee)

    assert_reference(mlp, loop)


def fp16_parameters_become_fp32_or_the_step_clips():
    def scaled(dtype, **options):
        weight, scaler = leaf(torch.zeros(4, dtype=dtype)), shardine.GradScaler("cpu", 128)
        scaler.scale(weight.float().sum()).backward()
        return weight, scaler, shardine.optim.SGD([weight], lr=1, **options)

    weight, scaler, optimizer = scaled(torch.float16, max_grad_norm=1.0)
    with refused("unscale FP16 gradients.*in fp32, or.*max_grad_norm"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert weight.tolist() == pytest.approx([-0.5] * 4, abs=1e-3)
    weight, scaler, optimizer = scaled(torch.float32)
    scaler.unscale_(optimizer)
    shardine.clip_grad_norm_([weight], 1.0)
    scaler.step(optimizer)
    assert weight.tolist() == pytest.approx([-0.5] * 4, abs=1e-3)


def a_scaler_goes_on_in_the_right_order():
    for message, before, mistake, rest in [
        ("No inf checks.*Call step", [], "update", ["step", "update"]),
        ("No inf checks.*or unscale_", [], "update", ["unscale_", "step", "update"]),
        ("has already been called", ["unscale_"], "unscale_", ["step", "update"]),
        ("is being called after step", ["step"], "unscale_", ["update"]),
        ("has already been called", ["step"], "step", ["update"]),
        ("only between iterations. Call update", ["step"], "copy", ["update", "copy"]),
    ]:
        print(message, mistake)
        weight, scaler = leaf(torch.zeros(())), shardine.GradScaler("cpu", 4, growth_interval=1)
        optimizer = shardine.optim.SGD([weight], lr=1)
        calls = {
            "step": functools.partial(scaler.step, optimizer),
            "unscale_": functools.partial(scaler.unscale_, optimizer),
            "update": scaler.update,
            "copy": functools.partial(copy.deepcopy, scaler),
        }
        scaler.scale(weight * 3).backward()
        for name in before:
            calls[name]()
        with pytest.raises((RuntimeError, AssertionError), match=message):
            calls[mistake]()
        for name in rest:
            calls[name]()
        assert (weight.item(), scaler.get_scale()) == (-3, 8)


CASES = [
    an_odd_parameter_is_cloned_or_cast,
    a_resized_parameter_gets_new_gradients_and_a_new_optimizer,
    a_sparse_gradient_gets_another_optimizer_or_becomes_dense,
    a_differentiable_step_gets_a_clone,
    a_refused_option_is_left_out,
    the_state_of_the_same_kind_and_order_is_loaded,
    odd_gradients_are_clipped_by_norm,
    a_step_with_a_non_finite_norm_is_skipped_or_allowed,
    fp16_parameters_become_fp32_or_the_step_clips,
    a_scaler_goes_on_in_the_right_order,
]


@on_ranks(2, transports=("shared",))
def test_a_refused_step_names_the_remedy_and_works_with_it():
    for case in CASES:
        case()
