"""Whatever a save accepts, a load gives back: to the right key and rank, and of the same type."""

import collections
import enum
import os
import random
import sys
import tracemalloc
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.ao.quantization import PerChannelMinMaxObserver

import shardine
from checkpoints import assert_equal, assert_refused, rank, rewrite_manifest, snapshot
from programs import BUILD, run
from ranks import on_ranks, run_ranks

Point = collections.namedtuple("Point", "x y")


class Color(enum.IntEnum):
    RED = 1


class Name(str):
    pass


class Box:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def described(value):
    """All that there is to compare, types and the order of keys too."""
    if isinstance(value, Tensor | np.ndarray):
        content = str(value.dtype), tuple(value.shape), repr(value.tolist())
    elif isinstance(value, dict):
        pairs = [(described(key), described(each)) for key, each in value.items()]
        content = getattr(value, "default_factory", None), pairs
    elif isinstance(value, list | tuple):
        content = list(map(described, value))
    elif isinstance(value, set | frozenset):
        content = sorted(map(described, value), key=repr)
    else:
        content = repr(value)
    return type(value), content


KEYS = [
    *(0, 1, -7, 2**70, 0.5, None, b"1", (1, 2), ("1", 2), (), frozenset("abc"), Point(3, "y")),
    *("0", "1", "a", "b", "a.b", "a#2", "a@rank1", "", "[1]", "$tensor", "$order", "$as", "\udc80"),
    *("é", "\0", "__metadata__", torch.float16, Path("a"), np.int8(9)),
]
SCALARS = [
    *KEYS,
    *(True, -0.0, float("nan"), float("-inf"), 5e-324, -(2**63) - 1, 2**64 - 1, 1j, "\ud83d\ude42"),
    *(Path(os.fsdecode(b"\xff")), PurePosixPath("/a"), PureWindowsPath("C:/a"), torch.Size([2, 3])),
    *(np.float16(0.1), np.bool_(True), np.uint64(2**64 - 1), np.complex64(1j), torch.device("cpu")),
]
REFUSED = [
    *(Color.RED, Name("a"), object(), range(3), np.str_("a"), np.longdouble(1), np.ones(2, ">f4")),
    *(np.ma.array([1, 2], mask=[0, 1]), np.array(["a"]), np.ones(1, np.longdouble), bytearray(1)),
]
MAPPINGS = [
    *(dict, dict, collections.OrderedDict, collections.Counter),
    lambda members: collections.defaultdict(list, members),
]


def drawn(draws, refused, depth=0):
    kind = draws.randrange(4 if depth > 3 else 10)
    if kind == 0:
        if draws.random() > 0.03:
            return draws.choice(SCALARS)
        refused.append(draws.choice(REFUSED))
        return refused[-1]
    if kind < 3:
        return torch.full(draws.choice([(), (2,), (2,), (0, 1)]), draws.random())
    if kind == 3:
        array = np.full(draws.choice([(), (1,), (2, 3)]), draws.randrange(99))
        array = array.astype(draws.choice("?bHqQefD"))
        return array[::-1].T if array.ndim else array
    if kind == 4:
        return draws.choice([set, frozenset])(draws.sample(KEYS, 3))
    members = [drawn(draws, refused, depth + 1) for _ in range(draws.randrange(5))]
    if kind == 5:
        return Point(*members) if len(members) == 2 else draws.choice([list, tuple])(members)
    keys = draws.sample(KEYS, len(members))
    return draws.choice(MAPPINGS)(dict(zip(keys, members, strict=True)))


def target_for(value, draws, filled):
    """Other contents, keys in another order, and some of it left out."""
    if isinstance(value, Tensor) and draws.random() < 0.9:
        filled.append((torch.full_like(value, -1), value))
        return filled[-1][0]
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    if isinstance(value, dict):
        pairs = draws.sample(list(value.items()), len(value))[draws.randrange(2) :]
        return {key: target_for(each, draws, filled) for key, each in pairs}
    if isinstance(value, list | tuple):
        return [target_for(each, draws, filled) for each in value]
    return draws.choice(SCALARS)


