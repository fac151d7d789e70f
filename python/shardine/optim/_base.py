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
from shardine.optim import _in_backward, _small_state

Groups = list[dict[str, Any]]

#: Those that torch's optimizers, and so their checkpoints, do not have.
_OWN_OPTIONS = frozenset(
    {"master_weights", "max_grad_norm", "state_dtype", "step_in_backward", "stochastic_rounding"}
    | {"differentiable", "foreach", "maximize"}  # which its Muon lacks
)

_small_state.let_torch_load_it()


def with_closure(args: Any, kwargs: dict[str, Any], wrap: Callable[[Any], Any]) -> Any:
    """The arguments of a step with its closure wrapped, or None if it has none."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": wrap(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap(args[1]), *args[2:]), kwargs
    return None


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
    """The base of Shardine's optimizers, which add these options to torch's, for each group:

    `max_grad_norm` scales the gradients, in the step only, as `clip_grad_norm_` over all of the
    optimizer's parameters would. `master_weights` keeps fp32 weights and state for bf16 and fp16
    parameters. `state_dtype` keeps the state as `torch.bfloat16` or `torch.int8`.
    `stochastic_rounding` trains bf16 weights with no fp32 copy. `step_in_backward` steps each
    parameter as soon as its gradient is reduced, and keeps no gradient; `step()` closes the step.
    """

    _rule: ClassVar[_C.Rule]
    _unscaling = _C.Unscaling()

    _grad_norm: Tensor | None = None
    _keeps_loaded = False
    _has_repeats = False
    _backward_steps: _C.BackwardSteps | None = None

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
        parameters = parameters_of([param_group])
        has_repeats = len(set(parameters)) != len(parameters)
        try:
            names = parameter_names(self.param_groups)[-len(parameters) :]
            for name, parameter in zip(names, parameters, strict=False):
                self._rule.check_parameter(param_group, name, parameter)
            if has_repeats and param_group.get("step_in_backward"):
                raise ValueError(
                    "[shardine.optim] step_in_backward steps each parameter once, and this group "
                    "lists one twice. List it once."
                )
        except ValueError:
            self.param_groups.pop()
            raise
        self._has_repeats |= has_repeats
        self._hook_groups(len(self.param_groups) - 1)

    def _hook_groups(self, first: int = 0) -> None:
        for index in range(first, len(self.param_groups)):
            if self.param_groups[index].get("step_in_backward"):
                self._backward_steps = self._backward_steps or _C.BackwardSteps()
                _in_backward.hook_group(self, index)

    def _step_in_backward(self, parameter: Tensor, group: int, index: int, position: int) -> None:
        assert self._backward_steps is not None
        alone = self.param_groups[group] | {"params": [parameter]}
        if names := alone.get("param_names"):
            alone["param_names"] = [names[index]]
        self._backward_steps.run(
            position,
            group,
            self._rule.values(alone),
            any(each.get("max_grad_norm") is not None for each in self.param_groups),
            lambda: self._rule.step([alone], self.state, _C.Unscaling(), None, position),
        )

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
        if self._backward_steps:
            self._backward_steps.close(list(map(self._rule.values, self.param_groups)))
        self._hook_groups()  # for what has been thawed, copied or switched on since
        if self._has_repeats:
            clipped = distinct_parameters(self.param_groups)
            for groups in self._rounds():
                self._grad_norm = self._rule.step(groups, self.state, self._unscaling, clipped, 0)
        else:
            self._grad_norm = self._rule.step(
                self.param_groups, self.state, self._unscaling, None, 0
            )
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
        if self._backward_steps:
            self._backward_steps.refuse_half_step()
        if "torch.distributed.checkpoint" in sys.modules:
            let_checkpoints_lack(_OWN_OPTIONS)
        saved = super().state_dict()
        states = saved["state"].items()
        saved["state"] = {k: _small_state.nested(v) if type(v) is dict else v for k, v in states}
        return saved

    @contextlib.contextmanager
    def _to_be_replaced(self) -> Iterator[None]:
        """A load may read a half-stepped optimizer, which stays so until the load commits."""
        steps, self._backward_steps = self._backward_steps, None
        try:
            yield
        finally:
            self._backward_steps = steps

    def _forget_half_step(self) -> None:
        if self._backward_steps:
            self._backward_steps.reset()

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
                        group, name, parameter, _small_state.flat(rest.pop(key)), self._keeps_loaded
                    )
            return {"state": rest, "param_groups": groups}

        def put_state(_: object) -> None:
            for parameter in parameters_of(self.param_groups):
                _C.forget_master(parameter)
            self.state.update(fitted)
            self._forget_half_step()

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
