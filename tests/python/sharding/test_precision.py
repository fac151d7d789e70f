"""Mixed precision, offload and loss scaling, alone and together."""

import copy
import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.testing import assert_close

import shardine
from ranks import ON_CPU, on_ranks
from reference import (
    Net,
    Trainee,
    batch,
    blocks,
    full_of,
    local,
    mesh_of,
    mlp,
    plain_loop,
    shard_marked,
    sharded,
    unit,
    unsharded,
    weights_and_gradients,
)
from shardine import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from strategies import STRATEGIES, assert_same_bits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def accumulating_loop(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(3):
        optimizer.zero_grad()
        for part in range(3):
            model.set_requires_gradient_sync(part == 2)
            output = model(batch(3 * step + part, dist.get_rank()))
            output.float().square().mean().backward()
        optimizer.step()
    return output, weights_and_gradients(model)


@on_ranks(2, transports=ON_CPU)
def test_ends_on_the_same_bits_as_fsdp2_under_the_same_policy():
    for policy in [
        MixedPrecisionPolicy(BF16),
        MixedPrecisionPolicy(BF16, BF16),
        MixedPrecisionPolicy(BF16, FP32, FP32),
        MixedPrecisionPolicy(FP16, FP32),
        MixedPrecisionPolicy(output_dtype=BF16, reduce_dtype=torch.float64),
    ]:
        results = []
        for fully_shard in (shardine.fully_shard, fsdp.fully_shard):
            torch.manual_seed(0)
            model = mlp()
            inner = dataclasses.replace(policy, output_dtype=None)
            for module, own in ((model.first, inner), (model.second, inner), (model, policy)):
                fully_shard(module, mesh=mesh_of(2), mp_policy=own)
            results.append(accumulating_loop(model))
        assert_close(*results, rtol=0, atol=0, msg=lambda text, p=policy: f"{p}: {text}")


@on_ranks(3)
def test_strategies_end_on_the_same_bits_under_a_policy_and_with_offload():
    for policy in (MixedPrecisionPolicy(BF16, BF16), MixedPrecisionPolicy(BF16, FP32)):
        settings = [{"strategy": name, "mp_policy": policy} for name in STRATEGIES]
        assert_same_bits(
            settings + [each | {"offload_policy": CPUOffloadPolicy()} for each in settings]
        )


@dataclasses.dataclass
class Pair:
    values: torch.Tensor
    indices: torch.Tensor


@on_ranks(1, 2)
def test_each_unit_casts_its_weights_inputs_and_outputs():
    seen = {}

    class Probe(nn.Linear):
        def forward(self, pair, *, extra):
            seen[self] = [self.weight.dtype, pair.values.dtype, pair.indices.dtype, extra[0].dtype]
            return {"pair": Pair(super().forward(pair.values.to(self.weight.dtype)), pair.indices)}

    def body(net, x, _):
        pair = Pair(x, x.argmax(1))
        for probe in net.probes:
            pair = probe(pair, extra=[x])["pair"]
        return pair.values

    model = Net(body, probes=nn.ModuleList(Probe(5, 5) for _ in range(3)))
    policies = [
        MixedPrecisionPolicy(BF16, output_dtype=torch.float64),
        MixedPrecisionPolicy(FP16, cast_forward_inputs=False),
        MixedPrecisionPolicy(),
    ]
    for probe, policy in zip(model.probes, policies, strict=True):
        shardine.fully_shard(probe, mp_policy=policy)
    shardine.fully_shard(model)(batch(0, 0)).sum().backward()
    assert list(seen.values()) == [
        [BF16, BF16, torch.int64, BF16],
        [FP16, torch.float64, torch.int64, FP32],
        [FP32, FP16, torch.int64, FP32],
    ]
    assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(FP32, FP32)}


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="this torch has no such option")
@on_ranks(2)
def test_a_parameter_can_keep_its_own_dtype():
    model = Net(
        lambda net, *_: (net.kept.dtype, net.cast.dtype, net.kept * net.cast),
        kept=nn.Parameter(torch.ones(3)),
        cast=nn.Parameter(torch.ones(1, 3)),
    )
    policy = MixedPrecisionPolicy(
        BF16, param_dtype_override_fn=lambda p: p.dtype if p.dim() == 1 else None
    )
    assert shardine.fully_shard(model, mp_policy=policy)(None)[:2] == (FP32, BF16)


@on_ranks(2)
def test_a_write_to_a_shard_reaches_the_next_cast_forward():
    for options in ({}, {"offload_policy": CPUOffloadPolicy()}):
        layer = shardine.fully_shard(
            nn.Linear(5, 7, bias=False), mp_policy=MixedPrecisionPolicy(BF16), **options
        )
        for value in (1, 2):
            local(layer.weight).data.fill_(value)
            assert layer(torch.ones(5)).tolist() == [5 * value] * 7
        assert copy.deepcopy(layer)(torch.ones(5)).dtype == BF16


