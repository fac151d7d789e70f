"""Seeded draws of the Trainer's options, callbacks and hooks, under DDP and under Shardine."""

import copy

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

import lightning_draws as draws
from checkpoints import rank
from lightning_draws import Activation, in_full
from lightning_ranks import new_trainer
from ranks import run_ranks
from shardine.lightning import ShardineStrategy

OPTIONS = draws.NETWORK | {
    "manual": [False, True],
    "schedule": [None, "step", "cycle", "plateau"],
    "accumulate": [1, 2, 3, "scheduler"],
    "clip": [None, "norm", "value", "own"],
    "shuffle": [False, True],
    "data_module": [False, True],
    "validation": ["even", "stream", "uneven", "two"],
    "loop": [None, "sanity", "interval", "limit", "reload", "max_steps", "summary"],
    "saver": ["last", "top_k", "steps", "link", "weights_only"],
    "average": [None, "equal", "ema"],
    "callback": [None, "stop", "finetune", "rate", "find_rate", "swap", "best", "writer", "swa"],
    "on_save": [None, "note", "drop", "half", "file", "no_optimizer"],
    "on_load": [None, "scale", "delete", "rate", "file", "callback"],
    "hook": [None, "norms", "mask", "clamp", "warm_up", "reset", "forward", "sample", "metric"],
    "resume": [False, "last", "path"],
    "after": [None, "validate", "test_best", "predict", "fit"],
}


def hooks_see_shards(draw):
    """Pickling them is refused. All ranks then try it, so that all can go on to the next draw."""
    return draw.empty_init or (draw.own_units and draw.sharding == "full")


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(draws.rows(self.count, 10 + rank()))


class Data(lightning.LightningDataModule):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.loaders = draw, 0

    def train_dataloader(self):
        self.loaders += 1
        return DataLoader(draws.rows(24, self.loaders), batch_size=4, shuffle=self.draw.shuffle)

    def val_dataloader(self):
        even = DataLoader(draws.rows(8, 0), batch_size=4)
        uneven = DataLoader(Stream(4 + 4 * rank()), batch_size=4)
        loaders = {
            "stream": DataLoader(Stream(8), batch_size=4),
            "uneven": uneven,
            "two": [even, uneven],
        }
        return loaders.get(self.draw.validation, even)

    test_dataloader = val_dataloader

    def predict_dataloader(self):
        return DataLoader(draws.rows(5, 0), batch_size=2)

    def state_dict(self):
        return {"loaders": self.loaders} if self.draw.data_module else {}

    def load_state_dict(self, state):
        self.loaders = state["loaders"]


class Module(lightning.LightningModule):
    def __init__(self, draw, is_sharded, activation=Activation.RELU):
        super().__init__()
        self.save_hyperparameters(ignore=["draw", "is_sharded"])
        self.draw, self.is_sharded, self.lr = draw, is_sharded, 0.05
        self.automatic_optimization, self.strict_loading = not draw.manual, False
        self.network, self.error = draws.Network(draw), torchmetrics.MeanSquaredError()
        if draw.hook == "forward":
            self.register_forward_pre_hook(lambda _, args: (args[0] * 0.5, *args[1:]))

    @property
    def backbone(self):
        return self.network.backbone

    def configure_model(self):
        if self.is_sharded and self.draw.own_units:
            draws.choose_units(self.draw, self.network)

    def forward(self, x):
        return getattr(torch, self.hparams.activation.value)(self.network(x))

    def loss(self, x):
        return (self(x) - x.flip(1)).square().mean()

    def training_step(self, x, _index):
        self.log("loss", loss := self.loss(x), on_epoch=True, sync_dist=True)
        if not self.draw.manual:
            return loss
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss)
        if self.draw.clip and self.draw.precision != "16-mixed":
            self.clip_gradients(optimizer, 0.1, "norm")
        optimizer.step()
        return None

    def validation_step(self, x, _index, dataloader_idx=0):
        name = "second" if dataloader_idx else "score"
        self.log(name, self.loss(x), sync_dist=True, add_dataloader_idx=False)
        if self.draw.hook == "metric":
            self.error.update(self(x), x)

    test_step = validation_step

    def on_validation_epoch_end(self):
        if self.draw.hook == "metric":
            self.log("error", self.error.compute())
            self.error.reset()
        if self.draw.hook == "sample":
            # Outside a step, DDP's other ranks compute with their own buffers, and ours with these.
            sample = self(draws.rows(3, 0).to(self.dtype)).mean()
            self.log("sample", self.trainer.strategy.broadcast(sample))

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        if self.draw.callback != "finetune":
            trained = [{"params": trained[:3], "weight_decay": 0.1}, {"params": trained[3:]}]
        optimizer = draws.new_optimizer(self.draw, trained)
        if self.draw.schedule == "cycle":
            steps = 20 + self.trainer.estimated_stepping_batches
            schedule = {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, steps)}
            return [optimizer], [schedule | {"interval": "step"}]
        if self.draw.schedule == "plateau":
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)
            return [optimizer], [{"scheduler": plateau, "monitor": "score"}]
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)] * bool(self.draw.schedule)

    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        if self.draw.clip == "own":
            self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), 0.1))
        else:
            super().configure_gradient_clipping(optimizer, *args, **kwargs)

    def on_before_optimizer_step(self, _optimizer):
        if self.draw.hook == "norms":
            self.log_dict(grad_norm(self, 2))

    def optimizer_step(self, epoch, index, optimizer, closure):
        if self.draw.hook == "warm_up":
            optimizer.param_groups[0]["lr"] = 0.01 * (1 + self.global_step)
        super().optimizer_step(epoch, index, optimizer, closure)

    def on_train_batch_end(self, *_):
        if self.draw.hook == "clamp":
            for parameter in self.parameters():
                parameter.data.clamp_(-0.3, 0.3)

    def on_train_epoch_start(self):
        if self.draw.hook == "reset":
            with torch.random.fork_rng():
                torch.manual_seed(self.current_epoch)
                self.network.head.reset_parameters()

    def on_load_checkpoint(self, checkpoint):
        edit = self.draw.on_load
        if edit == "scale":
            checkpoint["state_dict"]["network.gain"] *= 0.5
        if edit == "delete":
            del checkpoint["state_dict"]["network.head.bias"]
        if edit == "rate":
            for state in checkpoint.get("optimizer_states", ()):
                state["param_groups"][0]["lr"] = 0.02
        if edit == "file" and (rank() == 0 or hooks_see_shards(self.draw)):
            torch.save(checkpoint["state_dict"], f"loaded-{rank()}.pt")


