"""What C++ cannot take of an export or a state dict is refused by name."""

import collections
import json
import os
import random
import zipfile

import pytest
import torch
from torch import nn

from files_job import errors_of, export, run_cases


def rewritten(path, name, change, compression=zipfile.ZIP_STORED):
    """A copy of an archive, in which `change` has had each record's name and bytes."""
    copy = path.with_name(name)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w", compression) as new:
        for record in old.namelist():
            new.writestr(record, change(record.partition("/")[2], old.read(record)))
    return copy


def replaced(path, name, old, new):
    return rewritten(path, name, lambda _, data: data.replace(old.encode(), new.encode()))


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 4))


class Branching(nn.Linear):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x @ self.weight,))


def test_a_file_that_cannot_run_is_refused_at_the_load(tmp_path):
    x = torch.randn(3, 4)
    good = export(net(), tmp_path / "good.pt2", x)
    (tmp_path / "short").write_bytes(good.read_bytes()[:-300])
    (tmp_path / "empty").touch()
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1")
    torch.save(net().state_dict(), tmp_path / "saved")
    linear = "aten.linear.default"
    expected = {
        replaced(good, "a", linear, "mine.linear.default"): "'torch.ops.mine.linear.default'",
        replaced(good, "b", linear, "aten.from_file.default"): "may not open files",
        replaced(good, "c", f"torch.ops.{linear}", "os.system"): "'os.system'",
        replaced(good, "d", '"major": 8', '"major": 9'): "schema has version 9.",
        replaced(
            good, "e", '"use_pickle": false', '"use_pickle": true'
        ): "'0.weight' cannot be read: it is pickled",
        replaced(good, "f", '"as_float"', '"as_quaternion"'): "'as_quaternion'",
        replaced(
            good, "g", '"name": "bias"', '"name": "offset"'
        ): "an argument that this torch does not have",
        replaced(good, "h", '"guards_code": []', '"guards_code": ["open(1)"]'): "'open(1)'",
        replaced(
            good, "i", '"guards_code": []', f'"guards_code": ["{"(" * 9999}"]'
        ): "cannot be checked",
        replaced(good, "j", "0.weight", "a." * 99 + "w"): "deeper than the limit",
        replaced(good, "k", '{"as_int": 5}', '{"as_int": 500}'): "past the end",
        rewritten(good, "l", lambda _, data: data, zipfile.ZIP_DEFLATED): "is compressed",
        export(Branching(4, 4), tmp_path / "m.pt2", x): "higher_order.cond",
        tmp_path / "short": "cut short",
        tmp_path / "empty": "is empty",
        tmp_path / "pointer": "Git LFS",
        tmp_path / "saved": "torch.save",
        tmp_path / "absent": "absent",
    }
    unaligned = rewritten(good, "é 1.pt2", lambda _, data: data)
    errors = errors_of(
        tmp_path, {path: {"path": path, "evaluate": [x]} for path in [*expected, unaligned]}
    )
    assert errors.pop(unaligned) == ""
    assert {path: text for path, text in errors.items() if expected[path] not in text} == {}
    assert all(text.startswith("[shardine.load]") for text in errors.values())


class Even(nn.Linear):
    def forward(self, x, y):
        return (x if x.shape[0] % 3 == 0 else -x) @ self.weight + y.sum()


def test_a_shape_that_the_graph_does_not_cover_is_refused(tmp_path):
    def ones(*shapes):
        return [torch.ones(shape) for shape in shapes]

    guarded = export(Even(4, 4), tmp_path / "a.pt2", *ones((6, 4), (5, 2)), dynamic=(0,))
    rows = torch.export.Dim("rows", min=3, max=10)
    derived = tmp_path / "b.pt2"
    shapes = ({0: 3 * rows}, {0: rows + 1})
    torch.export.save(
        torch.export.export(Even(4, 4), tuple(ones((12, 4), (5, 2))), dynamic_shapes=shapes),
        derived,
    )
    cases = [
        (guarded, ones((9, 4), (1, 2)), ""),
        (guarded, ones((7, 4), (5, 2)), "% 3"),
        (guarded, ones((6, 4), (5, 3)), "dimension 1 of its input 'y' is 3"),
        (guarded, ones((6, 4)), "takes 2 tensors ('x', 'y')"),
        (guarded, [torch.ones(6, 4).long(), torch.ones(5, 2)], "must be Float"),
        (derived, ones((9, 4), (4, 2)), ""),
        (derived, ones((10, 4), (4, 2)), "'x' is 10"),
        (derived, ones((9, 4), (5, 2)), "'y' is 5"),
        (derived, ones((33, 4), (12, 2)), "at most 30"),
    ]
    errors = errors_of(tmp_path, {i: {"path": x[0], "evaluate": x[1]} for i, x in enumerate(cases)})
    for (*_, part), error in zip(cases, errors.values(), strict=True):
        assert part in error if part else error == ""


