"""Any `DeviceMesh` of one or two dimensions works, whichever ranks it has and in whatever order."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Partial, Replicate
from torch.testing import assert_close

import shardine
from ranks import ON_CPU, on_ranks
from reference import TORCH_IS_NEW, Trainee, assert_same, batch, blocks, local, plain_loop

NAMES = ("replicate", "shard")


def from_groups(*lists):
    """A 1-D mesh over the list that has this rank, or None."""
    groups = [(ranks, dist.new_group(ranks)) for ranks in lists]
    own = [group for ranks, group in groups if dist.get_rank() in ranks]
    return DeviceMesh.from_group(own[0], "cpu") if own else None


def from_rows_and_columns(rows):
    """A 2-D mesh, or None on a rank that is not in it."""
    lines = [from_groups(*map(list, zip(*rows, strict=True))), from_groups(*rows)]
    if lines[0] is None:
        return None
    groups = [line.get_group() for line in lines]
    return DeviceMesh.from_group(groups, "cpu", rows, mesh_dim_names=NAMES)


def odd_meshes():
    """Those that have this rank. The others take no part in what follows."""
    cube = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("outer", "middle", "inner"))
    meshes = [
        from_groups([0, 3]),  # first, so that the ranks outside have not connected to anybody
        from_groups([0, 2], [1, 3]),
        from_groups([1, 2, 3]),
        from_rows_and_columns([[0, 2], [1, 3]]),
        from_rows_and_columns([[3], [1]]),
        from_rows_and_columns([[3, 0, 2]]),
        DeviceMesh("cpu", [2, 0, 3, 1]),
        DeviceMesh("cpu", [[3, 0], [1, 2]]),
        cube["outer"],
        cube["middle"],
        cube["outer", "middle"],
        cube["outer", "inner"],
    ]
    return [mesh for mesh in meshes if mesh is not None]


def trainees(mesh, **options):
    """A sharded model, and one process that takes the batches of all the ranks of the mesh."""
    ranks = sorted(mesh.mesh.flatten().tolist())
    torch.manual_seed(dist.get_rank())
    actual = Trainee(shardine.shard(blocks(), mesh=mesh, **options))
    torch.manual_seed(ranks[0])
    expected = Trainee(blocks())
    expected.ranks = ranks
    return actual, expected


def clipped_and_scaled(trainee):
    optimizer, scaler = trainee.sgd(), shardine.GradScaler()
    norms = []
    for step in range(2):
        optimizer.zero_grad()
        scaler.scale(trainee.loss(step)).backward()
        scaler.unscale_(optimizer)
        norms.append(shardine.clip_grad_norm_(trainee.model.parameters(), 0.05))
        scaler.step(optimizer)
        scaler.update()
    return norms


@on_ranks(4, transports=ON_CPU)
def test_any_mesh_trains_to_the_reference():
    for mesh in odd_meshes():
        actual, expected = trainees(mesh)
        assert_close(clipped_and_scaled(actual), clipped_and_scaled(expected))
        assert_same(actual, expected)
        # A rank's shard is the one that its coordinate names, as DTensor has it.
        chunks = expected.model.blocks[0].up.weight.chunk(mesh.shape[-1])
        assert_close(local(actual.model.blocks[0].up.weight), chunks[mesh.get_coordinate()[-1]])


@on_ranks(4, transports=["shared"])
def test_any_mesh_saves_loads_and_exports():
    for mesh in odd_meshes():
        actual, expected = trainees(mesh)
        optimizers = [each.sgd() for each in (actual, expected)]
        for trainee, optimizer in zip((actual, expected), optimizers, strict=True):
            plain_loop(trainee, optimizer, steps=1)
        folder = f"ranks {mesh.mesh.tolist()}"
        # A mesh of all ranks need not be named.
        where = {"mesh": mesh} if mesh.size() < 4 else {}
        state = {"model": actual.model, "optimizer": optimizers[0]}
        shardine.async_save(f"{folder}/saved", state, **where).wait()
        shardine.export(actual.model, f"{folder}/exported", **where)
        assert_close(load_file(f"{folder}/exported/model.safetensors"), expected.model.state_dict())

        alone = blocks()
        shardine.load(f"{folder}/saved", {"model": alone}, alone=True)
        assert_close(alone.state_dict(), expected.model.state_dict())

        plain_loop(actual, optimizers[0], steps=1)
        shardine.load(f"{folder}/saved", state, **where)
        for trainee, optimizer in zip((actual, expected), optimizers, strict=True):
            plain_loop(trainee, optimizer, steps=1)
        assert_same(actual, expected)


@on_ranks(4, transports=ON_CPU)
def test_models_on_different_meshes_share_a_backward_and_a_checkpoint():
    meshes = [DeviceMesh("cpu", [[0, 2], [1, 3]]), DeviceMesh("cpu", [3, 1, 0, 2])]
    actual, expected = zip(*map(trainees, meshes), strict=True)
    norms = []
    for first, second in (actual, expected):
        # On some ranks the loss leaves the first model out.
        def loss(rank, first=first, second=second):
            one, two = first.model(batch(0, rank)).sum(), second.model(batch(1, rank)).sum()
            return one * two if rank % 2 else two

        first.mean(loss).backward()
        parameters = [*first.model.parameters(), *second.model.parameters()]
        norms.append(shardine.clip_grad_norm_(parameters, 0.05))
        torch.optim.SGD(parameters, lr=1).step()
    assert_close(*norms)
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)

    shardine.save("both", {"first": actual[0].model, "second": actual[1].model})
    shardine.load("both", {"second": actual[0].model, "first": actual[1].model})
    for ours, theirs in zip(actual, expected[::-1], strict=True):
        weights = {name: value.full_tensor() for name, value in ours.model.state_dict().items()}
        assert_close(weights, theirs.model.state_dict())


@on_ranks(4, transports=["shared", "gloo"])
def test_the_order_of_a_mesh_is_the_order_of_every_sum():
    def gradients(mesh, **options):
        torch.manual_seed(0)
        model = shardine.shard(blocks(7001), mesh=mesh, **options)
        position = mesh.mesh.flatten().tolist().index(dist.get_rank())
        model(batch(0, position)).square().mean().backward()
        return [parameter.grad.full_tensor() for parameter in model.parameters()]

    expected = gradients(DeviceMesh("cpu", [0, 1, 2, 3]))
    line, square = DeviceMesh("cpu", [3, 0, 2, 1]), DeviceMesh("cpu", [[2, 0], [1, 3]])
    for mesh, options in [
        (line, {}),
        (line, {"strategy": "ddp"}),
        (line, {"reshard_after_forward": 2}),
        (square, {}),
    ]:
        assert_close(gradients(mesh, **options), expected, rtol=0, atol=0)


@on_ranks(4, transports=["shared"])
def test_torchs_own_functions_see_an_unsorted_mesh_in_its_order():
    mesh = DeviceMesh("cpu", [2, 0, 3, 1])
    actual, expected = trainees(mesh)
    weight, full = actual.model.blocks[0].up.weight, expected.model.blocks[0].up.weight
    assert_close(weight.redistribute(placements=[Replicate()]).to_local(), full)

    (weight.full_tensor(grad_placements=[Partial()]) * full.detach()).sum().backward()
    assert_close(weight.grad.full_tensor(), 4 * full)

    dcp.save(actual.model.state_dict(), checkpoint_id="saved")
    loaded = blocks().state_dict()
    dcp.load(loaded, checkpoint_id="saved")
    assert_close(loaded, expected.model.state_dict())


@on_ranks(2, transports=["shared"])
def test_compiled_code_gathers_in_the_order_of_the_mesh():
    for ranks in ([0, 1], [1, 0]):
        weight, full = (each.model.head.weight for each in trainees(DeviceMesh("cpu", ranks)))
        torch.compiler.reset()
        # Only an unsorted mesh needs a graph break, and `.T` in torch 2.11.
        options = {"backend": "aot_eager", "fullgraph": ranks == [0, 1] and TORCH_IS_NEW}
        compiled = torch.compile(lambda w: (w @ w.T).full_tensor(), **options)
        assert_close(compiled(weight.detach()), full @ full.T)


@on_ranks(4)
def test_rank_0_need_not_hold_the_first_shard():
    def build():
        torch.manual_seed(0)
        return nn.Conv2d(3, 1, 2)  # only the first shard has a row, and shows the memory format

    device = torch.get_default_device()
    with torch.device("cpu"):
        mesh = DeviceMesh(device.type, [[3, 0], [2, 1]])
    with torch.device("meta"):
        actual = shardine.shard(build(), mesh=mesh)
    actual.to_empty(device=device).to(memory_format=torch.channels_last)
    expected = build()
    actual.load_state_dict(expected.state_dict())
    inputs = torch.arange(4 * 27.0).view(4, 3, 3, 3) / 100
    actual(inputs[dist.get_rank()]).square().mean().backward()
    expected(inputs).square().mean().backward()
    assert_close(actual.weight.grad.full_tensor(), expected.weight.grad)


@on_ranks(4, transports=["shared"])
def test_a_rank_outside_the_mesh_is_told_so():
    mesh = DeviceMesh("cpu", [1, 2])
    if dist.get_rank() in (1, 2):
        shardine.shard(blocks(), mesh=mesh)
    else:
        with pytest.raises(ValueError, match=f"rank {dist.get_rank()} is not in the mesh"):
            shardine.shard(blocks(), mesh=mesh)
