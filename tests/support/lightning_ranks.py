"""Lightning on the ranks that a test has started, and small modules for it."""

import logging

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardine
import shardine.lightning
from reference import Block, full_of

DATA = torch.randn(16, 5, generator=torch.Generator().manual_seed(0))
QUIET = {
    "accelerator": "cpu",
    "max_epochs": 2,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
}


class Joined(LightningEnvironment):
    """The ranks that the test has started."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


class Model(lightning.LightningModule):
    def __init__(self, width=7, optimizer="torch", seed=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.build()

    def build(self):
        self.body = nn.Sequential(Block(self.hparams.width), Block(self.hparams.width))
        self.head = nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.body(x.to(self.dtype)))

    def training_step(self, x):
        return self.head(self.body(x.to(self.dtype))).float().square().mean()

    def validation_step(self, x):
        self.log("score", self(x).square().mean(), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        library = torch.optim if self.hparams.optimizer == "torch" else shardine.optim
        optimizer = library.AdamW(self.parameters(), lr=0.01, eps=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Manual(Model):
    automatic_optimization = False

    def training_step(self, x):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            self.manual_backward(super().training_step(x))
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [
            torch.optim.SGD(self.body.parameters(), lr=0.1, momentum=0.9),
            shardine.optim.Adam(self.head.parameters(), lr=0.01),
        ]


class Late(Model):
    def build(self):
        self.body = None

    def configure_model(self):
        if self.body is None:
            torch.manual_seed(self.hparams.seed)
            with self.trainer.init_module(empty_init=True):
                super().build()


def new_trainer(strategy="shardine", plugins=(), environment=Joined, **options):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    return lightning.Trainer(
        strategy=strategy,
        devices=dist.get_world_size(),
        plugins=[environment(), *plugins],
        **QUIET | options,
    )


def new_fabric(strategy="shardine", plugins=(), **options):
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    fabric = lightning.Fabric(
        accelerator="cpu",
        strategy=strategy,
        devices=dist.get_world_size(),
        plugins=[Joined(), *plugins],
        **options,
    )
    fabric.launch()
    return fabric


def loader(data=DATA):
    return DataLoader(data, batch_size=2)


def weights(model):
    return {name: full_of(each.detach()).cpu() for name, each in model.named_parameters()}


def fitted(model, strategy="shardine", ckpt_path=None, **options):
    new_trainer(strategy, **options).fit(model, loader(), loader(), ckpt_path=ckpt_path)
    return weights(model)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)