class Masks(lightning.Callback):
    def on_after_backward(self, _, module):
        module.network.head.weight.grad[1:4] = 0


class EditsSaved(lightning.Callback):
    def on_save_checkpoint(self, _, module, checkpoint):
        edit, state = module.draw.on_save, checkpoint["state_dict"]
        if edit == "note":
            checkpoint["note"] = state["network.gain"].sum().item(), rank(), Activation.TANH
        if edit == "drop":
            checkpoint["state_dict"] = {k: v for k, v in state.items() if "backbone.0" not in k}
        if edit == "half":
            state["network.gain"] = state["network.gain"].mul(8).round().div(8).half()
        if edit == "file" and (rank() == 0 or hooks_see_shards(module.draw)):
            torch.save(state, f"saved-{module.global_step}-{rank()}.pt")
        if edit == "no_optimizer":
            checkpoint["optimizer_states"][0]["state"] = {}


class EditsLoaded(lightning.Callback):
    def on_load_checkpoint(self, _, module, checkpoint):
        state = checkpoint["state_dict"]
        module.load_state_dict({"network.gain": state["network.head.bias"]}, strict=False)


class Swaps(lightning.Callback):
    def on_validation_epoch_start(self, _, module):
        self.kept = copy.deepcopy(module.state_dict())
        halves = {name: each.detach() / 2 for name, each in module.named_parameters()}
        module.load_state_dict(halves, strict=False)

    def on_validation_epoch_end(self, _, module):
        module.load_state_dict(self.kept)


class ReturnsToBest(lightning.Callback):
    def on_train_end(self, trainer, module):
        path = trainer.checkpoint_callback.best_model_path
        module.load_state_dict(exported(module.draw, module.is_sharded, path).state_dict())


class Writer(callbacks.BasePredictionWriter):
    def write_on_epoch_end(self, _trainer, _module, predictions, indices):
        torch.save([predictions, indices], f"predictions-{rank()}.pt")


class Reference(DDPStrategy):
    """DDP, without two faults that let its ranks diverge: it averages only the gradients of what is
    trainable when it wraps, and after manual steps each rank validates with its own buffers."""

    def on_validation_start(self):
        if (
            not self.lightning_module.automatic_optimization
            and self.model is not self.lightning_module
        ):
            self.model.require_forward_param_sync = True

    def _setup_model(self, model):
        frozen = [each.requires_grad_() for each in model.parameters() if not each.requires_grad]
        wrapped = super()._setup_model(model)
        for each in frozen:
            each.requires_grad_(False)
        return wrapped


def callbacks_of(draw):
    savers = {
        "last": {"save_last": True},
        "top_k": {"monitor": "score", "save_top_k": 2, "save_last": True},
        "steps": {"every_n_train_steps": 2, "save_top_k": -1, "save_last": True},
        "link": {"save_last": "link"},
        "weights_only": {"save_weights_only": True},
    }
    makers = {
        "stop": lambda: callbacks.EarlyStopping("score", 10, 1),
        "finetune": lambda: callbacks.BackboneFinetuning(1, should_align=False),
        "rate": lambda: callbacks.LearningRateMonitor(log_weight_decay=True),
        "find_rate": lambda: callbacks.LearningRateFinder(1e-3, 0.1, 3, update_attr=False),
        "swap": Swaps,
        "best": ReturnsToBest,
        "writer": lambda: Writer("epoch"),
        "swa": lambda: callbacks.StochasticWeightAveraging(0.01, 1, device=None),
    }
    chosen = [
        callbacks.ModelCheckpoint("checkpoints", **savers[draw.saver]),
        draw.callback and makers[draw.callback](),
        draw.average == "equal" and callbacks.WeightAveraging(use_buffers=draw.norm != "batch"),
        draw.average == "ema" and callbacks.EMAWeightAveraging(decay=0.5),
        draw.accumulate == "scheduler" and callbacks.GradientAccumulationScheduler({1: 2}),
        draw.hook == "mask" and Masks(),
        draw.on_save and EditsSaved(),
        draw.on_load == "callback" and EditsLoaded(),
    ]
    return list(filter(None, chosen))


