"""What transformers and peft load gives the same values through `load_pretrained`."""

import itertools
import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import shardine
from checkpoints import assert_equal, barrier, on_first, snapshot
from hugging_face import batch_for, gpt2, llama, t5
from ranks import on_ranks


def state_of(model):
    return snapshot({"model": model})["model"]


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "up_proj"]} | options)


def adapted(config, *others):
    model = peft.get_peft_model(llama(), config)
    for name in others:
        model.add_adapter(name, lora(r=3))
    return model


def in_place():
    model = llama()
    model.add_adapter(lora())
    return model


ADAPTED = [
    lambda: adapted(lora()),
    lambda: adapted(lora(use_dora=True, modules_to_save=["lm_head"])),
    lambda: adapted(lora(target_modules=["embed_tokens"])),
    lambda: adapted(lora(), "second"),
    lambda: adapted(peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])),
    lambda: adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)),
    in_place,
]


def seeded(build):
    torch.manual_seed(0)
    return build()


@on_ranks(3, transports=("shared",))
def test_an_exported_adapter_loads_into_a_peft_model():
    for index, build in enumerate(ADAPTED):
        source, folder = seeded(build), f"adapter-{index}"
        for name, parameter in source.named_parameters():
            if {"default", "second"} & set(name.split(".")):
                nn.init.normal_(parameter)
        expected = state_of(source)
        shardine.export(shardine.shard(source), folder)
        for wrap in (shardine.shard, lambda model: model):
            model = wrap(seeded(build))
            assert shardine.load_pretrained(model, folder) == ([], []), index
            assert_equal(state_of(model), expected)

    with torch.device("meta"):
        model = shardine.shard(adapted(lora()))
    shardine.load_pretrained(model, "adapter-0")
    expected = state_of(peft.PeftModel.from_pretrained(llama(), "adapter-0"))
    for name, parameter in model.named_parameters():
        assert parameter.is_meta != ("lora_" in name)
        assert parameter.is_meta or torch.equal(parameter.full_tensor(), expected[name])
    barrier()


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    adapted(lora(init_lora_weights=False)).save_pretrained(tmp_path)
    for model, message in [
        (adapted(lora(lora_alpha=1)), "lora_alpha=8, and the model's adapter 'default' has 1"),
        (adapted(lora(target_modules=["q_proj"])), "has no .*up_proj.lora_A"),
        (adapted(lora(target_modules=["q_proj", "up_proj", "k_proj"])), "lacks .*k_proj.lora_A"),
        (llama(), "holds an adapter"),
    ]:
        before = state_of(model)
        with pytest.raises((RuntimeError, ValueError), match=message):
            shardine.load_pretrained(model, tmp_path)
        assert_equal(state_of(model), before)
    with pytest.raises(RuntimeError, match="fills nothing"):
        shardine.load_pretrained(gpt2(), tmp_path / "adapter_model.safetensors", strict=False)


def logits_of(model):
    return model.eval()(input_ids=torch.tensor([[3, 4, 5]])).logits


def trained(config):
    model = seeded(lambda: adapted(config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.2)
    return model


def loha(**options):
    return peft.LoHaConfig(r=2, target_modules=["v_proj"], **options)


def adalora(**options):
    return peft.AdaLoraConfig(target_modules=["v_proj"], total_step=5, **options)


def vera(**options):
    return peft.VeraConfig(r=2, target_modules=["v_proj"], save_projection=False, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "key", "saved", "own"),
    [
        (lora, "trainable_token_indices", [3, 4], [4, 3]),
        (lora, "init_lora_weights", "pissa", True),
        (lora, "init_lora_weights", True, "olora"),
        (lora, "modules_to_save", None, ["lm_head"]),
        (lora, "modules_to_save", ["lm_head"], None),
        (adalora, "lora_alpha", 8, 2),
        (loha, "alpha", 8, 2),
        (vera, "projection_prng_key", 1, 0),
    ],
)
def test_an_adapter_loads_only_under_its_own_settings(tmp_path, make, key, saved, own):
    (source := trained(make(**{key: saved}))).save_pretrained(tmp_path)
    before = state_of(model := adapted(make(**{key: own})))
    with pytest.raises(ValueError, match=f"has {key}="):
        shardine.load_pretrained(model, tmp_path)
    assert_equal(state_of(model), before)
    model = seeded(lambda: adapted(peft.PeftConfig.from_pretrained(tmp_path)))
    shardine.load_pretrained(model, tmp_path)
    assert torch.equal(logits_of(model), logits_of(source))


