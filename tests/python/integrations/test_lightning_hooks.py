"""What a program's own hooks, callbacks and values do to checkpoints and loops, beside DDP."""

import argparse
import collections
import enum
import importlib
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins import LayerSync, MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import shardine
from checkpoints import rank
from lightning_ranks import (
    DATA,
    Late,
    Model,
    assert_equal,
    fitted,
    loader,
    new_fabric,
    new_trainer,
    weights,
)
from ranks import on_ranks, run_alone, run_ranks
from reference import full_of
from shardine.lightning import ShardineStrategy, load_from_checkpoint

SHARED = ("shared",)
BOTH = ("ddp", "shardine")


def saved(model, path, strategy="shardine", **options):
    fitted(model, strategy, max_epochs=1, **options)
    model.trainer.save_checkpoint(path)
    return path


class Forgets(Model):
    strict_loading = False

    def on_load_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["head.weight"]
        checkpoint["state_dict"]["head.bias"] *= 2
        checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.1


class LateAndForgets(Late, Forgets):
    pass


class Grows(Model):
    def on_load_checkpoint(self, checkpoint):
        self.head, state = nn.Linear(5, 3), checkpoint["state_dict"]
        for key in ("head.weight", "head.bias"):
            state[key] = torch.cat([state[key], torch.ones_like(state[key][:1])])
        checkpoint["optimizer_states"] = []


class Renames(Model):
    def load_state_dict(self, state, strict):
        swapped = {
            key.replace("0", "x").replace("1", "0").replace("x", "1"): state[key] for key in state
        }
        return super().load_state_dict(swapped, strict)


@on_ranks(2, transports=SHARED)
def test_what_a_load_hook_edits_counts():
    for name in BOTH:
        saved(Model(), name, name)
    unedited = fitted(Model(seed=1), ckpt_path="shardine")
    for ours, theirs in [
        (Forgets, Forgets),
        (LateAndForgets, Forgets),
        (Grows, Grows),
        (Renames, Renames),
    ]:
        expected = fitted(theirs(seed=1), "ddp", "ddp")
        assert not torch.equal(expected["head.bias"], unedited["head.bias"])
        for name in BOTH:
            assert_equal(fitted(ours(seed=1), ckpt_path=name), expected)


class Position(lightning.LightningDataModule):
    """Each epoch takes the next rows."""

    def __init__(self):
        super().__init__()
        self.next = 0

    def train_dataloader(self):
        rows, self.next = DATA[self.next : self.next + 8], self.next + 8
        return loader(rows)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@on_ranks(2, transports=SHARED)
def test_a_resume_restores_the_data_before_the_optimizers_ask_for_its_length():
    class Counting(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    results = []
    for name in BOTH:
        for epochs, path in [(1, None), (2, name)]:
            trainer = new_trainer(name, max_epochs=epochs)
            trainer.fit(model := Counting(), data := Position(), ckpt_path=path)
            trainer.save_checkpoint(name)
        results.append((weights(model), data.next))
    assert_equal(*results)
    assert Position.load_from_checkpoint("shardine").next == 16


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA[: 2 + 4 * rank()])


class Swap(lightning.Callback):
    """Scores halved weights, which it reaches through references of its own."""

    def on_train_start(self, _, model):
        self.pairs = [(each, each.detach() / 2) for each in model.parameters()]

    def swap(self, *_):
        for parameter, other in getattr(self, "pairs", ()):
            kept = parameter.detach().clone()
            parameter.data.copy_(other)
            other.copy_(kept)


def scored(strategy, start, end, build=Model):
    callback = type("Swap", (Swap,), {start: Swap.swap, end: Swap.swap})()
    trainer = new_trainer(strategy, max_epochs=2, callbacks=[callback])
    trainer.fit(model := build(), loader(), DataLoader(Stream(), batch_size=2))
    return trainer.callback_metrics["score"], weights(model)


@on_ranks(2, transports=SHARED)
def test_weights_that_a_callback_swaps_in_are_scored_on_streams_of_unequal_length():
    class Edits(Model):
        def on_validation_batch_end(self, _output, _batch, index):
            self.head.bias.data += index == 0

    for start, end, build in [
        ("on_validation_epoch_start", "on_validation_epoch_end", Model),
        ("on_validation_start", "on_validation_epoch_end", Model),
        ("on_validation_epoch_start", "on_validation_end", Edits),
    ]:
        assert_equal(*(scored(name, start, end, build) for name in BOTH))
    with pytest.raises(RuntimeError, match="'body.0.up.weight' was changed between two batches"):
        scored("shardine", "on_validation_batch_start", "on_validation_batch_end")


@on_ranks(2, transports=SHARED)
def test_a_rank_may_have_nothing_to_predict():
    results = []
    for name in BOTH:
        model = Model()
        model.allow_zero_length_dataloader_with_multiple_devices = True
        trainer = new_trainer(name, use_distributed_sampler=False)
        results.append(trainer.predict(model, loader(DATA[: 4 * rank()])))
    assert_equal(*results)


