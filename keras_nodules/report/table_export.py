"""Exports the cohort's tables, findings.json and lists from the results database, at constant memory.

Each scan's rows are formatted once and cached as a fragment, so an export only concatenates text.
"""

import contextlib
import functools
import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import filelock

from keras_nodules import storage, tables
from keras_nodules.report import comparison, csv_writer, html_writer, json_writer, scan_files
from keras_nodules.report.worklist import format_counts
from keras_nodules.store import ScanSummary, Store, exports, worklist
from keras_nodules.tables import results_database

_INDEX, _COMPARISON_INDEX = "index.html", "changes.html"
_FRAGMENT_BATCH_SIZE = 50


def list_filenames(has_clinical: bool = True, has_comparisons: bool = True) -> list[str]:
    """Returns the names of the cohort's exports, with or without those for clinical features and comparisons."""
    names = [csv_writer.SCANS, csv_writer.FINDINGS, csv_writer.CANDIDATES, json_writer.FILENAME, _INDEX]
    return names + [csv_writer.CLINICAL] * has_clinical + [csv_writer.CHANGES, _COMPARISON_INDEX] * has_comparisons


def export_tables(store: Store, *, with_comparisons: bool = False) -> None:
    """Brings the CSV tables, findings.json, index.html, changes.html and verdicts.sqlite up to date.

    It reads a snapshot and takes no run lock, so another process can store results meanwhile.

    Args:
        store: The results.
        with_comparisons: Whether to write changes.csv and changes.html even if there is no comparison.

    Raises:
        OSError: A file cannot be written.

    Example:
        >>> report.export_tables(open_store("results"))
    """
    staging_directory = store.directory / storage.METADATA_DIRECTORY / "tables"
    lock = filelock.FileLock(staging_directory.with_suffix(".lock"))
    with storage.translate_write_errors(store.directory), lock, store.keep_open():
        revision, had_comparisons = store.revision, csv_writer.CHANGES in exports.list_exports(store, None)
        is_current = revision == store.get_property("exported_revision") and had_comparisons >= with_comparisons
        if is_current and not exports.has_missing_exports(store, None):
            return
        _update_fragments(store)
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        try:
            with store.transaction(read_only=True):
                _write_files(store, staging_directory, with_comparisons or had_comparisons)
            paths = {
                name: staging_directory / name for name in [*list_filenames(), results_database.READINGS_FILE_NAME]
            }
            exports.publish_files(store, {name: path if path.exists() else None for name, path in paths.items()})
        finally:
            shutil.rmtree(staging_directory)
        store.set_property("exported_revision", revision)


def stream_table(store: Store, name: str) -> Iterator[str]:
    """Yields the current text of the CSV table `name` in chunks, without reading or writing the exported file."""
    _update_fragments(store)
    with store.transaction(read_only=True):
        yield from (text for file_name, text in _iter_table_chunks(store, True) if file_name == name)


def _update_fragments(store: Store) -> None:
    query = """SELECT id, scans.revision FROM scans LEFT JOIN fragments USING (position)
        WHERE fragments.revision IS NOT scans.revision"""
    for batch in itertools.batched(store.query(query), _FRAGMENT_BATCH_SIZE, strict=False):
        rows = [
            (revision, json.dumps(csv_writer.format_rows(record)), json_writer.format_entry(record), scan_id)
            for scan_id, revision in batch
            if (record := store.get_scan(scan_id))
        ]
        with store.transaction() as connection:
            connection.executemany("REPLACE INTO fragments SELECT position, ?, ?, ? FROM scans WHERE id = ?", rows)


