"""Runs one training loop twice: on a sharded model, and on the same model unsharded, where one
process takes the batches of all ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import shardine

#: False for the oldest release that is supported, whose own code differs in a few tests.
TORCH_IS_NEW = torch.__version__ >= "2.12"


class Net(nn.Module):
    """A module that is put together where it is used. `body(net, x, rank)` is its forward."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x, rank=0):
        return self.body(self, x, rank)


def unit(module):
    """Marks a module for `shard_marked`."""
    module.is_marked = True
    return module


def shard_marked(model, fully_shard=None, **options):
    for module in [
        m for m in reversed(list(model.modules())[1:]) if getattr(m, "is_marked", False)
    ] + [model]:
        (fully_shard or shardine.fully_shard)(module, **options)
    return model


def mlp():
    return Net(
        lambda net, x, _: net.head(net.second(net.first(x).tanh()).tanh()),
        first=unit(nn.Linear(5, 7)),
        second=unit(nn.Linear(7, 7)),
        head=nn.Linear(7, 5),
    )


class Block(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.up, self.down = nn.Linear(5, width), nn.Linear(width, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def blocks(width=7):
    """For `shardine.shard`: two units, and a root with a scalar and a weight of two rows."""
    return Net(
        lambda net, x, _: net.head(net.blocks(x)) * net.gain,
        blocks=nn.Sequential(Block(width), Block(width)),
        head=nn.Linear(5, 2),
        gain=nn.Parameter(torch.tensor(0.7)),
    )


def mesh_of(*shape, device=None):
    """On the default device, unless another is named."""
    device = device or torch.get_default_device().type
    with torch.device("cpu"):
        return init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def batch(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(3, 5, generator=generator, device="cpu").to(torch.get_default_device())


def full_of(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.device_mesh.device_type == "cpu":
        return tensor.full_tensor()
    # Through the host, since a mesh's process groups may have no collectives for the accelerator.
    rows = tensor._local_tensor.detach().cpu()
    mesh, last = tensor.device_mesh, tensor.device_mesh.ndim - 1
    if tensor.placements[last].is_shard():
        parts = [None] * mesh.size(last)
        with torch.device("cpu"):
            dist.all_gather_object(parts, rows, group=mesh.get_group(last))
        rows = torch.cat(parts)
    return rows.to(torch.get_default_device())


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


class Trainee:
    """What a loop sees of either model."""

    def __init__(self, model):
        self.model = model
        self.is_sharded = any(isinstance(p, DTensor) for p in model.parameters())
        self.ranks = [dist.get_rank()] if self.is_sharded else range(dist.get_world_size())

    def mean(self, loss_of_rank):
        return sum(loss_of_rank(rank) for rank in self.ranks) / len(self.ranks)

    def loss(self, step):
        dtype = next(self.model.parameters()).dtype
        return self.mean(lambda rank: self.model(batch(step, rank).to(dtype), rank).square().mean())

    def set_sync(self, on):
        if self.is_sharded:
            self.model.set_requires_gradient_sync(on)

    def sgd(self):
        """Plain SGD shows a wrong scale, which Adam would hide."""
        return torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)


def plain_loop(trainee, optimizer=None, steps=3):
    optimizer = optimizer or trainee.sgd()
    for step in range(steps):
        optimizer.zero_grad()
        trainee.loss(step).backward()
        optimizer.step()


def training_on(loss, steps=3):
    """A loop whose loss is `loss(model, batch, rank)`."""

    def loop(trainee):
        optimizer = trainee.sgd()
        for step in range(steps):
            optimizer.zero_grad()
            trainee.mean(lambda r, s=step: loss(trainee.model, batch(s, r), r)).backward()
            optimizer.step()

    return loop


def unsharded(build):
    torch.manual_seed(0)
    return Trainee(build())


def sharded(build, wrap=shard_marked):
    """Each rank builds the model from a seed of its own; the reference has rank 0's."""
    torch.manual_seed(dist.get_rank())
    return Trainee(wrap(build()))


def weights_and_gradients(model):
    return {
        name: (full_of(p.detach()), None if p.grad is None else full_of(p.grad).to_dense())
        for name, p in model.named_parameters()
    }


def assert_same(actual, expected, tolerance=1e-5):
    assert all(
        isinstance(p, DTensor) and isinstance(p.grad, DTensor | None)
        for p in actual.model.parameters()
    )
    assert_close(
        weights_and_gradients(actual.model),
        weights_and_gradients(expected.model),
        rtol=tolerance,
        atol=tolerance,
    )


def assert_reference(build, loop=plain_loop, tolerance=1e-5, wrap=shard_marked):
    """What the loop returns is compared too. Returns the sharded trainee."""
    expected = unsharded(build)
    expected_result = loop(expected)
    actual = sharded(build, wrap)
    assert_close(loop(actual), expected_result, rtol=tolerance, atol=tolerance)
    assert_same(actual, expected, tolerance)
    return actual
