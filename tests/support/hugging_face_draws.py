"""What the differential tests of the Trainer and of Accelerate share: models, data and comparison.

SHARDINE_TEST_DRAWS sets how many draws each test makes.
"""

import contextlib
import json
import os
import warnings
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers as hf
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import hugging_face
from reference import full_of

_DRAWS_PER_JOB = 10
_TIMINGS = ("_runtime", "_per_second", "_time")


def batches_of_seeds(default):
    """Each batch runs in one pair of processes, since starting those takes longer than a draw."""
    count = int(os.environ.get("SHARDINE_TEST_DRAWS", default))
    starts = range(0, count, _DRAWS_PER_JOB)
    return [range(start, min(start + _DRAWS_PER_JOB, count)) for start in starts]


class Plain(nn.Module):
    """Not a model of transformers."""

    def __init__(self, norm=None):
        super().__init__()
        self.embedding = nn.Embedding(51, 8)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in "ab"))
        self.norm = norm or nn.Identity()
        self.head = nn.Linear(8, 51)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.norm(self.blocks(self.embedding(input_ids))))
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits.mT, labels), "logits": logits}


def _lora(**options):
    settings = {"r": 3, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**settings | options)


def _adapted(config, build=hugging_face.llama):
    return lambda: peft.get_peft_model(build(), config())


def two_adapters(active="default"):
    model = peft.get_peft_model(hugging_face.llama(), _lora())
    model.add_adapter("other", _lora(r=2, target_modules=["up_proj"]))
    model.set_adapter(active)
    return model


def _adapter_in_place():
    model = hugging_face.llama()
    model.add_adapter(_lora())
    return model


def _gpt2_with_dropout():
    tiny = {"vocab_size": 51, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**tiny, bos_token_id=0, eos_token_id=0))


_PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}

#: By name, a function that builds the model, and the kind of its data.
MODELS = {
    "llama": (hugging_face.llama, "text"),
    "gpt2": (_gpt2_with_dropout, "text"),
    "t5": (hugging_face.t5, "text"),
    "bert": (hugging_face.bert, "classes"),
    "vit": (hugging_face.vit, "images"),
    "plain": (Plain, "text"),
    "batch norm": (lambda: Plain(nn.BatchNorm1d(9)), "text"),
    "lora": (_adapted(lambda: _lora(task_type="CAUSAL_LM", lora_dropout=0.1)), "text"),
    "dora": (_adapted(lambda: _lora(use_dora=True)), "text"),
    "lora on embeddings": (_adapted(lambda: _lora(target_modules=["embed_tokens"])), "text"),
    "lora with a head": (
        _adapted(
            lambda: _lora(task_type="SEQ_CLS", target_modules=["query"], bias="all"),
            hugging_face.bert,
        ),
        "classes",
    ),
    "ia3": (_adapted(lambda: peft.IA3Config(task_type="CAUSAL_LM")), "text"),
    "two adapters": (two_adapters, "text"),
    "second adapter": (lambda: two_adapters("other"), "text"),
    "adapter in place": (_adapter_in_place, "text"),
    "prompt tuning": (_adapted(lambda: peft.PromptTuningConfig(**_PROMPT)), "text"),
    "prefix tuning": (_adapted(lambda: peft.PrefixTuningConfig(**_PROMPT)), "text"),
    "p-tuning": (
        _adapted(lambda: peft.PromptEncoderConfig(**_PROMPT, encoder_hidden_size=8)),
        "text",
    ),
}


def samples(kind, count):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, 51, (count, 9), generator=generator)
    if kind == "text":  # the samples differ in how many tokens count
        ignored = torch.arange(9) < torch.randint(4, (count, 1), generator=generator)
        return [
            {"input_ids": row, "labels": labels}
            for row, labels in zip(tokens, tokens.masked_fill(ignored, -100), strict=True)
        ]
    if kind == "classes":
        return [{"input_ids": row, "labels": row[0] % 3} for row in tokens]
    images = torch.randn(count, 3, 16, 16, generator=generator)
    return [{"pixel_values": x, "labels": t[0] % 3} for x, t in zip(images, tokens, strict=True)]


def weights(model):
    return {name: full_of(each.detach()).clone() for name, each in model.named_parameters()}


@contextlib.contextmanager
def fresh_run(folder):
    """Inside a folder of its own, so that both runs record the same paths."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    before = Path.cwd()
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(None):
            warnings.simplefilter("ignore")
            yield
        dist.barrier()
    finally:
        os.chdir(before)


def assert_alike(actual, expected, tolerance, where="the results"):
    """Nests of tensors, numbers and text. Timings are passed over."""
    if isinstance(expected, dict):
        keys = [{k for k in each if not str(k).endswith(_TIMINGS)} for each in (actual, expected)]
        assert keys[0] == keys[1], f"{where}: only one has {keys[0] ^ keys[1]}"
        for key in keys[1]:
            assert_alike(actual[key], expected[key], tolerance, f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{where}: {actual} for {expected}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_alike(*pair, tolerance, f"{where}/{index}")
    elif expected is None or isinstance(expected, str | bytes):
        assert actual == expected, f"{where}: {actual!r:.300} for {expected!r:.300}"
    else:
        assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{where}: {text}"
        )


def files_in(folder, left_out=()):
    """The content of each file, apart from those whose path has a part in `left_out`."""
    contents = {}
    for path in Path(folder).rglob("*"):
        name = path.relative_to(folder)
        if path.is_dir() or set(name.parts) & set(left_out):
            continue
        if path.suffix == ".safetensors":
            contents[str(name)] = load_file(path)
        elif path.suffix == ".json":
            contents[str(name)] = json.loads(path.read_text())
        elif path.suffix in {".bin", ".pt", ".pth", ".pkl"}:
            contents[str(name)] = torch.load(path, weights_only=False)
        else:
            contents[str(name)] = path.read_bytes()
    return contents