def test_drawn_values_come_back_or_are_refused_by_name(tmp_path):
    refusals = 0
    for seed in range(int(os.environ.get("SHARDINE_TEST_DRAWS", "150"))):
        draws, refused, filled = random.Random(seed), [], []
        value = [drawn(draws, refused) for _ in range(3)]
        if refused:
            with pytest.raises(TypeError, match=r"['\"]value\.\d.* holds a"):
                shardine.save(tmp_path, {"value": value})
            refusals += 1
            continue
        shardine.save(tmp_path, {"value": value, "box": Box(value)})
        state = {
            "value": target_for(value, draws, filled),
            "box": Box(target_for(value, draws, [])),
        }
        shardine.load(tmp_path, state)
        assert described(state["value"]) == described(state["box"].state) == described(value), seed
        assert all(torch.equal(own, saved) for own, saved in filled), seed
    assert refusals


@pytest.mark.parametrize("value", REFUSED, ids=lambda value: type(value).__name__)
def test_what_would_lose_its_type_is_refused_by_name(tmp_path, value):
    with pytest.raises(TypeError, match=r"'a\.b\.1' holds a"):
        shardine.save(tmp_path / "ckpt", {"a": {"b": [0, value]}})
    assert not any(tmp_path.iterdir())


def test_keys_that_read_alike_keep_their_own_tensors(tmp_path):
    def build(numbers):
        t = [torch.tensor(float(number)) for number in numbers]
        return {1: t[0], "1": t[1], "a.b": t[2], "a": {"b": t[3]}, (1, 2): t[4], "[1,2]": t[5]}

    shardine.save(tmp_path, {"v": build(range(6))})
    own = dict(reversed(build([9] * 6).items()))
    shardine.load(tmp_path, {"v": dict(own)})
    assert_equal(own, build(range(6)))
    assert_refused(tmp_path, {"v": {2: torch.tensor(0.0)}}, "no tensor for 'v[2]'")


def test_tensors_in_sets_and_as_keys_and_under_two_names_come_back(tmp_path):
    one, two, array = torch.ones(1), torch.full((2,), 2.0), np.arange(2)
    saved = {"set": {one, two}, "keyed": {one: two}, "same": [two, two, array, array]}
    shardine.save(tmp_path, saved | {"arrays": [array, array + 1]})
    key = torch.zeros(1)
    state = {"set": {torch.zeros(3)}, "keyed": {key: torch.zeros(2)}, "same": None}
    shardine.load(tmp_path, state)
    assert described(state) == described(saved)
    assert key in state["keyed"]
    assert state["same"][0] is state["same"][1]
    with pytest.raises(RuntimeError, match="are one tensor"):
        shardine.load(tmp_path, {"arrays": [np.zeros(2, int)] * 2})


