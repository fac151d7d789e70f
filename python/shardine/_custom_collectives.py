"""FSDP2's custom collectives, as functions that the engine can call."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardine._groups import has_sorted_rows
from shardine._options import Options

#: Keyword arguments of `_C.CustomCollectives`.
Functions = dict[str, Callable[..., Any] | None]


def _shard_group(options: Options) -> dist.ProcessGroup:
    if not has_sorted_rows(options.mesh):
        raise ValueError(
            "[shardine.shard] a custom collective runs on a process group, which sorts its ranks. "
            "Put the ranks of each shard group of the mesh in ascending order."
        )
    return options.mesh.get_group(options.mesh.ndim - 1)


def _replica_group(options: Options) -> dist.ProcessGroup:
    if options.mesh.ndim != (1 if options.strategy == "ddp" else 2):
        raise ValueError(
            "[shardine.shard] set_custom_all_reduce needs one process group of replicas: a 2-D "
            "mesh, or a 1-D one under the strategy 'ddp'."
        )
    return options.mesh.get_group(0)


def _allocator(comm: Any) -> Callable[[int, torch.dtype, torch.device], Tensor]:
    if not (callable(comm) and hasattr(comm, "allocate")):
        raise TypeError(
            f"[shardine.shard] expected a custom collective with `allocate`, got {comm!r:.100}."
        )
    return lambda numel, dtype, device: comm.allocate((numel,), dtype=dtype, device=device)


def _check_callable(function: Any) -> None:
    """An error inside a collective would break the group, so this one must come before."""
    if not (function is None or callable(function)):
        raise TypeError(f"[shardine.shard] expected a function or None, got {function!r:.100}.")


def _wait_for(work: Any) -> None:
    if work is not None:
        work.wait()


def all_gather_with(comm: Any, options: Options) -> Functions:
    group = _shard_group(options)

    def all_gather(output: Tensor, own: Tensor) -> None:
        _wait_for(comm(output_tensor=output, input_tensor=own, group=group, async_op=False))

    return {"allocate_for_all_gather": _allocator(comm), "all_gather": all_gather}


def reduce_scatter_with(comm: Any, options: Options) -> Functions:
    group = _shard_group(options)

    def reduce_scatter(output: Tensor, rows: Tensor) -> None:
        _wait_for(comm(output_tensor=output, input_tensor=rows, group=group, op=dist.ReduceOp.SUM))

    return {"allocate_for_reduce_scatter": _allocator(comm), "reduce_scatter": reduce_scatter}


def all_reduce_with(comm: Any, options: Options) -> Functions:
    _check_callable(comm)
    group = _replica_group(options)

    def all_reduce(tensor: Tensor) -> None:
        _wait_for(comm(tensor=tensor, group=group, op=dist.ReduceOp.SUM))

    return {"all_reduce": None if comm is None else all_reduce}


def hook_with(hook: Callable[[Tensor], None], stream: Any, options: Options) -> Functions:
    _check_callable(hook)
    if stream is not None and options.mesh.ndim == 2:
        raise ValueError("[shardine.shard] a stream cannot be set for the hook on a 2-D mesh.")

    def after_reduction(reduced: Tensor) -> None:
        if stream is None or reduced.is_cpu:
            hook(reduced)
            return
        module = torch.get_device_module(reduced.device)
        stream.wait_stream(module.current_stream())
        with module.stream(stream):
            hook(reduced)
        module.current_stream().wait_stream(stream)

    return {"after_reduction": None if hook is None else after_reduction}
