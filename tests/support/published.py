"""Tiny models of transformers as folders, and what is compared between two copies of a model."""

import contextlib
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import torch.distributed as dist
import transformers as hf

import shardine

_SIZES = {
    "vocab_size": 51,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
TOKENS = torch.arange(1, 11).view(2, 5)
WORDS = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"]


def llama(**settings):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_SIZES | settings))


def tied():
    return llama(tie_word_embeddings=True)


def mixtral():
    """Its eleven experts sort in another order as text than as numbers."""
    return hf.MixtralForCausalLM(hf.MixtralConfig(**_SIZES, num_local_experts=11))


def qwen3_moe():
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**_SIZES, **experts))


def tokenizer():
    words = {word: index for index, word in enumerate(["<pad>", "<s>", "</s>", *WORDS])}
    words |= {f"w{index}": index for index in range(len(words), _SIZES["vocab_size"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


@contextlib.contextmanager
def on_first():
    """The other ranks wait before and after it."""
    dist.barrier()
    yield dist.get_rank() == 0
    dist.barrier()


def publish(build, folder="base", **options):
    """Collective."""
    torch.manual_seed(0)
    model = build().eval()
    with on_first() as is_first:
        if is_first:
            model.save_pretrained(folder, **options)
            tokenizer().save_pretrained(folder)
    return model


def on_meta(cls, folder="base"):
    with torch.device("meta"):
        return cls(hf.AutoConfig.from_pretrained(folder)).eval()


def tensors_in(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {k: v for file in files for k, v in safetensors.torch.load_file(file).items()}


def assert_equal(got, expected):
    torch.testing.assert_close(dict(got), dict(expected), rtol=0, atol=0)


def assert_same_model(sharded, plain):
    assert_equal(shardine.full_tensors(sharded), plain.state_dict())
    with torch.no_grad():
        assert torch.equal(sharded.eval()(TOKENS).logits, plain.eval()(TOKENS).logits)