@on_ranks(2)
def test_an_edit_of_a_cast_weight_keeps_the_precision_of_the_rest():
    def body(net, x, _):
        with torch.no_grad():
            net.weight[0] = 3
        return x @ net.weight

    model = Net(body, weight=nn.Parameter(torch.full((5, 2), 1.0001)))
    shardine.fully_shard(model, mp_policy=MixedPrecisionPolicy(BF16))(batch(0, 0)).sum().backward()
    assert_close(
        full_of(model.weight.detach()),
        torch.tensor([[3.0] * 2] + [[1.0001] * 2] * 4),
        rtol=0,
        atol=0,
    )


@on_ranks(2, transports=["shared"])
def test_a_tie_between_units_of_different_precision_is_refused():
    model = Net(None, first=unit(nn.Linear(5, 5)), second=nn.Linear(5, 5))
    model.second.weight = model.first.weight
    shardine.fully_shard(model.first, mp_policy=MixedPrecisionPolicy(BF16))
    with pytest.raises(
        ValueError, match="'second.weight' is tied to a weight of a unit with another"
    ):
        shardine.fully_shard(model)


@on_ranks(2)
def test_fp16_trains_to_the_fp32_result_only_with_a_scaler():
    def weights(trainee, scaler):
        optimizer = shardine.optim.SGD(trainee.model.parameters(), lr=1e6)
        for step in range(10):
            optimizer.zero_grad()
            # Gradients this small are zero in fp16.
            scaler.scale(trainee.loss(step).float() * 1e-7).backward()
            scaler.step(optimizer)
            scaler.update()
        return [full_of(parameter.detach()) for parameter in trainee.model.parameters()]

    def in_fp16():
        policy = MixedPrecisionPolicy(FP16, FP16)
        return sharded(mlp, lambda model: shard_marked(model, mp_policy=policy))

    expected = weights(unsharded(mlp), shardine.GradScaler(enabled=False))
    assert_close(
        weights(in_fp16(), shardine.GradScaler(init_scale=2**26)), expected, rtol=0, atol=1e-3
    )
    with pytest.raises(AssertionError):
        assert_close(
            weights(in_fp16(), shardine.GradScaler(enabled=False)), expected, rtol=0, atol=1e-2
        )


def scaled_loop(trainee, is_scaled, package):
    """Accumulates and clips. With a scaler, rank 1's loss overflows in the second of five steps."""
    parameters = list(trainee.model.parameters())
    is_ours = trainee.is_sharded and package == "shardine"
    optimizer = (shardine.optim if is_ours else torch.optim).SGD(
        parameters, lr=0.5, momentum=0.9, **({"max_grad_norm": 0.05} if is_ours else {})
    )
    scaler = (shardine.GradScaler if trainee.is_sharded else torch.amp.GradScaler)(
        "cpu", 256.0, growth_interval=2, enabled=is_scaled
    )
    scales = []
    for step in range(5):
        optimizer.zero_grad()
        for part in range(3):
            trainee.set_sync(part != 1)

            def loss(rank, step=step, part=part):
                factor = float("inf") if is_scaled and (step, part, rank) == (1, 1, 1) else 1
                return trainee.model(batch(3 * step + part, rank)).float().square().mean() * factor

            scaler.scale(trainee.mean(loss)).backward()
        if not is_ours:
            scaler.unscale_(optimizer)
            (shardine if trainee.is_sharded else nn.utils).clip_grad_norm_(parameters, 0.05)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales, [full_of(parameter.detach()).cpu() for parameter in parameters]


@pytest.mark.parametrize("package", ["shardine", "torch"])
@on_ranks(2)
def test_the_grid_of_offload_precision_and_scaler_follows_the_unsharded_model(package):
    torch.manual_seed(0)
    with torch.device("cpu"):
        initial = blocks()
    for offloads, dtype, is_scaled in itertools.product([False, True], [None, FP16], [False, True]):
        with torch.device("cpu"):
            expected = scaled_loop(Trainee(copy.deepcopy(initial)), is_scaled, package)
        model = shardine.shard(
            copy.deepcopy(initial),
            mesh=mesh_of(2),
            mp_policy=MixedPrecisionPolicy(dtype),
            offload_policy=CPUOffloadPolicy() if offloads else OffloadPolicy(),
        )
        scales, weights = scaled_loop(Trainee(model), is_scaled, package)
        assert scales == expected[0] == ([256, 128, 128, 256, 256] if is_scaled else [1] * 5)
        assert_close(weights, expected[1], rtol=0, atol=2e-4 if dtype else 1e-6)
        assert not torch.allclose(weights[0], next(initial.parameters()), atol=1e-3)


@on_ranks(2)
def test_an_offloaded_model_trains_with_a_stock_optimizer():
    expected = unsharded(mlp)
    actual = sharded(
        mlp, lambda model: shard_marked(model, offload_policy=CPUOffloadPolicy(pin_memory=False))
    )
    plain_loop(expected)
    plain_loop(actual)
    assert_close(weights_and_gradients(actual.model), weights_and_gradients(expected.model))
