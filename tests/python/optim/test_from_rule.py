"""The class that a rule gets when it has none in Python, tried on the rules that torch has."""

import inspect

import pytest
import torch
from torch.testing import assert_close

import shardine
from optimizers import every_optimizer, new_parameters, take_steps, theirs, with_state
from shardine.optim._from_rule import class_from_rule


def test_every_rule_of_the_table_has_a_public_class():
    names = shardine._C.rule_names()
    assert {*names, "Optimizer"} == set(shardine.optim.__all__)
    assert [getattr(shardine.optim, name).__name__ for name in names] == names


@every_optimizer
def test_it_has_torchs_defaults_and_follows_torch(name):
    actual, expected = new_parameters(), new_parameters()
    optimizer = take_steps(class_from_rule(name)(actual, **with_state(name)), range(4))
    reference = take_steps(theirs(name, expected), range(4))
    assert_close(actual, expected)
    beyond_torch = {"max_grad_norm": None, "master_weights": False, "state_dtype": None}
    beyond_torch |= {"stochastic_rounding": False, "step_in_backward": False}
    assert optimizer.defaults.items() <= (reference.defaults | beyond_torch).items()


def test_its_own_options_may_go_by_position_and_the_common_ones_by_keyword():
    cls = class_from_rule("Rprop")
    assert str(inspect.signature(cls)) == (
        "(params, lr=0.01, etas=(0.5, 1.2), step_sizes=(1e-06, 50.0), *, maximize=False, "
        "max_grad_norm=None, master_weights=False, state_dtype=None, stochastic_rounding=False, "
        "step_in_backward=False, foreach=None, differentiable=False)"
    )
    assert cls(new_parameters(), 0.5, max_grad_norm=2).param_groups[0]["lr"] == 0.5
    with pytest.raises(TypeError, match="momentum"):
        cls(new_parameters(), momentum=0.9)
    with pytest.raises(ValueError, match="Invalid learning rate"):
        cls(new_parameters(), -1)


def test_it_resumes_from_a_checkpoint(tmp_path):
    cls = class_from_rule("Adamax")
    first = take_steps(cls(new_parameters(), lr=0.1), range(2))
    shardine.save(tmp_path / "last", {"optimizer": first}, alone=True)
    parameters = first.param_groups[0]["params"]
    second = cls([p.detach().clone() for p in parameters])
    shardine.load(tmp_path / "last", {"optimizer": second}, alone=True)
    for optimizer in (first, second):
        take_steps(optimizer, [2])
    assert all(map(torch.equal, parameters, second.param_groups[0]["params"]))
