"""Exports a model as a new version in a base directory, such as one that TF Serving watches."""

import importlib.util
import json
import logging
import os
import re
import tempfile
from pathlib import Path

from keras_nodules import storage, zoo
from keras_nodules.errors import UsageError
from keras_nodules.storage import PathLike
from keras_nodules.zoo import registry

FORMATS = ("saved_model", "onnx")
_CONFIG_FILE_NAME = "models.config"
# The server accepts only absolute paths, so `base_path` is the model directory of its Docker image. The entry is one
# line, so that grep can merge the files of several models.
_CONFIG_TEMPLATE = """\
model_config_list {{
  config {{ name: "{name}" base_path: {base_path} model_platform: "tensorflow" }}
}}
"""

_log = logging.getLogger(__name__)


def export(
    model: zoo.Model,
    output: PathLike,
    *,
    version: int | None = None,
    format: str = "saved_model",
    name: str | None = None,
) -> Path:
    """Writes `output/<version>` atomically and, for a SavedModel, `output/models.config` unless the user has edited it.

    Args:
        model: A zoo name, a training run, a `.keras` file or a Keras model.
        output: The model's base directory, a local path.
        version: The version number. The default is one above the highest in `output`, so that a running server
            switches to it.
        format: `saved_model`, or `onnx`, which needs the onnx extra.
        name: The name under which the model is served. The default is that of its architecture.

    Returns:
        The directory of the new version.

    Raises:
        UsageError: `version` is below 1 or already exists, `format` is unavailable, or `name` is invalid.
        InputError: The model cannot be loaded, or another export is writing to `output`.

    Example:
        >>> serving.export("nodule_net", "models/nodule_net")
        PosixPath('models/nodule_net/1')
    """
    card, base_directory = zoo.card(model), storage.require_local_path(output)
    if version is not None and (version < 1 or version in _list_versions(base_directory)):
        # A server never reloads a version, so replacing one would have no effect.
        raise UsageError(f"version must be at least 1 and must not exist in {base_directory}; received {version}")
    if format not in FORMATS:
        raise UsageError(f"format must be one of {', '.join(FORMATS)}; received {format!r}")
    if format == "onnx" and not importlib.util.find_spec("tf2onnx"):
        raise UsageError("format=onnx needs the onnx extra of keras-nodules")
    if (name := card.architecture if name is None else name) != registry.sanitize_name(name):
        raise UsageError(f"name must consist of letters, digits, - and inner _; received {name!r}")
    from keras_nodules import backend  # noqa: F401 - must be imported before Keras.

    if format == "onnx":
        from keras_nodules.serving.onnx_model import write_onnx_model as write_model
    else:
        from keras_nodules.serving.saved_model import write_saved_model as write_model

    with storage.OutputManifest(base_directory, "export").lock():
        # The server ignores a directory whose name is not a number.
        with (
            storage.translate_write_errors(base_directory),
            tempfile.TemporaryDirectory(prefix=".partial-", dir=base_directory) as temporary_directory,
        ):
            staging_directory = Path(temporary_directory, "model")
            write_model(model, card, staging_directory, name)
            version = version or max(_list_versions(base_directory), default=0) + 1
            version_directory = staging_directory.rename(base_directory / str(version))
        if format == "saved_model":
            _write_config(Path(os.path.abspath(base_directory)), name)  # noqa: PTH100 - a link keeps its name.
    return version_directory


def _write_config(base_directory: Path, model_name: str) -> None:
    path = base_directory / _CONFIG_FILE_NAME
    if path.exists() and not _is_generated_config(path):
        _log.info("%s was edited, so it is not overwritten", path)
    else:
        storage.write_bytes(path, _format_config(model_name, base_directory.name).encode())


def _format_config(model_name: str, directory_name: str) -> str:
    base_path = json.dumps(f"/models/{directory_name}", ensure_ascii=False)  # The text format has JSON's escapes.
    return _CONFIG_TEMPLATE.format(name=model_name, base_path=base_path)


def _is_generated_config(path: Path) -> bool:
    """Returns whether `path` is unchanged since an export wrote it. Users edit `base_path`, and merge several files."""
    text = path.read_text("utf-8", errors="replace")
    return any(
        text == _format_config(name, directory_name)
        for name in re.findall(r'name: "(.*?)"', text)
        for directory_name in (path.parent.name, name)  # Releases up to 0.3.0 wrote the model's name.
    )


def _list_versions(base_directory: Path) -> list[int]:
    return [int(path.name) for path in base_directory.glob("*") if path.name.isdecimal()]
