"""Code written for full tensors gives their result on shards, or an error."""

import contextlib
import copy
import functools
import io
import math
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.testing import assert_close

import shardine
from ranks import ON_CPU, on_ranks
from reference import (
    Net,
    assert_reference,
    batch,
    full_of,
    mesh_of,
    mlp,
    plain_loop,
    sharded,
    unsharded,
)
from shardine._tensor.classes import ShardedView


def twins(values, strategy="full", **options):
    """A plain weight with these values, and a sharded one."""
    holder = Net(None, weight=nn.Parameter(values.clone()))
    return nn.Parameter(values.clone()), shardine.shard(holder, strategy, **options).weight


def assert_holds(actual, expected, what=""):
    """Compares this rank's rows, which needs no code of Shardine's and no communication."""
    if isinstance(expected, tuple | list) and expected and isinstance(expected[0], torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            assert_holds(*pair, what)
        return
    if isinstance(actual, ShardedView):
        actual = actual.clone()
    if isinstance(actual, DTensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
        if actual.placements[-1].is_shard():
            mesh = actual.device_mesh
            rows = math.ceil(len(expected) / mesh.shape[-1])
            expected = expected[rows * mesh.get_coordinate()[-1] :][:rows]
        actual = actual._local_tensor
    tolerance = 3e-2 if getattr(expected, "dtype", None) == torch.bfloat16 else 1e-6
    assert_close(
        actual,
        expected,
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
        msg=lambda text: f"{what}: {text}",
    )


def ramp(shape):
    return torch.linspace(-1, 2, math.prod(shape), dtype=torch.float64).view(shape)


NAMES = {
    "copy": copy,
    "functional": functional,
    "math": math,
    "nn": nn,
    "ramp": ramp,
    "torch": torch,
}

# In these, `t` is the tensor and `u` is another one with its shape.
READS = """
    t * 2 + u; 1 - t; 2 / (t.abs() + 1); t ** 2; -t; t % 0.3; (t > 0) & ~(u > 0); t == u
    torch.where(t > 0, t, u); torch.max(t, u); t.clamp(-0.5, 0.5); functional.relu(t); t.lerp(u, .2)
    t + ramp(t.shape); ramp(t.shape) - t; t * ramp(t.shape[-1:]); ramp((2, *t.shape)) * t
    t * torch.tensor(3.); t / u.norm(); t - t.mean(0); t - t.mean(-1, keepdim=True); t + u[0]
    t.sum(); t.mean(); t.max(); t.min(); t.norm(); t.norm(1); t.norm(math.inf); t.norm(-math.inf)
    t.norm(0); torch.norm(t, dim=-1); torch.linalg.vector_norm(t, 3, 0, True); torch.linalg.norm(t)
    t.sum(0); t.sum((0, -1)); t.amax(0); t.amin(-1); (t - 9).amax(); (t + 9).min(); t.max(0)
    (t > 1).any(); (t > -9).all(); (t > 0).sum(); (t > 0).any(0); t.sum(dtype=torch.float32)
    t.bfloat16().sum(); t.bfloat16().norm(); t.std(); t.median(); t.argmax(); t.count_nonzero()
    t.norm().item(); float(t.sum()); bool(t.sum() > 0); float(f"{t.mean():.8f}"); t.tolist()
    torch.equal(t, u); torch.equal(t, t.clone()); torch.allclose(t, ramp(t.shape)); t.numpy()
    t.cumsum(0); t.softmax(0); t.flip(0); t.roll(1, 0); t.sort(0); t.flatten().topk(1); t.tril()
    t.mT @ u; torch.cat([t, u]); torch.stack([t, ramp(t.shape)]); t.repeat_interleave(2, 0)
    t[t > 0]; t[torch.tensor([0, -1])]; t[[-1, 0]]; t.nonzero(); torch.where(t > 0); list(t)
    t.clone(); t.float(); t.to(u); ramp(t.shape).float().type_as(t); t.contiguous(); t.long()
    torch.zeros_like(t); torch.full_like(t, 2); torch.randn_like(t); t.new_ones(t.shape)
    t.new_zeros(2, 3); torch.asarray(t, copy=True).norm().item()
    t.new_tensor([1, 2]); torch.bernoulli(t.sigmoid()); functional.dropout(t)
    torch._foreach_add([t, u], [u, t]); torch._foreach_norm([t, u, ramp((2,))]); copy.deepcopy(t)
    torch._foreach_mul([t, u], [ramp(t.shape), t]); torch._foreach_sqrt([t.abs()])
"""
VIEWS = """
    t.data; t.detach(); t[0]; t[-1]; t[1:]; t[:2]; t[::2]; t[...]; t[None]; t[..., :1]; t.mT
    t.view(-1); t.reshape(-1); t.flatten(); t.view(len(t), -1); t.unsqueeze(-1); t.squeeze()
    t.chunk(2)[-1]; t.split(1)[0]; t.unbind(-1)[0]; t.narrow(0, 0, 1); t.diagonal(); t.view_as(u)
    t.view(torch.int64).view(t.dtype); torch.atleast_3d(t); t.transpose(0, -1); copy.copy(t)
"""
WRITES = """
    t.mul_(2); t.add_(u.clone(), alpha=2); t.zero_(); t.fill_(3); t.copy_(ramp(t.shape))
    t.copy_(ramp(t.shape[1:])); t.sub_(u.mean()); t.add_(u[0].clone()); t.clamp_(max=.1)
    t.masked_fill_(u > 0, 1); t.masked_fill_(ramp(t.shape) > 0, 1); functional.relu(t, inplace=True)
    t[0] = 5; t[-1] = ramp(t.shape[1:]); t[1:] = u[:-1].clone(); t[:2] *= 3; t[..., 0] = 0
    t[t > 0] = 0; t[[0, -1]] = 7; t[ramp(t.shape) > 0] += 1; t[0] = t[-1]; t += 1; t **= 2
    t.index_fill_(0, torch.tensor([0]), 4); t.index_add_(0, torch.tensor([0]), u[:1].clone())
    t.fill_diagonal_(1); t.triu_(); t.cumsum_(0); t.renorm_(2, 0, .5); t.copy_(t.flip(0))
    t.normal_(); t.uniform_(); t.bernoulli_(.5); t.exponential_(); t.random_(9)
    torch.add(u.clone(), 1, out=t); torch.neg(ramp(t.shape), out=t)
    torch.cumsum(u.clone(), 0, out=t)
    torch._foreach_mul_([t], 2); torch._foreach_add_([t], [ramp(t.shape)])
    torch._foreach_lerp_([t], [u.flip(0)], .5); ramp(t.shape).add_(t); torch._foreach_zero_([t])
"""


@functools.cache
def statements(text):
    return [each.strip() for line in text.splitlines() for each in line.split(";") if each.strip()]


def run(statement, t, u, seed):
    torch.manual_seed(seed)
    names = {**NAMES, "t": t, "u": u}
    exec(statement if statement in statements(WRITES) else f"result = {statement}", names)
    return names.get("result")


def run_on_both(statement, plain, shards, seed=0):
    """The two results; none if the statement does not fit plain tensors of this shape."""
    try:
        expected = run(statement, *plain, seed)
    except (IndexError, RuntimeError, TypeError):
        return None
    try:
        return run(statement, *shards, seed), expected
    except Exception as error:
        raise AssertionError(f"{statement} on {list(plain[0].shape)}") from error


def operands(shape, *how, **options):
    """Two plain tensors, and two sharded ones with their values."""
    torch.manual_seed(0)
    pairs = [twins(torch.randn(shape, dtype=torch.float64), *how, **options) for _ in range(2)]
    return [[each.detach() for each in side] for side in zip(*pairs, strict=True)]


def assert_each_statement_holds(shape, *how, **options):
    plain, shards = operands(shape, *how, **options)
    ran = 0
    for statement in statements(READS + VIEWS + WRITES):
        mine, theirs = ([side[0].clone(), side[1]] for side in (shards, plain))
        if results := run_on_both(statement, theirs, mine):
            assert_holds(*results, statement)
            assert_holds(mine, theirs, statement)
            ran += 1
    assert ran > 150 or not shape


@on_ranks(3, transports=["shared"])
def test_each_operation_gives_the_full_tensors_result():
    # Uneven rows, ranks with no rows, even rows, and a scalar.
    for shape in [(7, 3), (1, 2, 2), (6,), ()]:
        assert_each_statement_holds(shape)
    assert_each_statement_holds((4, 3), "ddp")


@on_ranks(4, transports=["gloo"])
def test_each_operation_is_right_on_a_mesh_with_replicas():
    assert_each_statement_holds((5, 3), mesh=mesh_of(2, 2))


@on_ranks(1, 2, transports=["shared"])
def test_random_programs_of_views_reads_and_writes_match_plain_tensors():
    tables = [statements(each) for each in (READS, VIEWS, VIEWS, WRITES, WRITES)]
    starts = [operands(shape) for shape in [(5, 3), (4, 2, 2), (1, 4), (3,)]]
    for seed in range(100):
        draw = random.Random(seed)
        plain, shards = ([each.clone() for each in side] for side in draw.choice(starts))
        program = []
        for _ in range(8):
            first = draw.randrange(len(plain))
            alike = [i for i, each in enumerate(plain) if each.shape == plain[first].shape]
            second = draw.choice(alike)
            statement = draw.choice(draw.choice(tables))
            program.append(f"{statement} with {first} and {second}")
            both = ([side[first], side[second]] for side in (plain, shards))
            if results := run_on_both(statement, *both, seed):
                assert_holds(*results, program)
                if getattr(results[1], "dtype", None) is torch.float64 and results[1].numel():
                    shards.append(results[0])
                    plain.append(results[1])
        assert_holds(shards, plain, program)


INITIALIZERS = """
    uniform_(t); normal_(t, 1, 2); trunc_normal_(t, std=.02); trunc_normal_(t, a=-1, b=1)
    trunc_normal_(t, a=1, b=2); constant_(t, 3); ones_(t); zeros_(t); eye_(t); dirac_(t)
    xavier_uniform_(t); xavier_normal_(t); kaiming_uniform_(t); kaiming_normal_(t); orthogonal_(t)
    sparse_(t, .5); normal_(t, generator=torch.Generator().manual_seed(5)); normal_(t.data[1:])
    orthogonal_(t.data.chunk(2)[0]); trunc_normal_(t.data.mT, a=-1, b=1)
"""


@on_ranks(3, transports=["shared"])
def test_every_initializer_draws_what_the_unsharded_weight_would():
    public = {name for name in vars(nn.init) if name.endswith("_") and name[0] != "_"}
    assert public == {each.partition("(")[0] for each in statements(INITIALIZERS)}
    ran = set()
    for shape in [(7, 5), (2, 9), (4, 3, 3)]:
        plain, shard = twins(torch.zeros(shape))
        for statement in statements(INITIALIZERS):
            with contextlib.suppress(ValueError):  # some take only matrices, and one takes none
                run(f"nn.init.{statement}", plain, None, 0)
                next_draw = torch.rand(())
                run(f"nn.init.{statement}", shard, None, 0)
                assert torch.rand(()) == next_draw, statement
                assert_holds(shard, plain, statement)
                ran.add(statement)
    assert ran == set(statements(INITIALIZERS))


@on_ranks(2, transports=["shared"])
def test_writes_and_views_need_no_other_rank():
    plain, shards = operands((6, 3))
    if dist.get_rank() == 0:
        for statement in [
            "t[:5] = 0",
            "t.data[1].normal_()",
            "t.view(-1)[::2].add_(1)",
            "t.copy_(ramp(t.shape))",
            "t.mT.mul_(2)",
            "t.addcmul_(u, u.abs().sqrt())",
            "repr((t, t[0]))",
        ]:
            for t, u in (plain, shards):
                torch.manual_seed(0)
                exec(statement, {**NAMES, "t": t, "u": u})
            assert_holds(shards, plain, statement)


@on_ranks(3)
def test_a_write_to_a_gradient_lands_and_its_norm_is_the_full_tensors():
    def loop(trainee):
        weight, bias = trainee.model.first.parameters()
        norms = []
        for step in range(2):
            trainee.loss(step).backward()
            weight.grad[:5] = 0
            bias.grad = torch.arange(7.0) * bias.grad
            norms += [each.grad.norm().item() for each in trainee.model.parameters()]
            trainee.sgd().step()
        return norms

    assert_reference(mlp, loop)


@on_ranks(2, transports=ON_CPU)
def test_a_rank_that_reduces_alone_is_told_and_one_may_log_what_all_reduced():
    expected, actual = unsharded(mlp), sharded(mlp)
    for trainee in (expected, actual):
        trainee.loss(0).backward()
    norm = actual.model.first.weight.grad.norm()
    if dist.get_rank() == 0:
        assert f"{norm:.5f}" == f"{expected.model.first.weight.grad.norm():.5f}"
    with pytest.raises(RuntimeError, match="ranks disagree.*gather"):
        actual.model.first.weight.grad.norm().item() if dist.get_rank() == 0 else actual.loss(1)


@on_ranks(1, 2, transports=["shared"])
def test_a_part_of_a_tensor_cannot_be_pickled_and_a_full_one_becomes_plain():
    expected = unsharded(mlp)
    plain_loop(expected)
    for strategy in ("ddp", "full"):
        trainee = sharded(mlp, lambda model, strategy=strategy: shardine.shard(model, strategy))
        plain_loop(trainee)
        file = io.BytesIO()
        if strategy == "full" and dist.get_world_size() > 1:
            with pytest.raises(TypeError, match="only a part.*shardine.save"):
                torch.save(trainee.model.state_dict(), file)
            with pytest.raises(TypeError, match="only a part"):
                pickle.dumps(trainee.model.head.weight.grad[0])
            continue
        torch.save(trainee.model.state_dict(), file)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert {type(each) for each in saved.values()} == {torch.Tensor}
        assert_close(saved, expected.model.state_dict())
        assert type(pickle.loads(pickle.dumps(trainee.model.head.weight))) is nn.Parameter


@on_ranks(2, transports=["shared"])
def test_a_write_that_cannot_land_raises_and_changes_nothing():
    plain, shard = twins(ramp((5, 3)))
    for write, error, message in [
        (lambda: shard.detach().numpy().fill(0), ValueError, "read-only"),
        (lambda: shard.detach()[0].to_local().zero_(), RuntimeError, "no local part"),
        (lambda: shard.data.resize_(2), RuntimeError, "change the shape"),
        (lambda: shard.data.set_(plain.data), RuntimeError, "set_"),
        (lambda: shard.t_(), RuntimeError, "change the shape"),
        (lambda: setattr(shard, "data", torch.zeros(2)), RuntimeError, r"shape \[5, 3\]"),
        (lambda: setattr(shard, "grad", torch.zeros(2)), RuntimeError, r"shape \[5, 3\]"),
        (lambda: shard.data[0].requires_grad_().sum(), RuntimeError, "gradient of its own"),
        (lambda: shard[0].zero_(), RuntimeError, "leaf Variable that requires grad"),
        (lambda: shard.add_(1), RuntimeError, "leaf Variable that requires grad"),
    ]:
        with pytest.raises(error, match=message):
            write()
        assert_holds(shard, plain)


@on_ranks(2)
def test_an_average_that_is_assigned_to_data_is_used_exported_and_taken_back():
    def loop(trainee):
        parameters = list(trainee.model.parameters())
        averages = [each.detach().clone() for each in parameters]
        averages[0] = full_of(averages[0])  # a plain tensor will do too
        optimizer = trainee.sgd()
        plain_loop(trainee, optimizer)
        backups = [each.data for each in parameters]
        for parameter, average in zip(parameters, averages, strict=True):
            average.lerp_(parameter.data, 0.3)
            parameter.data = average
        exported = {name: each.cpu().clone() for name, each in trainee.model.state_dict().items()}
        if trainee.is_sharded:
            shardine.export(trainee.model, "average")
            exported = load_file("average/model.safetensors")
        output = trainee.model(batch(9, 0))
        for parameter, backup in zip(parameters, backups, strict=True):
            parameter.data = backup
        plain_loop(trainee, optimizer)
        return exported, output

    assert_reference(mlp, loop)


@on_ranks(2)
def test_a_loop_may_step_and_cast_through_data():
    def loop(trainee):
        for step in range(4):
            trainee.model.zero_grad()
            trainee.loss(step).backward()
            for parameter in trainee.model.parameters():
                parameter.data -= 0.1 * parameter.grad.data
                parameter.data = parameter.data.clamp(-0.3, 0.3)
            if step == 1:
                trainee.model.zero_grad()
                for parameter in trainee.model.parameters():
                    parameter.data = parameter.data.double()

    assert_reference(mlp, loop)


@on_ranks(2, transports=ON_CPU)
def test_a_write_between_forward_and_backward_raises_however_it_is_made():
    trainee = sharded(mlp)
    weight = trainee.model.second.weight
    early = weight.data
    for write in [
        lambda: weight.data.mul_(2),
        lambda: early.mul_(2),
        lambda: weight.data[-1].zero_(),
        lambda: setattr(weight, "data", weight.data / 2),
        lambda: torch._foreach_mul_([weight.data], 2),
        torch.no_grad()(lambda: torch._foreach_add_([weight], 1)),
    ]:
        loss = trainee.loss(0)
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation|between"):
            loss.backward()


@on_ranks(3, transports=["shared"])
def test_penalties_on_sharded_weights_have_the_full_tensors_gradient():
    for strategy, shape in [("full", (7, 3)), ("full", (2, 3)), ("ddp", (4, 3))]:
        plain, shard = twins(ramp(shape), strategy)
        for statement in statements("""
            t.norm(); t.abs().mean(); (t * t).sum().sqrt(); t.max(); t.norm(dim=1).sum()
            (t.T @ t).trace(); t[1:].square().sum(); (t / t.norm()).sum(); t.view(-1)[2]
            (t - t.detach().flip(0)).pow(2).sum(); t.sum().mul(2).add_(t.norm(1)); t.float().std()
        """):
            plain.grad = shard.grad = None
            for weight in (plain, shard):
                run(statement, weight, None, 0).backward()
                (
                    torch.ones(()).requires_grad_() + full_of(run(statement, weight, None, 0))
                ).backward()
            assert_holds(shard.grad, plain.grad, statement)
            assert_holds(shard.grad.norm().item(), plain.grad.norm().item(), statement)
        slopes = [torch.autograd.grad(each.norm(), each)[0][0] for each in (shard, plain)]
        assert_holds(*slopes)


class Project(torch.autograd.Function):
    @staticmethod
    def forward(_, x, weight):
        return x @ weight.detach().T


@on_ranks(2, transports=["shared"])
def test_a_weight_mixed_with_a_batch_outside_its_forward_gives_a_plain_tensor():
    for strategy in ("full", "ddp"):
        expected, x = unsharded(mlp).model.first.weight, batch(0, dist.get_rank())
        trainee = sharded(mlp, lambda model, strategy=strategy: shardine.shard(model, strategy))
        weight = trainee.model.first.weight
        assert_close(functional.linear(x, weight), functional.linear(x, expected))
        assert_close(Project.apply(x, weight), x @ expected.T)
        assert_close(torch.zeros(()).add_(weight.norm()), expected.norm())
        assert_close(x @ weight.detach().T, x @ expected.T)
        with torch.no_grad():
            assert_close(functional.linear(x, weight), functional.linear(x, expected))


@on_ranks(3, transports=["shared"])
def test_hooks_see_and_may_return_full_tensors_and_outlive_a_cast():
    def loop(trainee):
        first, norms = trainee.model.first, []
        first.weight.register_hook(lambda gradient: gradient * torch.arange(5))
        first.bias.register_hook(lambda gradient: norms.append(gradient.norm().item()))
        first.bias.register_post_accumulate_grad_hook(
            lambda each: norms.append(each.grad[0].item())
        )
        first.bias.note = "kept"
        trainee.model.double()
        plain_loop(trainee)
        trainee.loss(0).backward(inputs=[trainee.model.head.bias])
        assert first.bias.note == "kept"
        return norms

    assert_reference(mlp, loop)


@on_ranks(3, transports=["shared"])
def test_each_of_torchs_optimizers_steps_shards_in_each_of_its_ways():
    def build():
        return Net(
            lambda net, x, _: net.mlp(x) * net.gain,
            mlp=mlp(),
            gain=nn.Parameter(torch.tensor(1.5)),
        ).double()

    names = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
    ways = [(name, {"foreach": each}) for name in names.split() for each in (False, True)]
    ways += [(name, {"fused": True}) for name in ("Adagrad", "Adam", "AdamW", "SGD")]

    def loop(trainee):
        for name, options in ways:
            optimizer = getattr(torch.optim, name)(trainee.model.parameters(), lr=0.01, **options)
            plain_loop(trainee, optimizer, 2)
        optimizer = torch.optim.LBFGS(trainee.model.parameters(), lr=0.1, max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = trainee.loss(0)
            loss.backward()
            return loss

        optimizer.step(closure)
        matrices = [each for each in trainee.model.parameters() if each.dim() == 2]
        plain_loop(trainee, torch.optim.Muon(matrices, lr=1e-5), 2)

    assert_reference(build, loop)


@on_ranks(2, transports=["shared"])
def test_a_complex_weight_steps_through_its_real_view():
    plain, shard = twins(torch.view_as_complex(ramp((5, 3, 2))))
    for weight in (plain, shard):
        for foreach in (False, True):
            weight.grad = torch.view_as_complex(ramp((5, 3, 2)).cos())
            torch.optim.Adam([weight], lr=0.1, foreach=foreach).step()
        weight.data.imag[1:].neg_()
    assert_holds(shard, plain)
    assert_holds(shard.data.H, plain.data.H.resolve_conj())
