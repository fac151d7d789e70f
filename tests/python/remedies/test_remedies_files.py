"""After a file system, a state or a file of weights is refused, each remedy keeps the values."""

import contextlib
import errno
import io
import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import shardine
from checkpoints import assert_equal, names, on_first, snapshot, step_in
from file_system import faulty, kill_at_each_operation, operations
from hugging_face import as_under_torchrun, llama
from ranks import on_ranks, run_alone
from reference import mlp
from shardine._checkpoint.staging import replacing
from shardine._command import main


def refused(message):
    return pytest.raises((RuntimeError, ValueError), match=message)


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def assert_same_weights(model, expected):
    assert_equal(snapshot({"model": model}), snapshot({"model": expected}))


def assert_loads(path, seed=0):
    shardine.load_pretrained(model := seeded(mlp, 9), path)
    assert_same_weights(model, seeded(mlp, seed))


def an_export_to_a_bucket_gets_a_new_or_emptied_folder():
    bucket = Path("bucket").absolute()
    with faulty(bucket, is_bucket=True):
        shardine.export(seeded(mlp), bucket / "old")
        with refused("this file system cannot rename.*new folder, or remove the old files"):
            shardine.export(seeded(mlp, 1), bucket / "old")
        assert_loads(bucket / "old")
        shardine.export(seeded(mlp, 1), bucket / "new")
        (bucket / "old/model.safetensors").unlink()
        shardine.export(seeded(mlp, 1), bucket / "old")
    for name in ("new", "old"):
        assert_loads(bucket / name, seed=1)


def an_export_avoids_the_folder_of_another_job():
    bucket, model = Path("busy").absolute(), seeded(mlp)

    def export(name="taken"):
        shardine.export(model, bucket / name)

    for _ in kill_at_each_operation(bucket, export, is_bucket=True, host=1):
        if (bucket / "taken/model.safetensors").exists():
            break
        shutil.rmtree(bucket, ignore_errors=True)
    with faulty(bucket, is_bucket=True):
        with refused("another job is writing.*write to a new folder"):
            export()
        export("new")
    assert_loads(bucket / "new")


def a_file_in_the_way_is_avoided_or_moved():
    def write_below():
        with replacing(shardine._C.Group(), "beside") as staged:
            shardine.export(seeded(mlp), staged / "file")

    Path("beside").mkdir()
    Path("beside/file").write_text("mine")
    with refused("is a file, and a folder of that name is to be written"):
        shardine.export(seeded(mlp), "beside/file")
    shardine.export(seeded(mlp), "beside/new")
    assert_loads("beside/new")
    with refused("a folder of that name is to be written. Move it away"):
        write_below()
    moved = Path("beside/file").rename("moved")
    write_below()
    assert_loads("beside/file")
    assert moved.read_text() == "mine"


def a_write_whose_folder_was_removed_is_repeated():
    def write(seed, then):
        with replacing(shardine._C.Group(), "swept") as staged:
            save_file(seeded(mlp, seed).state_dict(), staged / "model.safetensors")
            then(staged)

    write(0, id)
    with refused("was removed while it was being written"):
        write(1, shutil.rmtree)
    assert_loads("swept")
    write(1, id)
    assert_loads("swept", seed=1)


def printed_by(action):
    """Warnings from C++ go straight to the descriptor."""
    before = os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            action()
        finally:
            os.dup2(before, 2)
            os.close(before)
        file.seek(0)
        return file.read()


def old_versions_go_once_deleting_is_allowed():
    folder = Path("kept").absolute()

    def save(step, **faults):
        with faulty(folder, **faults):
            shardine.save(folder, {"step": step})
            return operations()

    save(0)
    log, count = save(1), len(names(folder))
    denied = {"failing": log.index("u", log.rindex("n")), "is_for_good": 1, "error": errno.EACCES}
    warning = printed_by(lambda: save(2, **denied))
    assert "the checkpoint is saved, but" in warning
    assert "Permission denied. The next save tries again" in warning
    assert step_in(folder) == 2
    assert len(names(folder)) > count
    assert printed_by(lambda: save(3)) == ""
    assert (step_in(folder), len(names(folder))) == (3, count)


def an_empty_state_gets_an_entry():
    with refused("the state is empty. Name what to save, such as the model"):
        shardine.save("named", {})
    shardine.save("named", {"model": seeded(mlp)})
    with refused("the state is empty. Name what to load, such as the model"):
        shardine.load("named", {})
    shardine.load("named", {"model": (model := mlp())})
    assert_same_weights(model, seeded(mlp))


def a_long_list_becomes_a_tensor():
    row, count = [each % 2 == 0 for each in range(10_000)], 5_001
    with refused("limit of 50000000.*tensors or arrays"):
        shardine.save("long", {"mask": [row] * count})
    shardine.save("long", {"mask": (mask := torch.tensor(row).repeat(count, 1))})
    shardine.load("long", state := {"mask": None})
    assert torch.equal(state["mask"], mask)


