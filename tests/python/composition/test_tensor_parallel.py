"""Sharding beside tensor and expert parallelism trains as one process does, and as FSDP2 does."""

import copy
import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardine
from parallel import (
    WIDTH,
    Decoder,
    Layer,
    assert_same_weights,
    assert_trains_alike,
    cross_entropy,
    full_weights,
    is_in_shared_memory,
    layouts_of,
    named_mesh,
    shard_layers,
    tokens,
    train,
    with_tensor_parallelism,
)
from ranks import ON_CPU, on_ranks
from reference import TORCH_IS_NEW

ONCE = ("shared",)
needs_mesh_dims = pytest.mark.skipif(
    not hasattr(fsdp, "DataParallelMeshDims"), reason="this torch has no dp_mesh_dims"
)


def two_by_two(mesh=None, fully_shard=None, plan=None, **options):
    mesh = mesh or named_mesh(dp=2, tp=2)
    model = with_tensor_parallelism(Decoder(), mesh["tp"], **plan or {})
    return shard_layers(model, fully_shard, mesh=mesh["dp"], **options), mesh


@on_ranks(4)
def test_column_row_and_sequence_parallelism_train_as_one_process_does():
    mesh = named_mesh(dp=2, tp=2)
    for sequence in (False, True):
        assert_trains_alike(two_by_two(mesh, plan={"sequence": sequence})[0], mesh["dp"])


@on_ranks(4, transports=ON_CPU)
def test_loss_parallelism_gives_the_placements_and_the_result_of_fsdp2():
    mesh, plan = named_mesh(dp=2, tp=2), {"sequence": True, "loss": True}
    # FSDP2 of torch 2.11 cannot shard columns unevenly.
    for place in (None, lambda each: Shard(each.dim() - 1))[: 2 if TORCH_IS_NEW else 1]:
        ours, theirs = (
            two_by_two(mesh, each, plan, shard_placement_fn=place)[0]
            for each in (shardine.fully_shard, fsdp.fully_shard)
        )
        assert layouts_of(ours) == layouts_of(theirs)
        with loss_parallel():
            assert_trains_alike(ours, mesh["dp"])
            train(theirs, [mesh["dp"].get_local_rank()])
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert own.grad.placements == other.grad.placements
            assert_close(own.to_local(), other.to_local())


@on_ranks(4, transports=ON_CPU)
def test_every_strategy_and_three_dimensions_work_under_tensor_parallelism():
    mesh = named_mesh(replicate=2, shard=1, tp=2)
    model = with_tensor_parallelism(Decoder(), mesh["tp"], sequence=True)
    assert_trains_alike(shard_layers(model, mesh=mesh["replicate", "shard"]), mesh["replicate"])
    assert model.head.weight.device_mesh.mesh_dim_names == ("replicate", "shard", "tp")
    mesh = named_mesh(tp=2, dp=2)  # the other order of ranks
    for strategy in ("ddp", "zero1", "zero2"):
        model = with_tensor_parallelism(Decoder(), mesh["tp"])
        assert_trains_alike(shardine.shard(model, strategy, mesh=mesh["dp"]), mesh["dp"])
        with torch.no_grad():
            assert model(tokens(0, 0)[0]).isfinite().all()


@on_ranks(8, transports=ONCE)
def test_replicas_shards_and_tensor_parallelism_together():
    mesh = named_mesh(replicate=2, shard=2, tp=2)
    model = with_tensor_parallelism(Decoder(), mesh["tp"])
    data = mesh["replicate", "shard"]
    assert_trains_alike(shard_layers(model, mesh=data), data)


