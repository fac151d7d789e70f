"""TRL's trainers beside DDP, launch configs, and the integrations in a bucket."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import lightning
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn

import hugging_face
import published
import shardine
from published import WORDS, assert_equal, publish
from ranks import on_ranks

SHARED = {"transports": ("shared",)}
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "per_device_train_batch_size": 2}
SAMPLES = [{"input_ids": row, "labels": row} for row in torch.arange(96).view(16, 6) % 51]


def trl_job(library, kind, variant):
    import datasets

    texts = [" ".join(WORDS[start % 7 :][: 2 + start % 3]) for start in range(16)]
    columns, settings, arguments = {
        "SFT": ({"text": texts}, {}, {}),
        "DPO": (
            {"prompt": texts, "chosen": [" a b"] * 16, "rejected": [" c"] * 16},
            {"sync_ref_model": variant == "full", "ref_model_sync_steps": 1},
            {},
        ),
        "GRPO": (
            {"prompt": texts},
            {"num_generations": 2, "max_completion_length": 5, "beta": 0.1},
            {"reward_funcs": lambda completions, **_: [float(len(each)) for each in completions]},
        ),
    }[kind]
    if variant != "full":
        arguments["peft_config"] = peft.LoraConfig(r=3)
    if variant == "qlora":
        arguments["quantization_config"] = hf.BitsAndBytesConfig(load_in_4bit=True)
    config = getattr(library, f"{kind}Config")(
        "out", max_steps=2, optim="sgd", learning_rate=0.1, max_grad_norm=0, bf16=False,
        save_strategy="no", **QUIET, **settings,
    )  # fmt: skip
    torch.manual_seed(0)
    data = datasets.Dataset.from_dict(columns)
    return getattr(library, f"{kind}Trainer")("base", args=config, train_dataset=data, **arguments)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
@on_ranks(2, **SHARED)
def test_trls_trainers_end_on_ddps_weights(kind):
    import trl

    hugging_face.as_under_torchrun()
    start = publish(published.llama).state_dict()
    for variant in ("full", "lora", "qlora"):
        plain = trl_job(trl, kind, variant)
        for module in plain.model.modules():
            module.support_avx512bf16_for_cpu = False
        plain.train()
        ours = trl_job(shardine.trl, kind, variant)
        for model in filter(None, [ours.model, getattr(ours, "ref_model", None)]):
            assert any(isinstance(each, shardine.FSDPModule) for each in model.modules())
        ours.train()
        expected = plain.model.state_dict()
        assert any(
            not torch.equal(v, start.get(k, 0 * v)) for k, v in expected.items() if "_A" not in k
        )
        # torch's SGD rounds twice where ours has one fused multiply and add.
        got = dict(shardine.full_tensors(ours.model))
        torch.testing.assert_close(got, dict(expected), rtol=0, atol=2e-7)


LAUNCHED = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_SHARDING_STRATEGY": "FULL_SHARD",
    "FSDP_RESHARD_AFTER_FORWARD": "false",
    "FSDP_OFFLOAD_PARAMS": "false",
    "FSDP_MIN_NUM_PARAMS": "100000000.0",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_TRANSFORMER_CLS_TO_WRAP": "LlamaMLP",
    "FSDP_ACTIVATION_CHECKPOINTING": "true",
}


@on_ranks(2, **SHARED)
def test_fsdps_settings_are_honoured_or_refused_by_name():
    from shardine.accelerate import Accelerator
    from shardine.transformers import Trainer, sharded

    hugging_face.as_under_torchrun()
    publish(published.llama)

    def check(model):
        assert isinstance(mlp := model.model.layers[0].mlp, shardine.FSDPModule)
        assert mlp._shardine.options.reshard_after_forward is False
        assert model.is_gradient_checkpointing

    with mock.patch.dict(os.environ, LAUNCHED):
        check(Accelerator().prepare(published.llama()))
        check(shardine.from_pretrained(hf.AutoModelForCausalLM, "base"))
        for variable, value, fault in [
            ("FSDP_AUTO_WRAP_POLICY", "SIZE_BASED_WRAP", "fsdp_auto_wrap_policy=SIZE_BASED_WRAP"),
            ("FSDP_IGNORED_MODULES", "lm_head", "fsdp_ignored_modules=lm_head"),
            ("FSDP_TRANSFORMER_CLS_TO_WRAP", "Block", "none of the classes .'Block"),
            ("ACCELERATE_USE_DEEPSPEED", "true", "deepspeed_config"),
        ]:
            with (
                mock.patch.dict(os.environ, {variable: value}),
                pytest.raises(ValueError, match=fault),
            ):
                Accelerator().prepare(published.llama())
        with pytest.raises(ValueError, match="the program passes reshard_after_forward=True"):
            Accelerator(reshard_after_forward=True)
        with pytest.raises(ValueError, match="is sharded otherwise"):
            Accelerator().prepare(shardine.shard(published.llama()))

    class Theirs(hf.Trainer):
        pass

    config = {
        "reshard_after_forward": False,
        "transformer_layer_cls_to_wrap": "LlamaMLP",
        "activation_checkpointing": True,
    }
    arguments = hf.TrainingArguments("out", max_steps=1, fsdp=True, fsdp_config=config, **QUIET)
    trainer = sharded(Theirs)(published.llama(), arguments, train_dataset=SAMPLES)
    assert isinstance(trainer, Trainer)
    trainer.train()
    check(trainer.model)


def in_own_folder():
    """As on hosts that share no file system."""
    os.chdir(tempfile.mkdtemp(dir="."))


@pytest.mark.parametrize("has_adapter", [False, True])
@on_ranks(2, **SHARED)
def test_the_trainer_resumes_from_a_bucket(bucket, has_adapter):
    from shardine.transformers import Trainer, get_last_checkpoint

    hugging_face.as_under_torchrun()
    files = bucket.connect()
    in_own_folder()

    def trainer(folder, **settings):
        torch.manual_seed(0)
        model = published.llama(attention_dropout=0.2)
        model = peft.get_peft_model(model, peft.LoraConfig(r=3)) if has_adapter else model
        settings |= {"max_steps": 4, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps"}
        arguments = hf.TrainingArguments(
            bucket / folder, label_names=["labels"], **QUIET, **settings
        )
        return Trainer(model, arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES[:4])

    assert get_last_checkpoint(bucket / "run") is None
    (first := trainer("run", save_total_limit=2)).train()
    dist.barrier()
    names = [each.rpartition("/")[2] for each in files.ls(bucket / "run")]
    assert names == ["checkpoint-3", "checkpoint-4"]
    with published.on_first() as is_first:  # as a kill would leave it
        is_first and files.rm_file(bucket / "run/checkpoint-4/trainer_state.json")
    assert get_last_checkpoint(bucket / "run") == bucket / "run/checkpoint-3"
    (second := trainer("run")).train(resume_from_checkpoint=True)
    assert_equal(shardine.full_tensors(second.model), shardine.full_tensors(first.model))
    second.save_model(second.args.output_dir)
    assert files.exists(bucket / f"run/{'adapter_' * has_adapter}model.safetensors")

    options = {"metric_for_best_model": "step", "greater_is_better": False, "save_total_limit": 1}
    best = trainer("best", load_best_model_at_end=True, **options)
    best.compute_metrics = lambda _: {"step": best.state.global_step}
    best.train()
    dist.barrier()
    assert [f"s3://{each}" for each in files.ls(bucket / "best")] == [bucket / "best/checkpoint-1"]
    shardine.load_pretrained(second.model, best.state.best_model_checkpoint)
    assert_equal(shardine.full_tensors(best.model), shardine.full_tensors(second.model))
    assert not [
        each for each in Path().rglob("*") if "checkpoint-" in each.name or ":" in each.name
    ]


@on_ranks(2, **SHARED)
def test_accelerate_keeps_its_states_in_a_bucket(bucket):
    from accelerate.utils import ProjectConfiguration

    from shardine.accelerate import Accelerator

    hugging_face.as_under_torchrun()
    files = bucket.connect()
    in_own_folder()
    project = ProjectConfiguration(bucket / "run", automatic_checkpoint_naming=True, total_limit=2)
    accelerator = Accelerator(project_config=project)
    net = nn.Linear(3, 3)
    model, optimizer = accelerator.prepare(net, shardine.optim.AdamW(net.parameters()))

    def step():
        accelerator.backward(model(torch.randn(2, 3)).square().sum())
        optimizer.step()
        optimizer.zero_grad()
        return dict(shardine.full_tensors(model))

    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        step()
        last = accelerator.save_state()
    assert last == bucket / "run/checkpoints/checkpoint_2"
    assert len(files.ls(bucket / "run/checkpoints")) == 2
    expected = step()
    for source in (None, last):
        accelerator.load_state(source)
        assert_equal(step(), expected)
    accelerator.save_model(model, bucket / "model")
    shardine.load_pretrained(other := nn.Linear(3, 3), bucket / "model")
    assert_equal(other.state_dict(), expected)
    assert not list(Path().iterdir())


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(3, 3)

    def training_step(self, batch):
        return self.net(batch).square().sum()

    def configure_optimizers(self):
        return shardine.optim.AdamW(self.parameters(), lr=0.1)


@on_ranks(2, **SHARED)
def test_lightning_resumes_from_a_bucket(bucket):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from shardine.lightning import ShardineStrategy, fabric

    hugging_face.as_under_torchrun()
    os.environ["TORCHELASTIC_RUN_ID"] = os.environ["GROUP_RANK"] = "0"
    files = bucket.connect()
    in_own_folder()
    loader = torch.utils.data.DataLoader(torch.arange(12.0).view(4, 3), batch_size=2)

    def fit(folder, epochs, **options):
        trainer = lightning.Trainer(
            strategy=ShardineStrategy(find_unused_parameters=True), accelerator="cpu", devices=2,
            max_epochs=epochs, logger=False, enable_progress_bar=False, enable_model_summary=False,
            callbacks=ModelCheckpoint(bucket / folder, save_last=True),
        )  # fmt: skip
        trainer.fit(module := Regression(), loader, **options)
        return dict(shardine.full_tensors(module))

    expected = fit("whole", 3)
    fit("run", 2)
    with mock.patch.object(Regression, "on_train_epoch_start") as epochs:
        assert_equal(fit("run", 3, ckpt_path="last"), expected)
    assert epochs.call_count == 1
    dist.barrier()
    names = [each.rpartition("/")[2] for each in files.ls(bucket / "run")]
    assert names == ["epoch=2-step=3.ckpt", "last.ckpt"]
    assert_equal(Regression.load_from_checkpoint(bucket / "run/last.ckpt").state_dict(), expected)

    runner = lightning.Fabric(strategy=fabric.ShardineStrategy(), accelerator="cpu", devices=2)
    runner.launch()
    first, second = (runner.setup(nn.Linear(3, 3)) for _ in range(2))
    runner.save(bucket / "fabric", {"model": first, "step": 7})
    runner.load(bucket / "fabric", state := {"model": second, "step": 0})
    assert state["step"] == 7
    assert_equal(shardine.full_tensors(second), shardine.full_tensors(first))
    assert not list(Path().iterdir())
