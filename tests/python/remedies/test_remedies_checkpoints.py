"""After a refused save, load or export, each remedy brings the right values back."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import shardine
from checkpoints import (
    MANIFEST,
    assert_equal,
    barrier,
    flip_bit,
    names,
    on_first,
    rank,
    snapshot,
    step_in,
)
from hugging_face import llama
from ranks import on_ranks
from reference import mesh_of, mlp, shard_marked, sharded, unsharded


def refused(message):
    return pytest.raises((RuntimeError, TypeError, ValueError), match=message)


def weights():
    return dict(unsharded(mlp).model.state_dict())


def other_model():
    torch.manual_seed(9)
    return shard_marked(mlp())


def assert_holds(model, expected):
    assert_equal(snapshot({"model": model})["model"], expected)


class Counter:
    def __init__(self, count):
        self.count = count


class StatefulCounter(Counter):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def a_value_is_converted():
    swapped, parts = np.arange(3, dtype=">i4"), [torch.ones(2), torch.ones(3)]
    nested = torch.nested.nested_tensor(parts)
    pair = TwoTensor(torch.ones(2), torch.ones(2))
    for message, wrong, *remedies in [
        ("pickles nothing. Pass tensors, numbers", Counter(3), {"count": 3}),
        ("Turn it into a list, or.*astype", swapped, swapped.tolist(), swapped.astype("=i4")),
        ("not a dense tensor. Pass its parts", nested, list(nested.unbind())),
        ("no plain tensor. Turn it into one", pair, pair.a),
    ]:
        print(message)
        with refused(message):
            shardine.save("values", {"value": wrong})
        for value in remedies:
            shardine.save("values", {"value": value})
            shardine.load("values", state := {"value": None})
            assert_close(state["value"], value, rtol=0, atol=0)
    shardine.save("values", {"value": StatefulCounter(3)})
    shardine.load("values", {"value": (counter := StatefulCounter(0))})
    assert counter.count == 3


def an_entry_is_renamed():
    for name, message in [("\ud800", "Rename it"), ("$step", "a name of its own")]:
        with refused(message):
            shardine.save("named", {name: 1})
        shardine.save("named", {"step": 1})
        assert step_in("named") == 1


def a_tuple_becomes_a_list():
    shardine.save("pair", {"pair": (nn.ReLU(), 3)})
    with refused("cannot be replaced in a tuple. Pass a dict or a list"):
        shardine.load("pair", {"pair": (nn.ReLU(), 0)})
    shardine.load("pair", {"pair": (pair := [nn.ReLU(), 0])})
    assert pair[1] == 3


def a_partial_sum_is_redistributed():
    values = torch.arange(8.0).view(2, 4)
    partial = DTensor.from_local(values, mesh_of(2), [Partial()])
    with refused("placed as .*Partial.* Redistribute it to Shard or Replicate"):
        shardine.save("sum", {"sum": partial})
    shardine.save("sum", {"sum": partial.redistribute(placements=[Shard(1)])})
    shardine.load("sum", state := {"sum": None})
    assert_close(state["sum"], 2 * values)


def an_optimizer_with_more_state_is_passed_as_a_value():
    def new_optimizer(count):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(2))])
        optimizer.state["count"] = count
        return optimizer

    with refused(r"beside its parameters' state. Pass its state_dict\(\) as a value"):
        shardine.save("more", {"optimizer": new_optimizer(3)})
    shardine.save("more", {"optimizer": new_optimizer(3).state_dict()})
    optimizer = new_optimizer(0)
    shardine.load("more", state := {"optimizer": optimizer.state_dict()})
    optimizer.load_state_dict(state["optimizer"])
    assert optimizer.state["count"] == 3


def a_save_goes_to_another_path():
    on_first(lambda: (Path("mine").mkdir(), Path("mine/notes").touch()))
    for message, wrong, right in [
        ("exists and is not a checkpoint", "mine", "mine/new"),
        ("Protocol not known", "nosuch://run", "run"),
        ("names another host.*three slashes", "file://data/run", f"file://{Path.cwd()}/data/run"),
    ]:
        with refused(message):
            shardine.save(wrong, {"step": 1})
        shardine.save(right, {"step": 2})
        assert step_in(right) == 2


def a_series_is_named_as_the_message_shows():
    with refused("does not show which those are.*'llama-7b-fold-0-step-100'"):
        shardine.save("series/llama-7b-step-0-step-100", {"step": 100}, keep=1)
    for fold, step in [(1, 100), (0, 100), (0, 200)]:
        shardine.save(f"series/llama-7b-fold-{fold}-step-{step}", {"step": step}, keep=1)
    barrier()
    assert names("series") == ["llama-7b-fold-0-step-200", "llama-7b-fold-1-step-100"]


def a_call_is_repeated_after_a_failed_asynchronous_save():
    on_first(Path("obstacle").touch)
    with refused("obstacle.*the asynchronous save before this call"):
        shardine.async_save("obstacle/first", {"step": 1})
        shardine.save("obstacle/second", {"step": 2})
    on_first(Path("obstacle").unlink)
    shardine.save("obstacle/second", {"step": 2})
    assert step_in("obstacle/second") == 2


def an_export_names_the_mesh():
    mesh = [DeviceMesh("cpu", [each]) for each in range(2)][rank()]
    model = sharded(mlp).model
    with refused("sharded over other ranks.*mesh"):
        shardine.export(model, f"own-{rank()}", mesh=mesh)
    shardine.export(model, "whole", mesh=model.head.weight.device_mesh)
    assert_equal(load_file("whole/model.safetensors"), weights())


def a_model_on_the_meta_device_is_passed_itself_or_made_empty():
    def on_meta():
        with torch.device("meta"):
            return shard_marked(mlp())

    shardine.save("meta", {"model": sharded(mlp).model})
    model = on_meta()
    with refused("has a tensor on the meta device. Pass its module"):
        shardine.load("meta", {"model": model.state_dict()})
    shardine.load("meta", {"model": model})
    assert_holds(model, weights())

    model = on_meta()
    with refused("on the meta device"):
        shardine.export(model, "filled")
    model.to_empty(device="cpu").load_state_dict(weights())
    shardine.export(model, "filled")
    assert_equal(load_file("filled/model.safetensors"), weights())


def the_named_folder_is_loaded_or_renamed():
    shardine.save("left.previous", {"step": 1})
    with refused("there is one at .*left.previous.*load it by that path"):
        step_in("left")
    assert step_in("left.previous") == 1
    on_first(lambda: Path("left.previous").rename("left"))
    assert step_in(shardine.latest_checkpoint("left")) == 1


def weights_are_opened_by_load_pretrained():
    shardine.export(sharded(mlp).model, "weights")
    model = other_model()
    with refused("Use load_pretrained"):
        shardine.load("weights", {"model": model})
    shardine.load_pretrained(model, "weights")
    assert_holds(model, weights())


def other_names_are_renamed_or_left_out():
    on_first(lambda: save_file({f"net.{k}": v for k, v in weights().items()}, "prefixed"))
    model = other_model()
    with refused("fills nothing of the model.*the same prefix"):
        shardine.load_pretrained(model, "prefixed", strict=False)
    shardine.load_pretrained(model, "prefixed", rename=lambda name: name.removeprefix("net."))
    assert_holds(model, weights())

    larger = unsharded(mlp).model
    larger.more = nn.Parameter(torch.ones(2))
    shardine.save("larger", {"model": larger})
    model = other_model()
    with refused("does not fit"):
        shardine.load("larger", {"model": model})
    shardine.load("larger", {"model": model}, strict=False)
    assert_holds(model, weights())


def weights_that_differ_are_untied():
    def pair():
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    torch.manual_seed(0)
    shardine.save("untied", {"model": (source := pair())})
    model = pair()
    model[1].weight = model[0].weight
    shardine.shard(model)
    with refused("are tied here.*Untie them"):
        shardine.load("untied", {"model": model})
    model[1].weight = nn.Parameter(torch.zeros(2, 2))
    shardine.load("untied", {"model": model})
    assert_holds(model, dict(source.state_dict()))


def a_damaged_checkpoint_is_restored_or_an_earlier_one_loaded():
    for step in (1, 2):
        shardine.save(f"damaged/step-{step}", {"model": sharded(mlp).model, "step": step})
    on_first(lambda: shutil.copytree("damaged/step-2", "backup"))
    file = min(Path("damaged/step-2").glob("*.safetensors"))
    first_row = weights()["first.weight"][0].numpy().tobytes()
    on_first(lambda: flip_bit(file, file.read_bytes().index(first_row)))
    state = {"model": other_model(), "step": None}
    with refused("is damaged; restore it, or load an earlier checkpoint"):
        shardine.load("damaged/step-2", state)
    shardine.load("damaged/step-1", state)
    assert state["step"] == 1
    on_first(lambda: shutil.copytree("backup", "damaged/step-2", dirs_exist_ok=True))
    shardine.load("damaged/step-2", state := {"model": other_model(), "step": None})
    assert state["step"] == 2
    assert_holds(state["model"], weights())


def the_only_checkpoint_is_restored_or_removed():
    shardine.save("only/step-1", {"step": 1})
    manifest = Path("only/step-1", MANIFEST)
    text = manifest.read_bytes()
    for mend, expected in [
        (lambda: manifest.write_bytes(text), "step-1"),
        (lambda: shutil.rmtree(manifest.parent), None),
    ]:
        on_first(lambda: manifest.write_text(""))
        with refused("No checkpoint in"):
            shardine.latest_checkpoint("only")
        on_first(mend)
        assert getattr(shardine.latest_checkpoint("only"), "name", None) == expected


def a_generator_is_left_out_at_another_world_size():
    shardine.save("seeds", {"generator": random.Random(rank()), "step": 3})
    with refused("random generator differed.*Leave it out.*With None in its place"):
        shardine.load("seeds", {"generator": random.Random(), "step": None}, alone=True)
    shardine.load("seeds", state := {"step": None}, alone=True)
    assert state == {"step": 3}
    shardine.load("seeds", state := {"generator": None}, alone=True)
    assert state["generator"] == random.Random(0).getstate()


def an_adapter_is_avoided_or_removed():
    torch.manual_seed(0)
    model = llama()
    expected = {name: each.clone() for name, each in model.state_dict().items()}
    shardine.shard(model)
    files = [Path("adapted", name) for name in ("adapter_config.json", "adapter_model.safetensors")]
    on_first(lambda: (Path("adapted").mkdir(), files[0].write_text("{}"), save_file({}, files[1])))
    with refused("holds an adapter.*Export to another folder, or remove the adapter's files"):
        shardine.export(model, "adapted")
    on_first(lambda: [file.unlink() for file in files])
    for folder in ("another", "adapted"):
        shardine.export(model, folder)
        assert_equal(load_file(f"{folder}/model.safetensors"), expected)


CASES = [
    a_value_is_converted,
    an_entry_is_renamed,
    a_tuple_becomes_a_list,
    a_partial_sum_is_redistributed,
    an_optimizer_with_more_state_is_passed_as_a_value,
    a_save_goes_to_another_path,
    a_series_is_named_as_the_message_shows,
    a_call_is_repeated_after_a_failed_asynchronous_save,
    an_export_names_the_mesh,
    a_model_on_the_meta_device_is_passed_itself_or_made_empty,
    the_named_folder_is_loaded_or_renamed,
    weights_are_opened_by_load_pretrained,
    other_names_are_renamed_or_left_out,
    weights_that_differ_are_untied,
    a_damaged_checkpoint_is_restored_or_an_earlier_one_loaded,
    the_only_checkpoint_is_restored_or_removed,
    a_generator_is_left_out_at_another_world_size,
    an_adapter_is_avoided_or_removed,
]


@on_ranks(2, transports=("shared",))
def test_a_refused_save_or_load_names_the_remedy_and_works_with_it():
    for case in CASES:
        case()
