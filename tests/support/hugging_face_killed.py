"""usage: torchrun hugging_face_killed.py ddp|shardine FOLDER [STEP]

Fine-tunes two LoRA adapters of GPT-2 with label smoothing, from the newest checkpoint if there is
one. At STEP, every rank kills itself.
"""

import os
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist
import transformers as hf
from transformers.trainer_utils import get_last_checkpoint

import hugging_face
from hugging_face_draws import weights


def tokens():
    text = topics["specialnames"]
    if hugging_face.IS_PRETRAINED:
        tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        return tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return torch.tensor(list(text.encode())) % 51


def fine_tune(kind, folder, fatal_step=None):
    class Kills(hf.TrainerCallback):
        def on_step_end(self, _args, state, _control, **_):
            if str(state.global_step) == fatal_step:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

    if kind == "shardine":
        from shardine.transformers import Trainer
    else:
        from transformers import Trainer

    torch.manual_seed(0)
    options = {"r": 4, "fan_in_fan_out": True, "lora_dropout": 0.1}
    model = peft.get_peft_model(
        hugging_face.gpt2(), peft.LoraConfig(target_modules=["c_attn"], **options)
    )
    model.add_adapter("second", peft.LoraConfig(target_modules=["c_fc"], **options))
    data = [{"input_ids": row, "labels": row} for row in tokens().unfold(0, 32, 32)[:24]]

    # One after the other, since the Trainer resumes only one active adapter.
    for adapter in ("default", "second"):
        model.set_adapter(adapter)
        arguments = hf.TrainingArguments(
            output := f"{folder}/{adapter}",
            use_cpu=True,
            max_steps=6,
            per_device_train_batch_size=1,
            learning_rate=1e-3,
            adam_epsilon=1e-4,  # Adam magnifies the rounding of a gradient that is near zero
            label_smoothing_factor=0.1,
            save_steps=2,
            logging_steps=1,
            disable_tqdm=True,
        )
        callbacks = [Kills] if adapter == "second" else []
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
        latest = get_last_checkpoint(output) if Path(output).exists() else None
        if adapter == "default" and Path(folder, "second/checkpoint-2").exists():
            continue  # the checkpoints of the second hold the first too
        trainer.train(latest)
    trainer.save_model(f"{folder}/tuned")
    final = weights(model)
    if trainer.is_world_process_zero():
        torch.save(final, f"{folder}/weights.pt")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    fine_tune(*sys.argv[1:])
