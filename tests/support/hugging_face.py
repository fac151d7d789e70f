"""Hugging Face's models: tiny ones for the tests, or the published ones.

With SHARDINE_TEST_PRETRAINED=1 the tests download and fine-tune the published weights.
"""

import os

import peft
import torch
import torch.distributed as dist
import transformers as hf

IS_PRETRAINED = os.environ.get("SHARDINE_TEST_PRETRAINED") == "1"


def _model(cls, name, tiny, **settings):
    """Dropout is off, since one process and two would draw other masks."""
    if IS_PRETRAINED:
        return cls.from_pretrained(name, ignore_mismatched_sizes=True, **settings).train()
    return cls(cls.config_class(**tiny, **settings)).train()


def gpt2():
    tiny = {
        "vocab_size": 51,
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return _model(
        hf.GPT2LMHeadModel,
        "distilbert/distilgpt2",
        tiny,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )


def bert():
    tiny = {
        "vocab_size": 51,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 23,
    }
    return _model(
        hf.BertForSequenceClassification,
        "google-bert/bert-base-uncased",
        tiny,
        num_labels=3,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )


def t5():
    tiny = {
        "vocab_size": 51,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 23,
        "num_layers": 2,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    }
    return _model(hf.T5ForConditionalGeneration, "google-t5/t5-small", tiny, dropout_rate=0.0)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 23, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=51, num_hidden_layers=2, **sizes))


def vit():
    """transformers saves it under other names than those of its modules."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    return hf.ViTForImageClassification(
        hf.ViTConfig(num_hidden_layers=2, image_size=16, patch_size=8, num_labels=3, **sizes)
    )


def resnet():
    tiny = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]}
    return _model(hf.ResNetForImageClassification, "microsoft/resnet-50", tiny, num_labels=3)


def lora():
    return peft.get_peft_model(
        gpt2(),
        peft.LoraConfig(r=3, task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True),
    )


def as_under_torchrun():
    own, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=own, LOCAL_RANK=own, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()


def batch_for(build, step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    tokens = torch.randint(1, 51, (2, 9), generator=generator)
    classes = torch.randint(3, (2,), generator=generator)
    if build is resnet:
        return {
            "pixel_values": torch.randn(2, 3, 64, 64, generator=generator, dtype=torch.float64),
            "labels": classes,
        }
    return {"input_ids": tokens, "labels": classes if build is bert else tokens}


def check_each(draws, check):
    """A failure names its draw."""
    as_under_torchrun()
    for draw in draws:
        try:
            check(draw)
        except Exception as error:
            raise AssertionError(f"{draw}") from error
