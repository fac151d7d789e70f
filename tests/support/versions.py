"""A model whose weights tell how many steps it has taken, for each framework.

Every gradient is -1, and SGD has a rate and a momentum of 1. After t steps each weight is
t (t + 1) / 2, and it stays so only if the weights, the momentum and the step are of one save.
"""

import lightning
import torch
import transformers as hf
from accelerate.utils import ProjectConfiguration
from torch import nn

from hugging_face_trainer import new_trainer
from reference import local
from shardine.accelerate import Accelerator
from shardine.transformers import Trainer

WIDTH = 128
ROWS = torch.ones(64, WIDTH)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=torch.float64) for _ in range(2))
        for each in self.parameters():
            nn.init.zeros_(each)

    def forward(self, input_ids=None, labels=None):
        return {"loss": -sum(layer(ROWS[0].double()).sum() for layer in self.layers)}


def optimizer_and_scheduler(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=1)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 1)


def assert_at(step, model, scheduler):
    assert scheduler.last_epoch == step
    assert all((local(each) == step * (step + 1) / 2).all() for each in model.parameters())


class LightningCounter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.counter = Counter()

    def training_step(self, _):
        assert_at(self.global_step, self, self.lr_schedulers())
        self.log("score", float(self.global_step))
        return self.counter()["loss"]

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_and_scheduler(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class _Checks(hf.TrainerCallback):
    def on_step_begin(self, _args, state, _control, model, lr_scheduler, **_):
        assert_at(state.global_step, model, lr_scheduler)


def counting_trainer(folder, cls=Trainer, **options):
    model = Counter()
    extras = {"optimizers": optimizer_and_scheduler(model), "callbacks": [_Checks]}
    settings = {"save_steps": 1, "max_grad_norm": 0, "logging_strategy": "no"}
    return new_trainer(cls, lambda: model, folder, extras, **settings | options)


class CountingLoop:
    """A plain loop under Accelerate. `project` are the options of its ProjectConfiguration."""

    def __init__(self, **project):
        self.accelerator = Accelerator(
            project_config=ProjectConfiguration(**project), step_scheduler_with_optimizer=False
        )
        model, self.step = Counter(), 0
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(
            model, *optimizer_and_scheduler(model)
        )
        self.accelerator.register_for_checkpointing(self)

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]

    def train(self):
        self.accelerator.backward(self.model()["loss"])
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        self.step += 1
        assert_at(self.step, self.model, self.scheduler.scheduler)