def _write_files(store: Store, directory: Path, with_comparisons: bool) -> None:
    [(comparison_count, has_clinical_index, has_identifiers)] = store.query(
        """SELECT count(summary ->> 'prior_id'), count(summary ->> 'clinical_index'),
        max(summary ->> 'identifiers' != '{}') FROM worklist"""
    )
    has_comparisons = bool(with_comparisons or comparison_count)
    _write_tables(store, directory, has_comparisons)
    has_readings = bool(store.query("SELECT 1 FROM saves LIMIT 1"))

    def get_page_link(row: ScanSummary) -> str:
        path = scan_files.get_report_path(Path(), row.id)
        return path.as_posix() if (store.directory / path).exists() else ""

    _write_page(
        directory / _INDEX,
        get_page_link,
        rows=worklist.iter_summaries(store),
        secondary_rows=worklist.iter_summaries(store, secondary=True),
        counts=format_counts(store),
        reader=None,
        has_dates=bool(has_identifiers),
        has_readings=has_readings,
        has_comparisons=bool(comparison_count),
        has_clinical_index=bool(has_clinical_index),
    )
    if has_comparisons:
        _write_page(
            directory / _COMPARISON_INDEX,
            lambda row: (comparison.get_directory(Path(), row.id) / comparison.PAGE_FILENAME).as_posix(),
            template_name="comparisons.html",
            rows=worklist.iter_summaries(store, secondary=None, compared=True),
            row_count=comparison_count,
        )
    if has_readings:
        _write_readings(store, directory / results_database.READINGS_FILE_NAME)


def _write_tables(store: Store, directory: Path, has_comparisons: bool) -> None:
    with contextlib.ExitStack() as stack:
        open_file = functools.cache(lambda name: stack.enter_context(_open_text(directory / name)))
        for name, text in _iter_table_chunks(store, has_comparisons):
            open_file(name).write(text)


def _iter_table_chunks(store: Store, has_comparisons: bool) -> Iterator[tuple[str, str]]:
    """Yields the CSV tables and findings.json as (file name, text), in one pass over the fragments."""
    identifier_names = [
        row[0] for row in store.query("SELECT DISTINCT json_each.key FROM scans, json_each(identifiers)")
    ]
    has_seen = bool(store.query("SELECT 1 FROM worklist WHERE summary ->> 'seen' LIMIT 1"))

    def format_suffix(name: str, seen: object, identifiers: list[Any]) -> str:
        cells = [seen] * (has_seen and name in (csv_writer.FINDINGS, csv_writer.CANDIDATES))
        cells += identifiers * (name != csv_writer.CHANGES)
        return (tables.format_row([0, *cells])[1:] if cells else "") + "\r\n"

    identifier_columns = csv_writer.rename_identifier_columns(identifier_names)
    pending_headers = {
        name: tables.format_row(columns) + format_suffix(name, "seen", identifier_columns)
        for name, columns in csv_writer.get_columns().items()
    }
    for name in pending_headers.keys() & list_filenames(False, has_comparisons):
        yield name, pending_headers.pop(name)
    yield json_writer.FILENAME, json_writer.format_header()
    query = """SELECT identifiers, summary ->> 'seen' AS seen, content, entry
        FROM scans JOIN worklist USING (position) JOIN fragments USING (position) ORDER BY position"""
    with store.keep_open() as connection:
        for index, row in enumerate(connection.execute(query)):
            yield json_writer.FILENAME, ("\n" if index == 0 else ",\n") + row["entry"]
            identifiers = list(map(json.loads(row["identifiers"]).get, identifier_names))
            for name, lines in json.loads(row["content"]).items():
                if name != csv_writer.CHANGES or has_comparisons:
                    suffix = format_suffix(name, row["seen"], identifiers)
                    yield name, pending_headers.pop(name, "") + suffix.join([*lines, ""])
    yield json_writer.FILENAME, json_writer.FOOTER


def _write_page(
    path: Path, get_link: Callable[[ScanSummary], str], template_name: str = _INDEX, **context: Any
) -> None:
    with _open_text(path) as file:
        file.writelines(html_writer.get_environment().get_template(template_name).generate(context, get_link=get_link))


def _write_readings(store: Store, path: Path) -> None:
    with results_database.connect(path) as export, store.keep_open() as source:
        export.executescript(f"PRAGMA user_version = {results_database.FORMAT_VERSION}; BEGIN;")
        for table, definition in source.execute("SELECT name, sql FROM sqlite_schema WHERE name IN ('saves', 'marks')"):
            export.execute(definition)
            rows = source.execute(f"SELECT * FROM {table}")
            placeholders = ", ".join("?" * len(rows.description))
            export.executemany(f"INSERT INTO {table} VALUES ({placeholders})", map(tuple, rows))
        export.execute("COMMIT")


def _open_text(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="replace", newline="")
