"""`hf://` through the real client, against a loopback server with the Hub's read API. Nothing is uploaded."""

import os
import threading

import flask
import numpy as np
import pytest
from werkzeug.serving import make_server

from keras_nodules import zoo
from keras_nodules.errors import UsageError
from keras_nodules.zoo import model_directory


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The directory that the server publishes as the repository `lab/model`."""
    app, directory = flask.Flask(__name__), tmp_path / "repository"

    @app.get("/api/models/lab/model")
    @app.get("/api/models/lab/model/revision/main")
    def get_repository():
        return {"id": "lab/model"}

    @app.get("/api/models/lab/model/tree/main", defaults={"subdirectory": ""})
    @app.get("/api/models/lab/model/tree/main/<path:subdirectory>")
    def list_files(subdirectory):
        return [
            {"type": "directory" if path.is_dir() else "file", "size": path.stat().st_size, "oid": "0"}
            | {"path": path.relative_to(directory).as_posix()}
            for path in (directory / subdirectory).iterdir()
        ]

    @app.get("/lab/model/resolve/main/<path:filename>")
    def download_file(filename):
        return flask.send_from_directory(directory, filename)

    app.register_error_handler(404, lambda _: ("", 404, {"X-Error-Code": "RepoNotFound"}))
    server = make_server("127.0.0.1", 0, app)
    endpoint = f"http://127.0.0.1:{server.port}"
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    settings = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    for name, value in (settings | {"NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    constants = pytest.importorskip("huggingface_hub.constants", reason="needs the io extra")
    assert endpoint == constants.ENDPOINT, "the client reads HF_ENDPOINT when it is imported"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield directory
    server.shutdown()


def test_load_reads_a_run_from_a_repository_or_its_subdirectory(repository):
    for directory in (repository, repository / "runs" / "first"):
        model_directory.copy_model(zoo.get_model_directory("baseline_cnn"), directory)
    patches = np.random.default_rng(0).normal(-500, 300, (2, 48, 48, 48, 1))
    for url in ("hf://lab/model", "hf://lab/model@main/runs/first"):
        assert zoo.card(url) == zoo.card("baseline_cnn")
        np.testing.assert_array_equal(zoo.load(url)(patches), zoo.load("baseline_cnn")(patches))
    with pytest.raises(UsageError, match="received 'hf://lab/missing'"):
        zoo.card("hf://lab/missing")
