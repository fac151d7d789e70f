"""After Lightning or Hugging Face's Trainer is refused, each remedy trains as their DDP does."""

import pytest
import torch
import transformers as hf
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import shardine
from hugging_face import as_under_torchrun, gpt2
from hugging_face_trainer import new_trainer
from lightning_ranks import Model, fitted, weights
from ranks import on_ranks
from shardine.lightning import ShardineStrategy
from shardine.transformers import Trainer


def refused(message):
    return pytest.raises((TypeError, ValueError), match=message)


def assert_as_ddp(fit):
    assert_close(fit("shardine"), fit("ddp"))


def weights_are_averaged_by_the_other_callback():
    with refused("replaces parameters.*Use WeightAveraging"):
        fitted(Model(), callbacks=[StochasticWeightAveraging(0.1)])
    assert_as_ddp(lambda strategy: fitted(Model(), strategy, callbacks=[WeightAveraging()]))


def a_model_is_pruned_before_fit():
    def fit(strategy):
        prune.l1_unstructured((model := Model()).head, "weight", 0.3)
        return fitted(model, strategy)

    with refused(r"replaces parameters.*prune before fit\(\)"):
        fitted(Model(), callbacks=[ModelPruning("l1_unstructured")])
    assert_as_ddp(fit)


def a_scaler_is_derived_from_shardines():
    def fit(strategy, base):
        scaler = type("Scaler", (base,), {})("cpu", init_scale=4.0)
        return fitted(Model(), strategy, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])

    with refused("part of an overflow. Derive it from shardine.GradScaler"):
        fit("shardine", torch.amp.GradScaler)
    expected = fit("ddp", torch.amp.GradScaler)
    assert_close(fit("shardine", shardine.GradScaler), expected, rtol=1e-3, atol=1e-3)


def ignored_parameters_are_named_in_configure_model():
    class Ignoring(Model):
        _ddp_params_and_buffers_to_ignore = ("head.bias",)

    class Sharding(Ignoring):
        def configure_model(self):
            if not isinstance(self, shardine.FSDPModule):
                shardine.shard(self, ignored_params={self.head.bias})

    with refused("are for DDP. Call shardine.shard.*ignored_params.*configure_model"):
        fitted(Ignoring())
    assert_close(fitted(Sharding()), fitted(Ignoring(), "ddp"))


def a_strategy_calls_the_setup_of_its_base():
    class Wraps(ShardineStrategy):
        def configure_ddp(self):
            self.model = nn.parallel.DistributedDataParallel(self.model)

    class Delegates(ShardineStrategy):
        def configure_ddp(self):
            super().configure_ddp()

    with refused(r"did not shard. Call those of super\(\)"):
        fitted(Model(), Wraps())
    assert_close(fitted(Model(), Delegates()), fitted(Model(), "ddp"))


def unused_parameters_need_no_option():
    def fit(strategy):
        model = Model()
        model.unused = nn.Linear(2, 2)
        return fitted(model, strategy)

    with refused("for DDP"):
        ShardineStrategy(ddp_comm_wrapper=print)
    assert_close(fit(ShardineStrategy()), fit("ddp_find_unused_parameters_true"))


def lbfgs_gives_way_to_another_optimizer():
    class Quasi(Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    with refused("LBFGS needs unsharded parameters. Use another optimizer"):
        fitted(Quasi())
    assert_as_ddp(lambda strategy: fitted(Model(), strategy))


def the_trainer_gets_an_optimizer_that_steps_shards():
    def trained(cls, **options):
        trainer = new_trainer(cls, gpt2, "out", max_steps=2, save_strategy="no", **options)
        trainer.train()
        return weights(trainer.model)

    as_under_torchrun()
    with refused("cannot step shards. Use adamw_torch, adamw_8bit, lion_32bit, sgd, adagrad or"):
        trained(Trainer, optim="adafactor")
    own = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9})}
    for options in [
        *({"optim": name} for name in ("adamw_torch", "sgd", "adagrad", "rmsprop")),
        {"optim": "adafactor", "extras": own},
    ]:
        print(options)
        actual, expected = (trained(cls, **options) for cls in (Trainer, hf.Trainer))
        # The gradient of the keys' bias is rounding noise, which these rules scale up.
        for name in [name for name in expected if name.endswith("c_attn.bias")]:
            del actual[name], expected[name]
        assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def the_trainer_starts_without_resuming():
    as_under_torchrun()
    ours, theirs = (new_trainer(cls, gpt2, cls.__module__) for cls in (Trainer, hf.Trainer))
    with refused("No valid checkpoint found in"):
        ours.train(resume_from_checkpoint=True)
    for trainer in (ours, theirs):
        trainer.train()
    assert_close(weights(ours.model), weights(theirs.model))


CASES = [
    weights_are_averaged_by_the_other_callback,
    a_model_is_pruned_before_fit,
    a_scaler_is_derived_from_shardines,
    ignored_parameters_are_named_in_configure_model,
    a_strategy_calls_the_setup_of_its_base,
    unused_parameters_need_no_option,
    lbfgs_gives_way_to_another_optimizer,
    the_trainer_gets_an_optimizer_that_steps_shards,
    the_trainer_starts_without_resuming,
]


@on_ranks(2, transports=("shared",))
def test_a_refused_setup_names_the_remedy_and_works_with_it():
    for case in CASES:
        case()
