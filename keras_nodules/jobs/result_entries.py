"""Lists the scans of a results directory of any release without parsing their findings, for packages below `cad`."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from keras_nodules import storage
from keras_nodules.errors import InputError
from keras_nodules.tables import results_database

_ENTRIES_PATH = Path(storage.METADATA_DIRECTORY, "scans")
FINDINGS_FORMAT_VERSION = 2
_ENTRY_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class ProcessedScan:
    """A scan that a results directory lists.

    Attributes:
        id: The scan's id.
        identifiers: Its patient identifiers by column. Empty unless they were requested.
        origin: The fields of its `source_index.Origin`, or None if they are unknown.
    """

    id: str
    identifiers: Mapping[str, str]
    origin: Mapping[str, Any] | None


def list_processed_scans(directory: Path) -> list[ProcessedScan]:
    """Lists the scans of a results directory.

    Args:
        directory: Any path.

    Returns:
        The scans. Empty if `directory` is not a results directory.

    Raises:
        InputError: The stored results are damaged, or have a newer format.
    """
    if not (path := directory / results_database.FILE_NAME).exists():
        return [
            ProcessedScan(entry["outcome"]["id"], entry["outcome"]["identifiers"], entry["notes"].get("origin"))
            for entry in iter_legacy_entries(directory)
        ]
    with results_database.connect(path) as connection:
        rows = connection.execute("SELECT id, identifiers, metadata -> 'origin' FROM scans ORDER BY position")
        return [ProcessedScan(row[0], json.loads(row[1]), json.loads(row[2])) for row in rows]


def iter_legacy_entries(directory: Path) -> Iterator[dict[str, Any]]:
    """Reads the scans of a directory that has no database: from release 0.3.0's entries, or else from findings.json.

    Args:
        directory: Any path.

    Yields:
        Each scan in the entry format of 0.3.0, with `outcome`, `listed`, `written` and `notes`, in row order.

    Raises:
        InputError: An entry is damaged, or has a newer format.
    """
    entries_directory, findings_path = directory / _ENTRIES_PATH, directory / "findings.json"
    # Deleting all visible files was the documented way to reset a directory.
    if entries_directory.is_dir() and (findings_path.exists() or (directory / "reports").exists()):
        paths = sorted(entries_directory.glob("[!.]*.json"), key=lambda path: _read_entry(path)["listed"])
        yield from map(_read_entry, paths)
        return
    try:
        content = json.loads(findings_path.read_bytes())
        version, rows = int(content["format_version"]), content["scans"]
    except OSError, KeyError, TypeError, ValueError:
        return
    storage.check_format_version(findings_path, version, FINDINGS_FORMAT_VERSION)
    for index, row in enumerate(rows):
        outcome = {"id": row["seriesuid"], "status": row["status"], "reason": row["reason"]}
        outcome |= {"identifiers": row.get("identifiers", {}), "findings": row if "findings" in row else None}
        yield {"outcome": outcome, "listed": index, "written": index, "notes": {}}


def _read_entry(path: Path) -> dict[str, Any]:
    try:
        entry = json.loads(path.read_bytes())
        storage.check_format_version(path, entry["format_version"], _ENTRY_FORMAT_VERSION)
        return {name: entry[name] for name in ("outcome", "listed", "written", "notes")}
    except storage.FormatVersionError:
        raise
    except KeyError, TypeError, ValueError:
        raise InputError(path, "this entry is damaged; delete it, and run `scan` on its scan again") from None
