"""A short run of Hugging Face's Trainer, or of Shardine's."""

import torch
import transformers as hf

_TOKENS = torch.randint(1, 51, (19, 9), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in _TOKENS]


def new_trainer(cls, build, folder, extras=None, arguments=hf.TrainingArguments, **options):
    settings = {
        "use_cpu": True,
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_steps": 2,
        "disable_tqdm": True,
        "report_to": [],
    }
    torch.manual_seed(0)
    args = arguments(folder, **settings | options)
    return cls(build(), args, train_dataset=DATA, eval_dataset=DATA[:5], **extras or {})


def logged(trainer):
    names = ("loss", "grad_norm", "eval_loss")
    return [entry[name] for entry in trainer.state.log_history for name in names if name in entry]
