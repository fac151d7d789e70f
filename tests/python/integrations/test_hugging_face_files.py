"""What the Trainer, Accelerate and peft save and load of a sharded model."""

import functools
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file
from torch.testing import assert_close

import shardine
from checkpoints import barrier
from hugging_face import as_under_torchrun, llama, vit
from hugging_face_draws import MODELS, Plain, assert_alike, files_in, samples, weights
from hugging_face_trainer import logged, new_trainer
from ranks import ON_ACCELERATOR, ON_CPU, on_ranks
from shardine import _groups
from shardine._checkpoint import spilling, unsharded
from shardine.accelerate import Accelerator
from shardine.transformers import Trainer

SHARED = ("shared",)
assert_equal = functools.partial(assert_close, rtol=0, atol=0)


def seeded(build):
    torch.manual_seed(0)
    return build()


def on_meta(build):
    with torch.device("meta"):
        return build()


@on_ranks(2, transports=ON_CPU)
def test_label_smoothing_shifts_the_labels_of_a_sharded_llama():
    as_under_torchrun()
    ddp, ours = (
        new_trainer(cls, llama, "out", label_smoothing_factor=0.1, save_strategy="no")
        for cls in (hf.Trainer, Trainer)
    )
    ddp.train()
    ours.train()
    assert_close(logged(ours), logged(ddp), rtol=1e-5, atol=0)
    assert_close(weights(ours.model), weights(ddp.model))


@pytest.mark.parametrize("name", ["two adapters", "second adapter", "prompt tuning"])
@on_ranks(2, transports=SHARED)
def test_adapters_and_prompts_are_saved_as_peft_saves_them_and_resume(name):
    as_under_torchrun()
    build, _ = MODELS[name]
    ddp = new_trainer(hf.Trainer, build, "ddp")
    ours, resumed = (new_trainer(Trainer, build, folder) for folder in ("ours", "resumed"))
    ddp.train()
    ours.train()
    resumed.train("ours/checkpoint-2")
    assert_equal(weights(resumed.model), weights(ours.model))

    ddp.model.save_pretrained("expected", is_main_process=dist.get_rank() == 0)
    resumed.save_model("by the trainer")
    shardine.export(ours.model, "exported")
    state = ours.accelerator.get_state_dict(ours.model)
    for rank in range(2):  # the second is late, and writes over the first
        if dist.get_rank() == rank:
            ours.model.save_pretrained("gathered", state_dict=state)
        barrier()
    expected = files_in("expected")
    assert name != "two adapters" or expected["other/adapter_config.json"]["auto_mapping"]
    for folder in ("by the trainer", "exported", "gathered"):
        assert_alike(files_in(folder, ["training_args.bin"]), expected, 1e-5, folder)


@on_ranks(2, transports=SHARED)
def test_saving_adapters_leaves_the_base_models_matrices_sharded():
    as_under_torchrun()
    model = Accelerator().prepare(seeded(MODELS["lora"][0]))
    with mock.patch.object(unsharded, "_gathered", wraps=unsharded._gathered) as gathered:
        model.save_pretrained("out")
    names = [call.args[0] for call in gathered.call_args_list]
    assert any("lora_A" in name for name in names)
    assert not any("base_layer" in name or "mlp" in name for name in names)


@on_ranks(2, transports=SHARED)
def test_the_model_inside_a_wrapper_is_saved_by_its_own_method():
    as_under_torchrun()
    expected = seeded(MODELS["lora"][0]).merge_and_unload()
    Accelerator().prepare(seeded(MODELS["lora"][0])).merge_and_unload().save_pretrained("merged")
    assert_close(load_file("merged/model.safetensors"), dict(expected.state_dict()))


@on_ranks(2, transports=SHARED)
def test_a_second_trainer_gives_a_sharded_model_its_own_precision():
    as_under_torchrun()
    first = new_trainer(Trainer, llama, "out", save_strategy="no")
    first.train()
    dtypes = set()
    first.model.lm_head.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
    new_trainer(Trainer, lambda: first.model, "out", save_strategy="no", bf16=True).train()
    assert dtypes == {torch.bfloat16}


