"""Trains a LightningModule, sharded over 2 CPU ranks. Run it with python, or with torchrun."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import shardine
from shardine.lightning import ShardineStrategy, load_from_checkpoint


class Regressor(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(3)]
        self.net = nn.Sequential(nn.Linear(8, width), *blocks, nn.Linear(width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return shardine.optim.AdamW(self.parameters(), lr=3e-3)  # torch.optim's work too


if __name__ == "__main__":
    lightning.seed_everything(0)
    x = torch.randn(1024, 8)
    model, saver = Regressor(64), ModelCheckpoint()
    trainer = lightning.Trainer(
        strategy=ShardineStrategy(),  # was: "ddp"
        accelerator="cpu",
        devices=2,
        max_epochs=3,
        gradient_clip_val=1.0,
        callbacks=[saver],
    )
    trainer.fit(model, DataLoader(TensorDataset(x, x.sin().sum(1, keepdim=True)), batch_size=32))

    predicted = model(x)  # on every rank, since the model is still sharded
    if trainer.is_global_zero:
        reloaded = load_from_checkpoint(Regressor, saver.best_model_path)
        torch.testing.assert_close(reloaded(x), predicted)
        print(f"The reloaded model agrees; it is in {saver.best_model_path}")