class Size(enum.Enum):
    SMALL, LARGE = 3, 9


class Configured(Model):
    def __init__(self, size=Size.SMALL, options=None, loss=None):
        super().__init__(size.value)
        self.save_hyperparameters()

    @classmethod
    def load_from_checkpoint(cls, *args, **kwargs):
        model = super().load_from_checkpoint(*args, **kwargs)
        model.loads = getattr(model, "loads", 0) + 1
        return model


class Delegating(Configured):
    @classmethod
    def load_from_checkpoint(cls, *args, **kwargs):
        return load_from_checkpoint(cls, *args, **kwargs)


@on_ranks(1, transports=SHARED)
def test_a_hyperparameter_comes_back_or_the_load_names_it():
    options = argparse.Namespace(sizes=[Size.LARGE], rate=0.5)
    with pytest.warns(UserWarning, match="'loss' is not saved"):
        saved(Configured(Size.LARGE, options, nn.L1Loss()), "last")
    with pytest.raises(ValueError, match=r"no value for the hyperparameters \['loss'\]"):
        load_from_checkpoint(Configured, "last")
    model = load_from_checkpoint(Configured, "last", loss=None, map_location="cpu")
    assert (model.hparams.size, model.hparams.options, model.loads) == (Size.LARGE, options, 1)
    assert Delegating.load_from_checkpoint("last", loss=None).hparams.size is Size.LARGE


@on_ranks(1, transports=SHARED)
def test_dicts_in_a_checkpoint_keep_their_class():
    class Keeper(Model):
        def on_save_checkpoint(self, checkpoint):
            lists = collections.defaultdict(list, a=[Size.LARGE])
            checkpoint["kept"] = collections.OrderedDict(lists=lists)

        def on_load_checkpoint(self, checkpoint):
            self.kept = checkpoint["kept"]

    saved(Keeper(), "last")
    kept = load_from_checkpoint(Keeper, "last").kept
    assert type(kept) is collections.OrderedDict
    assert (kept["lists"]["a"], kept["lists"]["new"]) == ([Size.LARGE], [])


class Chosen(Model):
    def configure_model(self):
        if not isinstance(self, shardine.FSDPModule):
            shardine.fully_shard(self.body[0]).set_reshard_after_forward(False)
            shardine.shard(self)


def write_with_chosen_units(folder):
    saved(Chosen(), folder / "ours")
    saved(Model(), folder / "ddp", "ddp")
    assert_equal(fitted(Chosen(seed=1), ckpt_path=folder / "ours"), fitted(Model(), "ddp"))


def open_with_chosen_units(folder):
    expected = Model.load_from_checkpoint(folder / "ddp")(DATA)
    for name in ("ours", "ddp"):
        assert_equal(load_from_checkpoint(Chosen, folder / name)(DATA), expected)
    assert not torch.distributed.is_initialized()


def test_a_module_that_chooses_its_units_loads_as_a_plain_one(tmp_path):
    run_ranks(write_with_chosen_units, {"folder": tmp_path}, 2)
    run_alone(open_with_chosen_units, {"folder": tmp_path})


@on_ranks(1, transports=SHARED)
def test_a_checkpoint_cannot_name_code_to_run():
    Path("planted.py").write_text("import enum\nclass Kind(enum.Enum):\n    A = 1\nbuild = print\n")
    sys.path.insert(0, str(Path.cwd()))
    model = Model()
    model.hparams["_instantiator"] = "planted.build"
    saved(model, "instantiator")
    model = Model()
    model.hparams["seed"] = importlib.import_module("planted").Kind.A
    saved(model, "enum")
    del sys.modules["planted"]
    for path, message in [("instantiator", "allowlist"), ("enum", r"\['seed'\].* not imported")]:
        with pytest.raises(ValueError, match=message):
            load_from_checkpoint(Model, path)
    assert "planted" not in sys.modules

    lightning.__version__ = "2.6.5"
    with pytest.raises(ImportError, match="needs Lightning 2.6.6 or later, got 2.6.5"):
        importlib.reload(shardine.lightning)


@on_ranks(2, transports=SHARED)
def test_a_checkpoint_with_only_the_items_of_the_first_release_opens():
    fitted(model := Model(), max_epochs=1)
    rest = model.trainer._checkpoint_connector.dump_checkpoint() | {"optimizer_states": []}
    for name, item in [("module", model), ("edited", rest.pop("state_dict"))]:
        state = {"model": item, "optimizer": model.trainer.optimizers, "lightning": rest}
        shardine.save(name, state)
        assert_equal(fitted(Model(seed=1), ckpt_path=name), fitted(Model(), "ddp"))
        assert_equal(weights(load_from_checkpoint(Model, name)), weights(model))


class Marks(LayerSync):
    def apply(self, model):
        model.head = nn.Sequential(model.head, nn.Tanh())
        return model

    def revert(self, model):
        model.head = model.head[0]
        return model