@on_ranks(4, transports=ONCE)
def test_optimizers_norms_and_the_scaler_count_each_element_once():
    (model, mesh), expected = two_by_two(), Decoder()
    own = [mesh["dp"].get_local_rank()]
    ours = shardine.optim.AdamW(model.parameters(), 0.01, eps=1e-4, max_grad_norm=0.5)
    theirs = torch.optim.AdamW(expected.parameters(), 0.01, eps=1e-4)
    train(model, own, ours, clip=lambda parameters, _: shardine.clip_grad_norm_(parameters, 1e9))
    train(expected, range(2), theirs)
    assert ours.implementation == "fused"
    assert_same_weights(model, expected)
    for each, replicas in ((model, own), (expected, range(2))):
        train(each, replicas, torch.optim.SGD(each.parameters(), 0), [0])
    for order in (0, 1, 2, 3, float("inf")):
        norm = torch.nn.utils.get_total_norm([each.grad for each in expected.parameters()], order)
        assert_close(shardine.clip_grad_norm_(model.parameters(), 1e9, order), norm)
        by_torch = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9, order)
        assert_close(by_torch.item(), norm.item(), rtol=1e-5, atol=0)

    before, scaler = copy.deepcopy(full_weights(model)), shardine.GradScaler(init_scale=4.0)
    scaler.scale(model(tokens(0, 0)[0]).sum()).backward()
    if dist.get_rank() == 3:  # of a weight that tensor parallelism leaves alone
        model.layers["0"].norm.bias.grad.to_local()[0] = float("inf")
    scaler.step(ours)
    scaler.update()
    assert scaler.get_scale() == 2
    assert_close(full_weights(model), before, rtol=0, atol=0)


@on_ranks(4, transports=ONCE)
def test_code_for_full_tensors_is_right_on_strided_shards():
    (model, _), expected = two_by_two(), Decoder()
    for each in (model, expected):
        torch.manual_seed(1)
        for layer in each.layers.values():
            nn.init.trunc_normal_(layer.up.weight)
            with torch.no_grad():
                layer.down.weight[1:5, ::3] = 2
                layer.up.weight.mul_(torch.arange(WIDTH)).sub_(layer.down.weight.T.mean(0))
    assert_same_weights(model, expected)
    own, full = (each.layers["0"].up.weight for each in (model, expected))
    for read in (torch.sum, torch.norm, torch.max, torch.std, lambda each: each.sum(0)[1]):
        assert_close(read(own).item(), read(full).item())
    with pytest.raises(TypeError, match="cannot be pickled"):
        torch.save(model.state_dict(), "part.pt")
    model.load_state_dict(Decoder().state_dict())
    assert_same_weights(model, Decoder(), tolerance=0)
    assert bool(shardine.full_state_dict(model)) == (dist.get_rank() == 0)


class ByKeyword(Decoder):
    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers.values():
            x = layer(x=x)
        return self.head(x)


class Recomputing(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.is_reentrant)


@on_ranks(4, transports=("gloo",))
def test_recomputation_copies_compilation_and_the_meta_device():
    mesh = named_mesh(dp=2, tp=2)
    model = with_tensor_parallelism(Decoder(), mesh["tp"], sequence=True)
    for index, layer in enumerate(model.layers.values()):
        layer.__class__, layer.is_reentrant = Recomputing, bool(index)
    assert_trains_alike(copy.deepcopy(shard_layers(model, mesh=mesh["dp"])), mesh["dp"])

    for kind in (Decoder, ByKeyword):
        with torch.device("meta"):
            model = with_tensor_parallelism(kind(), mesh["tp"])
        for layer in model.layers.values():
            layer.compile(backend="aot_eager", fullgraph=True)
        shard_layers(model, mesh=mesh["dp"]).to_empty(device="cpu")
        model.load_state_dict(Decoder().state_dict())
        assert_trains_alike(model, mesh["dp"])


@on_ranks(4, transports=("shared", "gloo"))
def test_micro_batches_mixed_precision_and_parts_called_from_outside():
    mesh, policy = named_mesh(dp=2, tp=2), fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    models = [
        two_by_two(mesh, each, mp_policy=policy)[0]
        for each in (shardine.fully_shard, fsdp.fully_shard)
    ]
    for model in models:
        for step in range(2):
            model.set_requires_gradient_sync(step == 1)
            inputs, targets = tokens(step, mesh["dp"].get_local_rank())
            cross_entropy(model(inputs), targets).backward()
    assert_close(*([each.grad.to_local() for each in model.parameters()] for model in models))

    model, expected, x = two_by_two(mesh)[0], Decoder(), torch.ones(2, WIDTH)
    for each in (model, expected):
        (each.head(x).square().sum() + each.layers["0"].down.weight.abs().sum()).backward()
    for name in ("head.weight", "layers.0.down.weight"):
        own, full = (each.get_parameter(name).grad for each in (model, expected))
        assert_close(own.full_tensor(), full)


