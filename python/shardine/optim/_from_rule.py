"""An optimizer's class, made from its rule alone."""

from inspect import Parameter, Signature
from typing import Any

from shardine import _C
from shardine.optim._base import Optimizer


def _signature_of(rule: _C.Rule) -> Signature:
    """As in torch, the options that all rules have are keywords. They begin with `maximize`."""
    defaults = {"self": Parameter.empty, "params": Parameter.empty, **rule.defaults()}
    positional = list(defaults).index("maximize")
    return Signature(
        [
            Parameter(
                name,
                Parameter.POSITIONAL_OR_KEYWORD if index < positional else Parameter.KEYWORD_ONLY,
                default=default,
            )
            for index, (name, default) in enumerate(defaults.items())
        ]
    )


def class_from_rule(name: str) -> type[Optimizer]:
    rule = _C.Rule(name)
    signature = _signature_of(rule)

    def initialize(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        Optimizer.__init__(self, bound.arguments["params"], bound.arguments)

    vars(initialize)["__signature__"] = signature
    members = {
        "__doc__": f"{name}. See `Optimizer`, and its equations in `shardine/optim/rules/`.",
        "__init__": initialize,
        "__module__": "shardine.optim",
        "_rule": rule,
    }
    return type(name, (Optimizer,), members)
