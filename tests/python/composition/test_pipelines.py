"""A pipeline stage shards over its own ranks, under torch's schedules."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp, pipelining
from torch.testing import assert_close

import shardine
from parallel import (
    Decoder,
    assert_same_weights,
    cross_entropy,
    full_weights,
    named_mesh,
    sgd,
    shard_layers,
    tokens,
    train,
)
from pipelines import DEPTH, Pipeline
from ranks import ON_CPU, on_ranks

needs_finalization = pytest.mark.skipif(
    not hasattr(fsdp.FSDPModule, "finalize_backward"),
    reason="this torch's schedules need FSDP2's inner state",
)
SCHEDULES = (pipelining.ScheduleGPipe, pipelining.Schedule1F1B, pipelining.ScheduleInterleaved1F1B)


def assert_trains_alike(mesh, kind):
    pipeline, expected = Pipeline(mesh, kind), Decoder(DEPTH)
    norms = pipeline.train(sgd(pipeline.model))
    assert_close(norms, train(expected, range(mesh["dp"].size())), rtol=1e-5, atol=1e-5)
    assert_same_weights(pipeline.model, expected)
    return pipeline


@needs_finalization
@on_ranks(4, transports=ON_CPU)
def test_each_schedule_trains_as_one_process_does_and_reduces_once_a_step():
    mesh = named_mesh(pp=2, dp=2)
    for kind in SCHEDULES:
        pipeline, delivered = assert_trains_alike(mesh, kind), []
        for parameter in pipeline.model.parameters():
            parameter.register_post_accumulate_grad_hook(delivered.append)
        pipeline.backward(0)
        assert sorted(map(id, delivered)) == sorted(map(id, pipeline.model.parameters()))


@needs_finalization
@on_ranks(4, transports=("shared",))
def test_stages_with_tensor_parallelism():
    assert_trains_alike(named_mesh(pp=2, dp=1, tp=2), pipelining.Schedule1F1B)


@needs_finalization
@on_ranks(4, transports=("shared",))
def test_gradients_are_those_of_fsdp2_and_torchs_norm_stays_the_stages():
    mesh = named_mesh(pp=2, dp=2)
    results = []
    for fully_shard in (shardine.fully_shard, fsdp.fully_shard):
        pipeline = Pipeline(mesh, fully_shard=fully_shard)
        pipeline.backward(0)
        gradients = [each.grad for each in pipeline.model.parameters()]
        norm = torch.nn.utils.get_total_norm(gradients).full_tensor()
        results.append([norm, *(each.to_local() for each in gradients)])
    assert_close(*results)


@needs_finalization
@on_ranks(4, transports=("shared",))
def test_all_stages_clip_by_one_norm_and_skip_one_step():
    pipeline, expected = Pipeline(named_mesh(pp=2, dp=2)), Decoder(DEPTH)
    optimizer = shardine.optim.SGD(pipeline.model.parameters(), 0.2, 0.9, max_grad_norm=0.5)
    scaler = shardine.GradScaler(init_scale=8.0)
    pipeline.scale = scaler.scale
    for step in (0, 7, 1):
        optimizer.zero_grad()
        pipeline.backward(step)
        if step == 7 and dist.get_rank() == 0:
            pipeline.model.embed.weight.grad.to_local()[0] = float("nan")
        scaler.step(optimizer)
        scaler.update()
    train(expected, range(2), steps=range(2))
    assert scaler.get_scale() == 4
    assert_same_weights(pipeline.model, expected)
    largest = max(each.grad.abs().max() for each in expected.parameters())
    pipeline.scale = lambda loss: loss
    for each in pipeline.model.named_parameters():
        each[1].grad.copy_(expected.get_parameter(each[0]).grad)
    assert_close(shardine.clip_grad_norm_(pipeline.model.parameters(), 1, "inf"), largest)


@needs_finalization
@on_ranks(4, transports=("shared",))
def test_a_frozen_stage_that_passes_no_parameters_gets_the_norm_too():
    mesh = named_mesh(pp=2, dp=2)
    pipeline, expected = Pipeline(mesh), Decoder(DEPTH)
    for frozen in (expected.embed, expected.layers["0"], expected.layers["1"]):
        frozen.requires_grad_(False)
    pipeline.model.requires_grad_(pipeline.is_last)
    pipeline.backward(0)
    norm = shardine.clip_grad_norm_([e for e in pipeline.model.parameters() if e.requires_grad], 1)
    assert_close(norm.item(), train(expected, range(2), steps=[0])[0], rtol=1e-5, atol=0)


@needs_finalization
@on_ranks(2, transports=("shared",))
def test_a_zero_bubble_schedule_is_refused_by_name_before_it_runs():
    pipeline = Pipeline(named_mesh(pp=2, dp=1), pipelining.ScheduleInterleavedZeroBubble)
    with pytest.raises(NotImplementedError, match=r"ScheduleInterleavedZeroBubble .* Schedule1F1B"):
        pipeline.backward(0)
    assert all(each.grad is None for each in pipeline.model.parameters())


@on_ranks(2)
def test_finalize_backward_reduces_what_backwards_without_sync_have_left():
    model, expected = shard_layers(Decoder()), Decoder()
    model.finalize_backward()  # before any forward
    before = copy.deepcopy(full_weights(model))
    model.set_manual_backward_finalization(True)
    model.set_requires_gradient_sync(False)
    for step in range(2):
        for each, ranks in ((model, [dist.get_rank()]), (expected, range(2))):
            for inputs, targets in (tokens(step, rank) for rank in ranks):
                (cross_entropy(each(inputs), targets) / len(ranks)).backward()
    model.set_requires_gradient_sync(True)
    model.finalize_backward(async_op=True).wait()
    assert_close(full_weights(model), before)
    for each in (model, expected):
        sgd(each).step()
    assert_same_weights(model, expected)

    model.layers["0"].register_forward_hook(lambda *_: model.finalize_backward())
    with pytest.raises(RuntimeError, match=r"finalize_backward\(\) was called inside"):
        model(tokens(0, 0)[0])