def test_settings_without_effect_may_differ_as_may_the_version_of_peft(tmp_path):
    (source := trained(lora(lora_dropout=0.1, init_lora_weights=False))).save_pretrained(tmp_path)
    model = seeded(lambda: adapted(lora(target_modules=".*(q|up)_proj", task_type="CAUSAL_LM")))
    shardine.load_pretrained(model, tmp_path)
    assert torch.equal(logits_of(model), logits_of(source))

    config = tmp_path / "adapter_config.json"
    old = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 8,
        "enable_lora": None,
        "merge_weights": False,
    }
    config.write_text(json.dumps(old))
    assert shardine.load_pretrained(model, tmp_path) == ([], [])
    with pytest.raises(ValueError, match="use_rslora=False"):
        shardine.load_pretrained(adapted(lora(use_rslora=True)), tmp_path)
    config.write_text(json.dumps(old | {"use_novelty": True}))
    with pytest.raises(ValueError, match=r"'use_novelty'.*Upgrade peft"):
        shardine.load_pretrained(model, tmp_path)
    config.unlink()
    with pytest.raises(ValueError, match=r"lacks .*lm_head\.weight"):
        shardine.load_pretrained(adapted(lora(modules_to_save=["lm_head"])), tmp_path)


@on_ranks(2, transports=("shared",))
def test_full_weights_and_an_adapter_in_one_folder_are_refused():
    shardine.export(base := seeded(llama), "both")
    shardine.export(source := trained(lora()), "both")
    with pytest.raises(RuntimeError, match="holds an adapter, which from_pretrained would"):
        shardine.export(shardine.shard(source.merge_and_unload()), "both")
    with pytest.raises(ValueError, match=r"holds an adapter beside .*both/model\.safetensors'"):
        shardine.load_pretrained(llama(), "both")
    shardine.load_pretrained(model := llama(), "both/model.safetensors")
    assert_equal(state_of(model), state_of(base))
    shardine.export(trained(lora()), "nested/other")
    shardine.export(base, "nested")
    assert shardine.load_pretrained(model, "nested") == ([], [])


def assert_as_from_pretrained(cls, folder, **options):
    expected = cls.from_pretrained(folder, **options)
    with torch.device("meta"):
        model = cls(expected.config)
    assert shardine.load_pretrained(model, folder) == ([], [])
    assert_equal(state_of(model), state_of(expected))


def test_a_variant_in_several_files_is_found(tmp_path):
    llama().half().save_pretrained(tmp_path, variant="fp16", max_shard_size="4KB")
    assert_as_from_pretrained(hf.LlamaForCausalLM, tmp_path, variant="fp16", dtype=torch.float32)


def test_weights_that_transformers_does_not_save_are_computed(tmp_path):
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "ffn_dim")}
    tokens = {"vocab_size": 11, "pad_token_id": 1, "decoder_start_token_id": 1}
    hf.MarianMTModel(hf.MarianConfig(d_model=16, **tokens, **sizes)).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    assert not any("embed_positions" in key for key in state)
    del state["final_logits_bias"]
    save_file(state, tmp_path / "model.safetensors")
    assert_as_from_pretrained(hf.MarianMTModel, tmp_path)


def test_a_fused_layout_loads_into_an_unsharded_model(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "vocab_size": 11}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    source, model = (hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, **heads)) for _ in range(2))
    source.save_pretrained(tmp_path / "published")
    shardine.load_pretrained(model, tmp_path / "published")
    assert_equal(state_of(model), state_of(source))


def after_a_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(**batch_for(t5, 0, 0)).loss.backward()
    optimizer.step()
    return state_of(model)


@on_ranks(2, transports=("shared",))
def test_tied_weights_that_differ_in_the_file_are_untied():
    def publish():
        t5().save_pretrained("flan")
        state = load_file("flan/model.safetensors")
        state["encoder.embed_tokens.weight"] = state["shared.weight"].clone()
        state["lm_head.weight"] = torch.randn_like(state["shared.weight"])
        save_file(state, "flan/model.safetensors")
        save_file(state | {"more": torch.ones(1)}, "other.safetensors")

    on_first(publish)
    expected = after_a_step(hf.T5ForConditionalGeneration.from_pretrained("flan"))
    for device, is_sharded in itertools.product(("cpu", "meta"), (False, True)):
        with torch.device(device):
            model = shardine.shard(t5()) if is_sharded else t5()
        if device == "cpu":
            model(**batch_for(t5, 0, 0))
        with pytest.raises(RuntimeError, match="has no 'more'"):
            shardine.load_pretrained(model, "other.safetensors")
        assert model.lm_head.weight is model.shared.weight
        with pytest.warns(UserWarning, match="'lm_head.weight' and 'shared.weight' differ"):
            assert shardine.load_pretrained(model, "flan") == ([], [])
        assert model.encoder.embed_tokens.weight is model.shared.weight
        torch.testing.assert_close(after_a_step(model), expected)


def test_files_beside_the_weights_are_found_under_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    source = llama()
    source.generation_config.max_length = 7
    source.save_pretrained(tmp_path / "base")
    shardine.load_pretrained(model := llama(), "~/base")
    assert model.generation_config.max_length == 7
    source = peft.get_peft_model(source, lora(init_lora_weights=False))
    source.save_pretrained(tmp_path / "adapter")
    shardine.load_pretrained(model := peft.get_peft_model(model, lora()), "~/adapter")
    assert_equal(state_of(model), state_of(source))
