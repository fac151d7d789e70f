"""From a sharded model to a folder, compared with what the libraries write of a plain one."""

import copy
import gc
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf

import hugging_face
import published
import shardine
from published import TOKENS, assert_equal, assert_same_model, publish, tensors_in
from ranks import on_ranks

SHARED = {"transports": ("shared",)}
AUTO = hf.AutoModelForCausalLM


@on_ranks(4, **SHARED)
def test_saves_and_exports_have_the_published_names():
    hugging_face.as_under_torchrun()
    hybrid = torch.distributed.init_device_mesh("cpu", (2, 2))
    for build in (published.mixtral, published.qwen3_moe, published.tied, hugging_face.vit):
        plain = publish(build, name := build.__name__)
        model = shardine.shard(copy.deepcopy(plain), mesh=hybrid if "mix" in name else None)
        shardine.export(model, f"{name}-exported", max_file_bytes=200_000)
        model.save_pretrained(f"{name}-saved")
        with mock.patch("shardine._checkpoint.spilling.fits_in_memory", return_value=False):
            model.save_pretrained(f"{name}-spilled")
        for kind in ("exported", "saved", "spilled"):
            assert_equal(tensors_in(f"{name}-{kind}"), tensors_in(name))
            opened = type(plain).from_pretrained(f"{name}-{kind}")
            assert_equal(opened.state_dict(), plain.state_dict())


@on_ranks(2, **SHARED)
def test_save_pretrained_on_one_rank_is_an_error():
    model = shardine.shard(published.llama())
    with pytest.raises(RuntimeError, match="call it on every rank|ranks disagree"):
        model(TOKENS) if dist.get_rank() else model.save_pretrained("alone")


def adapted(model, **settings):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False, **settings))


@on_ranks(3, transports=("shared", "gloo"))
def test_merged_weights_are_those_of_peft():
    hugging_face.as_under_torchrun()
    publish(published.llama)
    four = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    eight = hf.BitsAndBytesConfig(load_in_8bit=True)
    for index, (quantization, settings) in enumerate([
        (None, {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
        (None, {"use_dora": True}),
        (four, {}),
        (eight, {}),
    ]):  # fmt: skip
        options = {"quantization_config": quantization} if quantization else {}
        plain = adapted(AUTO.from_pretrained("base", **options), **settings)
        if index % 2:
            model = adapted(shardine.from_pretrained(AUTO, "base", **options), **settings)
        else:
            model = shardine.shard(adapted(AUTO.from_pretrained("base", **options), **settings))
        model(TOKENS, labels=TOKENS).loss.backward()
        model.save_pretrained(f"adapter-{index}")
        assert_equal(tensors_in(f"adapter-{index}"), peft.get_peft_model_state_dict(plain))

        model, plain = model.merge_and_unload(), plain.merge_and_unload()
        gc.collect()
        model.save_pretrained(f"saved-{index}")
        shardine.export(model, f"exported-{index}")
        for folder in (f"saved-{index}", f"exported-{index}"):
            assert_equal(AUTO.from_pretrained(folder).state_dict(), plain.state_dict())
        for module in plain.modules():
            module.support_avx512bf16_for_cpu = False
        assert_same_model(model, plain)


@on_ranks(2, **SHARED)
def test_a_4_bit_model_dequantizes_into_shards():
    hugging_face.as_under_torchrun()
    publish(published.llama)
    options = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True)}
    model = shardine.from_pretrained(AUTO, "base", **options)
    model(TOKENS)
    model = model.dequantize()
    assert model.model.layers[0].mlp.up_proj.weight.to_local().shape == (32, 64)
    assert_same_model(model, AUTO.from_pretrained("base", **options).dequantize())


@on_ranks(2, **SHARED)
def test_adalora_trains_as_in_one_process():
    def trained(wrap):
        torch.manual_seed(0)
        config = peft.AdaLoraConfig(init_r=4, target_r=2, total_step=4, target_modules=["q_proj"])
        model = wrap(peft.get_peft_model(published.llama().double(), config))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            model(input_ids=TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
            model.base_model.update_and_allocate(step)
            optimizer.zero_grad()
        return dict(shardine.full_tensors(model))

    torch.testing.assert_close(trained(shardine.shard), trained(lambda model: model))


def unet():
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return diffusers.UNet2DModel(8, block_out_channels=(8, 8), norm_num_groups=2, **blocks)


def move(*models):
    with torch.no_grad():
        for each in (each for model in models for each in model.parameters()):
            each.mul_(1.5)


@on_ranks(2, **SHARED)
def test_diffusers_opens_its_model_and_its_average():
    from diffusers.training_utils import EMAModel

    plain, model = unet(), shardine.shard(unet())
    cls = type(plain)
    model.save_pretrained("saved")
    shardine.export(model, "exported")
    for folder in ("saved", "exported"):
        assert_equal(cls.from_pretrained(folder).state_dict(), plain.state_dict())

    for foreach in (False, True):
        options = {"model_cls": cls, "model_config": plain.config, "foreach": foreach}
        averages = [EMAModel(each.parameters(), **options) for each in (plain, model)]
        for _ in range(3):
            move(plain, model)
            for average, each in zip(averages, (plain, model), strict=True):
                average.step(each.parameters())
        averages[1].save_pretrained(folder := f"average-{foreach}-{dist.get_rank()}")
        for average, each in zip(averages, (plain, model), strict=True):
            average.store(each.parameters())
            average.copy_to(each.parameters())
        assert_equal(cls.from_pretrained(folder).state_dict(), plain.state_dict())
        assert_equal(shardine.full_tensors(model), plain.state_dict())
        for average, each in zip(averages, (plain, model), strict=True):
            average.restore(each.parameters())
        assert_equal(shardine.full_tensors(model), plain.state_dict())

        averages[1].load_state_dict(EMAModel.from_pretrained(folder, cls).state_dict())
        for average, each in zip(averages, (plain, model), strict=True):
            average.step(each.parameters())
            average.copy_to(each.parameters())
        assert_equal(shardine.full_tensors(model), plain.state_dict())


@on_ranks(2, **SHARED)
def test_timms_averages_follow_a_resnet():
    import timm

    def resnet():
        torch.manual_seed(0)
        return timm.models.ResNet(timm.models.BasicBlock, (1, 1, 1, 1), channels=(8, 8, 8, 8))

    images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for cls, options in [
        (timm.utils.ModelEmaV3, {}),
        (timm.utils.ModelEmaV3, {"foreach": False, "exclude_buffers": True}),
        (timm.utils.ModelEmaV2, {}),
    ]:
        for is_made_first in (False, True):
            plain, model = resnet(), resnet()
            early = cls(model, decay=0.5, **options)
            shardine.shard(model)
            averages = (
                cls(plain, 0.5, **options),
                early if is_made_first else cls(model, 0.5, **options),
            )
            for _ in range(2):
                move(plain, model)
                for average, each in zip(averages, (plain, model), strict=True):
                    each(images).sum().backward()
                    average.update(each)
            expected, got = (each.module for each in averages)
            assert_equal(shardine.full_tensors(got), expected.state_dict())
            assert torch.equal(got(images), expected(images))
