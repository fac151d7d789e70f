"""A training step on a 2 x 2 mesh, beside FSDP2: with tensor parallelism, and with replicas."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import results
import shardine
from host import import_everything, run_ranks
from turns import ratio_spread, shown, spread, take_turns
from workloads import WORKLOADS, new_model

WORKLOAD = WORKLOADS["wide"]
MESHES = {"tensor parallelism": ("dp", "tp"), "replicas": ("replicate", "shard")}
CONTENDERS = ["Shardine", "FSDP2", "FSDP2, no reshard"]


def new_step(name: str, mesh: DeviceMesh) -> Callable[[], float]:
    model, seed = new_model(WORKLOAD), dist.get_rank()
    if "tp" in mesh.mesh_dim_names:
        plan = {
            "tokens": RowwiseParallel(input_layouts=Replicate()),
            "blocks.*.qkv": ColwiseParallel(),
            "blocks.*.projection": RowwiseParallel(),
            "blocks.*.up": ColwiseParallel(),
            "blocks.*.down": RowwiseParallel(),
            "head": ColwiseParallel(output_layouts=Replicate()),
        }
        parallelize_module(model, mesh["tp"], plan)
        mesh, seed = mesh["dp"], mesh["dp"].get_local_rank()
    options = {"reshard_after_forward": False} if name.endswith("no reshard") else {}
    for unit in [*model.blocks, model]:
        (shardine if name == "Shardine" else fsdp).fully_shard(unit, mesh=mesh, **options)
    groups: dict[DeviceMesh, list[torch.Tensor]] = {}  # torch's fused step takes one mesh at a time
    for parameter in model.parameters():
        groups.setdefault(parameter.device_mesh, []).append(parameter)
    optimizer = (shardine if name == "Shardine" else torch).optim.AdamW(
        [{"params": each} for each in groups.values()], lr=1e-5, fused=True
    )
    torch.manual_seed(1 + seed)
    tokens, targets = torch.randint(WORKLOAD.vocabulary, (2, WORKLOAD.batch, WORKLOAD.context))

    def step() -> float:
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def measure(names: tuple[str, str], rounds: int) -> dict[str, Any]:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    steps = {name: new_step(name, mesh) for name in CONTENDERS}
    times = take_turns(steps, rounds, fence=dist.barrier)
    return {
        name: {
            "ms": spread(each),
            "ratio": ratio_spread(each, times["Shardine"]),
            "loss": steps[name](),
        }
        for name, each in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    import_everything()
    figures = {}
    for title, names in MESHES.items():
        rows = figures[title] = run_ranks(functools.partial(measure, names, flags.rounds), 4)
        print(f"wide, with {title}\n{'ms (quartiles)':>46}{'/ Shardine':>22}{'last loss':>11}")
        for name, row in rows.items():
            print(
                f"  {name:20}{shown(row['ms']):>24}{shown(row['ratio'], 2):>22}{row['loss']:11.4f}"
            )
            if abs(row["loss"] - rows["Shardine"]["loss"]) > 1e-3:
                raise RuntimeError(f"{name} ended on another loss than Shardine.")
    results.write("meshes", figures)


if __name__ == "__main__":
    main()
