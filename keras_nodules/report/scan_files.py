"""Exports one scan's reports and comparison from the results database."""

import dataclasses
import functools
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from keras_nodules import ct, jobs, storage
from keras_nodules.errors import InputError, UsageError
from keras_nodules.report import comparison
from keras_nodules.report.formats import FORMATS
from keras_nodules.report.subject import FormatWriter, Subject
from keras_nodules.store import ScanRecord, Store, exports

PAGE_SUFFIX = ".html"


@dataclasses.dataclass(frozen=True)
class StagedReports:
    """A scan's new files, before they replace the exported ones.

    Attributes:
        content_hash: That of the record from which they were written.
        paths: Each staged file, or None if the export must not exist, by its path in the results directory.
        error: The first failure of a format, whose exported file is left as it is, or None.
    """

    content_hash: str
    paths: Mapping[str, Path | None]
    error: InputError | None = None


def register(suffix: str) -> Callable[[FormatWriter], FormatWriter]:
    """Returns a decorator that adds a format to every scan's reports.

    Args:
        suffix: The suffix of the format's files in `reports/`, such as `.txt`.

    Raises:
        UsageError: `suffix` is not a file suffix.

    Example:
        >>> @report.register(".txt")
        ... def write_summary(subject, path):
        ...     path.write_text(str(subject.findings))
    """
    if not re.fullmatch(r"(\.\w+)+", suffix):
        raise UsageError(f"suffix must have the form .txt or .seg.nrrd; received {suffix!r}")

    def add_format(write_format: FormatWriter) -> FormatWriter:
        FORMATS[suffix] = write_format
        return write_format

    return add_format


def get_report_path(directory: Path, scan_id: str, suffix: str = PAGE_SUFFIX) -> Path:
    """Returns the path in the results `directory` of the scan's report with `suffix`."""
    return directory / exports.REPORTS_DIRECTORY / (exports.get_file_stem(scan_id) + suffix)


def export_scans(store: Store, load_scan: Callable[[str], ct.Scan]) -> dict[str, InputError]:
    """Exports the reports and the comparison of each scan whose conclusion has changed since its last export.

    Args:
        store: The results, whose lock the caller holds.
        load_scan: Returns the voxels for a scan id.

    Returns:
        By scan id, why some of its reports could not be updated.

    Raises:
        OSError: A file cannot be written.
    """
    errors = {}
    for record in store.iter_scans("SELECT id FROM scans WHERE content_hash != exported_hash ORDER BY position"):
        if error := export_scan(store, record, functools.partial(load_scan, record.id)):
            errors[record.id] = error
    return errors


def export_scan(store: Store, record: ScanRecord, load_scan: Callable[[], ct.Scan]) -> InputError | None:
    """Exports the files of `record`, with the voxels from `load_scan`, and returns the first failure of a format."""
    scan_images, comparison_images = (store.get_images(record.id, kind) for kind in ("scan", "comparison"))
    staged = stage_reports(store.directory, record, load_scan, scan_images, comparison_images)
    publish_reports(store, record.id, staged)
    return staged.error


def stage_reports(
    directory: Path,
    record: ScanRecord,
    load_scan: Callable[[], ct.Scan],
    scan_images: Mapping[str, Any] | None,
    comparison_images: comparison.ComparisonImages | None = None,
) -> StagedReports:
    """Writes a scan's files to a staging directory. It needs no database, so a cluster's worker can call it.

    Args:
        directory: The results directory.
        record: A scan that has a result.
        load_scan: Returns its voxels.
        scan_images: The images of its page, or None to extract them from the voxels.
        comparison_images: The images of its comparison's page, if it has one.

    Returns:
        The argument for `publish_reports`.
    """
    assert record.conclusion is not None
    staging_directory, written = _get_staging_directory(directory, record.id), dict[str, Path]()
    subject = Subject(record, functools.cache(load_scan), scan_images, written)
    paths: dict[str, Path | None] = {}
    errors = []
    with storage.translate_write_errors(directory / exports.REPORTS_DIRECTORY / subject.name):
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(0o700, parents=True)
        for suffix, write_format in FORMATS.items():
            try:
                with jobs.attribute_errors(None, f"the {suffix} report", propagate=(OSError,)):
                    write_format(subject, staged_path := staging_directory / (subject.name + suffix))
            except InputError as error:
                errors.append(error)
                continue
            if staged_path.exists():
                written[suffix] = staged_path
            paths[get_report_path(Path(), record.id, suffix).as_posix()] = written.get(suffix)
        if changes := record.conclusion.changes:
            comparison.write_files(changes, comparison_images, staging_directory, record=record)
    for name in comparison.FILENAMES:
        if (staged_path := staging_directory / name).exists() or not changes:
            paths[(comparison.get_directory(Path(), record.id) / name).as_posix()] = staged_path if changes else None
    return StagedReports(record.content_hash, paths, errors[0] if errors else None)


def publish_reports(store: Store, scan_id: str, staged: StagedReports) -> None:
    """Replaces the exported files of `scan_id` with the `staged` ones, and records the export."""
    with storage.translate_write_errors(get_report_path(store.directory, scan_id, "")):
        exports.publish_files(store, staged.paths, scan_id)
    problem = staged.error.cause if staged.error else ""
    query = "UPDATE scans SET exported_hash = ?, export_problem = ? WHERE id = ?"
    store.execute(query, staged.content_hash, problem, scan_id)
    discard_staged_reports(store.directory, scan_id)


def discard_staged_reports(directory: Path, scan_id: str) -> None:
    """Deletes what `stage_reports` wrote for `scan_id` in the results `directory`."""
    shutil.rmtree(_get_staging_directory(directory, scan_id), ignore_errors=True)


def _get_staging_directory(directory: Path, scan_id: str) -> Path:
    return directory / storage.METADATA_DIRECTORY / "staging" / exports.get_file_stem(scan_id)