@on_ranks(2, transports=ON_ACCELERATOR)
def test_full_tensors_come_from_an_accelerator_and_go_back_to_it():
    with torch.device("cpu"):
        expected, model = (seeded(MODELS["lora"][0]) for _ in range(2))
    shardine.shard(model, mesh=_groups.world_mesh(torch.get_default_device().type))
    with unsharded.unsharded(model), torch.no_grad():
        for each in (*model.parameters(), *expected.parameters()):
            each[:1] = 0.5
    shardine.export(model, "out")
    assert_equal(
        load_file("out/adapter_model.safetensors"), peft.get_peft_model_state_dict(expected)
    )


@on_ranks(2, transports=SHARED)
def test_any_rank_exports_an_adapter_alone_unless_it_is_sharded():
    model, folder = seeded(MODELS["adapter in place"][0]), f"out {dist.get_rank()}"
    shardine.export(model, folder, alone=True)
    assert len(load_file(f"{folder}/adapter_model.safetensors")) == len(
        model.get_adapter_state_dict()
    )
    with pytest.raises(ValueError, match="sharded over other ranks"):
        shardine.export(shardine.shard(model), folder, alone=True)


@on_ranks(2, transports=SHARED)
def test_a_hook_that_casts_the_model_is_refused_and_changes_nothing():
    as_under_torchrun()
    accelerator = Accelerator()
    model = accelerator.prepare(seeded(llama))
    with (
        accelerator.register_save_state_pre_hook(lambda models, *_: models[0].half()),
        pytest.raises(RuntimeError, match="a hook made the sharded weight .* a torch.float16"),
    ):
        accelerator.save_state("state")
    accelerator.save_state("state")
    accelerator.load_state("state")
    assert_equal(weights(model), weights(seeded(llama)))


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return hf.MixtralForCausalLM(
        hf.MixtralConfig(vocab_size=51, num_hidden_layers=1, **sizes, **heads)
    )


def tied_plain():
    model = Plain()
    model.head.weight = model.embedding.weight
    return model


@pytest.mark.parametrize("build", [vit, mixtral, tied_plain])
@on_ranks(2, transports=SHARED)
def test_weights_resume_that_are_saved_under_other_names(build):
    as_under_torchrun()
    trainers = [new_trainer(Trainer, build, name) for name in ("out", "plain", "sharded")]
    for trainer in trainers:
        trainer.train_dataset = samples("images" if build is vit else "text", 16)
    first, plain, sharded = trainers
    first.train()
    sharded.accelerator.prepare_model(sharded.model)
    for resumed in (plain, sharded):
        resumed.train("out/checkpoint-2")
        assert_equal(weights(resumed.model), weights(first.model))


@on_ranks(2, transports=SHARED)
def test_a_model_that_does_not_fit_in_memory_is_saved_through_mapped_files():
    as_under_torchrun()
    trainer = new_trainer(Trainer, lambda: llama().bfloat16(), "out")
    trainer.evaluate()
    mapped = []
    trainer.model.register_state_dict_pre_hook(
        lambda *_: mapped.append(Path("/proc/self/maps").read_text().count(f"{Path.cwd()}/out/"))
    )
    with mock.patch.object(spilling, "fits_in_memory", return_value=False):
        trainer.save_model()
    expected = seeded(llama).bfloat16().state_dict()
    assert mapped == [len(expected)] * (dist.get_rank() == 0)
    assert_equal(load_file("out/model.safetensors"), dict(expected))
    assert not list(Path("out").glob(".*"))


@on_ranks(2, transports=SHARED)
def test_a_save_that_fails_on_rank_0_raises_on_all_and_training_goes_on():
    as_under_torchrun()
    trainer = new_trainer(Trainer, llama, "out", save_strategy="no")
    trainer.evaluate()
    Path("file").touch()
    with pytest.raises((OSError, RuntimeError), match="Not a directory"):
        trainer.save_model("file/below")
    trainer.train()