def trainer_of(draw, is_sharded, epochs, logger):
    options = {
        "sanity": {"num_sanity_val_steps": 2},
        "interval": {"val_check_interval": 2},
        "limit": {"limit_train_batches": 2, "limit_val_batches": 2},
        "reload": {"reload_dataloaders_every_n_epochs": 1},
        "max_steps": {"max_steps": 2 * epochs},
        "summary": {"enable_model_summary": True},
    }.get(draw.loop, {})
    if draw.precision == "16-mixed":
        options["plugins"] = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))]
    else:
        options["precision"] = draw.precision
    if draw.accumulate != "scheduler":
        options["accumulate_grad_batches"] = draw.accumulate
    if draw.clip in {"norm", "value"} and not draw.manual:
        options |= {"gradient_clip_val": 0.05, "gradient_clip_algorithm": draw.clip}
    strategy = (
        ShardineStrategy(**draws.sharding_options(draw))
        if is_sharded
        else Reference(find_unused_parameters=True)
    )
    options |= {"max_epochs": epochs, "callbacks": callbacks_of(draw), "logger": logger}
    defaults = {"enable_checkpointing": True, "log_every_n_steps": 1, "num_sanity_val_steps": 0}
    return new_trainer(strategy, **defaults | options)


def exported(draw, is_sharded, path):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return Module.load_from_checkpoint(
            path, None, None, None, False, draw=draw, is_sharded=is_sharded
        )


def run(draw, is_sharded):
    if draw.manual:  # Lightning accumulates and looks for a rate only if it steps by itself
        draw["accumulate"] = 1
        draw["callback"] = None if draw.callback in {"find_rate", "swa"} else draw.callback
    if draw.callback in {"finetune", "find_rate", "swa"}:  # these take the rate over
        draw["schedule"] = None
    if draw.average and draw.on_save == "drop":  # an average loads strictly
        draw["on_save"] = "note"
    if draw.average and draw.on_load == "delete":
        draw["on_load"] = "scale"
    if draw.callback == "swa":  # with these, it fails under DDP too
        draw.update(resume=False, after=None, hook=None, loop=None, norm=None)
    results, logger = {}, draws.Recorder()

    def fit(seed, epochs, path=None):
        trainer = trainer_of(draw, is_sharded, epochs, logger)
        torch.manual_seed(seed)
        # DDP's `empty_init` leaves the weights without values.
        with trainer.init_module(empty_init=is_sharded and draw.empty_init):
            module = Module(draw, is_sharded, Activation.TANH)
        module.example_input_array = draws.rows(2, 0).to(module.network.gain.dtype)
        trainer.fit(module, data := Data(draw), ckpt_path=path)
        return trainer, module, data

    trainer, module, data = fit(0, 2)
    if draw.resume:
        trainer.save_checkpoint("resume.ckpt")
        has_last = draw.resume == "last" and draw.saver != "weights_only"
        trainer, module, data = fit(1, 3, "last" if has_last else "resume.ckpt")
    results["metrics"] = dict(trainer.callback_metrics)
    best = trainer.checkpoint_callback.best_model_path
    if draw.after == "validate":
        results["after"] = trainer.validate(module, data, verbose=False)
    if draw.after == "test_best" and best:
        results["after"] = trainer.test(module, data, "best", False)
    if draw.after == "predict" or draw.callback == "writer":
        results["after"] = trainer.predict(module, data)
    if draw.after == "fit":
        trainer_of(draw, is_sharded, 1, logger).fit(module, data)
    results["weights"] = in_full(dict(module.named_parameters()))
    results["output"] = (
        module.eval()(draws.rows(3, 1).to(module.dtype)) if rank() == 0 or is_sharded else None
    )
    if rank() != 0:  # only rank 0's buffers are the model's
        del results["output"]
    trainer.save_checkpoint("final.ckpt")
    results["exported"] = exported(draw, is_sharded, "final.ckpt").eval()(draws.rows(3, 1))
    return results | {"logged": logger.rows}


def refusal_of(draw):
    if draw.callback == "swa":
        return "StochasticWeightAveraging"
    pickles = "file" in (draw.on_save, draw.on_load)
    return "cannot be pickled" if pickles and hooks_see_shards(draw) else None


def compare(seeds):
    draws.compare_draws(seeds, OPTIONS, run, refusal_of)


@pytest.mark.parametrize("seeds", draws.batches_of_seeds(6), ids=str)
def test_a_draw_matches_ddp_or_is_refused_by_name(seeds):
    run_ranks(compare, {"seeds": seeds}, 2)
