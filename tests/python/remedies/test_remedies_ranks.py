"""Ranks that have done different things train like one process after each remedy."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardine
from ranks import on_ranks
from reference import (
    assert_reference,
    batch,
    full_of,
    mesh_of,
    mlp,
    plain_loop,
    shard_marked,
    sharded,
    unsharded,
)


def is_second():
    return dist.get_rank() == 1


def refused(message):
    return pytest.raises(RuntimeError, match=message)


def new_weight(model):
    model.second.weight = nn.Parameter(torch.eye(7))


def a_change_on_one_rank_is_made_on_the_other():
    for change in (lambda m: m.second.requires_grad_(False), nn.Module.double, new_weight):

        def loop(trainee, change=change):
            plain_loop(trainee)
            trainee.model.zero_grad()
            if trainee.is_sharded and is_second():
                change(trainee.model)
            if trainee.is_sharded:
                with refused("ranks disagree.*(alike on every rank|the same collective calls)"):
                    trainee.loss(0)
            if not (trainee.is_sharded and is_second()):
                change(trainee.model)
            plain_loop(trainee)

        print(change)
        assert_reference(mlp, loop)


def a_control_is_set_alike():
    for control, message in [
        (
            "set_requires_gradient_sync",
            "has gradient sync off.*Set it, and set_requires_all_reduce, alike",
        ),
        ("set_requires_all_reduce", "ranks disagree.*alike"),
    ]:

        def loop(trainee, control=control, message=message):
            set_on = getattr(trainee.model, control, bool)
            if trainee.is_sharded:
                set_on(is_second())
                with refused(message):
                    trainee.loss(0).backward()
                trainee.model.zero_grad()
            for step in range(2):
                set_on(step == 1)
                trainee.loss(step).backward()

        print(control)
        assert_reference(mlp, loop, wrap=lambda model: shard_marked(model, mesh=mesh_of(2, 1)))


def a_hook_on_the_all_reduce_is_set_on_every_rank():
    def loop(trainee):
        if trainee.is_sharded:
            if is_second():
                trainee.model.second.set_all_reduce_hook(id)
            with refused("would reduce gradients in different ways.*alike on all"):
                trainee.loss(0).backward()
            trainee.model.second.set_all_reduce_hook(id)
        plain_loop(trainee)

    assert_reference(mlp, loop)


@torch.no_grad()
def evaluate(model):
    return model(batch(0, 0))


def evaluation_runs_on_every_rank_or_on_unsharded_units():
    model, expected = sharded(mlp).model, evaluate(unsharded(mlp).model)
    with refused("ranks disagree" if is_second() else r"collective too.*unshard\(recurse=True\)"):
        model.head.weight.norm() if is_second() else evaluate(model)
    assert_close(evaluate(model), expected)
    model.unshard(recurse=True)
    if is_second():
        assert_close(evaluate(model), expected)
    model.reshard()
    assert_close(evaluate(model), expected)


def a_norm_is_computed_on_every_rank():
    model, expected = sharded(mlp).model, unsharded(mlp).model.head.weight.norm()
    with refused("compute it on every rank" if is_second() else "ranks disagree"):
        model.head.weight.norm().item() if is_second() else model(batch(0, 0))
    norm = model.head.weight.norm()
    if is_second():
        assert norm.item() == pytest.approx(expected.item())


def a_second_model_is_kept_on_every_rank():
    def loop(trainee):
        new = sharded if trainee.is_sharded else unsharded
        if trainee.is_sharded:
            teachers = [new(mlp)]
            with torch.set_grad_enabled(is_second()):
                loss = teachers[0].loss(0)
            loss = loss + trainee.loss(0)
            if not is_second():
                teachers.clear()
                gc.collect()
            with refused("freed it since the forward.*Do the same|has deleted. Keep a sharded"):
                loss.backward()
            trainee.model.zero_grad()
        teacher = new(mlp)
        (teacher.loss(0) + trainee.loss(0)).backward()
        return full_of(teacher.model.first.weight.grad)

    assert_reference(mlp, loop)


def the_same_state_is_passed():
    model, other = sharded(mlp).model, mlp()
    with refused("the ranks passed different state"):
        shardine.save("saved", {"model": model} | ({"step": 3} if is_second() else {}))
    shardine.save("saved", {"model": model, "step": 3})
    shardine.load("saved", state := {"model": other, "step": None})
    assert state["step"] == 3
    assert_close(other.state_dict(), unsharded(mlp).model.state_dict())


def ranks_a_step_apart_load_weights_or_free_the_model():
    weights = unsharded(mlp).model.state_dict()
    shardine.export(unsharded(mlp).model, "weights")
    for load in (
        lambda model: shardine.load_pretrained(model, "weights"),
        lambda model: model.load_state_dict(weights),
        None,
    ):
        print(load)
        trainee = sharded(mlp)
        optimizer = trainee.sgd()
        plain_loop(trainee, optimizer, steps=1)
        trainee.loss(0).backward()
        if is_second():
            optimizer.step()
        with refused("an optimizer step apart.*Load a checkpoint.*free this one"):
            trainee.loss(1)
        if load:
            load(trainee.model)
            assert_close(evaluate(trainee.model), evaluate(unsharded(mlp).model))
        del trainee, optimizer
        gc.collect()
        assert_reference(mlp)


def plain_copy_of(model):
    plain = mlp()
    plain.load_state_dict(dict(shardine.full_tensors(model)))
    return plain


def a_thread_takes_turns_or_gets_a_plain_copy():
    model, other = sharded(mlp).model, sharded(mlp).model
    plain, expected = plain_copy_of(other), evaluate(unsharded(mlp).model)
    results = []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def in_background(*_):
            for each in (other, plain):
                results.append(pool.submit(evaluate, each))
                results[-1].exception()

        with model.second.register_forward_hook(in_background):
            assert_close(evaluate(model), expected)
        with refused("two threads.*one thread at a time.*(unsharded|not sharded)"):
            results[0].result()
        assert_close(results[1].result(), expected)
        assert_close(pool.submit(evaluate, other).result(), expected)


def a_dataloader_worker_gets_a_plain_copy():
    def from_worker(model):
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        return list(DataLoader([0], collate_fn=lambda _: evaluate(model), **options))

    model = sharded(mlp).model
    expected = evaluate(model)
    with refused("a forked child.*[Gg]ive DataLoader workers"):
        from_worker(model)
    assert_close(from_worker(plain_copy_of(model)), [expected])


CASES = [
    a_change_on_one_rank_is_made_on_the_other,
    a_control_is_set_alike,
    a_hook_on_the_all_reduce_is_set_on_every_rank,
    evaluation_runs_on_every_rank_or_on_unsharded_units,
    a_norm_is_computed_on_every_rank,
    a_second_model_is_kept_on_every_rank,
    the_same_state_is_passed,
    ranks_a_step_apart_load_weights_or_free_the_model,
    a_dataloader_worker_gets_a_plain_copy,
    a_thread_takes_turns_or_gets_a_plain_copy,
]


@on_ranks(2, transports=("shared",))
def test_a_disagreement_names_the_remedy_and_works_with_it():
    for case in CASES:
        case()