def a_tensor_is_passed_before_its_memory_is_freed():
    tensor = torch.arange(4.0)
    shardine.save("early", {"tensor": tensor})
    tensor.untyped_storage().resize_(0)
    for call in (shardine.save, shardine.load):
        with refused("'tensor' has no values, since its memory was freed"):
            call("early", {"tensor": tensor})
    shardine.load("early", {"tensor": (loaded := torch.zeros(4))})
    assert_close(loaded, torch.arange(4.0))


def the_other_job_saves_under_new_names():
    model, steps = seeded(mlp), itertools.count()

    def save(path):
        """As in a bucket, a file that it replaces is gone for its readers too."""
        with Path(path).open("ab") as old:
            save_file(model.state_dict() | {f"step-{next(steps)}": torch.ones(1)}, "next")
            Path("next").replace(path)
            old.truncate(0)

    def load_while_saving(path):
        def rename(name):
            """It stands for the other job, since a load calls it once for each new name."""
            return save(path) if name.startswith("step-") else name

        save("live.safetensors")
        shardine.load_pretrained(loaded := mlp(), "live.safetensors", rename=rename)
        return loaded

    with refused("is replaced faster than it can be read"):
        load_while_saving("live.safetensors")
    assert_same_weights(load_while_saving("live-2.safetensors"), model)


def a_file_is_put_in_the_folder_of_its_index():
    def index(file):
        files = dict.fromkeys(weights, file)
        Path("indexed/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    Path("indexed").mkdir()
    save_file(weights := seeded(mlp).state_dict(), "part.safetensors")
    index("../part.safetensors")
    with refused("does not stay inside the folder"):
        assert_loads("indexed")
    Path("part.safetensors").rename("indexed/part.safetensors")
    index("part.safetensors")
    assert_loads("indexed")


def one_of_two_files_is_passed():
    Path("two").mkdir()
    for seed, name in enumerate(("a", "b")):
        save_file(seeded(mlp, seed).state_dict(), f"two/{name}.safetensors")
    with refused("Pass the file to load: it has 'a.safetensors', 'b.safetensors'"):
        assert_loads("two")
    assert_loads("two/b.safetensors", seed=1)


ALONE = [
    an_export_to_a_bucket_gets_a_new_or_emptied_folder,
    an_export_avoids_the_folder_of_another_job,
    a_file_in_the_way_is_avoided_or_moved,
    a_write_whose_folder_was_removed_is_repeated,
    old_versions_go_once_deleting_is_allowed,
    an_empty_state_gets_an_entry,
    a_long_list_becomes_a_tensor,
    a_tensor_is_passed_before_its_memory_is_freed,
    the_other_job_saves_under_new_names,
    a_file_is_put_in_the_folder_of_its_index,
    one_of_two_files_is_passed,
]


def run_cases_alone():
    for case in ALONE:
        case()


def test_a_refused_write_or_read_names_the_remedy_and_works_with_it():
    run_alone(run_cases_alone, {})


def adapted(seed):
    """Every seed has the same base model."""
    base = seeded(llama)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return seeded(lambda: peft.get_peft_model(base, config), seed)


def a_saved_adapter_is_loaded_and_exported_from_python():
    def export_by_command():
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            assert main(["export", "tuned", "adapter"]) == 1
        assert "only peft knows the names of its adapter. Load it, and" in printed.getvalue()

    shardine.save("tuned", {"model": shardine.shard(adapted(1))})
    on_first(export_by_command)
    shardine.load("tuned", {"model": (model := shardine.shard(adapted(2)))})
    shardine.export(model, "adapter")
    assert_same_weights(peft.PeftModel.from_pretrained(seeded(llama), "adapter"), adapted(1))


def an_unknown_field_is_removed():
    path, model = Path("newer/adapter_config.json"), shardine.shard(adapted(2))
    shardine.export(adapted(1), "newer")
    fields = json.loads(path.read_text())
    on_first(lambda: path.write_text(json.dumps(fields | {"novelty": 3})))
    with refused("'novelty' to 3, which this version of peft does not know.*remove that field"):
        shardine.load_pretrained(model, "newer")
    on_first(lambda: path.write_text(json.dumps(fields)))
    shardine.load_pretrained(model, "newer")
    assert_same_weights(model, adapted(1))


def full_weights_are_loaded_before_their_adapter():
    shardine.export(seeded(llama), "both")
    shardine.export(expected := adapted(1), "both")
    with refused("adapter beside the full weights.*then load the folder into a PEFT model"):
        shardine.load_pretrained(base := seeded(llama, 3), "both")
    shardine.load_pretrained(base, "both/model.safetensors")
    model = shardine.shard(peft.get_peft_model(base, peft.LoraConfig.from_pretrained("both")))
    shardine.load_pretrained(model, "both")
    assert_same_weights(model, expected)


ON_RANKS = [
    a_saved_adapter_is_loaded_and_exported_from_python,
    an_unknown_field_is_removed,
    full_weights_are_loaded_before_their_adapter,
]


@on_ranks(2, transports=("shared",))
def test_refused_weights_of_hugging_faces_name_the_remedy_and_work_with_it():
    as_under_torchrun()
    for case in ON_RANKS:
        case()
