"""Seeded draws of Fabric's options and of the program around it, under DDP and under Shardine."""

import lightning
import pytest
import torch
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import lightning_draws as draws
from checkpoints import rank
from lightning_draws import Activation, in_full
from lightning_ranks import new_fabric
from ranks import run_ranks
from shardine.lightning.fabric import ShardineStrategy

OPTIONS = draws.NETWORK | {
    "setup": ["joint", "separate", "in_place", "two_optimizers"],
    "call": ["forward", "step", "marked"],
    "schedule": [False, True],
    "accumulate": [1, 2, 3],
    "clip": [None, "norm", "infinity", "value", "torch"],
    "shuffle": [False, True],
    "callback": [None, "clamp", "norm", "average"],
    "state_hook": [None, "extra", "rename", "override", "pre_hook"],
    "subclass": [False, True],
    "filter": [None, "trainable", "nothing", "notes"],
    "resume": [False, "state", "rest", "raw"],
    "evaluate": [False, True],
}


class Module(lightning.LightningModule):
    def __init__(self, draw):
        super().__init__()
        self.network = draws.Network(draw)

    def forward(self, x):
        return (self.network(x) - x.flip(1)).square().mean()

    def training_step(self, x):
        return self.network(x).square().mean()

    def spread(self, x):
        return self.network(x).std()


class WithExtra(Module):
    seen = 0

    def get_extra_state(self):
        return {"seen": self.seen + 1}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class Renaming(Module):
    def __init__(self, draw):
        super().__init__(draw)
        self.register_state_dict_post_hook(
            lambda _, state, *__: state.update(old_gain=state.pop("network.gain"))
        )

    def _load_from_state_dict(self, state, *args):
        state["network.gain"] = state.pop("old_gain", torch.ones(5)).flip(0)
        super()._load_from_state_dict(state, *args)


class Overriding(Module):
    def load_state_dict(self, state, strict):
        return super().load_state_dict({**state, "network.gain": torch.ones(5)}, strict)


class Hooked(Module):
    def __init__(self, draw):
        super().__init__(draw)
        self.network.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *__: state.update({f"{prefix}gain": torch.arange(5.0) / 4})
        )


MODULES = {"extra": WithExtra, "rename": Renaming, "override": Overriding, "pre_hook": Hooked}


class AfterStep:
    def __init__(self, kind):
        self.kind, self.norms, self.average = kind, [], {}

    def on_after_optimizer_step(self, strategy, optimizer):
        first = optimizer.param_groups[0]["params"][0]
        if self.kind == "clamp":
            first.data.clamp_(-0.2, 0.2)
        if self.kind == "norm":
            self.norms.append(first.grad.norm().item())
        if self.kind == "average":
            key = str(tuple(first.shape))
            self.average[key] = (self.average.get(key, first.detach()) + first.detach()) / 2


def strategy_of(draw, is_sharded):
    cls = ShardineStrategy if is_sharded else DDPStrategy

    class Subclass(cls):
        def get_module_state_dict(self, module):
            state = super().get_module_state_dict(module)
            return {**state, "network.head.bias": 2 * state["network.head.bias"]}

        def load_module_state_dict(self, module, state_dict, strict):
            state_dict.pop("network.mix.bias", None)
            super().load_module_state_dict(module, state_dict, False)

    options = draws.sharding_options(draw) if is_sharded else {"find_unused_parameters": True}
    return (Subclass if draw.subclass else cls)(**options)


