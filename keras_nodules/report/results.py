"""Reads a results directory, and checks that a run may write to it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from keras_nodules import storage
from keras_nodules.errors import UsageError
from keras_nodules.jobs import result_entries
from keras_nodules.report import table_export
from keras_nodules.store import Outcome, Store, exports, migration, open_store


class Results:
    """Reads the results in a directory of any release, also during a run. It changes nothing there.

    Args:
        directory: The results directory.

    Example:
        >>> for outcome in report.Results("results").outcomes():
        ...     print(outcome.id, outcome.status)
    """

    def __init__(self, directory: storage.PathLike) -> None:
        self._store = Store(directory)

    def outcomes(self) -> list[Outcome]:
        """Returns the outcome of every scan, in the order of the tables."""
        if not self._store.path.exists():
            return migration.list_legacy_outcomes(self._store.directory)
        with self._store.transaction(read_only=True):
            return [record.outcome for record in self._store.iter_scans()]


def open_output(
    directory: storage.PathLike,
    settings: Mapping[str, Any],
    scan_ids: Iterable[str] = (),
    *,
    has_clinical: bool = False,
    has_comparisons: bool = False,
) -> Store:
    """Opens a results directory for a run. A directory without results is not changed if it is rejected.

    Args:
        directory: The results directory.
        settings: The run's settings. They must equal those of the latest result and of the results of `scan_ids`.
        scan_ids: The scans that the run will process.
        has_clinical: Whether the run writes clinical.csv.
        has_comparisons: Whether the run writes changes.csv and changes.html.

    Returns:
        The directory's store.

    Raises:
        UsageError: A table's name is taken by a file of the user's, or the settings differ.
    """
    store, names = Store(directory), table_export.list_filenames(has_clinical, has_comparisons)
    if store.path.exists() or next(result_entries.iter_legacy_entries(store.directory), None):
        untracked_paths = exports.list_untracked(open_store(directory), names)
    else:
        untracked_paths = [path for name in names if exports.has_content(path := store.directory / name)]
    if untracked_paths:
        raise UsageError(f"{untracked_paths[0]}: this command did not write it; move it, or use another output")
    rows = open_store(directory).query(
        """SELECT settings FROM results WHERE written = (SELECT max(written) FROM results)
        UNION SELECT settings FROM results WHERE scan_id IN (SELECT value FROM json_each(?))""",
        json.dumps(list(scan_ids)),
    )
    for row in rows:
        storage.require_same_settings(directory, json.loads(row["settings"]), settings)
    return store