@on_ranks(4, transports=ONCE)
def test_ranks_of_a_host_share_one_copy_of_what_they_shard():
    (model, mesh), seen = two_by_two(), []
    up = model.layers["0"].up
    up.register_forward_pre_hook(lambda module, _: seen.append(module.weight))
    train(model, [mesh["dp"].get_local_rank()])
    assert all(isinstance(each, nn.Parameter) and each.placements == (Shard(0),) for each in seen)
    assert all(is_in_shared_memory(each) for each in model.parameters())


class Experts(nn.Module):
    """Each of four experts takes one of the four sequences of a batch."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 2)

    def forward(self, x):
        if not isinstance(self.weight, DTensor):
            return x @ self.weight
        group = self.weight.device_mesh.get_group()
        arrived = all_to_all_single_autograd(x.contiguous(), None, None, group)
        done = arrived.unflatten(0, (2, 2)) @ self.weight.to_local()
        return all_to_all_single_autograd(done.flatten(0, 1), None, None, group)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, WIDTH), Experts()

    def forward(self, x):
        return x + self.experts(self.gate(x).tanh())


def mixture():
    model = Decoder()
    model.layers = nn.ModuleDict({name: Mixture() for name in model.layers})
    return model


def with_expert_parallelism(mesh):
    model = mixture()
    for layer in model.layers.values():
        layer.experts.weight = nn.Parameter(
            distribute_tensor(layer.experts.weight, mesh, [Shard(0)])
        )
    return model


@on_ranks(4, transports=ON_CPU)
def test_experts_shard_over_a_mesh_of_their_own():
    world, mesh = named_mesh(dp=4), named_mesh(shard=2, ep=2)
    model = with_expert_parallelism(mesh["ep"])
    for layer in model.layers.values():
        shardine.fully_shard(
            layer.experts, mesh=mesh["shard"], shard_placement_fn=lambda _: Shard(1)
        )
        layer.experts.set_gradient_divide_factor(4)
    assert_trains_alike(shard_layers(model, mesh=world), world, mixture)
    assert model.layers["0"].experts.weight.placements == (Shard(1), Shard(0))


@on_ranks(4, transports=ONCE)
def test_experts_that_are_plain_modules_of_some_ranks_all_count_in_the_norm():
    mesh = named_mesh(shard=2, ep=2)
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    shardine.fully_shard(model[1], mesh=mesh["shard"])
    shardine.fully_shard(model)
    model[0].weight.grad = torch.ones(2, 2)
    model[1].weight.grad = torch.full((2, 2), 2.0 + mesh["ep"].get_local_rank())
    assert shardine.clip_grad_norm_(model.parameters(), 99).item() == pytest.approx((4 * 14) ** 0.5)


@needs_mesh_dims
@on_ranks(4, transports=ON_CPU)
def test_shard_placement_fn_gives_some_parameters_another_mesh():
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    world, mesh = named_mesh(dp=4), named_mesh(shard=2, ep=2)
    own = ShardPlacementResult(Shard(0), FSDPMeshInfo(mesh["shard"], shard_mesh_dim=0))
    ours, theirs = (
        shard_layers(
            with_expert_parallelism(mesh["ep"]),
            each,
            mesh=world,
            shard_placement_fn=lambda each: own if each.dim() == 3 else None,
        )
        for each in (shardine.fully_shard, fsdp.fully_shard)
    )
    assert layouts_of(ours) == layouts_of(theirs)
    for model in (copy.deepcopy(ours), ours):  # FSDP2 cannot divide by a factor over Gloo
        for layer in model.layers.values():
            layer.set_gradient_divide_factor(4)
        assert_trains_alike(model, world, mixture)
    ours.unshard(recurse=True)
    assert ours.layers["0"].experts.weight.placements == (Shard(0),)
    ours.reshard()
    assert layouts_of(ours) == layouts_of(theirs)


def on_whole_mesh(mesh):
    """Every parameter is a DTensor on all of it, and `tp` shards the two matrices."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 10, bias=False), nn.Tanh(), nn.Linear(10, 6))
    for name, parameter in list(model.named_parameters()) if mesh else ():
        on_tp = {"0.weight": Shard(0), "2.weight": Shard(1)}.get(name, Replicate())
        placements = [on_tp if each == "tp" else Replicate() for each in mesh.mesh_dim_names]
        path, key = name.split(".")
        setattr(model[int(path)], key, nn.Parameter(distribute_tensor(parameter, mesh, placements)))
    return model


