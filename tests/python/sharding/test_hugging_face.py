"""Hugging Face's models, unmodified."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.testing import assert_close

import hugging_face
import shardine
from checkpoints import barrier
from programs import ROOT, TORCHRUN, run
from ranks import ON_CPU, on_ranks
from reference import assert_reference, sharded, unsharded


def fine_tune(trainee, build, between_steps=lambda: None):
    optimizer = shardine.optim.SGD(
        trainee.model.parameters(), lr=0.01, momentum=0.9, max_grad_norm=1.0
    )
    results = []
    for step in range(3):
        optimizer.zero_grad()
        loss = trainee.mean(
            lambda rank, step=step: trainee.model(**hugging_face.batch_for(build, step, rank)).loss
        )
        loss.backward()
        optimizer.step()
        loss = loss.detach()
        if trainee.is_sharded:
            dist.all_reduce(loss.div_(dist.get_world_size()))
        results.append((loss, between_steps()))
    return results


@pytest.mark.parametrize("name", ["bert", "t5", "resnet", "lora"])
@on_ranks(2, transports=ON_CPU)
def test_fine_tunes_as_one_process_does(name):
    build = getattr(hugging_face, name)
    # Batch norm over two images magnifies float32's rounding from step to step.
    dtype = torch.float64 if name == "resnet" else torch.float32
    trainee = assert_reference(
        lambda: build().to(dtype), lambda trainee: fine_tune(trainee, build), 1e-4, shardine.shard
    )
    assert sum(isinstance(module, shardine.FSDPModule) for module in trainee.model.modules()) > 2


def generate(model):
    """The ranks stop at different lengths."""
    prompt = torch.tensor([[5 + dist.get_rank(), 7, 9]])
    length = 2 + 3 * dist.get_rank()
    tokens = model.eval().generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=length,
        max_new_tokens=length,
        do_sample=False,
        pad_token_id=0,
    )
    model.train()
    return tokens


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2, transports=ON_CPU)
def test_gpt2_trains_with_its_tie_and_checkpointing_and_generates_between_steps(reentrant):
    def loop(trainee):
        trainee.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return fine_tune(trainee, hugging_face.gpt2, lambda: generate(trainee.model))

    model = assert_reference(hugging_face.gpt2, loop, 1e-4, shardine.shard).model
    assert model.lm_head.weight is model.transformer.wte.weight


@pytest.mark.parametrize("name", ["t5", "lora"])
@on_ranks(2, transports=ON_CPU)
def test_a_generate_that_goes_around_the_root_works_with_or_without_being_registered(name):
    build = getattr(hugging_face, name)
    model, expected = sharded(build, shardine.shard).model, generate(unsharded(build).model)
    assert_close(generate(model), expected)
    shardine.register_fsdp_forward_method(model, "generate")
    assert_close(generate(model), expected)


@pytest.mark.parametrize("name", ["gpt2", "lora"])
@on_ranks(2, transports=ON_CPU)
def test_one_replica_may_generate_alone(name):
    build = getattr(hugging_face, name)
    model = sharded(build, lambda model: shardine.shard(model, "ddp")).model
    if dist.get_rank() == 1:
        assert_close(generate(model), generate(unsharded(build).model))
    barrier()


@pytest.mark.parametrize("change", ["adapters", "vocabulary"])
@pytest.mark.parametrize("name", ["gpt2", "t5"])
@on_ranks(2, transports=ON_CPU)
def test_a_sharded_model_may_get_adapters_or_more_tokens(name, change):
    import peft

    build = getattr(hugging_face, name)

    def loop(trainee):
        fine_tune(trainee, build)
        torch.manual_seed(dist.get_rank() * trainee.is_sharded)
        if change == "adapters":
            config = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=name == "gpt2")
            trainee.model = peft.get_peft_model(trainee.model, config)
        else:
            trainee.model.resize_token_embeddings(trainee.model.config.vocab_size + 3)
        trainee.model.zero_grad()
        return fine_tune(trainee, build, lambda: generate(trainee.model))

    assert_reference(build, loop, 1e-4, shardine.shard)


@on_ranks(2, transports=("shared",))
def test_a_prompt_around_a_sharded_model_names_the_remedy_and_works_with_it():
    import peft

    def loop(trainee):
        torch.manual_seed(dist.get_rank() * trainee.is_sharded)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        trainee.model = peft.get_peft_model(trainee.model, config)
        if trainee.is_sharded:
            with pytest.raises(RuntimeError, match="outside the sharded model.*shardine.shard"):
                fine_tune(trainee, hugging_face.gpt2)
            shardine.shard(trainee.model)
        return fine_tune(trainee, hugging_face.gpt2)

    assert_reference(hugging_face.gpt2, loop, 1e-4, shardine.shard)


@on_ranks(2, transports=ON_CPU)
def test_a_copy_of_a_sharded_model_returns_its_hidden_states():
    inputs = hugging_face.batch_for(hugging_face.gpt2, 0, 0)
    models = (
        copy.deepcopy(sharded(hugging_face.gpt2, shardine.shard).model),
        unsharded(hugging_face.gpt2).model,
    )
    assert_close(*(model(**inputs, output_hidden_states=True).hidden_states for model in models))


def test_the_example_fine_tunes_and_saves_a_model(tmp_path):
    import transformers

    transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=384, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1
        )
    ).save_pretrained(tmp_path / "base")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "base")
    flags = ["--model", tmp_path / "base", "--steps", 3, "--output", tmp_path / "tuned"]
    status, out, err = run(*TORCHRUN, "--nproc-per-node=2", ROOT / "examples/finetune.py", *flags)
    assert status == 0, err
    assert "step 3" in out
    base, tuned = (
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path / name).lm_head.weight
        for name in ("base", "tuned")
    )
    assert 0 < (base - tuned).abs().max() < 0.01


@on_ranks(2, transports=("shared",))
def test_published_names_that_transformers_renames_are_loaded():
    def build(seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
        return hf.ViTForImageClassification(hf.ViTConfig(num_hidden_layers=2, **sizes))

    build(0).save_pretrained("published")
    barrier()
    shardine.load_pretrained(model := shardine.shard(build(1)), "published")
    shardine.export(model, "exported")
    shardine.load_pretrained(model := build(1), "exported")
    assert_close(model.state_dict(), build(0).state_dict(), rtol=0, atol=0)
