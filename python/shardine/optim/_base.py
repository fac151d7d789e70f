"""What all optimizers share: torch's bookkeeping around the C++ step."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Literal, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardine import _C
from shardine._compat.dcp import let_checkpoints_lack
from shardine._compat.dynamo import never_compiled
from shardine._compat.optim import step_hooks
from shardine._former import all_current, follow_sharding

Groups = list[dict[str, Any]]

#: Those that torch's optimizers, and so their checkpoints, do not have.
_OWN_OPTIONS = frozenset({"master_weights", "max_grad_norm"})


def parameters_of(groups: Groups) -> list[Tensor]:
    return all_current([parameter for group in groups for parameter in group["params"]])


def distinct_parameters(groups: Groups) -> list[Tensor]:
    return list({id(parameter): parameter for parameter in parameters_of(groups)}.values())


def parameter_names(groups: Groups) -> list[str]:
    """For errors: by name if the optimizer was given names, else by position."""
    names = [
        name for group in groups for name in group.get("param_names", [None] * len(group["params"]))
    ]
    return [
        f"parameter {index}" if name is None else f"parameter {name!r}"
        for index, name in enumerate(names)
    ]


def _is_our_step(step: Any) -> bool:
    """torch's own wrappers, for profiling and for schedulers, read no gradients. Others may."""
    while step is not Optimizer.step:
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch.optim."):
            return False
        step = getattr(step, "__wrapped__", None)
    return True


def _have_own_gradients(parameters: list[Tensor]) -> bool:
    """Whether `.grad = None` does no more for them than it does for a plain tensor."""
    return not torch.overrides.has_torch_function(parameters) or all(
        cls in (Tensor, torch.nn.Parameter) or hasattr(cls, "_has_own_gradient")
        for cls in set(map(type, parameters))
    )


def _check_adams_tensors(group: dict[str, Any]) -> None:
    """torch's Adam refuses these, so a state dict with them could not be taken there."""
    first, second = (isinstance(beta, Tensor) for beta in group["betas"])
    if first != second:
        raise ValueError("[shardine.optim] betas must be either both floats or both Tensors.")
    for name, is_tensor in (("lr", isinstance(group["lr"], Tensor)), ("betas[0]", first)):
        if is_tensor and group["foreach"]:
            raise ValueError(
                f"[shardine.optim] {name} as a Tensor is not supported for capturable=False and "
                "foreach=True. Leave foreach out."
            )


class Optimizer(torch.optim.Optimizer):
    """The base of Shardine's optimizers, which add two options to torch's, for each group:

    `max_grad_norm` scales the gradients, in the step only, as `clip_grad_norm_` over all of the
    optimizer's parameters would. `master_weights` keeps fp32 weights and state for bf16 and fp16
    parameters.
    """

    _rule: ClassVar[_C.Rule]
    _unscaling = _C.Unscaling()

    _grad_norm: Tensor | None = None
    _keeps_loaded = False
    _has_repeats = False

    def __init__(self, params: ParamsT, arguments: dict[str, Any]) -> None:
        """`arguments` are the locals of a subclass's constructor."""
        defaults = {
            name: value
            for name, value in arguments.items()
            if name not in {"self", "params", "__class__"}
        }
        self._check(defaults)
        super().__init__(params, defaults)

    def _check(self, group: dict[str, Any]) -> None:
        self._rule.check(group)
        if group.get("fused") and group["differentiable"]:
            raise RuntimeError("[shardine.optim] `fused` does not support `differentiable`.")
        if group.get("fused") and group["foreach"]:
            raise RuntimeError("[shardine.optim] `fused` and `foreach` cannot be `True` together.")
        if "amsgrad" in group:
            _check_adams_tensors(group)
        if group.get("capturable"):
            raise ValueError(
                "[shardine.optim] capturable=True is not supported: step counts stay on the host. "
                "Step outside the CUDA graph, or use torch.optim."
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check({**self.defaults, **param_group})
        super().add_param_group(param_group)
        self._has_repeats |= len(set(param_group["params"])) != len(param_group["params"])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_has_repeats": self._has_repeats}

    @property
    def grad_norm(self) -> float | None:
        """The norm of all gradients before clipping, if the latest step clipped.

        Unlike the step, reading it waits for an accelerator.
        """
        return None if self._grad_norm is None else self._grad_norm.item()

    @property
    def implementation(self) -> Literal["fused", "foreach", "loop"]:
        """The slowest path that any parameter takes."""
        return self._rule.implementation(self.param_groups)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @never_compiled
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient, and leaves the gradients as they are."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._has_repeats:
            clipped = distinct_parameters(self.param_groups)
            for groups in self._rounds():
                self._grad_norm = self._rule.step(groups, self.state, self._unscaling, clipped)
        else:
            self._grad_norm = self._rule.step(self.param_groups, self.state, self._unscaling, None)
        return loss

    def _rounds(self) -> Iterable[Groups]:
        """torch steps a parameter as often as its group lists it. No round has one twice."""
        rounds: list[Groups] = []
        for index, group in enumerate(self.param_groups):
            counts = collections.Counter[int]()
            for parameter in group["params"]:
                if counts[id(parameter)] == len(rounds):
                    rounds.append([{**each, "params": []} for each in self.param_groups])
                rounds[counts[id(parameter)]][index]["params"].append(parameter)
                counts[id(parameter)] += 1
        return rounds

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's, but without a Python object for each gradient that it drops."""
        parameters = parameters_of(self.param_groups)
        if set_to_none and _have_own_gradients(parameters):
            _C.drop_gradients(parameters)
        else:
            super().zero_grad(set_to_none)

    def _can_unscale(self) -> bool:
        """Whether nothing but our own step will read the gradients."""
        is_unhooked = all(hasattr(hook, "reads_no_gradient_values") for hook in step_hooks(self))
        return is_unhooked and _is_our_step(vars(self).get("step", type(self).step))

    def move_state_to_host(self) -> None:
        """Frees its device memory. The next step brings the state back."""
        if self._grad_norm is not None:
            self._grad_norm = self._grad_norm.cpu()
        for state in self.state.values():
            for key, value in state.items():
                if isinstance(value, Tensor):
                    state[key] = value.cpu()

    def state_dict(self) -> dict[str, Any]:
        if "torch.distributed.checkpoint" in sys.modules:
            let_checkpoints_lack(_OWN_OPTIONS)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies the state to where each parameter is, or raises and changes nothing."""
        follow_sharding(self)
        fitted: dict[Tensor, dict[str, Any]] = {}

        # torch would cast the state to the parameters' dtype, so it is taken out of its hands.
        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._rule.loaded_groups(self.param_groups, saved["param_groups"])
            rest = dict(saved["state"])
            members = [(key, group) for group in groups for key in group["params"]]
            for (key, group), parameter, name in zip(
                members,
                parameters_of(self.param_groups),
                parameter_names(self.param_groups),
                strict=True,
            ):
                if key in rest:
                    fitted[parameter] = self._rule.fitted(
                        group, name, parameter, dict(rest.pop(key)), self._keeps_loaded
                    )
            return {"state": rest, "param_groups": groups}

        def put_state(_: object) -> None:
            for parameter in parameters_of(self.param_groups):
                _C.forget_master(parameter)
            self.state.update(fitted)

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @contextlib.contextmanager
    def _keeping_loaded_tensors(self) -> Iterator[None]:
        """For state that nothing else holds, which then need not exist twice."""
        self._keeps_loaded = True
        try:
            yield
        finally:
            del self._keeps_loaded
