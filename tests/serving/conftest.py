import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import xgboost

from keras_nodules import serving, tasks, zoo
from keras_nodules.models import mixed_link
from keras_nodules.zoo import introspection, model_directory

SMALL_MODEL_ARGS = {name: {"patches": [32]} for name in zoo.get_architecture("mp_afnet").members} | {
    "3ddcnn": {"depth": 26}
}
CLINICAL_FEATURES = ["age", "smoker"]


@contextlib.contextmanager
def use_shallow_cmixnet():
    """Builds CMixNet with 2 of the 20 identical blocks in its third stage, which would dominate the test time."""
    block = mixed_link.mixed_link_block

    def build_or_skip_block(x, *arguments, name, **options):
        return x if re.fullmatch(r"stage3_([3-9]|\d\d)", name) else block(x, *arguments, name=name, **options)

    with mock.patch.object(mixed_link, "mixed_link_block", build_or_skip_block):
        yield


@pytest.fixture(autouse=True)
def _shallow_cmixnet():
    with use_shallow_cmixnet():
        yield


def randomize_weights(network):
    """Assigns random weights that make every output depend on the input and are exact in float16."""
    rng = np.random.default_rng(1)
    for weight in network.weights:
        if weight.name == "kernel":
            weight.assign(rng.normal(0, np.prod(weight.shape[:-1]) ** -0.5, weight.shape).astype(np.float16))
        elif weight.name in ("gamma", "beta"):
            weight.assign(np.full(weight.shape, 1 if weight.name == "gamma" else 0.3))
    return network


def train_booster(members):
    columns = zoo.build("cmixnet_gbm", members=members, clinical=CLINICAL_FEATURES, include_top=False).output.shape[-1]
    rows = np.random.default_rng(0).normal(size=(2000, columns))
    settings = {"objective": "binary:logistic", "max_depth": 3, "nthread": 1}
    return xgboost.train(settings, xgboost.DMatrix(rows, rows.sum(axis=1) > 0), 40).save_raw("json").decode()


class Runs(dict):
    """A tiny untrained `network` and its run's `directory` by architecture, built on first access."""

    def __init__(self, root):
        self.root = root

    def __missing__(self, name):
        entry, directory, trees = zoo.get_architecture(name), self.root / name, ""
        directory.mkdir()
        card_fields = {
            "architecture": name,
            "task": entry.task,
            "tasks": list(tasks.get_task(entry.task).supported_tasks),
            "threshold": 0.05,
        }
        card_fields |= {"seen": [zoo.hash_series_uid("1.2.0")], "training_data": {"subsets": ["subset_of_jane_doe"]}}
        if entry.members:
            options = {"members": [self[member].network for member in entry.members]}
            card_fields["members"] = {member: zoo.card(self[member].directory).sha256 for member in entry.members}
            for member in entry.members:
                shutil.copytree(self[member].directory, directory / member)
            if entry.recipes["short"].trees:
                options |= {"booster": (trees := train_booster(options["members"])), "clinical": CLINICAL_FEATURES}
                card_fields["input"] = {"clinical": CLINICAL_FEATURES}
            network = zoo.build(name, **options)
        else:
            card_fields["model_args"] = {"width": 0.1} | SMALL_MODEL_ARGS.get(name, {})
            network = randomize_weights(zoo.build(name, **card_fields["model_args"]))
        card = introspection.add_network_metadata(network, zoo.Card(**card_fields, recipe={"name": "untrained"}))
        model_directory.write_card(model_directory.save_weights(network, card, directory, booster=trees), directory)
        self[name] = SimpleNamespace(network=network, directory=directory)
        return self[name]


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="session")
def find_example():
    """Returns a function that finds the only code block of docs/serving.md that contains `word`."""
    page = (Path(__file__).resolve().parents[2] / "docs" / "serving.md").read_text()

    def find_block(word):
        (block,) = (block for block in re.findall(r"```\w+\n(.*?)```", page, re.DOTALL) if word in block)
        return block

    return find_block


@pytest.fixture(scope="session")
def exports(runs, tmp_path_factory):
    """A `models` directory with an export of every architecture."""
    directory = tmp_path_factory.mktemp("served") / "models"
    with use_shallow_cmixnet():
        for name in zoo.names():
            serving.export(runs[name].directory, directory / name)
    return directory


@contextlib.contextmanager
def _reserve_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def closed_address():
    """A loopback address whose port is reserved but not listening."""
    with _reserve_port() as port:
        yield f"127.0.0.1:{port}"


@pytest.fixture(scope="session", params=["fake_server", "tensorflow_model_server"])
def server(request, find_example):
    """The `grpc` and `rest` addresses of a server for all exports, started as documented."""
    program = [sys.executable, Path(__file__).with_name("fake_server.py")]
    if request.param != "fake_server":
        program = [shutil.which(request.param) or pytest.skip(f"{request.param} is not on PATH")]
    exports = request.getfixturevalue("exports")
    subprocess.run(find_example("grep"), shell=True, check=True, cwd=exports.parent)
    config, log = exports.parent / "models.config", exports.parent / "server.log"
    config.write_text((exports / "models.config").read_text().replace('"/models/', f'"{exports}/'))
    with _reserve_port() as grpc, _reserve_port() as rest:
        flags = [f"--port={grpc}", f"--rest_api_port={rest}", f"--model_config_file={config}"]
    flags += re.findall(r"--enable_\w+", find_example("docker"))
    with log.open("w") as stderr:
        process = subprocess.Popen([*program, *flags], env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}, stderr=stderr)
    try:
        deadline = time.monotonic() + 1200
        while not _is_listening(rest):  # Both servers open this port last.
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.2)
        yield SimpleNamespace(grpc=f"127.0.0.1:{grpc}", rest=f"127.0.0.1:{rest}")
    finally:
        process.kill()
        process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