def test_a_state_dict_loads_as_users_save_it(tmp_path):
    path = export(net(), tmp_path / "model.pt2", torch.randn(3, 4))
    trained = net()
    optimizer = torch.optim.Adam(trained.parameters())
    trained(torch.randn(9, 4)).sum().backward()
    optimizer.step()
    state = trained.state_dict()
    views = {
        key: x.t().contiguous().t() if x.dim() == 2 else torch.stack([x, x])[1]
        for key, x in state.items()
    }
    halves = {key: x.bfloat16() if x.is_floating_point() else x for key, x in state.items()}
    saved = {
        "ordered": state,
        "plain": dict(state),
        "views": views,
        "bf16": halves,
        "parameters": collections.OrderedDict(trained.state_dict(keep_vars=True)),
        "nested": {
            "step": 2**40,
            "model": state,
            "optimizer": optimizer.state_dict(),
            "loss": torch.ones(()),
        },
        "folder/pytorch_model.bin": state,
        "parts/a.bin": dict(list(state.items())[:3]),
        "parts/b.bin": dict(list(state.items())[3:]),
    }
    for name, value in saved.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save(value, tmp_path / name)
    torch.save(state, tmp_path / "protocol", pickle_protocol=5)
    index = {"weight_map": {key: "a.bin" if i < 3 else "b.bin" for i, key in enumerate(state)}}
    (tmp_path / "parts/pytorch_model.bin.index.json").write_text(json.dumps(index))
    names = {name.partition("/")[0] for name in saved} | {"protocol"}
    results = run_cases(tmp_path, {x: {"path": path, "pretrained": tmp_path / x} for x in names})
    for name, (result, _) in results.items():
        assert result.get("error") is None, name
        expected = halves if name == "bf16" else dict(state)
        torch.testing.assert_close(result["state"], expected, atol=0, rtol=0, check_dtype=False)


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_in_a_state_dict_runs_as_code(tmp_path):
    path = export(net(), tmp_path / "model.pt2", torch.randn(3, 4))
    state = net().state_dict()
    expected = {
        "code": ({**state, "x": Command(tmp_path / "made")}, "'posix.mkdir'"),
        "module": (net(), "'torch.nn.modules.container.Sequential'"),
        "list": (list(state.values()), "no state dict"),
        "two": ({"model": state, "ema": state}, "'ema.0.bias'"),
    }
    for name, (value, _) in expected.items():
        torch.save(value, tmp_path / name)
    errors = errors_of(tmp_path, {x: {"path": path, "pretrained": tmp_path / x} for x in expected})
    assert {name: text for name, text in errors.items() if expected[name][1] not in text} == {}
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("record", ["data.pkl", "models/model.json"])
def test_a_damaged_record_ends_no_rank(record, tmp_path):
    path = export(net(), tmp_path / "model.pt2", torch.randn(3, 4))
    torch.save(net().state_dict(), tmp_path / "state")
    draws = random.Random(0)

    def damage(name, data):
        at = draws.randrange(len(data))
        return (
            data[:at] + bytes([draws.randrange(128)]) + data[at + 1 :] if name == record else data
        )

    key, source = ("pretrained", tmp_path / "state") if record == "data.pkl" else ("path", path)
    cases = {i: {"path": path, key: rewritten(source, str(i), damage)} for i in range(100)}
    errors = [text for text in errors_of(tmp_path, cases).values() if text]
    assert errors
    assert [text for text in errors if not text.startswith("[shardine.load]")] == []
