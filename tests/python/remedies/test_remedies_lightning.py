"""After Lightning's launch, save or load is refused, each remedy gives what DDP gives."""

import importlib
import os
import shutil
import socket
import sys
from pathlib import Path

import lightning
import pytest
import torch.distributed as dist
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.utils.data import DataLoader

from checkpoints import on_first, rank
from lightning_ranks import (
    DATA,
    QUIET,
    Model,
    assert_equal,
    fitted,
    loader,
    new_fabric,
    new_trainer,
    weights,
)
from ranks import on_ranks
from shardine.lightning import ShardineStrategy, load_from_checkpoint


def refused(message):
    return pytest.raises((LookupError, RuntimeError, ValueError), match=message)


def trained(model, strategy="shardine", **options):
    (trainer := new_trainer(strategy, **options)).fit(model, loader())
    return trainer


def assert_holds(path, expected):
    assert_equal(weights(load_from_checkpoint(Model, path)), expected)


def a_start_method_and_a_plugin_are_left_out(expected):
    for method in ("spawn", "fork"):
        with refused("a spawned or forked Trainer.*Leave start_method out"):
            ShardineStrategy(start_method=method)
    with refused("cannot write sharded checkpoints. Leave the plugin out"):
        trained(Model(), plugins=[AsyncCheckpointIO()]).save_checkpoint("plain")
    trained(Model(), ShardineStrategy()).save_checkpoint("plain")
    assert_holds("plain", expected)


def a_checkpoint_is_saved_to_a_folder_and_copied(expected):
    trainer = trained(Model())
    with refused("storage_options are for a CheckpointIO plugin. Leave them out"):
        trainer.save_checkpoint("local", storage_options={"anon": True})
    trainer.save_checkpoint("local")
    on_first(lambda: (shutil.copytree("local", "uploaded"), shutil.rmtree("local")))
    assert_holds("uploaded", expected)


def the_module_of_an_enum_is_imported(expected):
    class Staged(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["stage"] = sys.modules["stages"].Stage.LATE

        def on_load_checkpoint(self, checkpoint):
            self.stage = checkpoint["stage"]

    source = "import enum\nStage = enum.Enum('Stage', 'EARLY LATE', module=__name__)\n"
    on_first(lambda: Path("stages.py").write_text(source))
    sys.path.insert(0, str(Path.cwd()))
    importlib.import_module("stages")
    trained(Staged()).save_checkpoint("staged")
    del sys.modules["stages"]
    with refused("an Enum of the module 'stages'. Import that module"):
        load_from_checkpoint(Staged, "staged")
    stages = importlib.import_module("stages")
    model = load_from_checkpoint(Staged, "staged")
    assert model.stage is stages.Stage.LATE
    assert_equal(weights(model), expected)


def a_replaced_checkpoint_is_loaded_again(expected):
    fabric = new_fabric()
    fabric.save("replaced", {"model": fabric.setup(Model(seed=1)), "step": 1})
    rest = fabric.load("replaced", {"step": 0})
    (model := Model()).load_state_dict(expected)
    fabric.save("replaced", {"model": fabric.setup(model), "step": 2})
    with refused("was replaced after it was opened.*Load it again"):
        rest["model"]
    rest = fabric.load("replaced", state := {"step": 0})
    assert state["step"] == 2
    assert_equal(dict(rest["model"]), expected)


def validated(strategy, hook, action, is_even=False):
    """Calls `action(trainer)` in that hook of a validation that follows one epoch."""
    callback = type("Acts", (lightning.Callback,), {hook: lambda _, trainer, *__: action(trainer)})
    options = {"max_epochs": 1, "num_sanity_val_steps": 0, "use_distributed_sampler": False}
    trainer = new_trainer(strategy, callbacks=[callback()], **options)
    rows = DATA[: 4 if is_even else 4 + 2 * rank()]
    trainer.fit(model := Model(), loader(), DataLoader(rows, batch_size=2))
    return weights(model)


def a_weight_is_edited_at_the_epochs_edge_or_with_equal_batches(_):
    def edited(strategy, hook, is_even=False, is_kept=True):
        def edit(trainer):
            bias = trainer.lightning_module.head.bias
            if is_kept:
                bias = trainer.optimizers[0].param_groups[0]["params"][-1]
            bias.data.fill_(0.5)

        return validated(strategy, hook, edit, is_even)

    with refused("'head.bias' was changed between two batches.*when the epoch starts or ends"):
        edited("shardine", "on_validation_batch_start")
    expected = edited("ddp", "on_validation_batch_start")
    for hook, options in [
        ("on_validation_epoch_start", {}),
        ("on_validation_epoch_end", {}),
        ("on_validation_batch_start", {"is_even": True}),
        ("on_validation_batch_start", {"is_kept": False}),
    ]:
        print(hook, options)
        assert_equal(edited("shardine", hook, **options), expected)


def a_save_is_made_at_the_epochs_edge_or_with_equal_batches(_):
    def saved(hook, is_even=False):
        return validated("shardine", hook, lambda trainer: trainer.save_checkpoint(hook), is_even)

    with refused("a save needs every rank.*Save when the epoch ends"):
        saved("on_validation_batch_end")
    for hook, is_even in [
        ("on_validation_epoch_start", False),
        ("on_validation_epoch_end", False),
        ("on_validation_batch_end", True),
    ]:
        print(hook)
        assert_holds(hook, saved(hook, is_even))


def devices_match_the_process_group(expected):
    def fit(**options):
        trainer = lightning.Trainer(strategy="shardine", **QUIET, **options)
        trainer.fit(model := Model(), loader())
        return weights(model)

    with refused("Lightning counts 1. Set devices and num_nodes to match it"):
        fit()
    os.environ["LOCAL_RANK"] = str(rank())
    assert_equal(fit(devices=2, num_nodes=1), expected)


def devices_are_left_out_or_match_the_job(expected):
    """It replaces the test's process group, so it comes last."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, own = [str(server.getsockname()[1])], str(rank())
    dist.broadcast_object_list(port)
    dist.destroy_process_group()
    for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE", "NODE_RANK"):
        os.environ.pop(name, None)
    os.environ.update(PMI_RANK=own, PMI_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port[0])
    with refused("do not fit this job of 2 tasks.*Pass devices=2 and num_nodes=1"):
        lightning.Trainer(strategy="shardine", devices=3, **QUIET)
    for options in ({"devices": 2, "num_nodes": 1}, {}):
        print(options)
        lightning.Trainer(strategy="shardine", **QUIET, **options).fit(model := Model(), loader())
        assert_equal(weights(model), expected)


CASES = [
    a_start_method_and_a_plugin_are_left_out,
    a_checkpoint_is_saved_to_a_folder_and_copied,
    the_module_of_an_enum_is_imported,
    a_replaced_checkpoint_is_loaded_again,
    a_weight_is_edited_at_the_epochs_edge_or_with_equal_batches,
    a_save_is_made_at_the_epochs_edge_or_with_equal_batches,
    devices_match_the_process_group,
    devices_are_left_out_or_match_the_job,
]


@on_ranks(2, transports=("shared",))
def test_a_refusal_under_lightning_names_the_remedy_and_works_with_it():
    expected = fitted(Model(), "ddp")
    for case in CASES:
        case(expected)
