"""The arguments and the estimate of `shardine plan`."""

import argparse
from typing import Any

from shardine import _C

_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_BYTES_OF = {"fp32": 4, "bf16": 2, "fp16": 2}
_STATE_BYTES_OF = {"fp32": 4, "bf16": 2, "int8": 1 + 4 / 256}  # a scale for each block
_TENSORS_PER_UNIT = 12  # a transformer block's


def _parameter_count(text: str) -> float:
    multiple = _MULTIPLES.get(text[-1:].lower())
    try:
        return float(text[:-1]) * multiple if multiple else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected 124M, 7B or 1.5e9, got {text!r}") from None


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 9):
        raise argparse.ArgumentTypeError(f"expected a whole number below 1e9, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("parameters", type=_parameter_count, help="the model's size, such as 124M or 7B")
    add("--ranks", type=_count, required=True, help="on all hosts together")
    add("--hosts", type=_count, default=1, help="default: 1")
    add("--bandwidth", type=float, default=10.0, help="of a host's link, in Gbit/s; default: 10")
    add("--units", type=_count, default=32, help="the root among them; default: 32")
    add("--tensors", type=_count, help=f"of the model; default: {_TENSORS_PER_UNIT} per unit")
    add("--param-dtype", choices=_BYTES_OF, help="default: that of the shards")
    add("--reduce-dtype", choices=_BYTES_OF, help="default: that of the shards")
    add("--states", type=_count, default=2, help="the optimizer's per weight; default: Adam's 2")
    add("--weight-dtype", choices=_BYTES_OF, default="fp32", help="of the shards; default: fp32")
    add("--state-dtype", choices=_STATE_BYTES_OF, help="default: that of the shards")
    add("--stochastic-rounding", action="store_true", help="implies bf16 shards, with no copy")
    add("--step-in-backward", action="store_true", help="no gradient is kept")
    add("--tokens", type=_count, default=0, help="of a rank's forward, to count activations")
    add("--width", type=_count, default=0, help="the hidden size; default: from a unit's size")
    add("--vocabulary", type=_count, default=0, help="to count the logits")
    add("--recompute", action="store_true", help="each unit keeps only its input")
    add("--no-shared-memory", action="store_true", help="as on accelerators")
    add(
        "--collectives",
        choices=("native", "ordered"),
        help="default: native without shared memory, as on accelerators, and else ordered",
    )


def estimate(flags: argparse.Namespace) -> dict[str, Any]:
    weights = "bf16" if flags.stochastic_rounding else flags.weight_dtype
    job = _C.PlannedJob(
        parameters=flags.parameters,
        units=flags.units,
        tensors=_TENSORS_PER_UNIT * flags.units if flags.tensors is None else flags.tensors,
        hosts=flags.hosts,
        ranks=flags.ranks,
        bandwidth=flags.bandwidth * 1e9 / 8,
        param_bytes=_BYTES_OF[flags.param_dtype or weights],
        reduce_bytes=_BYTES_OF[flags.reduce_dtype or weights],
        states=flags.states,
        weight_bytes=_BYTES_OF[weights],
        state_bytes=_STATE_BYTES_OF.get(flags.state_dtype, _BYTES_OF[weights]),
        steps_in_backward=flags.step_in_backward,
        tokens=flags.tokens,
        width=flags.width,
        vocabulary=flags.vocabulary,
        recomputes=flags.recompute,
        shares_memory=not flags.no_shared_memory,
        is_native=flags.collectives == "native" if flags.collectives else flags.no_shared_memory,
    )
    try:
        return {"strategies": {row.pop("strategy"): row for row in job.estimate()}}
    except ValueError as error:
        raise argparse.ArgumentError(None, str(error)) from None
