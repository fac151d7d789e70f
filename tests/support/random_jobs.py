"""The two sides of a random program: a sharded job, and one process that does the same with torch
alone, takes the batches of all ranks, and keeps its checkpoints in memory."""

import copy
import math
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import shardine
from checkpoints import barrier
from random_models import grid, shard_as_drawn


class Rows(NamedTuple):
    """This rank's part of a tensor, which it can compare without the others."""

    values: Tensor
    index: slice


def copy_of(tensor):
    if not isinstance(tensor, DTensor):
        return None if tensor is None else tensor.detach().clone()
    values, mesh = tensor._local_tensor.detach().clone(), tensor.device_mesh
    if not tensor.placements[-1].is_shard():
        return values
    count, place = math.ceil(len(tensor) / mesh.size(-1)), mesh.get_coordinate()[-1]
    return Rows(values, slice(place * count, (place + 1) * count))


def _fill(state, saved):
    for key, thing in state.items():
        if hasattr(thing, "load_state_dict"):
            thing.load_state_dict(saved[key])
        elif key == "parts":
            _fill(thing, saved[key])
        else:
            state[key] = saved[key]


def _contents(state):
    return {
        key: _contents(thing)
        if key == "parts"
        else copy.deepcopy(thing.state_dict() if hasattr(thing, "state_dict") else thing)
        for key, thing in state.items()
    }


class PlainJob:
    is_sharded = False
    clip_grad_norm_ = staticmethod(nn.utils.clip_grad_norm_)

    def __init__(self):
        self.saved = {}  # the oldest first

    def start(self, build, layout, size, is_meta):
        self.size, self.ranks = size, range(size)
        self.model = build(weights_seed=layout)

    def set_sync(self, on):
        pass

    def unshard(self, recurse=False):
        pass

    def to_empty(self):
        pass

    def load_state_dict(self, weights, assign):
        self.model.load_state_dict(weights)  # torch's `assign` would untie them

    def save(self, name, state, keep, in_background):
        self.saved.pop(name, None)
        self.saved[name] = self.size, _contents(state)
        for old in [each for each in self.saved if each.startswith("step-")][
            : -keep if keep else 0
        ]:
            del self.saved[old]

    def checkpoints(self):
        return sorted(self.saved), next(reversed(self.saved))

    def load(self, name, state):
        size, saved = copy.deepcopy(self.saved[name])
        if size != self.size:
            saved["rank"] = 0
        _fill(state, saved)

    def export(self, max_file_bytes):
        self.exported = copy.deepcopy(dict(self.model.state_dict()))

    def read_export(self):
        return self.exported

    def load_pretrained(self):
        self.model.load_state_dict(self.exported)

    def finish(self):
        pass


class ShardedJob:
    """A job that is smaller than the world runs several times side by side. All copies but the
    first write into folders that nobody reads."""

    is_sharded = True
    clip_grad_norm_ = staticmethod(shardine.clip_grad_norm_)

    def __init__(self, folder):
        self.folder = Path(folder)
        self.saving = None

    def start(self, build, layout, size, is_meta):
        self.finish()
        copy_index, rank = divmod(dist.get_rank(), size)
        self.size, self.ranks = size, [rank]
        self.mesh = grid(size)["shard"]
        self.writes, self.reads = self.folder / f"copy-{copy_index}", self.folder / "copy-0"
        is_meta = is_meta or (rank > 0 and layout % 5 == 0)  # rank 0 has the weights for all
        with torch.device("meta" if is_meta else torch.get_default_device()):
            self.model = build(weights_seed=layout + rank)
        shard_as_drawn(self.model, layout, size)

    def set_sync(self, on):
        self.model.set_requires_gradient_sync(on)

    def unshard(self, recurse=False):
        self.model.unshard(recurse=recurse)

    def to_empty(self):
        self.model.to_empty(device=torch.get_default_device())

    def load_state_dict(self, weights, assign):
        if not assign:
            self.model.load_state_dict(weights)
            return
        # torch itself would untie the buffers.
        buffers = {name: weights.pop(name) for name in list(weights) if name.endswith("shift")}
        self.model.load_state_dict(weights, strict=False, assign=True)
        self.model.load_state_dict(buffers, strict=False)

    def save(self, name, state, keep, in_background):
        self._fence()
        save = shardine.async_save if in_background else shardine.save
        self.saving = save(self.writes / "run" / name, state, keep=keep, mesh=self.mesh)

    def checkpoints(self):
        self.finish()
        run = self.reads / "run"
        found = sorted(each.name for each in run.iterdir()), shardine.latest_checkpoint(run).name
        barrier()
        return found

    def load(self, name, state):
        self._fence()
        shardine.load(self.reads / "run" / name, state, mesh=self.mesh)

    def export(self, max_file_bytes):
        self._fence()
        folder = self.writes / "export"
        shardine.export(self.model, folder, max_file_bytes=max_file_bytes, mesh=self.mesh)

    def read_export(self):
        """By safetensors. A file holds a tied weight under one of its names."""
        self._fence()
        files = (self.reads / "export").glob("*.safetensors")
        weights = {name: value for file in files for name, value in load_file(file).items()}
        tensors = self.model.state_dict(keep_vars=True)
        by_tensor = {id(tensors[name]): value for name, value in weights.items()}
        barrier()
        return {name: by_tensor[id(tensor)] for name, tensor in tensors.items()}

    def load_pretrained(self):
        self._fence()
        shardine.load_pretrained(self.model, self.reads / "export", mesh=self.mesh)

    def _fence(self):
        """Between copies. Within one job, Shardine has to keep the order itself."""
        if self.size < dist.get_world_size():
            self.finish()

    def finish(self):
        if self.saving:
            self.saving.wait()
        barrier()
