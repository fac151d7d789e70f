"""Models and meshes for sharding beside tensor, expert and pipeline parallelism."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional
from torch.testing import assert_close

import accelerator
import shardine

WIDTH, HIDDEN, WORDS = 6, 10, 14


def named_mesh(**sizes):
    """On the default device."""
    device = torch.get_default_device().type
    with torch.device("cpu"):
        mesh = init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups() if accelerator.library else ():
        if group.group_name != dist.group.WORLD.group_name:
            accelerator.library.simulated_attach(group.group_name.encode())
    return mesh


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Decoder(nn.Module):
    """A pipeline stage of it has None for what other stages have."""

    def __init__(self, depth=2, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleDict({str(index): Layer() for index in range(depth)})
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for layer in self.layers.values():
            x = layer(x)
        return self.head(x) if self.head else x

    def keep_stages(self, stages, count):
        each = len(self.layers) // count
        for name in [name for name in self.layers if int(name) // each not in stages]:
            del self.layers[name]
        self.embed = self.embed if 0 in stages else None
        self.head = self.head if count - 1 in stages else None
        return self


def with_tensor_parallelism(model, mesh, sequence=False, loss=False):
    """Without `sequence`, the norms stay plain tensors."""
    between = Shard(1) if sequence else Replicate()
    for layer in model.layers.values():
        plan = {
            "up": ColwiseParallel(input_layouts=between),
            "down": RowwiseParallel(output_layouts=between),
        }
        if sequence:
            plan["norm"] = SequenceParallel(use_local_output=True)
        parallelize_module(layer, mesh, plan, src_data_rank=None)
    ends = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "head": ColwiseParallel(
            input_layouts=between,
            output_layouts=Shard(-1) if loss else Replicate(),
            use_local_output=not loss,
        ),
    }
    plan = {name: style for name, style in ends.items() if getattr(model, name)}
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def shard_layers(model, fully_shard=None, **options):
    for module in (*model.layers.values(), model):
        (fully_shard or shardine.fully_shard)(module, **options)
    return model


def tokens(step, replica):
    """Inputs and targets."""
    generator = torch.Generator().manual_seed(100 * step + replica)
    words = torch.randint(WORDS, (2, 4, 4), generator=generator, device="cpu")
    return words.to(torch.get_default_device()).unbind()


def cross_entropy(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def train(model, replicas, optimizer=None, steps=range(3), clip=None):
    """On the batches of these data-parallel replicas. Returns the norms of the gradients."""
    optimizer, norms = optimizer or sgd(model), []
    is_plain = not any(isinstance(each, DTensor) for each in model.parameters())
    clip = clip or (torch.nn.utils if is_plain else shardine).clip_grad_norm_
    for step in steps:
        optimizer.zero_grad()
        for replica in replicas:
            inputs, targets = tokens(step, replica)
            (cross_entropy(model(inputs), targets) / len(replicas)).backward()
        norms.append(clip(model.parameters(), 0.5).item())
        optimizer.step()
    return norms


def full_weights(model):
    """By DTensor's own all-gather, where the mesh has one."""
    if torch.get_default_device().type != "cpu":
        return {name: each.cpu() for name, each in shardine.full_tensors(model)}
    return {
        name: each.full_tensor() if isinstance(each, DTensor) else each
        for name, each in model.state_dict().items()
    }


def assert_same_weights(actual, expected, tolerance=1e-5):
    """`actual` may be a stage of `expected`."""
    own = full_weights(actual)
    theirs = {name: expected.state_dict()[name].cpu() for name in own}
    assert own
    assert_close(own, theirs, rtol=tolerance, atol=tolerance)


def assert_trains_alike(model, mesh, build=Decoder, **options):
    """`mesh` is that of data parallelism."""
    ranks = mesh.mesh.flatten().tolist()
    expected = build()
    norms = train(model, [ranks.index(dist.get_rank())], **options)
    assert_close(norms, train(expected, range(len(ranks))), rtol=1e-5, atol=1e-5)
    assert_same_weights(model, expected)


def layouts_of(model):
    return {
        name: (each.device_mesh, each.placements, each.to_local().shape, each.stride())
        for name, each in model.named_parameters()
    }


def is_in_shared_memory(tensor):
    """Whether its local tensor is in a mapping that other processes see."""
    address = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        begin, end = (int(each, 16) for each in span.split("-"))
        if begin <= address < end:
            return permissions.endswith("s")
    return False
