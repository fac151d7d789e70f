"""After an error in a forward or a backward, each remedy in the message works."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import accelerator
import shardine
from ranks import ON_ACCELERATOR, on_ranks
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
    sharded,
    unsharded,
)


def refused(message):
    return pytest.raises(RuntimeError, match=message)


def a_weight_is_kept_or_read_after_unshard_in_place_of_a_view():
    model, kept = sharded(mlp).model, []
    expected = unsharded(mlp).model.first.weight.T
    model.first.register_forward_pre_hook(lambda m, _: kept.extend([m.weight, m.weight.T]))
    model(batch(0, 0))
    weight, view = kept
    with refused(r"between unshard\(\) and reshard\(\). Keep the weight"):
        view.sum()
    assert_close(full_of(weight.T.clone()), expected)
    model.first.unshard()
    assert_close(view, expected)
    model.first.reshard()


def unshard_in_backward_is_turned_on():
    def loop(trainee):
        if trainee.is_sharded:
            trainee.model.second.set_unshard_in_backward(False)
            with refused("set_unshard_in_backward is off for that unit, turn it on"):
                trainee.loss(0).backward()
            trainee.model.second.set_unshard_in_backward(True)
        plain_loop(trainee)

    assert_reference(mlp, loop)


def a_model_on_the_meta_device_is_loaded():
    expected = unsharded(mlp)
    shardine.export(expected.model, "weights")
    with torch.device("meta"):
        actual = sharded(mlp)
    with refused("is on the meta device.*[Ll]oad"):
        actual.loss(0)
    shardine.load_pretrained(actual.model, "weights")
    assert_train_alike(actual, expected)


def assert_train_alike(actual, expected):
    for trainee in (actual, expected):
        plain_loop(trainee)
    assert_same(actual, expected)


def a_tensor_on_the_meta_device_is_assigned_or_becomes_a_buffer():
    def build(is_buffer=False):
        net = Net(lambda net, x, _: net.mlp(x) * net.mask, mlp=mlp())
        keep = net.register_buffer if is_buffer else functools.partial(setattr, net)
        keep("mask", torch.arange(5.0))
        return net

    for is_buffer in (False, True):
        expected = unsharded(functools.partial(build, is_buffer))
        with torch.device("meta"):
            actual = sharded(functools.partial(build, is_buffer))
        actual.model.to_empty(device="cpu").load_state_dict(expected.model.state_dict())
        if not is_buffer:
            with refused("needs the tensor.*Assign it its values, or make it a buffer"):
                actual.loss(0)
            actual.model.mask = torch.arange(5.0)
        assert_train_alike(actual, expected)


def a_plain_tensor_is_assigned_as_a_parameter():
    def loop(trainee):
        values = torch.eye(7)
        if trainee.is_sharded:
            del trainee.model.second.weight
            trainee.model.second._parameters["weight"] = values.clone().requires_grad_()
            with refused("a plain tensor stands in.*Assign an nn.Parameter"):
                trainee.loss(0)
        trainee.model.second.weight = nn.Parameter(values)
        plain_loop(trainee)

    assert_reference(mlp, loop)


def views_are_cloned_before_sharding_or_taken_after_it():
    expected, model = unsharded(mlp), unsharded(mlp).model
    view, first = model.head.weight.data, model.head.weight.data.clone()
    assert_train_alike(Trainee(shard_marked(model)), expected)
    with refused("Take it from the sharded model, or clone"):
        view.sum()
    assert_close(first, unsharded(mlp).model.head.weight)
    assert_close(full_of(model.head.weight.data), expected.model.head.weight)


def a_write_goes_through_a_view_from_the_sharded_model():
    expected, model = unsharded(mlp), unsharded(mlp).model
    view = model.head.weight.data
    actual = Trainee(shard_marked(model))
    actual.loss(0)
    view.mul_(2)
    with refused("does not reach the shard. Take the view from the sharded model"):
        actual.loss(0)
    for trainee in (actual, expected):
        trainee.model.head.weight.data.mul_(2)
    assert_train_alike(actual, expected)


def a_graph_from_before_sharding_is_built_again():
    expected, model = unsharded(mlp), unsharded(mlp).model
    penalty = model.head.bias.square().sum()
    actual = Trainee(shard_marked(model))
    with refused("the tensor that was.*Read the weight from its module"):
        penalty.backward()
    for trainee in (actual, expected):
        (trainee.loss(0) + full_of(trainee.model.head.bias.square().sum())).backward()
    assert_same(actual, expected)


def an_added_parameter_is_used_after_a_forward():
    def loop(trainee):
        model = trainee.model
        model.gain = nn.Parameter(torch.ones(5))
        if trainee.is_sharded:
            penalty = model.gain.square().sum()
            with refused("run a forward of the model before you use a parameter"):
                (trainee.loss(0) + penalty).backward()
            model.zero_grad()
        (trainee.loss(0) + full_of(model.gain.square().sum())).backward()

    assert_reference(mlp, loop)


@torch.no_grad()
def clear_row(module, row):
    module.weight[row].zero_()


def an_edit_is_the_same_on_all_ranks_or_is_made_between_steps():
    for is_in_forward in (True, False):

        def loop(trainee, is_in_forward=is_in_forward):
            second = trainee.model.second
            if trainee.is_sharded:
                with (
                    second.register_forward_pre_hook(lambda m, _: clear_row(m, dist.get_rank())),
                    refused("different values in it. Make the same edit.*between steps"),
                ):
                    trainee.loss(0)
            if is_in_forward and trainee.is_sharded:
                with second.register_forward_pre_hook(lambda m, _: clear_row(m, 6)):
                    trainee.loss(0)
            else:
                clear_row(second, 6)
            plain_loop(trainee)

        assert_reference(mlp, loop)


def a_late_edit_goes_to_the_weight_itself_or_to_the_shard():
    def through_data(module, _):
        module.weight.data[6].zero_()

    def run_and_wait(trainee):
        trainee.loss(0)
        torch.accelerator.synchronize()

    for is_in_forward in (True, False):

        def loop(trainee, is_in_forward=is_in_forward):
            plain_loop(trainee)
            second = trainee.model.second
            if trainee.is_sharded:
                with second.register_forward_pre_hook(through_data):
                    run_and_wait(trainee)
                with refused("too late to keep the edit. Edit the weight itself.*between steps"):
                    trainee.loss(0)
            if is_in_forward and trainee.is_sharded:
                with second.register_forward_pre_hook(lambda m, _: clear_row(m, 6)):
                    run_and_wait(trainee)
            else:
                clear_row(second, 6)
            plain_loop(trainee)

        assert_reference(mlp, loop)


def an_offloaded_model_goes_back_to_the_cpu():
    expected = unsharded(mlp)
    actual = sharded(mlp, lambda m: shard_marked(m, offload_policy=shardine.CPUOffloadPolicy()))
    with refused("is offloaded.*Keep an offloaded model on the CPU"):
        actual.model.to(accelerator.DEVICE)(batch(0, 0))
    actual.model.cpu()
    assert_train_alike(actual, expected)


def a_model_is_moved_before_the_forward():
    def loop(trainee):
        if trainee.is_sharded:
            loss = trainee.loss(0)
            trainee.model.cpu()
            with refused("was moved between forward and backward. Move the model before"):
                loss.backward()
        trainee.model.to(accelerator.DEVICE)
        plain_loop(trainee)

    assert_reference(mlp, loop)


def a_weight_on_another_device_is_named_in_the_mesh_or_moved():
    for device in (accelerator.DEVICE, "cpu"):
        expected, model = unsharded(mlp).model(batch(0, 0)), unsharded(mlp).model
        with pytest.raises(ValueError, match="is to compute on.*Name its device.*move it to"):
            shardine.shard(model, mesh=mesh_of(2, device="cpu"))
        shardine.shard(model.to(device), mesh=mesh_of(2, device=device))
        assert_close(model(batch(0, 0).to(device)).cpu(), expected.cpu())


CASES = [
    a_weight_is_kept_or_read_after_unshard_in_place_of_a_view,
    unshard_in_backward_is_turned_on,
    a_model_on_the_meta_device_is_loaded,
    a_tensor_on_the_meta_device_is_assigned_or_becomes_a_buffer,
    a_plain_tensor_is_assigned_as_a_parameter,
    views_are_cloned_before_sharding_or_taken_after_it,
    a_write_goes_through_a_view_from_the_sharded_model,
    a_graph_from_before_sharding_is_built_again,
    an_added_parameter_is_used_after_a_forward,
    an_edit_is_the_same_on_all_ranks_or_is_made_between_steps,
]
ACCELERATOR_CASES = [
    a_late_edit_goes_to_the_weight_itself_or_to_the_shard,
    an_offloaded_model_goes_back_to_the_cpu,
    a_model_is_moved_before_the_forward,
    a_weight_on_another_device_is_named_in_the_mesh_or_moved,
]


@on_ranks(2, transports=("shared",))
def test_an_error_in_a_pass_names_the_remedy_and_works_with_it():
    for case in CASES:
        case()


@on_ranks(2, transports=ON_ACCELERATOR)
def test_an_error_about_a_device_names_the_remedy_and_works_with_it():
    for case in ACCELERATOR_CASES:
        case()
