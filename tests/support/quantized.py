"""A small model with quantized layers, in each of torchao's and bitsandbytes' formats."""

import torch
from torch import nn

import shardine

WIDTH = 64


class Adapted(nn.Module):
    """A linear layer with a low-rank adapter of another dtype."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(WIDTH, 3, bias=False), nn.Linear(3, WIDTH, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


class Nf4Linear(nn.Module):
    def __init__(self, weight):
        from torchao.quantization import to_nf4

        super().__init__()
        self.weight = nn.Parameter(to_nf4(weight.detach(), 16, 4), requires_grad=False)

    def forward(self, x):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

        return linear_nf4(x, self.weight)


def _by_torchao(linear, config):
    from torchao.quantization import quantize_

    quantize_(holder := nn.Sequential(linear), config)
    return holder[0]


def _int8_training(linear):
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training

    return _by_torchao(linear, int8_weight_only_quantized_training()).requires_grad_(False)


def _int8(linear):
    from torchao.quantization import Int8WeightOnlyConfig

    return _by_torchao(linear, Int8WeightOnlyConfig(version=2)).requires_grad_(False)


def _float8_training(linear):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(linear, config=config)


def _bitsandbytes(linear, name, **options):
    import bitsandbytes

    layer = getattr(bitsandbytes.nn, name)(WIDTH, WIDTH, **options)
    layer.load_state_dict(linear.state_dict())
    return layer.to("cpu").requires_grad_(False)


FORMATS = {
    "nf4": lambda linear: Nf4Linear(linear.weight),
    "int8 training": _int8_training,
    "int8": _int8,
    "float8 training": _float8_training,
    "bnb 4": lambda linear: _bitsandbytes(
        linear, "Linear4bit", quant_type="nf4", compute_dtype=torch.bfloat16
    ),
    "bnb 8": lambda linear: _bitsandbytes(linear, "Linear8bitLt", has_fp16_weights=False),
}


def adapted(form, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(Adapted(FORMATS[form](nn.Linear(WIDTH, WIDTH))) for _ in range(2)))


def shard_blocks(model, fully_shard=None, **options):
    for module in (*model, model):
        (fully_shard or shardine.fully_shard)(module, **options)
    return model


def batch(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(16, WIDTH, generator=generator, device="cpu").to(torch.get_default_device())


def trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def train(model, ranks, optimizer=None, steps=range(3)):
    """Returns the norms of the gradients."""
    optimizer, norms = optimizer or torch.optim.SGD(trainable(model), 0.5), []
    for step in steps:
        optimizer.zero_grad()
        for rank in ranks:
            (model(batch(step, rank)).float().square().mean() / len(ranks)).backward()
        norms.append(shardine.clip_grad_norm_(model.parameters(), 0.1).item())
        optimizer.step()
    return norms


@torch.no_grad()
def output_of(model):
    return model(batch(9, 0))
