"""Shardine's own connection for each set of ranks that the program's meshes span."""

import bisect
import contextlib
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.utils.weak import WeakIdKeyDictionary

from shardine import _C
from shardine._compat.dispatch import disable_dispatch_modes
from shardine._compat.distributed import backends_of, default_group, new_backend, timeout_of
from shardine._compat.dtensor import split_of
from shardine._exit import finish_at_os_exit
from shardine._job import backends_for, start_process_group

_Ranks = tuple[int, ...]

_Groups = weakref.WeakKeyDictionary[dist.ProcessGroup, dict[_Ranks, _C.Group]]

# They end with the default process group.
_groups, _twins = _Groups(), _Groups()
_layouts = WeakIdKeyDictionary()


class _Layout(NamedTuple):
    #: In ascending order, which is how their group numbers them.
    ranks: _Ranks
    #: Those numbers, as the mesh lists its ranks.
    order: list[int]
    rank_mesh: _C.RankMesh
    has_sorted_rows: bool
    has_backend: bool
    arrangements: dict[tuple[Placement, ...], "Arrangement | None"]


class Arrangement(NamedTuple):
    """A DTensor's placements, as `ShardSpec` takes them."""

    rank_mesh: _C.RankMesh
    #: Each a dimension of the tensor, and a number of parts.
    splits: list[tuple[int, int]]


def _layout_of(mesh: DeviceMesh) -> _Layout:
    if (layout := _layouts.get(mesh)) is None:
        if mesh.get_coordinate() is None:
            raise ValueError(
                f"[shardine.group] rank {dist.get_rank()} is not in the mesh that it passed. Pass "
                "a mesh that has this rank, or make this call only on the ranks of the mesh."
            )
        with disable_dispatch_modes():  # torch.compile asks while tensors are fake
            rows = mesh.mesh.reshape(-1, mesh.shape[-1]).tolist()
        listed = [rank for row in rows for rank in row]
        numbers = {rank: number for number, rank in enumerate(sorted(listed))}
        order = [numbers[rank] for rank in listed]
        rank_mesh = _C.RankMesh(rank=numbers[dist.get_rank()], ranks=order, shards=mesh.shape[-1])
        is_sorted = all(row == sorted(row) for row in rows)
        layout = _Layout(tuple(numbers), order, rank_mesh, is_sorted, _has_backend(mesh), {})
        _layouts[mesh] = layout
    return cast("_Layout", layout)


def _has_backend(mesh: DeviceMesh) -> bool:
    device = torch.device(mesh.device_type)
    backends = (backends_of(mesh.get_group(dim)).get(device) for dim in range(mesh.ndim))
    return device.type == "cpu" or all(
        each is not None and each.name() != "gloo" for each in backends
    )


def has_sorted_rows(mesh: DeviceMesh) -> bool:
    """If not, its process groups all-gather shards in the wrong order: they sort their ranks."""
    return _layout_of(mesh).has_sorted_rows


def suits_dtensor(mesh: DeviceMesh) -> bool:
    """Whether DTensor can all-gather on it. Gloo's all-gather crashes on an accelerator."""
    return has_sorted_rows(mesh) and _layout_of(mesh).has_backend


def sum_in_place(tensor: torch.Tensor, mesh: DeviceMesh) -> None:
    """Collective, over all ranks of the mesh. One that comes alone gets an error."""
    group = group_of(mesh)
    if tensor.device.type != mesh.device_type or not _layout_of(mesh).has_backend:
        tensor.copy_(group.sum(tensor))  # through the host
        return
    group.agree("backward", f"the mean of a gradient of shape {list(tensor.shape)}", None)
    for dim in range(mesh.ndim):
        dist.all_reduce(tensor, group=mesh.get_group(dim))


def rank_mesh_of(mesh: DeviceMesh) -> _C.RankMesh:
    """Which rank of `group_of(mesh)` holds which shard. It follows the mesh's coordinates."""
    return _layout_of(mesh).rank_mesh


def _split_order(
    mesh: DeviceMesh, placements: tuple[Placement, ...]
) -> list[tuple[int, int]] | None:
    """The mesh dimensions that shard, each with the tensor's, in the order in which they divide."""
    by_dim: dict[int, list[int]] = {}
    for index in reversed(range(mesh.ndim)):
        if placements[index].is_replicate():
            continue
        if (split := split_of(placements[index])) is None:
            return None
        order = by_dim.setdefault(split[0], [])
        factors = list(itertools.accumulate(map(mesh.size, order), operator.mul, initial=1))
        if split[1] not in factors:
            return None
        order.insert(factors.index(split[1]), index)
    return [(index, dim) for dim in sorted(by_dim) for index in by_dim[dim]]


