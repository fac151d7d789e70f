"""From published files to a sharded model, compared with what transformers and peft make alone."""

import json
import os
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from transformers import core_model_loading

import hugging_face
import published
import shardine
from published import TOKENS, assert_equal, assert_same_model, on_first, on_meta, publish
from ranks import on_ranks

SHARED = {"transports": ("shared",)}
AUTO = hf.AutoModelForCausalLM


def in_4_bits(**settings):
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    return {"quantization_config": config}


def unpacked(model):
    """On some CPUs bitsandbytes would switch to an inference kernel that rounds otherwise."""
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


@on_ranks(3, transports=("shared", "gloo"))
def test_from_pretrained_gives_the_model_of_transformers():
    hugging_face.as_under_torchrun()
    for build, strategy, options in [
        (published.llama, "full", {"dtype": torch.bfloat16}),
        (published.tied, "zero1", {}),
        (published.mixtral, "full", {}),
        (published.qwen3_moe, "ddp", {}),
        (published.llama, "full", in_4_bits(bnb_4bit_use_double_quant=True)),
        (
            published.llama,
            "full",
            {"quantization_config": hf.BitsAndBytesConfig(load_in_8bit=True)},
        ),
    ]:
        publish(build, build.__name__, max_shard_size="100KB")
        model = shardine.from_pretrained(AUTO, build.__name__, strategy=strategy, **options)
        assert isinstance(model.model.layers[0], shardine.FSDPModule)
        assert_same_model(model, unpacked(AUTO.from_pretrained(build.__name__, **options)))


@on_ranks(2, **SHARED)
def test_from_pretrained_holds_few_weights_whole_at_a_time():
    publish(published.llama)
    assign, most = core_model_loading.set_param_for_module, []

    def counting(model, *args):
        assign(model, *args)
        most.append(sum(not each.is_meta for each in model.parameters()))

    with mock.patch.object(core_model_loading, "set_param_for_module", counting):
        shardine.from_pretrained(AUTO, "base", dtype=torch.float64)
    assert len(most) == 21
    assert max(most) <= 3  # the embeddings, the head and the newest


@on_ranks(2, **SHARED)
def test_a_new_head_starts_as_in_transformers_and_is_named():
    hugging_face.as_under_torchrun()
    publish(published.llama)
    cls, options = hf.AutoModelForSequenceClassification, {"num_labels": 3, "pad_token_id": 0}
    torch.manual_seed(0)
    plain = cls.from_pretrained("base", **options)
    torch.manual_seed(dist.get_rank())
    with mock.patch("warnings.warn") as warn:
        assert_same_model(shardine.from_pretrained(cls, "base", **options), plain)
    is_named = any("no values for score.weight" in str(each) for each in warn.call_args_list)
    assert is_named == (dist.get_rank() == 0)


@on_ranks(2, **SHARED)
def test_from_pretrained_of_bad_files_raises_on_every_rank():
    hugging_face.as_under_torchrun()
    publish(published.llama, max_shard_size="100KB")
    with pytest.raises(RuntimeError, match=r"base: '.*down_proj.weight' has the shape \[64, 64\]"):
        shardine.from_pretrained(AUTO, "base", intermediate_size=32)
    with pytest.raises(RuntimeError, match="base holds no weight of a GPT2Model"):
        shardine.from_pretrained(hf.GPT2Model, "base", config=hugging_face.gpt2().config)
    with pytest.raises(ValueError, match="leave device_map out"):
        shardine.from_pretrained(AUTO, "base", device_map="auto")
    with pytest.raises((OSError, shardine.PeerError), match="elsewhere"):
        shardine.from_pretrained(AUTO, "./elsewhere" if dist.get_rank() else "base")
    file = sorted(Path("base").glob("*.safetensors"))[1]
    for damage in (lambda: os.truncate(file, 5000), file.unlink):
        with on_first() as is_first:
            is_first and damage()
        with pytest.raises((OSError, RuntimeError), match=file.name):
            shardine.from_pretrained(AUTO, "base")


ADAPTERS = [
    lambda: peft.LoraConfig(r=3, target_modules="all-linear"),
    lambda: peft.LoraConfig(r=3, use_dora=True, modules_to_save=["lm_head"]),
    lambda: peft.LoraConfig(r=3, init_lora_weights="pissa_niter_2"),
    lambda: peft.IA3Config(),
]


def with_adapter(model, config, seed=0):
    torch.manual_seed(seed)
    return peft.get_peft_model(model, config())


@on_ranks(2, **SHARED)
def test_adapters_added_after_the_load_are_those_of_peft():
    hugging_face.as_under_torchrun()
    publish(published.llama)
    for config, options in [*((each, {}) for each in ADAPTERS), (ADAPTERS[1], in_4_bits())]:
        plain = with_adapter(unpacked(AUTO.from_pretrained("base", **options)), config)
        model = shardine.from_pretrained(AUTO, "base", **options)
        model = with_adapter(model, config, seed=dist.get_rank())
        model(TOKENS)
        assert_same_model(model, plain)