@needs_mesh_dims
@on_ranks(4, transports=ON_CPU)
def test_dp_mesh_dims_give_the_placements_and_the_gradients_of_fsdp2():
    meshes = {n: named_mesh(**dict.fromkeys(n, 2)) for n in (("a", "tp"), ("tp", "a"), ("a", "b"))}
    for names, dims in (
        (("a", "tp"), {"shard": "a"}),
        (("tp", "a"), {"shard": "a"}),
        (("a", "tp"), {"replicate": "a"}),
        (("a", "b"), {"replicate": "a", "shard": "b"}),
        (("a", "b"), {"shard": ("a", "b")}),
    ):
        mesh = meshes[names]  # FSDP2 wants the very object that DTensor's caches have seen
        batch = [Replicate() if each == "tp" else Shard(0) for each in names]
        x = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))
        expected, models = on_whole_mesh(None), [on_whole_mesh(mesh), on_whole_mesh(mesh)]
        (expected(x).square().sum() / (2 if "tp" in names else 4)).backward()
        for model, each in zip(models, (shardine.fully_shard, fsdp.fully_shard), strict=True):
            each(model, mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims(**dims))
            model(distribute_tensor(x, mesh, batch)).square().sum().backward()
        assert layouts_of(models[0]) == layouts_of(models[1])
        for own, other, full in zip(*(e.parameters() for e in (*models, expected)), strict=True):
            assert_close(own.grad.to_local(), other.grad.to_local())
            assert_close(own.grad.full_tensor(), full.grad)


@on_ranks(4, transports=ONCE)
def test_bad_meshes_and_placements_raise_on_every_rank_and_change_nothing():
    mesh = named_mesh(dp=2, tp=2)
    model = with_tensor_parallelism(Decoder(), mesh["tp"])
    shard = functools.partial(shardine.fully_shard, model)
    for other in (None, mesh["tp"], DeviceMesh("cpu", [3, 2, 1, 0], mesh_dim_names=("dp",))):
        with pytest.raises(ValueError, match=r"weight' is a DTensor on .* mesh\['dp'\]"):
            shard(mesh=other)
    with pytest.raises(
        ValueError, match=r"'layers.0.norm.weight' has the shape \[6\], so .* 0 to 0"
    ):
        shard(mesh=mesh["dp"], shard_placement_fn=lambda _: Shard(1))
    with pytest.raises(ValueError, match=r"'embed.weight' got Replicate.* Return a Shard"):
        shard(mesh=mesh["dp"], shard_placement_fn=lambda _: Replicate())
    with pytest.raises(RuntimeError, match=r"different options.*'embed.weight'"):
        shard(mesh=mesh["dp"], shard_placement_fn=lambda _: Shard(-mesh["dp"].get_local_rank()))
    if hasattr(fsdp, "DataParallelMeshDims"):
        with pytest.raises(ValueError, match=r"'embed.weight' .* on the same mesh"):
            shard(mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims("dp"))
        with pytest.raises(ValueError, match="'cp' of dp_mesh_dims is not found"):
            shard(mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims("cp"))
        dims = {"mesh": mesh, "dp_mesh_dims": fsdp.DataParallelMeshDims("tp")}
        with pytest.raises(ValueError, match="'weight' is a plain tensor"):
            shardine.fully_shard(nn.Linear(2, 2), **dims)
        with pytest.raises(ValueError, match=r"'0.weight' is placed as .* Expected Replicate"):
            shardine.fully_shard(on_whole_mesh(mesh), **dims)
    odd = nn.Linear(2, 2)
    odd.bias = nn.Parameter(DTensor.from_local(odd.bias.detach(), mesh["tp"], [Partial()]))
    with pytest.raises(ValueError, match=r"'bias' is placed as .*Partial.* Shard or Replicate"):
        shardine.fully_shard(odd, mesh=mesh["dp"])
    assert_trains_alike(shard(mesh=mesh["dp"]), mesh["dp"])


@on_ranks(4, transports=ONCE)
def test_the_example_learns_as_it_does_with_fsdp2():
    source = (Path(__file__).parents[3] / "examples/tensor_parallel.py").read_text()
    theirs = source.replace("from shardine import", "from torch.distributed.fsdp import")
    losses = []
    with mock.patch.multiple(
        dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
    ):
        for text in (source, theirs):
            exec(text, names := {})
            assert isinstance(names["model"], shardine.FSDPModule) == (text is source)
            losses.append(names["loss"].to_local().item())
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert losses[0] < 1.5  # of 4.2 at first