def arrangement_of(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Arrangement | None:
    """None unless each rank holds one box of the tensor. It does not, of a partial sum."""
    layout = _layout_of(mesh)
    if placements not in layout.arrangements:
        arrangement = None
        if (order := _split_order(mesh, placements)) is not None:
            inner = [index for index, _ in order]
            outer = [index for index in range(mesh.ndim) if index not in inner]
            with disable_dispatch_modes():
                table = torch.tensor(layout.order, device="cpu").view(mesh.shape)
                ranks = table.permute(outer + inner).flatten().tolist()
            rank_mesh = _C.RankMesh(
                rank=layout.ranks.index(dist.get_rank()),
                ranks=ranks,
                shards=math.prod(map(mesh.size, inner)),
            )
            arrangement = Arrangement(rank_mesh, [(dim, mesh.size(index)) for index, dim in order])
        layout.arrangements[placements] = arrangement
    return layout.arrangements[placements]


def group_among(process_group: dist.ProcessGroup) -> _C.Group:
    """Collective among its ranks, the first time for those."""
    ranks = tuple(sorted(dist.get_process_group_ranks(process_group)))
    return _groups.get(default_group(), {}).get(ranks) or _connect(ranks, process_group)


def group_of(mesh: DeviceMesh) -> _C.Group:
    """All ranks of a mesh. Collective among them, the first time for those ranks."""
    ranks = _layout_of(mesh).ranks
    if known := _groups.get(default_group(), {}).get(ranks):
        return known
    is_subgroup = mesh.ndim == 1 and len(ranks) < dist.get_world_size()
    return _connect(ranks, mesh.get_group() if is_subgroup else default_group())


def lend_process_groups(mesh: DeviceMesh) -> None:
    """On all ranks of the mesh: its collectives run on its own process groups from now on."""
    for dim in range(mesh.ndim):
        _lend(group_of(mesh), _layout_of(mesh).ranks, mesh.get_group(dim))


def _lend(group: _C.Group, ranks: _Ranks, process_group: dist.ProcessGroup) -> None:
    members = dist.get_process_group_ranks(process_group)
    if members == sorted(members) and set(members) <= set(ranks):
        group.lend([bisect.bisect_left(ranks, rank) for rank in members], process_group)


def world(device_type: str = "cpu") -> _C.Group:
    """All ranks. As FSDP2 does, it starts the default process group if the program has not."""
    if not dist.is_initialized():
        start_process_group(backend=backends_for(device_type))
    ranks = tuple(range(dist.get_world_size()))
    return _groups.get(default_group(), {}).get(ranks) or _connect(ranks, default_group())


def _ranks_of(group: _C.Group) -> _Ranks:
    return next(key for key, known in _groups[default_group()].items() if known is group)


def is_within(some: _C.Group, others: _C.Group) -> bool:
    return some.size <= others.size and set(_ranks_of(some)) <= set(_ranks_of(others))


def twin_of(group: _C.Group) -> _C.Group:
    """The same ranks on another connection, for another thread. Collective the first time."""
    ranks = _ranks_of(group)
    twins = _twins.setdefault(default_group(), {})
    if ranks not in twins:
        twins[ranks] = _new_group(ranks, default_group())
    return twins[ranks]


def world_mesh(device_type: str) -> DeviceMesh:
    # The mesh makes a tensor of ranks, which must be real under `with torch.device("meta")`.
    with torch.device("cpu"):
        return DeviceMesh.from_group(default_group(), device_type)


def accelerator_backends(process_group: dist.ProcessGroup) -> dict[torch.device, object]:
    """Those that were made for an accelerator. Gloo and `fake` only claim some."""
    return {
        device: backend
        for device, backend in backends_of(process_group).items()
        if device.type != "cpu" and backend.name() not in {"gloo", "fake"}
    }


@contextlib.contextmanager
def failing_together(group: _C.Group) -> Iterator[None]:
    """For checks before an agreement of `fully_shard`: if they raise, so do the other ranks."""
    try:
        yield
    except Exception as error:
        _C.fail_sharding(group, str(error))
        raise


def _new_group(ranks: _Ranks, process_group: dist.ProcessGroup) -> _C.Group:
    membership = ranks.index(dist.get_rank()), len(ranks), timeout_of(process_group)
    if dist.get_backend(process_group) == "fake":
        return _C.Group.fake(*membership)
    if len(ranks) > 1:
        finish_at_os_exit()
    store = dist.PrefixStore(f"shardine/ranks {hash(ranks)}", default_group().get_group_store())
    # Until the group has connections of its own, those of this backend tell if a rank has died.
    witness = backends_of(default_group()).get(torch.device("cpu"))
    local_rank = _C.local_rank_from_launcher(dist.get_rank(), dist.get_world_size())
    return _C.Group(store, *membership, witness, ranks, local_rank)


def _connect(ranks: _Ranks, process_group: dist.ProcessGroup) -> _C.Group:
    group = _new_group(ranks, process_group)
    _lend(group, ranks, process_group)
    group.make_backends_with(functools.partial(new_backend, timeout=timeout_of(process_group)))
    _groups.setdefault(default_group(), {})[ranks] = group
    return group
