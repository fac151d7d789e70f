"""One task of a job: it trains a step, and reports its place and where it listens."""

import psutil
import torch
import transformers as hf
from torch.utils.data import DataLoader

from hugging_face_draws import Plain, samples, weights


def train(kind):
    torch.manual_seed(0)
    model, data = Plain(), samples("text", 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    if kind == "accelerate":
        from shardine.accelerate import Accelerator

        accelerator = Accelerator()
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 4))
        accelerator.backward(model(**next(iter(loader)))["loss"])
        optimizer.step()
    else:
        if kind == "trainer":  # else the arguments are made before Shardine is imported
            import shardine.transformers
        arguments = hf.TrainingArguments(
            "out",
            use_cpu=True,
            max_steps=1,
            per_device_train_batch_size=4,
            max_grad_norm=0,
            train_sampling_strategy="sequential",
            save_strategy="no",
            disable_tqdm=True,
        )
        import shardine.transformers

        trainer = shardine.transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, None)
        )
        trainer.train()
        accelerator = trainer.accelerator
    sockets = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    report = {
        "place": [accelerator.process_index, accelerator.num_processes],
        "addresses": sorted({each.laddr.ip for each in sockets}),
        "weights": weights(model)["head.bias"].tolist(),
    }
    accelerator.end_training()
    return report
