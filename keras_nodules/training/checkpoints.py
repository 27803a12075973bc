"""Stores the state of a run in RUN/checkpoint. Files are replaced atomically, so a killed run leaves none partial."""

import collections
import io
import json
import re
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_nodules import storage, zoo
from keras_nodules.errors import InputError, UsageError
from keras_nodules.storage import AnyPath
from keras_nodules.training import config

FORMAT_VERSION = 2
DIRECTORY_NAME = "checkpoint"
_SETTINGS_PATH = f"{DIRECTORY_NAME}/settings.json"
_SETTING_LABELS = {"layers": "architecture", "data": "data set", "request": "set of recipe options"}


class Checkpoints:
    """The checkpoint files of one run.

    Args:
        output: The run directory.
        settings: All values that must be unchanged for the run to resume.
        is_writable: False on a worker that is not the chief, where saving does nothing.

    Raises:
        UsageError: If `output` has a checkpoint with other `settings`, or a model without a checkpoint.
    """

    def __init__(self, output: AnyPath, settings: dict[str, Any], *, is_writable: bool = True) -> None:
        self.output, self.is_writable, self._directory = output, is_writable, output / DIRECTORY_NAME
        self._settings = json.loads(json.dumps(settings))
        if stored := read_settings(output):
            if changed_keys := [key for key, value in self._settings.items() if stored.get(key, value) != value]:
                raise build_mismatch_error(output, changed_keys)
        elif (output / zoo.CARD_FILENAME).exists():
            raise UsageError(f"output={output} contains a model without a checkpoint; pass a new output directory")

    def require_architecture(self, architecture_hash: str) -> None:
        """Adds the architecture to the settings. A custom builder can change without changing any weight's shape.

        Args:
            architecture_hash: The hash of the network's configuration.

        Raises:
            UsageError: If the checkpoint stores another hash.
        """
        self._settings["layers"] = architecture_hash
        if read_settings(self.output).get("layers", architecture_hash) != architecture_hash:
            raise build_mismatch_error(self.output, ["layers"])

    def save_arrays(self, name: str, arrays: dict[str, Any]) -> None:
        """Writes the settings and one `.npz` file.

        Args:
            name: The stem of the file.
            arrays: Its content, by key.
        """
        if self.is_writable:
            storage.write_json(self.output / _SETTINGS_PATH, {"format_version": FORMAT_VERSION} | self._settings)
            with storage.write_atomically(self._directory / f"{name}.npz") as temporary_path:
                np.savez(temporary_path, **arrays)

    def load_arrays(self, name: str) -> dict[str, np.ndarray] | None:
        """Reads one `.npz` file.

        Args:
            name: The stem of the file.

        Returns:
            Its arrays by key, or None if it does not exist.

        Raises:
            InputError: If the file is corrupt.
        """
        path = self._directory / f"{name}.npz"
        if not path.exists():
            return None
        try:
            return dict(np.load(io.BytesIO(path.read_bytes()), allow_pickle=False))
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(path, f"the checkpoint is damaged ({error})") from error

    def save_variables(self, variables: Sequence[keras.Variable], step_count: int, name: str = "variables") -> None:
        """Writes the values of `variables`.

        Args:
            variables: Model and optimizer variables.
            step_count: The number of completed steps.
            name: The stem of the file.

        Raises:
            InputError: If a value is not finite. The previous file is kept.
        """
        arrays = {key: variable.numpy() for key, variable in _index_variables(variables).items()}
        # The loss is computed before the update, so it can be finite when the updated weights are not.
        if not all(np.isfinite(values).all() for values in arrays.values()):
            raise InputError(self.output, f"the weights are not finite at step {step_count}; lower learning_rate")
        self.save_arrays(name, arrays | {"steps": step_count})

    def restore_variables(self, variables: Sequence[keras.Variable], name: str = "variables") -> int:
        """Assigns the stored values to `variables`.

        Args:
            variables: Model and optimizer variables.
            name: The stem of the file.

        Returns:
            The number of completed steps, or 0 if there is no checkpoint.

        Raises:
            UsageError: If the stored names or shapes differ from those of `variables`.
        """
        arrays, variables_by_key = self.load_arrays(name), _index_variables(variables)
        if arrays is None:
            return 0
        step_count = int(arrays.pop("steps"))
        if "0" in arrays and len(arrays) == len(variables_by_key):  # Format 1 keyed variables by index.
            arrays = dict(zip(variables_by_key, arrays.values(), strict=True))
        expected_shapes = {key: tuple(variable.shape) for key, variable in variables_by_key.items()}
        if {key: array.shape for key, array in arrays.items()} != expected_shapes:
            raise build_mismatch_error(self.output, ["layers"])
        for key, variable in variables_by_key.items():
            variable.assign(arrays[key])
        return step_count


def read_settings(output: AnyPath) -> dict[str, Any]:
    """Reads the settings of a run, migrated to the current format.

    Args:
        output: The run directory.

    Returns:
        The settings, or an empty dict if there is no checkpoint.

    Raises:
        InputError: If the file is corrupt, or has a newer format.
    """
    if not (path := output / _SETTINGS_PATH).exists():
        return {}
    try:
        settings = json.loads(path.read_bytes())
        version = settings["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(path, f"the checkpoint is damaged ({error})") from error
    storage.check_format_version(path, version, FORMAT_VERSION)
    settings = _migrate_version_1(settings) if version == 1 else settings
    return settings | {"recipe": config.normalize_serialized_recipe(settings["recipe"])}


def build_mismatch_error(output: AnyPath, changed_keys: Iterable[str]) -> UsageError:
    """Builds the error for a run that cannot resume.

    Args:
        output: The run directory.
        changed_keys: The keys of the settings that differ from the stored ones.

    Returns:
        An error that names those settings.
    """
    labels = ", ".join(_SETTING_LABELS.get(key, f"{key} setting") for key in changed_keys)
    return UsageError(f"the checkpoint in output={output} has a different {labels}; pass a new output directory")


def _index_variables(variables: Sequence[keras.Variable]) -> dict[str, keras.Variable]:
    """Keys variables by path and occurrence, without the counters that Keras appends to unnamed layers per build."""
    variables_by_key, occurrences = {}, collections.Counter[str]()
    for variable in variables:
        path = re.sub(r"_\d+(?=[/_]|$)", "", variable.path)
        variables_by_key[f"{path}#{occurrences[path]}"] = variable
        occurrences[path] += 1
    return variables_by_key


def _migrate_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored three options inside the recipe, and did not store the requested recipe name or overrides."""
    recipe = dict(settings["recipe"])
    options = {name: recipe.pop(name) for name in ("seed", "freeze", "mixed_precision")}
    return settings | options | {"recipe": recipe, "teacher": None, "init": (settings["init"] or {}).get("sha256")}
