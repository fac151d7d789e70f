"""examples/qlora.py: on a tiny model, or with SHARDINE_TEST_PRETRAINED=1 on SmolLM2."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import peft
import torch
import transformers as hf

import published
from hugging_face import IS_PRETRAINED
from programs import ROOT
from published import assert_equal, tensors_in


def start(bucket, folder, model, name):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-u", ROOT / "examples/qlora.py", "--model", model, "--steps=8"]
    command += ["--checkpoints", bucket / name, "--output", name]
    environment = os.environ | bucket.environment() | job | {"CUDA_VISIBLE_DEVICES": ""}
    return [
        subprocess.Popen(
            command, cwd=folder, env=environment | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE, text=True,
        )
        for rank in "01"
    ]  # fmt: skip


def losses_of(ranks):
    outputs = [each.communicate()[0] for each in ranks]
    assert [each.returncode for each in ranks] == [0, 0]
    return re.findall(r"'loss': '?([\d.]+)", outputs[0])


def test_it_resumes_from_s3_on_the_same_bits_and_transformers_generates(bucket, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if not IS_PRETRAINED:
        torch.manual_seed(0)
        published.tied().save_pretrained(name := str(tmp_path / "base"))
        published.tokenizer().save_pretrained(name)
    expected = losses_of(start(bucket, tmp_path, name, "whole"))

    ranks = start(bucket, tmp_path, name, "killed")
    while not any(
        each[0] == "PUT" and "killed/checkpoint-6/" in each[1] for each in bucket.requests()
    ):
        assert ranks[0].poll() is None
        time.sleep(0.05)
    for each in ranks:
        each.send_signal(signal.SIGKILL)
        each.communicate()
    resumed = losses_of(start(bucket, tmp_path, name, "killed"))
    assert resumed in (expected[4:], expected[6:])
    assert_equal(tensors_in(tmp_path / "killed"), tensors_in(tmp_path / "whole"))

    in_4_bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = hf.AutoModelForCausalLM.from_pretrained
    base = load(name, dtype=torch.float32, quantization_config=in_4_bits).dequantize()
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "killed-adapter")
    merged, tokenizer = (
        load(tmp_path / "killed"),
        hf.AutoTokenizer.from_pretrained(tmp_path / "killed"),
    )
    prompt = tokenizer("Called when the instance is", return_tensors="pt").input_ids
    torch.testing.assert_close(merged(prompt).logits, adapted(prompt).logits, atol=2e-3, rtol=0)
    text = merged.generate(prompt, max_new_tokens=12, min_new_tokens=12, do_sample=False)
    assert text.shape[1] == prompt.shape[1] + 12
    print(expected, repr(tokenizer.decode(text[0])))