class Program:
    def __init__(self, draw, is_sharded, seed):
        self.draw, self.logger, self.callback = draw, draws.Recorder(), AfterStep(draw.callback)
        options = {"precision": draw.precision}
        if draw.precision == "16-mixed":
            options = {
                "plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))]
            }
        self.fabric = fabric = new_fabric(
            strategy_of(draw, is_sharded), loggers=self.logger, callbacks=[self.callback], **options
        )
        torch.manual_seed(seed)
        # DDP's `empty_init` leaves the weights without values.
        with fabric.init_module(empty_init=is_sharded and draw.empty_init):
            self.module = module = MODULES.get(draw.state_hook, Module)(draw)
        if is_sharded and draw.own_units:
            draws.choose_units(draw, module.network)
        if draw.setup == "separate":
            self.model = fabric.setup_module(module)
            self.optimizers = [
                fabric.setup_optimizers(draws.new_optimizer(draw, module.parameters()))
            ]
        else:
            everything = list(module.parameters())
            is_split = draw.setup == "two_optimizers" and draw.precision != "16-mixed"
            parts = [everything[:3], everything[3:]] if is_split else [everything]
            optimizers = (draws.new_optimizer(draw, part) for part in parts)
            moves = draw.setup != "in_place"
            self.model, *self.optimizers = fabric.setup(module, *optimizers, move_to_device=moves)
        self.model.mark_forward_method("spread")
        self.state = {"model": self.model, "epoch": 0, "notes": {"kind": Activation.TANH, "n": 1}}
        self.state |= {f"optimizer{index}": each for index, each in enumerate(self.optimizers)}
        if draw.schedule:
            self.state["schedule"] = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 1, 0.5)

    def clip(self, optimizer):
        options = {
            "norm": {"max_norm": 0.1},
            "infinity": {"max_norm": 0.05, "norm_type": torch.inf},
            "value": {"clip_val": 0.02},
        }
        if self.draw.clip == "torch":
            return nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        if self.draw.clip:
            return self.fabric.clip_gradients(self.model, optimizer, **options[self.draw.clip])
        return None

    def train_an_epoch(self):
        draw, fabric, model = self.draw, self.fabric, self.model
        data = DataLoader(draws.rows(24, self.state["epoch"]), batch_size=4, shuffle=draw.shuffle)
        for index, x in enumerate(fabric.setup_dataloaders(data), 1):
            is_accumulating = index % draw.accumulate != 0 and index != 3
            with fabric.no_backward_sync(model, enabled=is_accumulating):
                call = {"forward": model, "step": model.training_step, "marked": model.spread}
                fabric.backward(loss := call[draw.call](x))
            fabric.log("loss", fabric.all_reduce(loss.detach()))
            for optimizer in () if is_accumulating else self.optimizers:
                if (norm := self.clip(optimizer)) is not None:
                    fabric.log("norm", norm)
                optimizer.step()
                optimizer.zero_grad()
        if draw.schedule:
            self.state["schedule"].step()
        if draw.evaluate:
            with torch.no_grad():
                fabric.log("score", model.eval()(draws.rows(3, 9)))
            model.train()
        self.state["epoch"] += 1

    def save(self, path):
        filters = {
            "trainable": {"model": lambda key, _: "backbone.0" not in key},
            "nothing": {"notes": lambda *_: False},
            "notes": {"notes": lambda _, value: value != 1, "epoch": lambda *_: False},
        }
        extra = {"rank": rank(), "average": self.callback.average}
        self.fabric.save(path, self.state | extra, filters.get(self.draw.filter))

    def load(self, path):
        strict = self.draw.filter not in {"trainable", "nothing"}
        if self.draw.resume == "state":
            return self.fabric.load(path, self.state, strict)
        rest = self.fabric.load(path)
        if self.draw.resume == "raw":
            if rank() == 0:
                torch.save(rest["model"], "raw.pt")
            self.fabric.barrier()
            self.fabric.load_raw("raw.pt", self.model, strict)
        else:
            self.module.load_state_dict(dict(rest["model"]), strict)
            self.optimizers[0].load_state_dict(rest["optimizer0"])
        return rest


def run(draw, is_sharded):
    program, results = Program(draw, is_sharded, 0), {}
    program.train_an_epoch()
    if draw.resume:
        program.save("first.ckpt")
        results["first"] = program.logger.rows
        program = Program(draw, is_sharded, 1)
        results["rest"] = in_full(dict(program.load("first.ckpt")))
    program.train_an_epoch()
    program.save("final.ckpt")
    weights = in_full(dict(program.module.named_parameters()))
    logged = program.logger.rows, program.callback.norms
    return results | {"weights": weights, "logged": logged, "notes": program.state["notes"]}


def compare(seeds):
    draws.compare_draws(seeds, OPTIONS, run, lambda _: None)


@pytest.mark.parametrize("seeds", draws.batches_of_seeds(8), ids=str)
def test_a_draw_matches_ddp_or_is_refused_by_name(seeds):
    run_ranks(compare, {"seeds": seeds}, 2)
