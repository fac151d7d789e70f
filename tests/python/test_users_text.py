"""A name with control characters never reaches the terminal as it is."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import shardine
from ranks import run_ranks
from shardine._command import main

NAME = "a\033[2J\x9b\u202e层"
SHOWN = r"a\x1b[2J\x9b\u202e层"


def describe_a_model():
    model = nn.Sequential(OrderedDict({NAME: nn.Linear(2, 2)}))
    shardine.fully_shard(model[0])
    assert f"\n{SHOWN} " in shardine.describe(shardine.fully_shard(model))


def test_describe_escapes_a_units_name():
    run_ranks(describe_a_model, {}, 1, "shared")


def test_an_error_escapes_a_path_and_an_entrys_name(tmp_path):
    shardine.save(tmp_path / NAME, {"step": 1})
    with pytest.raises(RuntimeError) as error:
        shardine.load(tmp_path / NAME, {NAME: torch.ones(1)})
    assert SHOWN in str(error.value)
    assert str(error.value).isprintable()


def test_the_command_names_what_it_exported_to_a_file_url(tmp_path, capsys):
    shardine.save(tmp_path / "saved", {"model": nn.Linear(2, 2)})
    assert main(["export", str(tmp_path / "saved"), f"file://{tmp_path}/{NAME}"]) == 0
    assert capsys.readouterr().out.endswith(f"{SHOWN} now holds model.safetensors\n")


def test_the_command_escapes_its_arguments(tmp_path, capsys):
    assert main(["inspect", str(tmp_path / NAME)]) == 1
    with pytest.raises(SystemExit):
        main(["inspect", "a", NAME])
    assert capsys.readouterr().err.count(SHOWN) == 2


def test_the_commands_tables_show_a_name_in_full_and_not_as_markup(tmp_path, capsys):
    name = "[bold]x[/] :smile: " + "long " * 40 + "end"
    shardine.save(tmp_path / "saved", {name: torch.ones(1)})
    assert main(["inspect", str(tmp_path / "saved")]) == 0
    assert f"\n{name}  " in capsys.readouterr().out
