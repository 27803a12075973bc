"""Creates a results database, and imports what releases 0.2.0 and 0.3.0 stored in the directory.

The database is built under a temporary name and then renamed, so a kill leaves the earlier state intact. The import
also restores a copy of a directory that has only the exports.
"""

import contextlib
import dataclasses
import datetime
import json
import shutil
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import filelock
import pydicom

from keras_nodules import __version__, clinical, storage
from keras_nodules.cad import Finding
from keras_nodules.errors import InputError, UsageError
from keras_nodules.jobs import result_entries
from keras_nodules.store import exports, legacy_pages, serialization
from keras_nodules.store.records import SERVICE_DIRECTORY, Outcome, ScanMetadata, ScanRecord, get_instance_reference
from keras_nodules.store.results import Store
from keras_nodules.tables import results_database
from keras_nodules.tables.scan_inputs import sanitize_id

_APPLICATION_ID = 0x4B4E4F44  # As in schema.sql.
_SERVICE_DATABASE_PATH = Path(SERVICE_DIRECTORY, "ledger.sqlite")
_CANDIDATE_HEADER = b"seriesuid,coordX,coordY,coordZ,probability,diameter_mm"
# The prefix by which each table is recognized in a directory without output manifests.
_TABLE_PREFIXES = {
    "findings.csv": _CANDIDATE_HEADER,
    "candidates.csv": _CANDIDATE_HEADER,
    "scans.csv": b"seriesuid,status,",
    "clinical.csv": b"seriesuid,name,value,",
    "changes.csv": b"seriesuid,prior_seriesuid,",
    "findings.json": b"{",
    "index.html": b"<!doctype html>",
    "changes.html": b"<!doctype html>",
}
_REPORT_SUFFIXES = (".html", ".mrk.json", ".nii.gz", ".seg.dcm", ".sr.dcm")


def open_store(directory: storage.PathLike) -> Store:
    """Opens the database of a results directory, and first creates it or migrates to it if there is none.

    Args:
        directory: A local directory. It is created if it does not exist.

    Returns:
        The store.

    Raises:
        UsageError: Another program's file has the database's name.
        InputError: The stored results are damaged or have a newer format, or an earlier release is using them.

    Example:
        >>> print(open_store("results").count_priorities())
    """
    store = Store(directory)
    if not exports.has_content(store.path):
        with storage.translate_write_errors(store.directory), _lock_migration(store):
            if not exports.has_content(store.path):
                _create_database(store)
    if not storage.has_header(store.path, b"SQLite") or store.query("PRAGMA application_id")[0][0] != _APPLICATION_ID:
        raise UsageError(f"{store.path}: this is not a results database; move it, or use another output")
    if store.get_property("software") != __version__:
        with _lock_migration(store), store.keep_open():
            _finish_upgrade(store)
    return store


def list_legacy_outcomes(directory: Path) -> list[Outcome]:
    """Returns the outcomes in a `directory` that has no database, without migrating it."""
    return list(map(_parse_outcome, result_entries.iter_legacy_entries(directory)))


def _lock_migration(store: Store) -> filelock.BaseFileLock:
    return filelock.FileLock(store.directory / storage.METADATA_DIRECTORY / "migration.lock")


def _create_database(store: Store) -> None:
    staged = Store(store.directory, f"{storage.METADATA_DIRECTORY}/migration.sqlite")
    # The log of a deleted database would be replayed into the new one.
    for path in [
        *staged.path.parent.glob(f"{staged.path.name}*"),
        *store.directory.glob(f"{store.path.name}-[ws][ah][lm]"),
    ]:
        path.unlink()
    with store.lock(), staged.keep_open() as connection:
        connection.executescript(f"BEGIN; {resources.read_text(__package__, 'schema.sql')} COMMIT;")
        with staged.transaction():
            _import_directory(staged)
        connection.execute("PRAGMA journal_mode = WAL").fetchall()
    staged.path.replace(store.path)


def _finish_upgrade(store: Store) -> None:
    """Deletes the imported state, and derives the conclusions again by this release's rules. It can be repeated."""
    metadata_directory = store.directory / storage.METADATA_DIRECTORY
    changes_metadata = (store.directory / exports.CHANGES_DIRECTORY).glob(f"*/{storage.METADATA_DIRECTORY}")
    for path in [metadata_directory / "scans", metadata_directory / "reports", *changes_metadata]:
        shutil.rmtree(path, ignore_errors=True)
    for path in [
        *store.directory.glob(f"{_SERVICE_DATABASE_PATH}*"),
        metadata_directory / "results.json",
        metadata_directory / "compare.json",
    ]:
        path.unlink(missing_ok=True)
    if store.get_property("software"):
        for row in store.query("SELECT id FROM scans"):
            store.refresh_scan(row["id"])
    store.set_property("software", __version__)