class SavesAlone(hf.TrainerCallback):
    def on_save(self, _args, state, _control, model, **_):
        if state.is_world_process_zero:
            model.save_pretrained("alone")


class RunsAlone(hf.TrainerCallback):
    def on_log(self, _args, state, _control, model, **_):
        if state.is_world_process_zero:
            model(torch.ones(1, 3, dtype=torch.int64))


@pytest.mark.parametrize("callback", [SavesAlone, RunsAlone])
@on_ranks(2, transports=SHARED)
def test_a_callback_that_needs_all_ranks_and_runs_on_one_is_named(callback):
    as_under_torchrun()
    trainer = new_trainer(Trainer, llama, "out", {"callbacks": [callback]})
    with pytest.raises(RuntimeError, match=f"of {callback.__name__}: .* on every rank"):
        trainer.train()


@on_ranks(2, transports=SHARED)
def test_all_ranks_save_when_a_callback_asks_on_rank_0():
    class Asks(hf.TrainerCallback):
        def on_step_end(self, _args, state, control, **_):
            control.should_save = state.is_world_process_zero and state.global_step == 3

    as_under_torchrun()
    new_trainer(Trainer, llama, "out", {"callbacks": [Asks]}).train()
    barrier()
    assert [path.parent.name for path in Path("out").glob("*/shardine")] == ["checkpoint-3"]


@on_ranks(2, transports=SHARED)
def test_a_model_on_the_meta_device_is_named_unless_a_checkpoint_fills_it():
    as_under_torchrun()
    message = r"weight '.*weight'.* on the meta device"
    with pytest.raises(RuntimeError, match=message):
        new_trainer(Trainer, lambda: on_meta(llama), "out").train()
    accelerator = Accelerator()
    model = accelerator.prepare(on_meta(llama))
    with pytest.raises(RuntimeError, match=message):
        model(torch.ones(1, 3, dtype=torch.int64))
    with pytest.raises(RuntimeError, match=message):
        accelerator.save_model(model, "saved")

    first = new_trainer(Trainer, llama, "out")
    first.train()
    resumed = new_trainer(Trainer, lambda: on_meta(llama), "again")
    resumed.train("out/checkpoint-2")
    assert_equal(weights(resumed.model), weights(first.model))


@on_ranks(2, transports=SHARED)
def test_a_load_after_to_empty_computes_the_buffers_that_no_file_holds():
    source = seeded(llama).eval()
    source.save_pretrained("published")
    shardine.save("checkpoint", {"model": source})
    tokens = torch.arange(9)[None]
    for build, load in [
        (llama, lambda model: shardine.load_pretrained(model, "published")),
        (lambda: on_meta(llama), lambda model: shardine.load_pretrained(model, "published")),
        (lambda: on_meta(llama), lambda model: shardine.load("checkpoint", {"model": model})),
    ]:
        model = shardine.shard(build()).to_empty(device="cpu").eval()
        for buffer in model.buffers():
            buffer.fill_(7)  # new memory may happen to hold the right values
        random_state = torch.get_rng_state()
        load(model)
        assert_equal(torch.get_rng_state(), random_state)
        assert_equal(model(tokens).logits, source(tokens).logits)

    edited = model.model.rotary_emb.inv_freq.div_(2).clone()
    shardine.load("checkpoint", {"model": model})
    assert_equal(model.model.rotary_emb.inv_freq, edited)


@on_ranks(2, transports=SHARED)
def test_the_generation_config_passes_from_a_load_to_an_export():
    source = llama()
    source.generation_config = hf.GenerationConfig(eos_token_id=[2, 9], max_new_tokens=5)
    source.save_pretrained("published")
    barrier()
    config = hf.AutoConfig.from_pretrained("published")
    model = on_meta(lambda: hf.AutoModelForCausalLM.from_config(config))
    model.generation_config.max_new_tokens = 7
    shardine.load_pretrained(shardine.shard(model), "published")
    shardine.export(model, "out")
    opened = hf.AutoModelForCausalLM.from_pretrained("out").generation_config
    assert (opened.eos_token_id, opened.max_new_tokens) == ([2, 9], 7)
