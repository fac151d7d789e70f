"""`shard(recompute=True)` changes the memory of a step, and nothing else."""

import copy
import weakref

import pytest
import torch
from torch import nn

import shardine
from ranks import on_ranks


class Block(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.up, self.norm, self.shared = nn.Linear(6, 6), nn.BatchNorm1d(6), shared
        self.register_buffer("written", torch.ones(()))
        self.register_buffer("assigned", torch.ones(()))
        self.hidden = None

    def forward(self, x, seen):
        self.written += 0.25
        self.assigned = self.assigned + 0.5
        hidden = (
            self.norm(self.up(x).float()).to(x.dtype) * self.written.item() / self.assigned.item()
        )
        self.hidden = weakref.ref(hidden.untyped_storage())
        seen.append(1)
        return x + self.shared(nn.functional.dropout(hidden.sin(), 0.3)) / len(seen)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(Block(shared) for _ in range(3))
        self.blocks[0].up.requires_grad_(False)

    def forward(self, x):
        self.seen = []
        for block in self.blocks:
            x = block(x, seen=self.seen)
        return x


def trained(model, forward):
    """The state after three steps, and the bytes that the last received."""
    optimizer = shardine.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(3):
        before = shardine.summary()
        forward(model).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    received = (shardine.summary() - before).bytes_received
    state = {k: getattr(x, "to_local", x.detach)() for k, x in model.state_dict().items()}
    return state | {"random": torch.rand(3)}, received


def check_both_ways(build, forward, **options):
    results = []
    for recompute in (False, True):
        torch.manual_seed(0)
        results.append(trained(shardine.shard(build(), recompute=recompute, **options), forward))
    (expected, most), (actual, received) = results
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert received <= most


@on_ranks(2)
@pytest.mark.parametrize("how", ["full", "zero2", "ddp", "bf16", "autocast", "nested"])
def test_it_gives_the_same_bits_and_gathers_no_more(how):
    def build():
        model = Net()
        if how == "nested":
            shardine.fully_shard(model.blocks[1].up)
        return model

    def forward(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            return model(torch.randn(4, 6))

    policy = shardine.MixedPrecisionPolicy(torch.bfloat16 if how == "bf16" else None)
    check_both_ways(
        build, forward, strategy=how if how in {"zero2", "ddp"} else "full", mp_policy=policy
    )


class TakesADict(nn.Sequential):
    def forward(self, inputs):
        return super().forward(nn.functional.dropout(inputs["x"].sin()))


def with_dicts():
    model = nn.Sequential(*(TakesADict(nn.Linear(6, 6), nn.Linear(6, 6)) for _ in range(2)))
    model.forward = lambda x: model[1]({"x": model[0]({"x": x})})
    return model


@on_ranks(2)
def test_tensors_in_a_container_count_as_arguments():
    check_both_ways(with_dicts, lambda model: model(torch.randn(4, 6)))
    x = torch.randn(4, 6)
    loss = shardine.shard(with_dicts(), recompute=True)(x).sum()
    x.zero_()
    with pytest.raises(RuntimeError, match="inplace operation|autograd raised an error"):
        loss.backward()


@on_ranks(2)
def test_a_unit_keeps_only_its_inputs():
    for recompute in (False, True):
        model = copy.deepcopy(shardine.shard(Net(), recompute=recompute))
        loss = model(torch.randn(4, 6)).sum()
        assert (model.blocks[1].hidden() is None) == recompute
        loss.backward()
        assert len(model.seen) == 3
    with pytest.raises(ValueError, match="this model has none"):
        shardine.shard(nn.Linear(2, 2), recompute=True)


@on_ranks(2)
@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_transformers_model_may_keep_its_cache_or_its_checkpointing(has_its_own):
    import published

    def build():
        model = published.llama(attention_dropout=0.1)
        if has_its_own:
            model.gradient_checkpointing_enable()
        return model

    check_both_ways(build, lambda model: model(torch.randint(50, (2, 7))).logits)


@on_ranks(2)
def test_a_compiled_model_stays_compiled():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def build():
        graphs.clear()
        torch.compiler.reset()
        return nn.Sequential(
            *(nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Tanh()) for _ in range(2))
        )

    check_both_ways(build, lambda model: torch.compile(model, backend=backend)(torch.randn(4, 6)))
    assert any("tanh" in graph.code for graph in graphs)
