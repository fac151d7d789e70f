"""What a unit writes to its arguments reaches the caller, though they were cast."""

import contextlib
import dataclasses

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing import assert_close

import shardine
from ranks import on_ranks
from reference import Net, assert_reference, batch, shard_marked, unit

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)


class Calls(nn.Linear):
    def forward(self, body, *args):
        return body(self, *args)


def calls():
    return shardine.fully_shard(Calls(5, 5), mp_policy=BF16)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.expert = nn.Linear(5, 3), nn.Linear(5, 5)

    def forward(self, x, losses):
        losses.append(self.router(x).float().square().mean())
        return self.expert(x), losses


@pytest.mark.parametrize("rebinds", [False, True])
@on_ranks(2)
def test_a_router_gets_its_gradient_through_a_list_that_units_append_to(rebinds):
    def body(net, x, _):
        losses = passed = [x.float().new_zeros(())]
        for block in net.blocks:
            x, returned = block(x, passed)
            passed = returned if rebinds else passed
        assert len(losses) == 4
        return x.float() + sum(losses)

    trainee = assert_reference(
        lambda: Net(body, blocks=nn.ModuleList(unit(Routed()) for _ in range(3))),
        tolerance=0.03,
        wrap=lambda model: shard_marked(model, mp_policy=BF16),
    )
    assert all(block.router.weight.grad is not None for block in trainee.model.blocks)


@dataclasses.dataclass
class Cache:
    keys: list
    extra: dict
    length: int = 0


@on_ranks(1)
def test_writes_to_dicts_and_dataclasses_arrive_and_the_rest_stays_the_callers():
    kept, pair = batch(0, 0), (batch(1, 0), 1)
    cache = Cache(keys=[kept, pair], extra={"gone": batch(2, 0), "kept": kept})
    keys = cache.keys

    def body(_, cache):
        assert cache.keys[0].dtype == torch.bfloat16
        cache.length += 1
        cache.keys.append(cache.keys[0] + 1)
        del cache.extra["gone"]
        cache.extra["new"] = 7
        return cache

    assert calls()(body, cache) is cache
    assert (cache.length, list(cache.extra)) == (1, ["kept", "new"])
    assert cache.keys is keys
    assert keys[0] is kept
    assert keys[1][0] is pair[0]
    assert cache.extra["kept"] is kept
    assert_close(keys[2], kept.bfloat16() + 1)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@on_ranks(1)
def test_a_write_in_place_arrives_and_other_elements_keep_their_precision(mode):
    model = calls()
    with mode():
        cache = batch(0, 0)
        expected = cache.clone()
        expected[1] = 2
        model(lambda _, cache: cache[1].fill_(2), cache)
        assert torch.equal(cache, expected)
        if cache.is_cpu:
            expected[2] = 3
            model(lambda _, cache: cache.data[2].fill_(3), cache)
            assert torch.equal(cache, expected)


@on_ranks(1)
def test_a_write_in_place_carries_its_gradient():
    def body(layer, x, total):
        total += nn.functional.linear(x, layer.weight)
        return x

    model, x, total = calls(), batch(0, 0), torch.zeros(3, 5)
    model(body, x, total)
    total.sum().backward()
    assert_close(model.weight.grad.to_local(), x.sum(0).expand(5, 5), rtol=0.02, atol=0.02)
