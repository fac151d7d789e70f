"""The table of optimizers that every property test runs through."""

import pytest
import torch
from hypothesis import strategies as st

import shardine


def _among(*values):
    return st.sampled_from(values)


_COMMON = {
    "lr": _among(0.003, 0.1, torch.tensor(0.02, dtype=torch.float64)),
    "maximize": st.booleans(),
}
_DECAY = {"weight_decay": _among(0, 0.1)}
_EPS = {"eps": _among(1e-8, 1e-3)}
_MOMENTS = {"betas": _among((0.9, 0.999), (0.3, 0.8), (0.0, 0.9)), **_EPS, **_DECAY}
_DECOUPLED = {"decoupled_weight_decay": st.booleans()}

_OPTIONS = {
    "SGD": {
        "momentum": _among(0, 0.9),
        "dampening": _among(0, 0.3),
        "nesterov": st.booleans(),
        **_DECAY,
    },
    "Adam": {"amsgrad": st.booleans(), **_MOMENTS, **_DECOUPLED},
    "AdamW": {"amsgrad": st.booleans(), **_MOMENTS},
    "NAdam": {"momentum_decay": _among(0.004, 0.5), **_MOMENTS, **_DECOUPLED},
    "RAdam": {**_MOMENTS, **_DECOUPLED},
    "Adamax": _MOMENTS,
    "Adagrad": {
        "lr_decay": _among(0, 0.2),
        "initial_accumulator_value": _among(0, 0.5),
        **_EPS,
        **_DECAY,
    },
    "Adadelta": {"rho": _among(0.9, 0.4), **_EPS, **_DECAY},
    "RMSprop": {
        "alpha": _among(0.99, 0.7),
        "momentum": _among(0, 0.5),
        "centered": st.booleans(),
        **_EPS,
        **_DECAY,
    },
    "Rprop": {
        "etas": _among((0.5, 1.2), (0.2, 2.0)),
        "step_sizes": _among((1e-6, 50), (0.01, 0.15)),
    },
    "ASGD": {
        "lambd": _among(1e-4, 0.3),
        "alpha": _among(0.75, 0.2),
        "t0": _among(1e6, 2),
        **_DECAY,
    },
}
NAMES = list(_OPTIONS)
every_optimizer = pytest.mark.parametrize("name", NAMES)
PATHS = {"fused": {}, "foreach": {"foreach": True}, "loop": {"foreach": False}}


def options_of(name):
    drawn = st.fixed_dictionaries(_COMMON | _OPTIONS[name])
    return drawn.map(lambda o: o | {"momentum": 0.9, "dampening": 0} if o.get("nesterov") else o)


def ours(name, parameters, **options):
    return getattr(shardine.optim, name)(parameters, **with_state(name) | options)


def theirs(name, parameters, **options):
    return getattr(torch.optim, name)(parameters, **with_state(name) | options)


def with_state(name):
    return {"momentum": 0.9} if name == "SGD" else {}


def new_parameters(dtype=torch.float32, shapes=((5, 7), (37,), ())):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def set_gradients(parameters, seed):
    """Values that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(1000 + seed)
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape, generator=generator).bfloat16().to(parameter)


def take_steps(optimizer, seeds):
    for seed in seeds:
        set_gradients([p for group in optimizer.param_groups for p in group["params"]], seed)
        optimizer.step()
    return optimizer
