"""A checkpoint from any layout opens under any other and in one process, with optimizer state."""

import contextlib
import io
import itertools
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

import quantized
import shardine
from parallel import (
    Decoder,
    assert_same_weights,
    named_mesh,
    shard_layers,
    train,
    with_tensor_parallelism,
)
from pipelines import DEPTH, Pipeline
from ranks import on_ranks
from shardine._command import main

ONCE = ("shared",)


def adamw(model):
    groups = [[e for e in model.parameters() if (e.dim() > 1) == is_matrix] for is_matrix in (1, 0)]
    return shardine.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], 0.01)


def layouts():
    """Each makes a model from a seed."""
    flat, hybrid, two = named_mesh(dp=4), named_mesh(a=2, b=2), named_mesh(dp=2, tp=2)
    stages, cube = named_mesh(pp=2, dp=2), named_mesh(pp=2, dp=1, tp=2)
    looped = pipelining.ScheduleInterleaved1F1B
    return {
        "rows": lambda seed: shard_layers(Decoder(DEPTH, seed), mesh=flat),
        "columns": lambda seed: shard_layers(
            Decoder(DEPTH, seed), mesh=hybrid, shard_placement_fn=lambda _: Shard(-1)
        ),
        "tensor": lambda seed: shard_layers(
            with_tensor_parallelism(Decoder(DEPTH, seed), two["tp"]), mesh=two["dp"]
        ),
        "interleaved": lambda seed: Pipeline(stages, looped, seed=seed).model,
        "pipeline and tensor": lambda seed: Pipeline(cube, seed=seed).model,
    }


def step(model, optimizer, seed):
    """With gradients that depend on a parameter's name alone."""
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(seed + sum(name.encode()))
        parameter.grad = torch.randn(parameter.shape, generator=generator)
    optimizer.step()


def stepped(model, seeds):
    state = {"model": model, "optimizer": adamw(model)}
    for seed in seeds:
        step(*state.values(), seed)
    return state


@on_ranks(4, transports=("shared", "gloo"))
def test_each_layout_resumes_under_each_other_on_the_same_bits():
    builders, expected = layouts(), stepped(Decoder(DEPTH), [0, 1])["model"]
    for name, build in builders.items():
        shardine.save(name, stepped(build(0), [0]))
    if dist.get_rank() == 0:
        shardine.save("one", stepped(Decoder(DEPTH), [0]), alone=True)
    dist.barrier()
    targets = {name: build(1) for name, build in builders.items()} | {"one": Decoder(DEPTH, 1)}
    for path, (name, model) in itertools.product(targets, targets.items()):
        shardine.load(path, state := stepped(model, [5]), alone=name == "one")
        step(*state.values(), 1)
        assert_same_weights(model, expected, tolerance=0)


@on_ranks(4, transports=ONCE)
def test_exports_have_plain_full_tensors_and_torch_reads_the_pieces():
    expected = dict(Decoder(DEPTH).state_dict())
    for name, build in layouts().items():
        shardine.export(model := build(0), f"{name} export")
        shardine.async_save(name, {"model": model}).wait()
        shardine.load_pretrained(other := build(1), f"{name} export")
        assert_same_weights(other, Decoder(DEPTH), tolerance=0)
        if dist.get_rank() == 0:
            assert main(["verify", name]) == main(["export", name, f"{name} offline"]) == 0
            for folder in ("export", "offline"):
                assert_close(load_file(f"{name} {folder}/model.safetensors"), expected)
            read = {f"model.{key}": torch.empty_like(each) for key, each in expected.items()}
            dcp.load(read, storage_reader=dcp.HuggingFaceStorageReader(name), no_dist=True)
            assert_close(list(read.values()), list(expected.values()))
            stored = json.loads(Path(name, "shardine-manifest.json").read_text())["tensors"]
            assert not any("@rank" in key for key in stored if key.startswith("model."))


