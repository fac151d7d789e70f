"""`shardine.testing.compare`: it starts the ranks of both runs, and C++ compares their records."""

import dataclasses
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.spawn import ProcessException, start_processes

from shardine import _C, _dtensor
from shardine._shard import shard

#: `equal`, `first_step`, `first_parameter` and `max_difference`; and `ddp` and `sharded`, each with
#: `seconds_per_step` and `peak_bytes`. It is true if equal, and prints as a report.
Parity = _C.Parity


@dataclasses.dataclass(frozen=True)
class _Run:
    build: Callable[[], nn.Module]
    train: Callable[[nn.Module], Iterable[object]]
    wrap: Callable[[nn.Module], object] | None
    ddp_options: Mapping[str, Any]
    ranks: int
    seed: int
    folder: Path
    #: By name, over how many ranks each parameter was sharded in the sharded run.
    shards: dict[str, int]


def _seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


def _own_rows(model: nn.Module, shards: dict[str, int]) -> list[tuple[str, Tensor]]:
    rows = []
    for name, parameter in model.named_parameters():
        local = parameter.detach()
        if isinstance(local, DTensor):
            shards[name] = _dtensor.shard_count(local)
            local = local.to_local()
        else:
            ranks = range(dist.get_world_size())
            mesh = _C.RankMesh(rank=dist.get_rank(), ranks=ranks, shards=shards.get(name, 1))
            local = _C.ShardSpec(local.shape, mesh, [(0, shards.get(name, 1))]).shard_of(local)
        rows.append((name, local))
    return rows


def _run_rank(rank: int, run: _Run) -> None:
    torch.set_num_threads(1)
    store = dist.FileStore(str(run.folder / "store"), run.ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=run.ranks)
    recorder = _C.Recorder()
    _seed_all(run.seed)
    model = wrapped = run.build()
    if run.wrap is None:
        wrapped = nn.parallel.DistributedDataParallel(model, **run.ddp_options)
    else:
        run.wrap(model)
    _seed_all(run.seed + 1 + rank)
    recorder.observe(_own_rows(model, run.shards))
    steps = run.train(wrapped)
    if not isinstance(steps, Iterable):
        raise TypeError("[shardine.compare] train(model) must yield after each step.")
    for _ in steps:
        recorder.observe(_own_rows(model, run.shards))
    torch.save((recorder.finish(), run.shards), run.folder / str(rank))
    dist.barrier()
    dist.destroy_process_group()


def compare(
    build: Callable[[], nn.Module],
    train: Callable[[nn.Module], Iterable[object]],
    *,
    ranks: int = 2,
    wrap: Callable[[nn.Module], object] = shard,
    ddp_options: Mapping[str, Any] | None = None,
    seed: int = 0,
    start_method: str = "fork",
) -> Parity:
    """Trains a model twice from one seed, under torch's DDP and under Shardine, on new CPU ranks.

    `build()` makes the model. `train(model)` makes its optimizers, trains, and yields after each
    step; its random numbers differ by rank. `wrap` shards the model in place. With the start method
    "spawn", these must be functions that another process can import.
    """
    if not (isinstance(ranks, int) and 1 <= ranks <= 1024):
        raise ValueError(f"[shardine.compare] ranks must be from 1 to 1024, got {ranks!r}.")
    if dist.is_initialized() and start_method == "fork":
        raise RuntimeError(
            "[shardine.compare] it starts its own ranks, and this process has a process group. "
            "Call it before making one, or pass start_method='spawn'."
        )
    options = {"gradient_as_bucket_view": True, **(ddp_options or {})}
    records: dict[str, list[Any]] = {}
    shards: dict[str, int] = {}
    for name, own_wrap in (("Shardine", wrap), ("DDP", None)):
        with tempfile.TemporaryDirectory() as folder:
            run = _Run(build, train, own_wrap, options, ranks, seed, Path(folder), shards)
            try:
                start_processes(_run_rank, (run,), ranks, start_method=start_method)
            except ProcessException as error:
                raise RuntimeError(
                    f"[shardine.compare] the run under {name} failed:{error}"
                ) from None
            results = [torch.load(run.folder / str(rank)) for rank in range(ranks)]
        records[name], shards = [record for record, _ in results], results[0][1]
    return _C.parity_of(list(zip(records["DDP"], records["Shardine"], strict=True)))