@on_ranks(2, transports=SHARED)
def test_a_layer_sync_plugin_and_a_subclass_of_the_strategy_take_effect():
    def subclass(cls):
        class Frozen(cls):
            def configure_ddp(self):
                self.model.body[0].requires_grad_(False)
                super().configure_ddp()

        return Frozen()

    results = []
    for cls in (DDPStrategy, ShardineStrategy):
        trainer = new_trainer(subclass(cls), [Marks()])
        trainer.validate(model := Model(), loader(), verbose=False)
        trainer.fit(model, loader())
        results.append((weights(model), model(DATA)))
    assert_equal(*results)


@on_ranks(2, transports=SHARED)
def test_fabric_returns_what_the_state_does_not_ask_for():
    results = []
    for name in BOTH:
        fabric, module = new_fabric(name), Model()
        model, optimizer = fabric.setup(module, torch.optim.Adam(module.parameters()))
        fabric.backward(model(DATA).sum())
        optimizer.step()
        fabric.save(name, {"model": model, "optimizer": optimizer, "step": 1 + rank()})
        rest = fabric.load(name, state := {"step": 0, "absent": 0}, strict=False)
        results.append([state, rest["model"], {**rest}["optimizer"]["state"]])
    assert_close(*results)
    rest = fabric.load(name, {"step": 0})
    fabric.save(name, {"model": {"head.bias": full_of(module.head.bias)}})
    with pytest.raises(RuntimeError, match="was replaced after it was opened"):
        rest["model"]


@on_ranks(2, transports=SHARED)
def test_fabric_loads_a_saved_state_dict_and_a_list_of_modules():
    fabric = new_fabric()
    first, second, third = (fabric.setup(Model(seed=seed)) for seed in range(3))
    fabric.save("last", {"model": first.state_dict(), "parts": [first, 7]})
    assert fabric.load("last", state := {"model": second, "parts": [third, 0]}) == {}
    assert state["parts"][1] == 7
    assert_equal([weights(second), weights(third)], [weights(first)] * 2)


@on_ranks(2, transports=SHARED)
def test_a_save_holds_what_the_hook_of_rank_0_made_or_is_refused():
    class EditsOnce(Model):
        def on_save_checkpoint(self, checkpoint):
            if rank() == 0:
                checkpoint["state_dict"]["head.bias"] = torch.ones(2)
                del checkpoint["state_dict"]["head.weight"]
                checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.1

    class Pickles(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["loss"] = nn.L1Loss()

    results = []
    for name in BOTH:
        saved(EditsOnce(), name, name)
        model = Model(seed=1)
        model.strict_loading = False
        results.append(fitted(model, name, name))
    assert_equal(*results)
    with pytest.raises((TypeError, RuntimeError), match="'lightning.loss' holds a L1Loss"):
        saved(Pickles(), "pickles")


@on_ranks(2, transports=SHARED)
def test_an_exception_in_one_ranks_step_leaves_a_checkpoint_and_a_working_module():
    class Fails(Model):
        def training_step(self, x):
            assert (self.global_step, rank()) != (2, 1), "planted"
            return super().training_step(x)

    with pytest.raises((AssertionError, RuntimeError), match="planted"):
        fitted(model := Fails(), callbacks=[OnExceptionCheckpoint(".")], enable_checkpointing=True)
    fitted(expected := Model(), "ddp", max_steps=2)
    assert_equal(weights(Model.load_from_checkpoint("on_exception.ckpt")), weights(expected))
    assert_equal(model(DATA), expected(DATA))


@on_ranks(2, transports=SHARED)
def test_what_is_written_for_ddp_is_refused():
    class Scaler(torch.amp.GradScaler):
        pass

    class Wraps(ShardineStrategy):
        def configure_ddp(self):
            self.model = nn.parallel.DistributedDataParallel(self.model)

    ignoring = Model()
    ignoring._ddp_params_and_buffers_to_ignore = ["head.bias"]
    plugin = MixedPrecision("16-mixed", "cpu", Scaler("cpu"))
    for action, message in [
        (lambda: fitted(Model(), plugins=[plugin]), "Derive it from shardine.GradScaler"),
        (lambda: fitted(Model(), Wraps()), r"configure_ddp\(\) .* did not shard"),
        (lambda: fitted(ignoring), "'head.bias'.* ignored_params"),
        (lambda: ShardineStrategy(ddp_comm_wrapper=print), "ddp_comm_wrapper.* for DDP"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            action()


@on_ranks(2, transports=SHARED)
def test_ranks_keep_their_own_buffers_only_if_asked_to():
    class Normed(Model):
        def build(self):
            super().build()
            self.body.append(nn.BatchNorm1d(5))

    scores = []
    for shares in (True, False):
        for cls in (DDPStrategy, ShardineStrategy):
            trainer = new_trainer(cls(broadcast_buffers=shares), max_epochs=1)
            trainer.fit(Normed(), loader(), DataLoader(Stream(), batch_size=6))
            scores.append(trainer.callback_metrics["score"])
    assert scores[0] == scores[1] != scores[2] == scores[3]
