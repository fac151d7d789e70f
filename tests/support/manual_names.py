"""The names that a Python block of the manual may use without making them."""

import os
import re

import huggingface_hub
import lightning
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.data import DataLoader

import hugging_face
import shardine


class MyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in "ab"))
        self.head = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def forward(self, x):
        return self.head(self.blocks(x))


class MyLightningModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = MyModel()

    def training_step(self, batch):
        return nn.functional.mse_loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _tiny_snapshot(*_, **__):
    """The folder of a GPT-2 with random weights, and of a tokenizer that needs no vocabulary."""
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=384, n_embd=64, n_layer=2, n_head=2)
        transformers.GPT2LMHeadModel(config).save_pretrained("pretrained")
        transformers.ByT5Tokenizer().save_pretrained("pretrained")
    dist.barrier()
    return "pretrained"


snapshot_download = (
    huggingface_hub.snapshot_download if hugging_face.IS_PRETRAINED else _tiny_snapshot
)


def _as_under_torchrun():
    own, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=own, LOCAL_RANK=own, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", TORCHELASTIC_RUN_ID="manual", OMP_NUM_THREADS="1")


def names_for(code):
    """`model` is sharded and has an optimizer, unless the code shards it."""
    names = {"torch": torch, "nn": nn, "dist": dist, "shardine": shardine, "MyModel": MyModel}
    if not dist.is_initialized():
        return names
    _as_under_torchrun()
    model, x, y = MyModel(), torch.randn(8, 16), torch.randn(8, 1)
    names |= {
        "model": model,
        "x": x,
        "y": y,
        "batches": [(x, y)] * 2,
        "loss_function": nn.functional.mse_loss,
        "MyLightningModule": MyLightningModule,
        "loader": DataLoader(list(zip(x, y, strict=True)), batch_size=2),
        "language_model": hugging_face.gpt2(),
        "samples": [{"input_ids": row, "labels": row} for row in torch.randint(51, (32, 9))],
    }
    if not re.search(r"\b(fully_)?shard\(", code):
        names["optimizer"] = shardine.optim.AdamW(shardine.shard(model).parameters())
        names["scheduler"] = torch.optim.lr_scheduler.StepLR(names["optimizer"], 10)
    return names