def _import_directory(store: Store) -> None:
    service_rows = _import_service_database(store)
    _import_readings(store)
    exported_categories = {}
    for entry in result_entries.iter_legacy_entries(store.directory):
        outcome = _parse_outcome(entry)
        _import_scan(store, outcome, entry["notes"], service_rows.get(outcome.id))
        store.execute("UPDATE results SET written = ? WHERE scan_id = ?", entry["written"], outcome.id)
        exported_categories[outcome.id] = outcome.findings is not None and outcome.findings.lung_rads
    if not exported_categories:
        return
    for scan_id in exported_categories:
        _import_comparison(store, scan_id, is_pinned=not (row := service_rows.get(scan_id)) or not row["prior"])
    store.execute("UPDATE comparisons SET is_stale = false")
    store.execute("UPDATE scans SET follow_up_due = false")
    for record in store.iter_scans():
        _import_scan_exports(store, record.id)
        if (service_row := service_rows.get(record.id)) and service_row["series"] and service_row["has_destination"]:
            _import_delivery(store, record, service_row["series"])
        # Reports that 0.3.0 left without their comparison stay stale, and the next run exports them again.
        if record.conclusion and record.conclusion.lung_rads == exported_categories[record.id]:
            store.execute("UPDATE scans SET exported_hash = content_hash WHERE id = ?", record.id)
    hashes = _read_manifest(store.directory, "results") | _read_manifest(store.directory, "compare")
    for name, prefix in _TABLE_PREFIXES.items():
        if name in hashes or storage.has_header(store.directory / name, prefix):
            _track_export(store, name, None, hashes.get(name))


def _parse_outcome(entry: Mapping[str, Any]) -> Outcome:
    fields = entry["outcome"] | {"id": sanitize_id(entry["outcome"]["id"])}
    findings = fields["findings"] and serialization.from_dict(fields["findings"] | {"seriesuid": fields["id"]})
    return Outcome(**fields | {"findings": findings})


def _import_scan(
    store: Store, outcome: Outcome, notes: Mapping[str, Any], service_row: Mapping[str, Any] | None
) -> None:
    if (findings := outcome.findings) is None:
        store.save_status(outcome.id, outcome.status, outcome.reason, outcome.identifiers)
        return
    metadata = ScanMetadata(origin=notes.get("origin"), needs_indexing="origin" in notes)
    if service_row:
        is_received = service_row["study"] is not None
        metadata = dataclasses.replace(
            metadata,
            header_patient=service_row["patient"],
            header_study=service_row["study"] if is_received and service_row["study"] != "images" else None,
            header_date=service_row["day"] and datetime.date.fromordinal(service_row["day"]).isoformat(),
            slice_count=service_row["slices"] or None,
            inbox_path=f"{SERVICE_DIRECTORY}/inbox/{service_row['study']}/{service_row['series']}"
            if is_received
            else None,
        )
    page_path = store.directory / exports.REPORTS_DIRECTORY / f"{exports.get_file_stem(outcome.id)}.html"
    store.save_result(
        findings,
        identifiers=outcome.identifiers,
        metadata=metadata,
        images=legacy_pages.read_scan_images(page_path, findings),
        settings=notes.get("settings"),
    )


def _import_comparison(store: Store, scan_id: str, *, is_pinned: bool) -> None:
    """Moves a comparison out of the scan's findings. `compare` stored no patient or date, so its pairs are pinned."""
    directory = store.directory / exports.CHANGES_DIRECTORY / exports.get_file_stem(scan_id)
    record = store.get_scan(scan_id)
    if not record or record.findings is None:
        return
    try:
        changes = serialization.read_changes(directory / "changes.json")
    except storage.FormatVersionError:
        raise
    except InputError:  # It is missing or damaged. The findings then keep any category that it gave them.
        return
    if [finding.position_mm for finding in changes.findings] != [finding.position_mm for finding in record.findings]:
        return
    findings = dataclasses.replace(record.findings, followed=None)
    content = serialization.to_dict(findings.replace_findings(list(map(_remove_follow_up, findings))))
    store.execute("UPDATE results SET findings = ? WHERE scan_id = ?", json.dumps(content), scan_id)
    store.save_comparison(scan_id, changes, legacy_pages.read_comparison_images(directory / "index.html", changes))
    if is_pinned and store.get_scan(changes.prior_id):
        store.pin_prior(scan_id, (changes.prior_id, changes.days))


def _remove_follow_up(finding: Finding) -> Finding:
    nodule = finding.to_nodule()
    category = clinical.lung_rads(nodule.size_mm, nodule.types, nodule.core_mm)
    return dataclasses.replace(finding, change=None, tracking_uid=None, lung_rads=category)


