"""Writes an evaluation's output directory: metrics.json, the plots and the tables."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_nodules import storage
from keras_nodules.storage import PathLike

_WRITER = "evaluate"
METRICS_FILENAME = "metrics.json"
_METRICS_KEY_BY_PLOT = {"froc.png": "froc", "roc.png": "classification"}
_OPTIONAL_FILENAMES = [
    *_METRICS_KEY_BY_PLOT,
    *("nodules.csv", "false_positives.csv", "subgroups.csv", "errors.html", "comparison.csv", "comparison.md"),
]


def get_display_names(paths: Sequence[PathLike]) -> list[str]:
    """Returns the file name of each of `paths`, with only as many parent directories as make the names distinct."""
    path_parts = [Path(path).resolve().parts[1:] for path in paths]
    depth = 1
    while len({parts[-depth:] for parts in path_parts}) < len(set(path_parts)):
        depth += 1
    return ["/".join(parts[-depth:]) for parts in path_parts]


def write_result(
    output_directory: PathLike,
    result: dict[str, Any],
    input_paths: Mapping[str, Sequence[PathLike]],
    *,
    settings: Mapping[str, Any] | None = None,
    file_writers: Mapping[str, Callable[[Path], None]] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes metrics.json and further files, and deletes an earlier result's other files.

    Args:
        output_directory: A local directory.
        result: The content of metrics.json.
        input_paths: The input files by flag. Their contents are not compared, because a results directory grows.
        settings: Further options that identify the result.
        file_writers: For each further file's name, a function that writes it to a path.
        overwrite: Whether to replace a result of another task, other `settings` or other `input_paths`.

    Raises:
        UsageError: If the directory holds such a result, or a file to replace that `evaluate` did not write.
    """
    directory, file_writers = storage.require_local_path(output_directory), file_writers or {}
    fingerprints = {flag: _compute_paths_fingerprint(paths, directory) for flag, paths in input_paths.items()}
    untracked = storage.OutputManifest(directory, _WRITER, _is_legacy_file).list_untracked(_OPTIONAL_FILENAMES)
    stale_names = [
        name for name in _OPTIONAL_FILENAMES if name not in file_writers and directory / name not in untracked
    ]
    with storage.acquire_output(
        directory,
        _WRITER,
        [METRICS_FILENAME, *file_writers, *stale_names],
        is_legacy_file=_is_legacy_file,
        settings={"task": result["task"], **fingerprints, **(settings or {})},
        overwrite=overwrite,
    ):
        for name, write_file in file_writers.items():
            write_file(directory / name)
        storage.write_json(directory / METRICS_FILENAME, result)
        for name in stale_names:
            (directory / name).unlink(missing_ok=True)


def _compute_paths_fingerprint(paths: Sequence[PathLike], directory: Path) -> str:
    """Distinguishes files of the same name, such as two runs' candidates.csv, without storing their paths."""
    relative_paths = [os.path.relpath(Path(path).resolve(), directory.resolve()) for path in paths]
    return f"{', '.join(get_display_names(paths))} ({storage.hash_text(repr(relative_paths))[:6]})" if paths else "none"


def _is_legacy_file(path: Path) -> bool:
    """Returns whether release 0.2.0, which kept no output manifest, wrote `path`."""
    if path.name not in (METRICS_FILENAME, *_METRICS_KEY_BY_PLOT):
        return False
    try:
        result = json.loads(path.with_name(METRICS_FILENAME).read_bytes())
    except OSError, ValueError:
        return False
    required_keys = {"format_version", "task", "warnings", "inputs", _METRICS_KEY_BY_PLOT.get(path.name, "task")}
    return isinstance(result, dict) and required_keys <= result.keys()
