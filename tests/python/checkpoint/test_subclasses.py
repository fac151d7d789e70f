"""Tensors whose values are not simply in their memory are saved, or refused by name."""

import pytest
import torch
import torchao.optim
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.two_tensor import TwoTensor

import shardine
from checkpoints import rank, rewrite_manifest
from ranks import on_ranks, run_ranks
from reference import local, mesh_of

OPTIMIZERS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]


def new_run(name, seed, strategy, dtype=torch.float32):
    """On two ranks, only rank 0's 64 rows of the second weight are enough to be quantized."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 64), nn.Linear(64, 127)).to(dtype)
    if strategy:
        shardine.shard(model, strategy)
    return {"model": model, "optimizer": getattr(torchao.optim, name)(model.parameters(), lr=0.1)}


def train(state, steps):
    """Returns the weights, and the classes of their first moments."""
    model, optimizer = state["model"], state["optimizer"]
    for step in steps:
        x = torch.randn(4, 256, generator=torch.Generator().manual_seed(10 * step + rank()))
        model(x.to(model[0].weight.dtype)).square().mean().backward()
        with torch.compiler.set_stance("force_eager"):  # compiling its step takes a minute
            optimizer.step()
        optimizer.zero_grad()
    return [
        (local(each).tolist(), type(local(optimizer.state[each]["exp_avg"])).__name__)
        for each in model.parameters()
    ]


def resume_torchao(folder, strategy):
    for name, dtype in [(name, torch.float32) for name in OPTIMIZERS] + [
        ("Adam8bit", torch.bfloat16)
    ]:
        unbroken, resumed = (new_run(name, seed, strategy, dtype) for seed in (0, 1))
        classes = [cls for _, cls in train(unbroken, [0, 1])]
        assert classes[0].startswith("OptimState")
        assert (classes[2] == "Tensor") == (strategy != "full" or rank() == 1)
        saving = shardine.async_save(folder / name, unbroken)
        expected = train(unbroken, [2, 3])
        saving.wait()
        shardine.load(folder / name, resumed)
        assert train(resumed, [2, 3]) == expected


def refuse_other_rows(folder):
    state = new_run("AdamW8bit", 1, "full")
    with pytest.raises(RuntimeError, match=r"'optimizer'.*cannot be resharded.*\[0,32\]"):
        shardine.load(folder / "AdamW8bit", state)
    assert not state["optimizer"].state
    shardine.load(folder / "AdamW8bit", {"model": state["model"]})


def test_torchaos_optimizers_resume_on_the_same_bits(tmp_path):
    resume_torchao(tmp_path / "plain", None)
    run_ranks(resume_torchao, {"folder": tmp_path, "strategy": "full"}, 2)
    run_ranks(refuse_other_rows, {"folder": tmp_path}, 1)


def test_a_subclass_as_a_value_needs_a_class_that_the_program_allows(tmp_path):
    pair = TwoTensor(torch.ones(2), torch.zeros(2))
    with torch.serialization.safe_globals([TwoTensor]):
        shardine.save(tmp_path, {"pair": pair})
        own = TwoTensor(torch.rand(2), torch.rand(2))
        for state in ({"pair": None}, {"pair": own}):
            shardine.load(tmp_path, state)
            assert repr(state["pair"]) == repr(pair)
        assert repr(own) == repr(pair)
    with pytest.raises(TypeError, match=r"two_tensor\.TwoTensor.*add_safe_globals"):
        shardine.load(tmp_path, {"pair": None})
    rewrite_manifest(
        tmp_path, lambda m: m["items"]["pair"]["value"]["$subclass"].update({"class": "os.system"})
    )
    with pytest.raises(TypeError, match=r"'os\.system'"):
        shardine.load(tmp_path, {"pair": None})


def odd_tensors():
    freed, shrunk = torch.ones(4, 4), torch.ones(4, 4)
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(8)
    pair = TwoTensor(torch.ones(2, 4), torch.ones(2, 4))
    yield from (freed, shrunk, pair, torch.eye(4).to_sparse(), torch.eye(4).to_sparse_csr())
    yield DTensor.from_local(pair, mesh_of(2), [Shard(0)], run_check=False)
    yield torch.eye(4).to_mkldnn()
    yield torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    yield torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    yield torch.quantize_per_tensor(torch.eye(4), 0.1, 0, torch.qint8)
    yield FakeTensorMode().from_tensor(torch.eye(4))
    yield torch._to_functional_tensor(torch.eye(4))
    yield torch._efficientzerotensor(4, 4)
    yield nn.UninitializedBuffer()


@on_ranks(2, transports=("shared",))
def test_any_other_tensor_is_refused_by_name_in_any_position():
    def positions(tensor):
        model = nn.Module()
        model._buffers["odd"] = tensor
        yield {"odd": tensor}
        yield {"list": [{"odd": tensor}]}
        if not isinstance(local(tensor), TwoTensor):  # a model stores its inner tensors
            yield {"model": model}

    refusal = pytest.raises((RuntimeError, TypeError), match=r"odd\b.*(tensor|no values)")
    good = list(positions(torch.ones(4, 4)))
    shardine.save("ckpt", good[0] | good[1] | good[2])
    for tensor in odd_tensors():
        for state in positions(tensor):
            for action in (shardine.save, shardine.async_save):
                with refusal:
                    action("ckpt", state)
            if not nn.parameter.is_lazy(tensor):
                with refusal:
                    shardine.load("ckpt", state)
        if "model" in state:
            with refusal:
                shardine.export(state["model"], "out")
        if tensor.layout != torch.sparse_coo:  # SGD's momentum may be, and is stored dense
            optimizer = torch.optim.SGD([parameter := nn.Parameter(torch.ones(4, 4))])
            optimizer.state[parameter]["odd"] = tensor
            with refusal:
                shardine.save("ckpt", {"optimizer": optimizer})