def _import_scan_exports(store: Store, scan_id: str) -> None:
    stem = exports.get_file_stem(scan_id)
    report_stem, changes_directory = f"{exports.REPORTS_DIRECTORY}/{stem}", f"{exports.CHANGES_DIRECTORY}/{stem}"
    names = [report_stem + suffix for suffix in _REPORT_SUFFIXES]
    names += [f"{changes_directory}/{name}" for name in ("changes.csv", "changes.json", "index.html")]
    hashes: dict[str, str | None] = dict.fromkeys(names) | _read_manifest(store.directory, report_stem)
    for name, sha256 in _read_manifest(store.directory / changes_directory, "comparison").items():
        hashes[f"{changes_directory}/{name}"] = sha256
    for name, sha256 in hashes.items():
        _track_export(store, name, scan_id, sha256)


def _import_delivery(store: Store, record: ScanRecord, series_key: str) -> None:
    """Records the exported SR as sent, so that only a changed conclusion is sent, and names it as its predecessor."""
    path = store.directory / exports.REPORTS_DIRECTORY / f"{exports.get_file_stem(record.id)}.sr.dcm"
    with contextlib.suppress(OSError, AttributeError, pydicom.errors.InvalidDicomError):  # It is missing or damaged.
        reference = serialization.dump_json(get_instance_reference(pydicom.dcmread(path)))
        store.execute("INSERT INTO deliveries (scan_id, series, is_due) VALUES (?, ?, false)", record.id, series_key)
        store.execute(
            "INSERT INTO versions VALUES (NULL, ?, 1, ?, ?, ?, true)",
            *(record.id, record.content_hash, record.metadata.header_study, reference),
        )


def _read_manifest(directory: Path, writer: str) -> dict[str, str | None]:
    """Returns the hash of each file that `writer` recorded. None stands for a file whose write was interrupted."""
    hashes = storage.OutputManifest(directory, writer).hashes
    return {name: None if sha256 == "any" else sha256 for name, sha256 in hashes.items()}


def _track_export(store: Store, name: str, scan_id: str | None, sha256: str | None) -> None:
    if (path := store.directory / name).is_file():
        store.execute("REPLACE INTO exports VALUES (?, ?, ?, NULL)", name, scan_id, sha256 or storage.hash_file(path))
        if path.suffix == exports.PRIVATE_SUFFIX:
            path.chmod(exports.PRIVATE_MODE)


def _import_readings(store: Store) -> None:
    if (path := store.directory / results_database.READINGS_FILE_NAME).exists():
        _copy_tables(path, store, "saves", "marks")
        # Release 0.3.0 stored an unmeasured nodule as 10 mm.
        store.execute("UPDATE marks SET diameter_mm = NULL, note = '' WHERE note = 'Not measured: type its diameter.'")
        _track_export(store, path.name, None, None)


def _import_service_database(store: Store) -> dict[str, Mapping[str, Any]]:
    """Imports the service's queue and outbox, and returns the patient, study and prior of each scan that it knew."""
    if not (path := store.directory / _SERVICE_DATABASE_PATH).exists():
        return {}
    try:
        with filelock.FileLock(path.with_name("lock"), blocking=False), results_database.connect(path) as source:
            _copy_tables(path, store, "series", "files", "watched", "outbox")
            store.execute("UPDATE series SET state = 'waiting' WHERE state = 'searching'")
            for number, content in source.execute("SELECT number, content FROM outbox"):
                storage.write_bytes(path.with_name("outbox") / f"{number}.dcm", content, private=True)
            rows = source.execute(
                """SELECT scans.*, study, 'outbox' IN (SELECT name FROM sqlite_sequence) AS has_destination
                FROM scans LEFT JOIN series ON scans.series = key"""
            )
            return {row["id"]: dict(row) for row in rows}
    except filelock.Timeout:
        raise InputError(
            store.directory, "the `serve` of an earlier release is using this directory; stop it"
        ) from None


def _copy_tables(source_path: Path, store: Store, *tables: str) -> None:
    """Copies the columns that each table has in both databases."""
    with results_database.connect(source_path) as source, store.transaction() as connection:
        for table in tables:
            query = f"SELECT name FROM pragma_table_info('{table}')"
            names = sorted({row[0] for row in source.execute(query)} & {row[0] for row in connection.execute(query)})
            columns, placeholders = ", ".join(names), ", ".join("?" * len(names))
            rows = source.execute(f"SELECT {columns} FROM {table} NOT INDEXED")
            connection.executemany(f"INSERT INTO {table} ({columns}) VALUES ({placeholders})", map(tuple, rows))
