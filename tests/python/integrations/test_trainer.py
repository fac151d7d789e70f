"""Hugging Face's Trainer and Accelerate, beside their own DDP."""

import importlib
import json
import sys
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.testing import assert_close
from torch.utils.data import DataLoader
from transformers.integrations.integration_utils import WandbCallback, WandbLogModel

import shardine
from checkpoints import barrier
from hugging_face import as_under_torchrun, gpt2, lora, t5
from hugging_face_draws import weights
from hugging_face_trainer import DATA, logged, new_trainer
from ranks import on_ranks
from shardine.accelerate import Accelerator
from shardine.transformers import Seq2SeqTrainer, Trainer

SHARED = ("shared",)


def with_adapter():
    model = gpt2()
    model.add_adapter(peft.LoraConfig(r=3, target_modules=["c_attn"], fan_in_fan_out=True))
    return model


@on_ranks(2, transports=SHARED)
def test_an_adapter_that_was_added_in_place_is_saved_as_one_and_resumes():
    as_under_torchrun()
    trainer = new_trainer(Trainer, with_adapter, "out")
    trainer.train()
    resumed = new_trainer(Trainer, with_adapter, "again")
    resumed.train("out/checkpoint-2")
    assert_close(weights(resumed.model), weights(trainer.model), rtol=0, atol=0)
    trainer.model.save_pretrained("out")
    torch.manual_seed(0)
    opened = peft.PeftModel.from_pretrained(gpt2(), "out").get_base_model()
    assert_close(weights(opened), weights(trainer.model), rtol=0, atol=0)


OWN_CODE = """
import transformers as hf

class Config(hf.GPT2Config):
    model_type = "own"

class Model(hf.GPT2LMHeadModel):
    config_class = Config

Config.register_for_auto_class()
Model.register_for_auto_class("AutoModelForCausalLM")
"""


@on_ranks(2, transports=SHARED)
def test_a_model_from_model_init_is_saved_with_its_code():
    as_under_torchrun()
    if dist.get_rank() == 0:
        Path("own.py").write_text(OWN_CODE)
    barrier()
    sys.path.append(str(Path.cwd()))
    own = importlib.import_module("own")

    def build():
        return own.Model(own.Config(vocab_size=51, n_embd=16, n_layer=1, n_head=2))

    trainer = new_trainer(Trainer, lambda: None, "out", {"model_init": build}, max_steps=1)
    trainer.train()
    trainer.save_model()
    assert json.loads(Path("out/config.json").read_text())["auto_map"] == {
        "AutoConfig": "own.Config",
        "AutoModelForCausalLM": "own.Model",
    }
    assert Path("out/own.py").read_text() == OWN_CODE


@pytest.mark.parametrize("build", [gpt2, lora])
@on_ranks(2, transports=SHARED)
def test_the_trainer_follows_ddp_resumes_and_saves_what_from_pretrained_opens(build):
    as_under_torchrun()
    is_renamed = "activation_checkpointing" in hf.TrainingArguments.__dataclass_fields__
    options = {
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.01,
        f"{'activation' if is_renamed else 'gradient'}_checkpointing": True,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "ddp_find_unused_parameters": False,
    }
    ddp, ours = (
        new_trainer(cls, build, cls.__module__, **options) for cls in (hf.Trainer, Trainer)
    )
    # Hugging Face's own would go on to train without DDP.
    assert_close(
        ours.evaluate()["eval_loss"], new_trainer(hf.Trainer, build, "x").evaluate()["eval_loss"]
    )
    ddp.train()
    ours.train()
    assert "2 ranks" in shardine.describe(ours.model)
    assert ours.optimizer.optimizer.implementation == "fused"
    assert_close(logged(ours), logged(ddp), rtol=1e-5, atol=0)
    assert_close(expected := weights(ours.model), weights(ddp.model))
    assert_close(
        ours.predict(DATA[:5]).predictions, ddp.predict(DATA[:5]).predictions, rtol=0, atol=1e-5
    )

    for source, tolerance in [(Trainer, 0), (hf.Trainer, 1e-5)]:
        resumed = new_trainer(Trainer, build, "again", **options)
        resumed.train(f"{source.__module__}/checkpoint-2")
        assert_close(weights(resumed.model), expected, rtol=0, atol=tolerance)

    ours.save_model("out")
    torch.manual_seed(0)
    if build is lora:
        opened = peft.PeftModel.from_pretrained(gpt2(), "out")
    else:
        opened = hf.AutoModelForCausalLM.from_pretrained("out")
    assert_close(weights(opened), expected, rtol=0, atol=0)


