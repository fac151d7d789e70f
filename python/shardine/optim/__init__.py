"""torch.optim's optimizers, with its signatures and state dicts, each in one pass over memory.

A class here is only torch's signature. Its equations are in `include/shardine/optim/rules/`, and a
rule that torch does not have needs no class here.
"""

from collections.abc import Iterator as _Iterator
from typing import Any as _Any

from torch import Tensor as _Tensor
from torch import dtype as _dtype
from torch.optim.optimizer import ParamsT as _Params

from shardine import _C
from shardine.optim import _base
from shardine.optim._base import Optimizer
from shardine.optim._from_rule import class_from_rule as _class_from_rule

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
]

_Number = float | _Tensor


class SGD(Optimizer):
    """Stochastic gradient descent. See `torch.optim.SGD`, and `Optimizer`."""

    _rule = _C.Rule("SGD")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: _Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())

    def _rounds(self) -> _Iterator[_base.Groups]:
        """In its first step, torch's SGD starts the momentum anew for each listing."""
        had_momentum = {
            id(each) for each, state in self.state.items() if "momentum_buffer" in state
        }
        for groups in super()._rounds():
            for parameter in _base.parameters_of(groups):
                if id(parameter) not in had_momentum:
                    self.state.get(parameter, {}).pop("momentum_buffer", None)
            yield groups


class Adam(Optimizer):
    """Adam. See `torch.optim.Adam`, and `Optimizer`."""

    _rule = _C.Rule("Adam")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 1e-3,
        betas: tuple[_Number, _Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())


class AdamW(Optimizer):
    """Adam with decoupled weight decay. See `torch.optim.AdamW`, and `Optimizer`."""

    _rule = _C.Rule("AdamW")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 1e-3,
        betas: tuple[_Number, _Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        # torch's AdamW keeps this key, which lets its Adam load the state.
        super().__init__(params, {**locals(), "decoupled_weight_decay": True})

    def __setstate__(self, state: dict[str, _Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # they may come from Adam's state dict
            group["decoupled_weight_decay"] = True


class NAdam(Optimizer):
    """Adam with Nesterov momentum. See `torch.optim.NAdam`, and `Optimizer`."""

    _rule = _C.Rule("NAdam")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())


class RAdam(Optimizer):
    """Rectified Adam. See `torch.optim.RAdam`, and `Optimizer`."""

    _rule = _C.Rule("RAdam")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Adamax(Optimizer):
    """Adam on the infinity norm. See `torch.optim.Adamax`, and `Optimizer`."""

    _rule = _C.Rule("Adamax")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Adagrad(Optimizer):
    """Adagrad. See `torch.optim.Adagrad`, and `Optimizer`."""

    _rule = _C.Rule("Adagrad")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Adadelta(Optimizer):
    """Adadelta. See `torch.optim.Adadelta`, and `Optimizer`."""

    _rule = _C.Rule("Adadelta")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())


class RMSprop(Optimizer):
    """RMSprop. See `torch.optim.RMSprop`, and `Optimizer`."""

    _rule = _C.Rule("RMSprop")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Rprop(Optimizer):
    """Resilient backpropagation. See `torch.optim.Rprop`, and `Optimizer`."""

    _rule = _C.Rule("Rprop")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())


class ASGD(Optimizer):
    """Averaged stochastic gradient descent. See `torch.optim.ASGD`, and `Optimizer`."""

    _rule = _C.Rule("ASGD")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Adafactor(Optimizer):
    """Adafactor, with the result of unsharded weights. See `torch.optim.Adafactor`."""

    _rule = _C.Rule("Adafactor")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())


class Muon(Optimizer):
    """Muon, for matrices. One rank orthogonalizes each. See `torch.optim.Muon`."""

    _rule = _C.Rule("Muon")

    def __init__(
        self,
        params: _Params,
        lr: _Number = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: _dtype | None = None,
        stochastic_rounding: bool = False,
        step_in_backward: bool = False,
    ) -> None:
        super().__init__(params, locals())


for _name in _C.rule_names():
    if _name not in __all__:
        globals()[_name] = _class_from_rule(_name)
        __all__ += [_name]
