"""What `dir`, `help` and the `zoo` command show."""

import inspect
import re

import pytest

import keras_nodules
from keras_nodules import zoo


def test_dir_lists_only_the_public_names():
    names = dir(keras_nodules)
    assert {"analyze", "compare", "zoo", "__version__"} <= set(names) and not {"Any", "importlib"} & set(names)
    assert "detector" in inspect.signature(keras_nodules.analyze).parameters


@pytest.mark.parametrize("name", [name for name in dir(keras_nodules) if not name.startswith("_")])
def test_signature_resolves_for_every_public_callable(name):
    member = getattr(keras_nodules, name)
    members = [value for key, value in vars(member).items() if not key.startswith("_")]
    members += [value for cls in members if inspect.isclass(cls) for value in vars(cls).values()]
    functions = [value for value in [member, *members] if inspect.isfunction(value)]
    assert [inspect.signature(function) for function in functions]


def test_zoo_command_separates_its_columns(run_command):
    _, stdout, _ = run_command("zoo")
    rows = {row[0]: row for row in (re.split(r"\s{2,}", line) for line in stdout.splitlines())}
    assert rows.keys() >= set(zoo.names())
    assert rows["cmixnet_detector"][1:4] == ["detection", "551,753", "0.333"]
    assert rows["3ddcnn"][1:3] == ["candidates, malignancy", "1,425,518"]
