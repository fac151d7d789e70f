"""The Trainers take the options that save memory."""

import os

import lightning
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardine
from hugging_face import as_under_torchrun, gpt2
from hugging_face_trainer import new_trainer
from ranks import on_ranks
from shardine.accelerate import Accelerator
from shardine.lightning import ShardineStrategy
from shardine.transformers import Trainer


@on_ranks(2, transports=("shared",))
def test_hugging_faces_trainer_takes_them_as_optim_args():
    def trained(**options):
        options = {"max_steps": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0} | options
        trainer = new_trainer(Trainer, gpt2, "out", save_strategy="no", logging_steps=1, **options)
        trainer.model.float()
        trainer.train()
        return dict(shardine.full_tensors(trainer.model)), trainer.optimizer.optimizer

    as_under_torchrun()
    usual, optimizer = trained(optim="paged_adamw_8bit")
    assert any("exp_avg.codes" in each for each in optimizer.state.values())
    early, optimizer = trained(
        optim_args="state_dtype=int8, step_in_backward=True", optim="adamw_torch"
    )
    assert optimizer.param_groups[0]["step_in_backward"]
    assert_close(early, usual, rtol=0, atol=1e-5)  # the usual one reduces each micro-batch
    assert type(trained(optim="lion_32bit")[1]) is shardine.optim.Lion
    _, optimizer = trained(optim="adamw_torch_8bit", optim_args="bf16_stochastic_round=True")
    assert optimizer.param_groups[0]["stochastic_rounding"]
    with pytest.raises(ValueError, match="cannot go with clipping.*Set max_grad_norm=0"):
        trained(optim_args="step_in_backward=true", max_grad_norm=1.0)
    with pytest.raises(ValueError, match="state_dtype in optim_args must be one of"):
        trained(optim_args="state_dtype=int4")


@on_ranks(2, transports=("shared",))
def test_a_compiled_model_accumulates_as_its_own_strategy_does():
    as_under_torchrun()
    accelerator = Accelerator(cpu=True, dynamo_backend="eager")
    model = accelerator.prepare(shardine.shard(nn.Linear(2, 2), "zero1"))
    with accelerator.no_sync(model):
        model(torch.full((2,), float(accelerator.process_index))).sum().backward()
    assert model.weight.grad.tolist() == [[accelerator.process_index] * 2] * 2


class Module(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.options = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), options

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        optimizer = shardine.optim.AdamW(self.parameters(), state_dtype=torch.int8, **self.options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@on_ranks(2, transports=("shared",))
def test_lightning_accumulates_and_steps_in_backward():
    def trained(module, **options):
        loader = torch.utils.data.DataLoader(torch.arange(160.0).view(10, 16).sin())
        lightning.Trainer(
            strategy=ShardineStrategy(), accelerator="cpu", devices=2, max_epochs=1, barebones=True,
            accumulate_grad_batches=2, **options,
        ).fit(module, loader)  # fmt: skip
        return dict(shardine.full_tensors(module))

    as_under_torchrun()
    os.environ["TORCHELASTIC_RUN_ID"] = os.environ["GROUP_RANK"] = "0"
    assert_close(trained(Module(step_in_backward=True)), trained(Module()), rtol=0, atol=1e-5)
    with pytest.raises(RuntimeError, match="step_in_backward cannot go with clipping"):
        trained(Module(step_in_backward=True), gradient_clip_val=1.0)