def test_modules_find_their_state_by_key(tmp_path):
    def build(order):
        return {
            key: nn.Linear(1, 1) for key in [1, (2, "a"), frozenset("xyz"), Color.RED.name][::order]
        }

    first, second = build(1), build(-1)
    shardine.save(tmp_path, {"nets": first})
    shardine.load(tmp_path, {"nets": second})
    assert_equal(snapshot(second), snapshot(first))
    for nets, message in [
        ({1: nn.ReLU(), "1": nn.ReLU()}, "'nets.1' is .* used twice"),
        ({object(): nn.ReLU()}, r"'nets.keys\(\)' holds a object"),
        ({"\udc80": nn.ReLU()}, r"'nets.\\udc80' is not valid UTF-8"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            shardine.save(tmp_path, {"nets": nets})


def test_a_value_that_cannot_be_replaced_changes_nothing(tmp_path):
    shardine.save(tmp_path, {"first": torch.ones(1), "pair": (nn.ReLU(), 3)})
    first = torch.zeros(1)
    with pytest.raises(TypeError, match=r"'pair\.1' cannot be replaced"):
        shardine.load(tmp_path, {"first": first, "pair": (nn.ReLU(), {})})
    assert first == 0


def test_a_named_tuple_of_an_unknown_class_keeps_its_fields_and_imports_nothing(tmp_path):
    def rename(manifest):
        manifest["items"]["p"]["value"]["$as"][0][1] = "this.Point"

    shardine.save(tmp_path, {"p": Point(1, 2)})
    rewrite_manifest(tmp_path, rename)
    shardine.load(tmp_path, state := {"p": None})
    assert (state["p"]._asdict(), type(state["p"]) is Point) == ({"x": 1, "y": 2}, False)
    assert "this" not in sys.modules


@on_ranks(2, transports=("shared",))
def test_names_like_the_formats_own_come_back_to_each_rank():
    def build(seed):
        torch.manual_seed(seed + rank())
        names = ["x", "x@rank1", "x#2", "#1", "__metadata__", "$tensor"]
        model = nn.Module()
        for name in names:
            model.register_parameter(name, nn.Parameter(torch.rand(2)))
        optimizer = torch.optim.SGD(model.parameters())
        for parameter in model.parameters():
            optimizer.state[parameter] = {"$tensor": torch.rand(2), 1: seed, "1": torch.rand(2)}
        alone = nn.Module()
        alone.register_buffer("$tensor", torch.rand(2))
        values = {name: torch.rand(2) for name in names[:-1]}
        return {"model": model, "optimizer": optimizer, "alone": alone, **values}

    first, second = build(0), build(10)
    shardine.save("ckpt", first)
    shardine.load("ckpt", second)
    assert_equal(snapshot(second), snapshot(first))


GENERATORS = {
    "torch": (lambda seed: torch.Generator().manual_seed(seed), torch.Generator.get_state),
    "python": (random.Random, random.Random.getstate),
    "numpy": (np.random.default_rng, lambda generator: generator.bit_generator.state),
    "legacy": (np.random.RandomState, np.random.RandomState.get_state),
}


def with_generators(seed):
    state = {name: new(seed) for name, (new, _) in GENERATORS.items()}
    for name, (new, state_of) in GENERATORS.items():
        state[f"holds_{name}"] = Box({"seen": rank(), "state": [state_of(new(seed))]})
    seed_and_offset = torch.tensor([seed, 4]).view(torch.uint8)  # as `torch.cuda.get_rng_state()`
    state["holds_cuda"] = Box({"seen": torch.tensor([rank(), 4]), "state": [seed_and_offset]})
    return state


def states_in(state):
    return [
        described(each.state["state"] if isinstance(each, Box) else GENERATORS[name][1](each))
        for name, each in state.items()
    ]


def save_generators(folder):
    shardine.save(folder / "same", with_generators(7))
    shardine.save(folder / "own", with_generators(rank()))
    shardine.load(folder / "own", state := with_generators(9))
    assert states_in(state) == states_in(with_generators(rank()))


def load_generators(folder):
    shardine.load(folder / "same", state := with_generators(9))
    assert states_in(state) == states_in(with_generators(7))
    assert state["holds_torch"].state["seen"] == 0
    for name, thing in state.items():
        with pytest.raises(RuntimeError, match=f"'{name}'.*between the 2 ranks.*seed it anew"):
            shardine.load(folder / "own", {name: thing})
    assert states_in(state) == states_in(with_generators(7))
    shardine.load(folder / "own", first := {"python": None}, random_state=True)
    assert first["python"] == random.Random(0).getstate()


def test_generators_that_differed_are_refused_at_another_world_size(tmp_path):
    run_ranks(save_generators, {"folder": tmp_path}, 2)
    run_ranks(load_generators, {"folder": tmp_path}, 3)


@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_in_cpp_rank_0_saves_alone_after_the_others_have_ended(tmp_path, shared_memory):
    status, out, err = run(
        BUILD / "tests/cpp/shardine_tests",
        3,
        "--gtest_also_run_disabled_tests",
        "--gtest_filter=LastValues.*",
        SHARDINE_TEST_CHECKPOINT=str(tmp_path),
        SHARDINE_SHARED_MEMORY=shared_memory,
    )
    assert status == 0, out + err
    shardine.load(tmp_path, state := {"number": 0})
    assert state == {"number": 2}


def test_too_many_values_are_refused_before_any_is_encoded(tmp_path):
    doubled = [0]
    for _ in range(60):
        doubled = [doubled, doubled]
    rows = [[0] * 10_000] * 3_000
    tracemalloc.start()
    try:
        for state in [{"b": doubled}, {"a": rows, "b": rows}, {"b": Box({"x": rows * 2})}]:
            with pytest.raises(ValueError, match=r"with 'b'.*limit of 50000000"):
                shardine.save(tmp_path, state)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def load_version_1():
    """Two ranks saved it, each with a generator that was seeded with its number."""
    folder = Path(__file__).parents[2] / "data/version-1-values"
    t = [torch.zeros(1) for _ in range(7)]
    keyed = {"a": {"b": t[4]}, "a.b": t[3], (2, "x"): t[2], "1": t[1], 1: t[0]}
    shardine.load(folder, {"keyed": keyed, "counts": {1: t[6], 2: t[5]}})
    assert torch.cat(t).tolist() == [0, 1, 2, 3, 4 + rank(), 6, 7]
    shardine.load(folder, {"generator": (generator := torch.Generator())})
    assert generator.initial_seed() == rank()


def test_version_1_loads_by_key_and_rank_too():
    run_ranks(load_version_1, {}, 2)
    with pytest.raises(RuntimeError, match="seed it anew"):
        load_version_1()


class Unwilling:
    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        if not vars(self):
            self.has_refused = True
            raise RuntimeError("unwilling")


def test_load_hooks_give_tensors_their_saved_shape(tmp_path):
    def build(width=4):
        shared = PerChannelMinMaxObserver()
        return nn.Sequential(nn.LazyLinear(width), nn.LazyBatchNorm1d(), shared, shared)

    def assert_is_fresh(model):
        assert model[0].has_uninitialized_params()
        assert model[1].has_uninitialized_params()
        assert model[2].min_val.shape == (0,)

    (source := build())(torch.randn(5, 3))
    shardine.save(tmp_path, {"model": source, "last": Unwilling()})
    with pytest.raises(RuntimeError, match="unwilling"):
        shardine.load(tmp_path, {"model": (model := build()), "last": Unwilling()})
    assert_is_fresh(model)
    for _ in ("resized", "in place"):
        shardine.load(tmp_path, {"model": model})
        assert_equal(dict(model.state_dict()), dict(source.state_dict()))
        assert torch.equal(model.eval()(batch := torch.randn(5, 3)), source.eval()(batch))
        shardine.save(tmp_path, {"model": source})
        model[2].min_val.zero_()

    model = build()
    model[0].bias = nn.Parameter(torch.zeros(7))
    with pytest.raises(RuntimeError, match=r"'0.bias' has the shape \[4\] there, and \[7\] here"):
        shardine.load(tmp_path, {"model": model})
    assert_is_fresh(model)
    model[2].min_val = torch.zeros(0, dtype=torch.int64)
    with pytest.raises(RuntimeError, match=r"torch.float32 there, and torch.int64 here"):
        shardine.load(tmp_path, {"model": model})


@on_ranks(2, transports=("shared",))
def test_each_rank_gets_its_observers_back_in_a_sharded_model():
    def build():
        model = shardine.shard(nn.Sequential(nn.Linear(3, 4), PerChannelMinMaxObserver(1)))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    source = build()
    source["model"](torch.randn(5, 3) + rank()).sum().backward()
    source["optimizer"].step()
    shardine.save("observed", source)
    shardine.load("observed", state := build())
    assert_equal(snapshot(state), snapshot(source))
    assert torch.equal(state["model"][1].min_val, source["model"][1].min_val)
