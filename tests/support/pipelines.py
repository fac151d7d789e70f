"""Trains a `Decoder` of four layers under torch's pipeline schedules."""

import torch
from torch import nn
from torch.distributed import pipelining

import shardine
from parallel import Decoder, cross_entropy, shard_layers, tokens, with_tensor_parallelism

DEPTH, MICRO_BATCHES = 4, 4


class Pipeline:
    """This rank's stages. `model` has all of them, under the names of the whole model."""

    def __init__(self, mesh, kind=pipelining.Schedule1F1B, fully_shard=None, seed=0):
        is_looped = issubclass(kind, pipelining.schedules.PipelineScheduleMulti)
        ranks = mesh["pp"].size()
        count = ranks * (2 if is_looped else 1)
        indices = range(mesh["pp"].get_local_rank(), count, ranks)
        self.parts = [Decoder(DEPTH, seed).keep_stages([index], count) for index in indices]
        for part in self.parts:
            if "tp" in mesh.mesh_dim_names:
                with_tensor_parallelism(part, mesh["tp"])
            shard_layers(part, fully_shard, mesh=mesh["dp"])
        self.model = self.parts[0] if len(self.parts) == 1 else self._joined()
        device, group = torch.get_default_device(), mesh["pp"].get_group()
        stages = [
            pipelining.PipelineStage(part, index, count, device, group=group)
            for part, index in zip(self.parts, indices, strict=True)
        ]
        self.scale = lambda loss: loss
        self.schedule = kind(
            stages if is_looped else stages[0],
            MICRO_BATCHES,
            loss_fn=lambda *pair: self.scale(cross_entropy(*pair)),
        )
        self.is_first, self.is_last = 0 in indices, count - 1 in indices
        self.replica = mesh["dp"].get_local_rank()

    def _joined(self):
        model = nn.Module()
        model.embed, model.head = self.parts[0].embed, self.parts[-1].head
        model.layers = nn.ModuleDict([each for part in self.parts for each in part.layers.items()])
        return model

    def backward(self, step):
        inputs, targets = tokens(step, self.replica)
        self.schedule.step(*[inputs] * self.is_first, target=targets if self.is_last else None)

    def train(self, optimizer, steps=range(3), clip=shardine.clip_grad_norm_):
        norms = []
        for step in steps:
            optimizer.zero_grad()
            self.backward(step)
            norms.append(clip(self.model.parameters(), 0.5).item())
            optimizer.step()
        return norms