@on_ranks(2, transports=SHARED)
def test_the_seq2seq_trainer_generates_and_takes_the_users_optimizer():
    as_under_torchrun()
    results = []
    for cls, extras in [(hf.Seq2SeqTrainer, {}), (Seq2SeqTrainer, {"strategy": "zero1"})]:
        torch.manual_seed(0)
        model = t5()
        trainer = new_trainer(
            cls,
            lambda model=model: model,
            "out",
            extras | {"optimizers": (torch.optim.SGD(model.parameters(), lr=0.1), None)},
            hf.Seq2SeqTrainingArguments,
            predict_with_generate=True,
            generation_max_length=5,
            save_strategy="no",
            gradient_accumulation_steps=2,
        )
        trainer.train()
        results.append((weights(model), trainer.predict(DATA[:5]).predictions))
    assert_close(*results)


@on_ranks(2, transports=SHARED)
def test_what_cannot_work_is_refused_before_training():
    as_under_torchrun()
    with pytest.raises(ValueError, match="leave auto_find_batch_size out"):
        new_trainer(Trainer, gpt2, "out", auto_find_batch_size=True)
    with pytest.raises(ValueError, match="leave enable_jit_checkpoint out"):
        new_trainer(Trainer, gpt2, "out", enable_jit_checkpoint=True)
    uploader = object.__new__(WandbCallback)  # its constructor wants wandb
    uploader._log_model = WandbLogModel("end")
    with pytest.raises(ValueError, match="WandbCallback would save the model on one rank"):
        new_trainer(Trainer, gpt2, "out", {"callbacks": [uploader]})
    with pytest.raises(ValueError, match="optim='adafactor' cannot step shards"):
        new_trainer(Trainer, gpt2, "out", optim="adafactor").train()
    if not torch.accelerator.is_available():
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        with pytest.raises(ValueError, match="use_cpu=True"):
            new_trainer(Trainer, gpt2, "out", use_cpu=False)


@on_ranks(2, transports=SHARED)
def test_a_plain_accelerate_loop_follows_ddp_and_resumes():
    as_under_torchrun()

    def train(cls, resumes=False):
        accelerator = cls(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
        torch.manual_seed(int(resumes))
        model = gpt2()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        optimizer, model, loader, scheduler = accelerator.prepare(
            optimizer, model, DataLoader(DATA[:16], batch_size=2), scheduler
        )
        if resumes:
            accelerator.load_state("state")
        for _ in range(1 if resumes else 2):
            if not resumes:
                accelerator.save_state("state")
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch).loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
        return accelerator, model

    expected = weights(accelerate.Accelerator.unwrap_model(*train(accelerate.Accelerator)))
    barrier()
    accelerator, model = train(Accelerator)
    assert_close(trained := weights(model), expected, rtol=0, atol=1e-3)
    assert_close(weights(train(Accelerator, resumes=True)[1]), trained, rtol=0, atol=0)

    accelerator.save_model(model, "saved")
    accelerator.unwrap_model(model).save_pretrained(
        "by hand",
        is_main_process=accelerator.is_main_process,
        state_dict=accelerator.get_state_dict(model),
    )
    model.save_pretrained("in parts", max_shard_size="20KB")
    assert Path("in parts/model.safetensors.index.json").exists()
    barrier()
    for folder in ("saved", "by hand", "in parts"):
        assert_close(
            weights(hf.AutoModelForCausalLM.from_pretrained(Path(folder))), trained, rtol=0, atol=0
        )