@on_ranks(2, **SHARED)
def test_adapters_added_before_the_load_are_those_of_peft():
    hugging_face.as_under_torchrun()
    cases = [(published.llama, each) for each in ADAPTERS] + [(published.mixtral, ADAPTERS[0])]
    for index, (build, config) in enumerate(cases):
        cls = type(publish(build, folder := build.__name__))
        plain = with_adapter(AUTO.from_pretrained(folder), config)
        if config is ADAPTERS[2]:  # peft cannot decompose a weight that has no values
            model = with_adapter(on_meta(cls, folder), lambda: peft.LoraConfig(r=3))
            model.peft_config["default"].init_lora_weights = "pissa_niter_2"
        else:
            model = with_adapter(on_meta(cls, folder), config)
        shardine.shard(model)
        if index % 2:
            model.to_empty(device="cpu")
        torch.manual_seed(dist.get_rank())
        assert shardine.load_pretrained(model, folder) == ([], [])
        assert_same_model(model, plain)
        flags = [[each.requires_grad for each in x.parameters()] for x in (model, plain)]
        assert flags[0] == flags[1]


@on_ranks(2, **SHARED)
def test_a_copy_of_other_base_weights_does_not_survive_their_load():
    publish(published.llama)
    model = shardine.shard(with_adapter(published.llama(), ADAPTERS[1]))
    with pytest.raises(RuntimeError, match="it lacks .*modules_to_save"):
        shardine.load_pretrained(model, "base")


@on_ranks(2, **SHARED)
def test_preparing_for_qlora_leaves_packed_weights_alone():
    hugging_face.as_under_torchrun()
    publish(published.llama)
    options = in_4_bits(bnb_4bit_quant_storage=torch.bfloat16) | {"dtype": torch.bfloat16}
    model = peft.prepare_model_for_kbit_training(shardine.from_pretrained(AUTO, "base", **options))
    plain = peft.prepare_model_for_kbit_training(unpacked(AUTO.from_pretrained("base", **options)))
    assert torch.equal(model(TOKENS).logits, plain(TOKENS).logits)


@on_ranks(2, **SHARED)
def test_from_pretrained_applies_the_adapter_of_a_folder():
    hugging_face.as_under_torchrun()
    publish(published.llama)
    config = lambda: peft.LoraConfig(r=3, init_lora_weights=False)  # noqa: E731
    publish(lambda: with_adapter(AUTO.from_pretrained("base"), config), "adapter")
    assert_same_model(shardine.from_pretrained(AUTO, "adapter"), AUTO.from_pretrained("adapter"))


@on_ranks(3, **SHARED)
def test_fused_layouts_load_into_a_sharded_model():
    for build in (published.mixtral, published.qwen3_moe):
        plain = publish(build, build.__name__)
        assert plain.state_dict().keys() != published.tensors_in(build.__name__).keys()
        model = shardine.shard(on_meta(type(plain), build.__name__))
        shardine.load_pretrained(model, build.__name__)
        assert_same_model(model, plain)


class Code:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@on_ranks(2, **SHARED)
def test_pickled_weights_load_and_run_no_code():
    plain = publish(published.tied)
    state = {k: v for k, v in plain.state_dict().items() if k != "lm_head.weight"}
    parts = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
    with on_first() as is_first:
        if is_first:
            for folder in ("one", "two"):
                Path(folder).mkdir()
            torch.save(state, "one/pytorch_model.bin")
            for file in set(parts.values()):
                torch.save({k: v for k, v in state.items() if parts[k] == file}, f"two/{file}")
            Path("two/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": parts}))
            torch.save(plain.state_dict(), "whole.pth")
            torch.save({"epoch": 3, "model": state}, "nested.pt")
            torch.save({"model": state, "ema": state | {"version": 1}}, "both.pt")
            torch.save(state | {"extra": Code()}, "code.pt")
            Path("cut.pt").write_bytes(Path("nested.pt").read_bytes()[:9000])
    for path in ("one", "two", "whole.pth", "nested.pt"):
        model = shardine.shard(on_meta(type(plain)))
        shardine.load_pretrained(model, path)
        assert_same_model(model, plain)
    with on_first() as is_first:
        is_first and Path("two/pytorch_model-1.bin").unlink()
    for path, fault in [
        ("both.pt", r"both.pt holds the state dicts \['model', 'ema'\]"),
        ("code.pt", "code.pt is refused by weights_only"),
        ("cut.pt", "cut.pt cannot be read"),
        ("two", "pytorch_model-1.bin cannot be read"),
    ]:
        with pytest.raises(RuntimeError, match=fault):
            shardine.load_pretrained(model, path)
    assert not Path("ran").exists()
    assert_equal(shardine.full_tensors(model), plain.state_dict())
