"""`init_module(empty_init=True)`, beside the same model built in the usual way."""

import copy
import resource

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hugging_face
import shardine
from checkpoints import rank
from lightning_ranks import Model, fitted, new_fabric, new_trainer, weights
from ranks import on_ranks
from reference import Block

SHARED = ("shared",)


class Custom(nn.Module):
    """No `reset_parameters` gives any of these values."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.gain = nn.Parameter(torch.ones(5))
        self.positions = nn.Parameter(torch.randn(3, 5) * 0.02)
        self.table, self.head = nn.Embedding(6, 5, padding_idx=1), nn.Linear(5, 6)
        self.head.weight = self.table.weight
        self.register_buffer("mask", torch.ones(3, 3).tril().bool(), persistent=False)
        for block in self.blocks:
            nn.init.trunc_normal_(block.up.weight, a=-1, b=1)
            nn.init.orthogonal_(block.down.weight)
            block.up.bias.data[::2] = 0.5
            block.down.bias.data = torch.arange(5.0)
        with torch.no_grad():
            self.table.weight /= self.table.weight.norm().item()
            self.head.bias.copy_(self.table.weight.sum(1))
        self.register_buffer("first_gain", self.gain.detach().clone())
        self.twin = copy.deepcopy(self.blocks[0])
        self.blocks[0].up.weight.data.mul_(2)


def written_outside_torch():
    read, aliased = torch.zeros(4, 2), torch.zeros(3)
    read.numpy()[:] = numpy.arange(2)
    parameters = nn.ParameterList([nn.Parameter(read), nn.Parameter(aliased)])
    aliased.normal_()
    return nn.Sequential(nn.Linear(2, 2), parameters)


def stock_layers():
    return nn.Sequential(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 2),
        nn.LSTM(3, 4),
        nn.Conv2d(2, 3, 2),
        nn.BatchNorm2d(3),
        nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)),
    )


def values_of(module):
    return weights(module) | dict(module.named_buffers())


@on_ranks(3, transports=SHARED)
def test_every_weight_buffer_tie_and_later_draw_is_that_of_the_unsharded_model():
    for precision, cast in [("32-true", torch.float32), ("64-true", torch.float64)]:
        fabric = new_fabric(precision=precision)
        for build in (Custom, written_outside_torch, stock_layers, hugging_face.gpt2):
            torch.manual_seed(0)
            with fabric.init_module():
                expected = build()
            next_draw = torch.rand(1)
            torch.manual_seed(rank())
            with fabric.init_module(empty_init=True):
                module = build()
            assert rank() != 0 or torch.rand(1) == next_draw
            assert any(each.is_meta for each in module.parameters())
            fabric.setup(module)
            assert_close(values_of(module), values_of(expected), rtol=0, atol=0)
            assert next(module.parameters()).dtype == cast


@on_ranks(1, transports=SHARED)
def test_a_stock_model_holds_no_weight_until_it_is_sharded():
    with new_fabric().init_module(empty_init=True):
        module = nn.Sequential(hugging_face.gpt2(), stock_layers()[:4])
    assert [name for name, each in module.named_parameters() if not each.is_meta] == []

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    with new_fabric().init_module(empty_init=True):
        module = nn.Sequential(*(nn.Linear(1024, 2048) for _ in range(32)))
    rise = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10) - before
    assert rise < sum(each.nbytes for each in module.parameters()) / 2


@on_ranks(2, transports=SHARED)
def test_edits_after_the_block_and_units_of_ones_own_keep_their_values():
    def edited(module):
        module.apply(lambda each: isinstance(each, nn.Linear) and each.bias.data.normal_())
        module.blocks[1].load_state_dict(Block().state_dict())
        return module.to(torch.bfloat16)

    torch.manual_seed(0)
    expected = edited(Custom())
    torch.manual_seed(0)
    fabric = new_fabric()
    with fabric.init_module(empty_init=True):
        module = Custom()
    shardine.fully_shard(edited(module).blocks[0], ignored_params=[module.blocks[0].up.bias])
    fabric.setup(module)
    assert_close(values_of(module), values_of(expected), rtol=0, atol=0)


class Forgetful(Model):
    def build(self):
        super().build()
        self.head.weight = nn.Parameter(torch.empty(2, 5))
        self.head.weight.data[0] = 1


@on_ranks(2, transports=SHARED)
def test_a_weight_that_nothing_fills_is_named_unless_a_checkpoint_has_it():
    def forgetful():
        with new_trainer().init_module(empty_init=True):
            return Forgetful()

    def on_meta():
        with torch.device("meta"):
            return Model()

    for name in ("ddp", "shardine"):
        fitted(model := Model(), name, max_epochs=1)
        model.trainer.save_checkpoint(name)
    expected = fitted(Model())
    for build, weight in [(forgetful, "head.weight"), (on_meta, r"\w+\.weight")]:
        with pytest.raises(RuntimeError, match=f"{weight}.* meta"):
            fitted(build())
        for name in ("ddp", "shardine"):
            assert_close(fitted(build(), ckpt_path=name), expected, rtol=0, atol=0)
