"""A module, data and callbacks for Lightning that a seeded draw configures, and how two runs of a
draw are compared."""

import contextlib
import enum
import os
import random
import re
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import shardine
from reference import Block, full_of
from shardine.lightning._checkpoints import Checkpoint
from shardine.lightning._folder import Folder


def batches_of_seeds(default):
    """A pair of ranks runs each batch. SHARDINE_TEST_DRAWS sets the number of seeds."""
    everything = range(int(os.environ.get("SHARDINE_TEST_DRAWS", default)))
    return [everything[start : start + 15] for start in range(0, len(everything), 15)]


class Draw(dict):
    """The first of each option's values is the usual one, and comes most often."""

    def __getattr__(self, name):
        return self[name] if name in self else super().__getattribute__(name)

    def __init__(self, seed, options):
        generator = random.Random(seed)
        for name, (usual, *others) in options.items():
            is_other = generator.random() < (0.2 if len(others) == 1 else 0.45)
            self[name] = generator.choice(others) if is_other else usual
        self._usual = {name: values[0] for name, values in options.items()}

    def __str__(self):
        return str({name: value for name, value in self.items() if value != self._usual[name]})


NETWORK = {
    "norm": [None, "layer", "batch"],
    "dropout": [False, True],
    "tied": [False, True],
    "unused": [False, True],
    "frozen": [False, True],
    "optimizer": ["SGD", "AdamW", "Adagrad", "RMSprop", "shardine.AdamW", "shardine.SGD"],
    "precision": ["32-true", "64-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed"],
    "sharding": ["full", "ddp", "zero1", "zero2", "hybrid"],
    "empty_init": [False, True],
    "own_units": [False, True],
}


class Activation(enum.Enum):
    RELU, TANH = "relu", "tanh"


class Network(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.backbone = nn.Sequential(Block(), Block())
        norms = {None: nn.Identity, "layer": nn.LayerNorm, "batch": nn.BatchNorm1d}
        self.norm, self.dropout = norms[draw.norm](5), nn.Dropout(0.25 * draw.dropout)
        self.mix, self.head = nn.Linear(5, 5), nn.Linear(5, 5)
        self.gain = nn.Parameter(torch.full((5,), 0.9))
        nn.init.trunc_normal_(self.head.weight, std=0.3)
        if draw.tied:
            self.mix.weight = self.head.weight
        if draw.unused:
            self.spare = nn.Linear(5, 3)
        self.mix.bias.requires_grad_(not draw.frozen)

    def forward(self, x):
        return self.head(self.mix(self.dropout(self.norm(self.backbone(x)))).tanh()) * self.gain


def new_optimizer(draw, parameters):
    library, _, name = draw.optimizer.rpartition(".")
    # A large eps keeps the step in proportion to the gradient, so that a wrong scale shows.
    options = {"momentum": 0.5} if name == "SGD" else {"eps": 0.5}
    return getattr(shardine.optim if library else torch.optim, name)(parameters, 0.05, **options)


def sharding_options(draw):
    return {"shards": 1} if draw.sharding == "hybrid" else {"strategy": draw.sharding}


def choose_units(draw, network):
    if draw.sharding == "full" and not isinstance(network.backbone, shardine.FSDPModule):
        shardine.fully_shard(network.backbone)


def rows(count, seed):
    return torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})


def in_full(nest):
    return tree_map_only(torch.Tensor, lambda each: full_of(each.detach()).clone(), nest)


def _without_run(value):
    """Paths hold the folder of the run."""
    if isinstance(value, dict):
        return {_without_run(key): _without_run(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_run(each) for each in value]
    return value.replace(str(Path.cwd()), "") if isinstance(value, str) else value


def files():
    """The values in each checkpoint, and in each file that a hook wrote."""
    dist.barrier()
    found = {}
    for path in sorted(Path().glob("**/*.*")):
        if path.suffix in {".ckpt", ".pt"} and path.is_file():
            found[str(path)] = torch.load(path)
        elif path.suffix == ".ckpt" and "lightning" in (folder := Folder(path)).kinds:
            found[str(path)] = dict(Checkpoint(path))
        elif path.suffix == ".ckpt":
            found[str(path)] = {name: folder.read(name) for name in folder.kinds}
    return _without_run(found)


def _compare(actual, expected, tolerance, where):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{where}: {actual.keys() ^ expected.keys()}"
        for key in expected:
            _compare(actual[key], expected[key], tolerance, f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{where}: {actual!s:.200} for {expected!s:.200}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            _compare(*pair, tolerance, f"{where}/{index}")
    elif isinstance(expected, torch.Tensor | float):
        options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
        assert_close(actual, expected, **options, msg=lambda text: f"{where}: {text}")
    else:
        assert actual == expected, f"{where}: {actual!r:.200} for {expected!r:.200}"


@contextlib.contextmanager
def _inside(folder):
    home = Path.cwd()
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(home)


def compare_draws(seeds, options, run, refusal_of):
    """`run(draw, is_sharded)` returns its results. `refusal_of(draw)` is None, or words that the
    error must have if the draw is refused."""
    warnings.simplefilter("ignore")
    torch.serialization.add_safe_globals([Activation])
    faults = []
    for seed in seeds:
        draw = Draw(seed, options)
        tolerance = {"32-true": 2e-5, "64-true": 2e-6, "16-mixed": 1e-2}.get(draw.precision, 6e-2)
        try:
            with _inside(f"{seed}-ddp"):
                expected = run(draw, False) | {"files": files()}
            with _inside(f"{seed}-shardine"):
                actual = run(draw, True) | {"files": files()}
        except Exception as error:
            if not re.search(rf"\[shardine\..*{refusal_of(draw) or '(?!)'}", str(error)):
                raise AssertionError(f"draw {seed}, {draw}") from error
            print(f"draw {seed} is refused: {error}")
            continue
        try:
            _compare(actual, expected, tolerance, f"draw {seed}, {draw}")
        except AssertionError as error:
            faults.append(str(error))
    assert not faults, "\n".join(faults)
