"""Lists, hooks and optimizers from before sharding act on the shards."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardine
from ranks import on_ranks
from reference import (
    Net,
    Trainee,
    assert_reference,
    assert_same,
    batch,
    full_of,
    mesh_of,
    mlp,
    plain_loop,
    shard_marked,
    unit,
    unsharded,
)
from waiting import capture_errors, errors_of


def remembering():
    net = mlp()
    net.kept = list(net.parameters())
    return net


@pytest.mark.parametrize("package", ["torch", "shardine"])
@on_ranks(3)
def test_a_list_from_before_sharding_clips_reads_writes_and_freezes(package):
    def loop(trainee):
        kept, results = trainee.model.kept, []
        utils = shardine if trainee.is_sharded and package == "shardine" else nn.utils
        optimizer = trainee.sgd()
        kept[1].requires_grad = False
        for step in range(3):
            optimizer.zero_grad()
            trainee.loss(step).backward()
            results.append(utils.clip_grad_norm_(kept, 0.01).item())
            optimizer.step()
            kept[2].data[0] = step
            results += [each.norm().item() for each in kept]
        assert min(results) > 0.01
        return results

    assert_reference(remembering, loop)


@pytest.mark.parametrize("package", ["torch", "shardine"])
@on_ranks(2)
def test_an_optimizer_from_before_sharding_steps_the_shards_with_its_state(package):
    def trained(wrap):
        torch.manual_seed(0)
        model = mlp()
        optimizer = (torch.optim if package == "torch" else shardine.optim).Adam(model.parameters())
        model(batch(0, 0)).sum().backward()
        optimizer.step()
        trainee = Trainee(wrap(model))
        scaler = shardine.GradScaler("cpu")
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(trainee.loss(step)).backward()
            scaler.step(optimizer)
            scaler.update()
        return trainee

    assert_same(trained(shard_marked), trained(lambda model: model))


@pytest.mark.parametrize("package", ["torch", "shardine"])
@on_ranks(2, transports=["shared"])
def test_an_optimizer_from_before_sharding_resumes(package):
    def started(wrap=shard_marked):
        torch.manual_seed(0)
        model = mlp()
        optimizer = (torch.optim if package == "torch" else shardine.optim).Adam(model.parameters())
        return Trainee(wrap(model)), optimizer

    expected, first, second = started(lambda model: model), started(), started()
    plain_loop(*expected)
    plain_loop(*first)
    shardine.save("saved", {"model": first[0].model, "optimizer": first[1]})
    shardine.load("saved", {"model": second[0].model, "optimizer": second[1]})
    plain_loop(*expected)
    plain_loop(*second)
    assert_same(second[0], expected[0])


@on_ranks(2)
def test_a_hook_from_before_sharding_runs_until_its_handle_removes_it():
    def halve(parameter):
        parameter.grad /= 2

    def build():
        net = mlp()
        net.handles = [
            net.first.weight.register_hook(lambda gradient: gradient * 3),
            net.head.bias.register_post_accumulate_grad_hook(halve),
        ]
        return net

    def loop(trainee):
        plain_loop(trainee)
        for handle in trainee.model.handles:
            handle.remove()
        plain_loop(trainee)

    assert_reference(build, loop)


@on_ranks(2)
def test_a_forward_may_use_a_weight_that_it_kept_and_so_may_its_copy():
    def build():
        layer = nn.Linear(5, 5)
        return Net(lambda net, x, _: net.layer(x) @ net.kept[0], layer=layer, kept=[layer.weight])

    def loop(trainee):
        clone = copy.deepcopy(trainee.model)
        plain_loop(trainee)
        return clone(batch(0, 0))

    assert_reference(build, loop)


@on_ranks(2, transports=["shared"])
def test_a_graph_from_before_sharding_is_refused():
    model = mlp()
    loss = model.head.bias.sum()
    shard_marked(model)
    with pytest.raises(RuntimeError, match="the tensor that was .*'head.bias'"):
        loss.backward()


@on_ranks(2, transports=["shared"])
def test_a_kept_parameter_gives_up_its_memory_and_keeps_its_class_and_attributes():
    class Tagged(nn.Parameter):
        def tag(self):
            return self.note

    layer = nn.Linear(5, 7)
    old = layer.weight = Tagged(layer.weight.detach().clone())
    old.note = "before"
    storage = weakref.ref(old.untyped_storage())
    shardine.fully_shard(layer)
    assert storage() is None or storage().data_ptr() == 0
    assert (old.tag(), layer.weight.note) == ("before", "before")
    old.note = "after"
    assert layer.weight.note == "after"


@on_ranks(2, transports=["shared"])
def test_a_checkpoint_takes_a_kept_parameter_for_its_shard():
    expected = unsharded(remembering).model.kept[0]
    torch.manual_seed(0)
    model = shard_marked(remembering())
    shardine.save("saved", {"weight": model.kept[0]})
    model.first.weight.data.zero_()
    shardine.load("saved", {"weight": model.kept[0]})
    assert_close(full_of(model.first.weight), expected)


@on_ranks(4, transports=["shared"])
def test_a_tie_across_meshes_is_refused():
    model = Net(None, left=unit(nn.Linear(5, 5)), right=unit(nn.Linear(5, 5)))
    model.right.weight = model.left.weight
    shardine.fully_shard(model.left, mesh=mesh_of(2, 2))
    with pytest.raises(ValueError, match="'weight' is tied to .* another mesh"):
        shardine.fully_shard(model.right)


@on_ranks(1, 2, transports=("shared",))
def test_a_large_view_that_stays_alive_is_named_once_and_a_deleted_one_never():
    rank = torch.distributed.get_rank()
    capture_errors(rank)
    for is_kept in (False, True):
        model = nn.Linear(2048, 2048)
        views = model.state_dict()
        shardine.fully_shard(model)
        if not is_kept:
            del views
        with torch.no_grad():
            for _ in range(8):
                model(torch.ones(2048))
        lines = errors_of(rank)
        assert len(lines) == is_kept
    assert "a view of the weight 'weight'" in lines[0]