@pytest.mark.skipif(not hasattr(fsdp.FSDPModule, "finalize_backward"), reason="an older torch")
@on_ranks(4, transports=ONCE)
def test_a_pipeline_resumes_with_tensor_parallelism():
    pipeline, expected = Pipeline(named_mesh(pp=2, dp=2)), Decoder(DEPTH)
    state = {
        "model": pipeline.model,
        "optimizer": torch.optim.SGD(pipeline.model.parameters(), 0.2, 0.9),
    }
    pipeline.train(state["optimizer"], range(2))
    shardine.save("run", state)
    model = layouts()["tensor"](1)
    shardine.load(
        "run", {"model": model, "optimizer": (own := torch.optim.SGD(model.parameters()))}
    )
    train(model, [dist.get_rank() // 2], own, [2])
    train(expected, range(2))
    assert_same_weights(model, expected)


@on_ranks(4, transports=ONCE)
def test_what_would_give_a_stage_anothers_state_is_refused():
    mesh = named_mesh(pp=2, dp=2)
    state = stepped(Pipeline(mesh).model, [0])
    shardine.save("stages", state)
    with pytest.raises(RuntimeError, match="Load it together with its model"):
        shardine.load("stages", {"optimizer": state["optimizer"]})
    with pytest.raises(RuntimeError, match=r"the model here has no 'layers.3"):
        shardine.load("stages", {"model": shard_layers(Decoder(DEPTH - 1))})

    state["optimizer"].param_groups[0]["lr"] = 1 + mesh["pp"].get_local_rank()
    shardine.save("rates", state)
    shardine.load("rates", same := stepped(Pipeline(mesh).model, []))
    assert same["optimizer"].param_groups[0]["lr"] == 1 + mesh["pp"].get_local_rank()
    with pytest.raises(RuntimeError, match="saved its group 0 with different options"):
        shardine.load("rates", stepped(shard_layers(Decoder(DEPTH)), []))

    def with_the_same_names(seed, mesh):
        torch.manual_seed(seed + dist.get_rank() // 2)
        return shardine.fully_shard(nn.Linear(4, 4), mesh=mesh)

    shardine.save("alike", {"model": (saved := with_the_same_names(0, mesh["dp"]))})
    shardine.load("alike", {"model": (loaded := with_the_same_names(7, mesh["dp"]))})
    assert_close(loaded.weight.to_local(), saved.weight.to_local(), rtol=0, atol=0)
    for other in (named_mesh(dp=4), mesh["pp"]):
        with pytest.raises(RuntimeError, match=r"copies of it that differ.* the mesh that saved"):
            shardine.load("alike", {"model": with_the_same_names(0, other)})
    with pytest.raises(RuntimeError, match=r"copies of 'weight' that differ"):
        shardine.export(saved, "export")
    for other, fault in (
        (nn.Linear(4, 4), "is not sharded on rank 0"),
        (nn.Tanh(), "only 1 passed"),
    ):
        with pytest.raises(RuntimeError, match=f"different state: 'model.bias' .*{fault}"):
            shardine.save("part", {"model": saved if dist.get_rank() else other})


@on_ranks(2, transports=ONCE)
def test_stages_of_one_rank_with_the_same_names_open_only_on_their_mesh():
    def stage(seed, mesh):
        torch.manual_seed(seed + dist.get_rank())
        return shardine.fully_shard(nn.Linear(4, 4), mesh=mesh)

    mesh = named_mesh(pp=2, dp=1)
    shardine.save("run", {"model": (saved := stage(0, mesh["dp"]))})
    shardine.load("run", {"model": (loaded := stage(7, mesh["dp"]))})
    assert_close(loaded.weight.to_local(), saved.weight.to_local(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="copies of it that differ"):
        shardine.load("run", {"model": stage(0, mesh["pp"])})
    with pytest.raises(RuntimeError, match="copies of it that differ"):
        shardine.load("run", {"model": nn.Linear(4, 4)}, alone=True)
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        assert main(["export", "run", "export"]) != 0
    assert "that differ" in errors.getvalue()


@on_ranks(2, 4, transports=ONCE)
def test_no_export_drops_a_stage_that_has_anothers_names():
    mesh = named_mesh(pp=2, dp=dist.get_world_size() // 2)
    torch.manual_seed(mesh["pp"].get_local_rank())
    model = shardine.fully_shard(nn.Linear(4, 4), mesh=mesh["dp"])
    with pytest.raises(RuntimeError, match=r"copies of 'weight' that differ"):
        shardine.export(model, "export")
    shardine.save("run", {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        assert main(["export", "run", "export"]) != 0
    assert "that differ" in errors.getvalue()
    assert not Path("export/model.safetensors").exists()


@on_ranks(2, transports=ONCE)
def test_quantized_weights_keep_their_bits_under_any_layout():
    pytest.importorskip("torchao")
    pytest.importorskip("bitsandbytes")
    for form in quantized.FORMATS:
        model = quantized.shard_blocks(quantized.adapted(form))
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), eps=1e-3)}
        quantized.train(model, [dist.get_rank()], state["optimizer"], [0])
        shardine.save(form, state)
        before = quantized.output_of(model)
        quantized.train(model, [0], state["optimizer"], [1])
        for wrap in (lambda each: each, quantized.shard_blocks, lambda e: shardine.shard(e, "ddp")):
            other = wrap(quantized.adapted(form, seed=1))
            quantized.output_of(other)
            optimizer = torch.optim.Adam(other.parameters())
            shardine.load(form, {"model": other, "optimizer": optimizer})
            assert_close(quantized.output_of(other), before, rtol=0, atol=0, msg=form)
            quantized.train(other, [0], optimizer, [1])
            assert_close(quantized.output_of(other), quantized.output_of(model), msg=form)
            if not isinstance(other[0].up.weight, DTensor):
                shardine.save(f"{form} in one", {"model": other})
                shardine.load(f"{form} in one", {"model": model})


@on_ranks(2, transports=ONCE)
def test_an_export_has_the_values_of_torchaos_weights_and_the_bytes_of_bitsandbytes():
    pytest.importorskip("torchao")
    pytest.importorskip("bitsandbytes")
    for form, values_of in {
        "nf4": lambda weight: weight.get_original_weight(),
        "int8": lambda weight: weight.dequantize(),
        "float8 training": lambda weight: weight._tensor,
        "bnb 4": lambda weight: weight.data,
    }.items():
        shardine.export(quantized.shard_blocks(quantized.adapted(form)), form)
        exported, plain = load_file(f"{form}/model.safetensors"), quantized.adapted(form)
        assert exported.keys() == plain.state_dict().keys()
        assert_close(exported["1.base.weight"], values_of(plain[1].base.weight), rtol=0, atol=0)


@on_ranks(2, transports=ONCE)
def test_load_pretrained_quantizes_for_torchao_and_needs_the_scales_of_bitsandbytes():
    pytest.importorskip("torchao")
    pytest.importorskip("bitsandbytes")
    for form in ("bnb 4", "bnb 8", "float8 training"):
        shardine.export(quantized.shard_blocks(quantized.adapted(form)), form)
        shardine.load_pretrained(model := quantized.shard_blocks(quantized.adapted(form, 1)), form)
        assert_close(*map(quantized.output_of, (model, quantized.adapted(form))), rtol=0, atol=0)
    floats = "float8 training"  # whose export has plain weights
    model = quantized.shard_blocks(quantized.adapted("nf4", 1))
    shardine.load_pretrained(model, floats, strict=False)
    assert_close(*map(quantized.output_of, (model, quantized.adapted("nf4"))), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"base.weight' is quantized here.* lacks its scale"):
        shardine.load_pretrained(quantized.adapted("bnb 8"), floats, strict=False)
