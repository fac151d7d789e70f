"""The public names, which are kept from release to release."""

import importlib

import pytest

import shardine


@pytest.mark.parametrize("name", ["shardine", "shardine.optim", "shardine.testing"])
def test_a_module_shows_only_what_it_lists(name):
    module = importlib.import_module(name)
    shown = {key for key in vars(module) if not key.startswith("_")}
    assert shown - {"accelerate", "lightning", "transformers"} <= set(module.__all__)


def test_what_a_load_returns_has_a_public_name(tmp_path):
    shardine.save(tmp_path / "last", {"step": 1}, alone=True)
    result = shardine.load(tmp_path / "last", {"step": 0}, alone=True)
    assert type(result) is shardine.UnmatchedKeys
