"""Publishes exported files, and tracks them by hash so that no file of the user's is overwritten."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from keras_nodules import storage
from keras_nodules.store.database import Database

REPORTS_DIRECTORY, CHANGES_DIRECTORY = "reports", "changes"
PRIVATE_SUFFIX, PRIVATE_MODE = ".dcm", 0o600  # DICOM objects hold the patient's name.

_log = logging.getLogger(__name__)


def get_file_stem(scan_id: str) -> str:
    """Returns a portable file stem for `scan_id`. Its hash distinguishes ids that have the same case-folded slug."""
    # Only a UID keeps its dots, since Windows reserves names such as "con.anything".
    slug = scan_id if re.fullmatch(r"[0-9][0-9.]*", scan_id) else "-".join(re.findall(r"[A-Za-z0-9]+", scan_id))
    return f"{slug[:70] or 'scan'}_{storage.hash_json(scan_id)[:12]}"


def list_untracked(database: Database, names: Iterable[str]) -> list[Path]:
    """Returns the non-empty files among `names`, relative to the results directory, that were never exported."""
    paths = [database.directory / name for name in names if _get_hashes(database, name) is None]
    return list(filter(has_content, paths))


def has_content(path: Path) -> bool:
    """Returns whether `path` exists, and is not an empty file."""
    return path.exists() and path.stat().st_size > 0


def publish_files(database: Database, staged_paths: Mapping[str, Path | None], scan_id: str | None = None) -> None:
    """Moves staged files into the results directory.

    An export that was edited since is first renamed to `NAME.edited-N.SUFFIX`. A file that was never exported is left
    unchanged, and its replacement is dropped with a warning.

    Args:
        database: The results database.
        staged_paths: The new content of each file, or None to delete it, by its path in the results directory.
        scan_id: The scan that the files belong to, or None for the cohort's tables.
    """
    rows, moves = [], []
    for name, staged_path in staged_paths.items():
        path, tracked_hashes = database.directory / name, _get_hashes(database, name)
        if tracked_hashes is None and (has_content(path) or not staged_path):
            if staged_path:
                _log.warning("%s was not written, because another program's file has that name", _describe(name))
            continue
        current_hash = storage.hash_file(path) if has_content(path) else None
        new_hash = staged_path and storage.hash_file(staged_path)
        if current_hash and current_hash not in (tracked_hashes or ()):
            _move_aside(path)
            _log.warning("%s was edited, and that copy now has `.edited` in its name", _describe(name))
            current_hash = None
        rows.append((name, scan_id, new_hash, current_hash))
        if not new_hash or new_hash != current_hash:
            moves.append((staged_path, path))
    with database.transaction() as connection:
        connection.executemany("REPLACE INTO exports VALUES (?, ?, ?, ?)", rows)
    for staged_path, path in moves:
        if staged_path:
            if path.suffix == PRIVATE_SUFFIX:
                staged_path.chmod(PRIVATE_MODE)
            path.parent.mkdir(parents=True, exist_ok=True)
            staged_path.replace(path)
        else:
            path.unlink(missing_ok=True)
            if path.parent.parent == database.directory / CHANGES_DIRECTORY:
                with contextlib.suppress(OSError):  # It still has other files.
                    path.parent.rmdir()
    with database.transaction() as connection:
        connection.executemany("DELETE FROM exports WHERE name = ?", [row[:1] for row in rows if not row[2]])


def list_exports(database: Database, scan_id: str | None) -> list[str]:
    """Returns the relative paths of the files that were exported for `scan_id`, or for the cohort if it is None."""
    return [row["name"] for row in database.query("SELECT name FROM exports WHERE scan_id IS ?", scan_id)]


def has_missing_exports(database: Database, scan_id: str | None) -> bool:
    """Returns whether one of the files of `list_exports` was deleted."""
    return not all((database.directory / name).exists() for name in list_exports(database, scan_id))


def _get_hashes(database: Database, name: str) -> tuple[str | None, ...] | None:
    rows = database.query("SELECT sha256, previous_sha256 FROM exports WHERE name = ?", name)
    return tuple(rows[0]) if rows else None


def _describe(name: str) -> str:
    """Omits the file name of a scan's report, which may contain a patient's name."""
    return f"a {Path(name).suffix} file in {Path(name).parts[0]}/" if "/" in name else name


def _move_aside(path: Path) -> None:
    stem = re.sub(r"(\.[a-z]\w*)+$", "", path.name)  # A UID contains dots too.
    suffix = path.name.removeprefix(stem)
    candidates = (path.with_name(f"{stem}.edited-{number}{suffix}") for number in itertools.count(1))
    path.rename(next(candidate for candidate in candidates if not candidate.exists()))
