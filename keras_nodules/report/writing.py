"""The public functions that add existing findings to a results directory."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import SimpleITK as sitk

from keras_nodules import ct
from keras_nodules.cad import Findings
from keras_nodules.errors import UsageError
from keras_nodules.jobs import source_index
from keras_nodules.report import html_writer, scan_files, table_export
from keras_nodules.report.results import open_output
from keras_nodules.storage import PathLike
from keras_nodules.store import Outcome, ScanMetadata, Store, exports
from keras_nodules.store.results import get_settings
from keras_nodules.tables.scan_inputs import sanitize_id


def write(
    findings: Findings, scan: ct.Scan | PathLike | sitk.Image, output: PathLike, *, overwrite: bool = False
) -> Path:
    """Writes one scan's reports, and adds it to the tables, findings.json and index.html in `output`.

    Args:
        findings: The result of `analyze`.
        scan: The input of `analyze`, or the scan that `ct.read` returned for it.
        output: The results directory.
        overwrite: Whether to write even if the directory has results of other models or settings.

    Returns:
        The path of the scan's HTML page.

    Raises:
        UsageError: `scan.id` differs from `findings.scan_id`, or the settings differ and `overwrite` is false.

    Example:
        >>> page_path = report.write(keras_nodules.analyze("path/to/scan"), "path/to/scan", "results")
    """
    scan = ct.read(scan)
    if scan.id and findings.scan_id and scan.id != findings.scan_id:
        raise UsageError(f"scan.id must equal findings.scan_id={findings.scan_id}; received {scan.id}")
    findings = dataclasses.replace(findings, scan_id=sanitize_id(findings.scan_id or scan.id or "unnamed"))
    page_path = write_scan(findings, scan, output, overwrite=overwrite)
    table_export.export_tables(Store(output))
    return page_path


def write_scan(findings: Findings, scan: ct.Scan, output: PathLike, *, overwrite: bool = False) -> Path:
    """Stores one scan and writes its reports, without the cohort's tables. `write_cohort` then writes those.

    Args:
        findings: The result of `analyze`.
        scan: The scan that they belong to.
        output: The results directory.
        overwrite: Whether to write even if the directory has results of other models or settings.

    Returns:
        The path of the scan's HTML page.

    Raises:
        UsageError: The settings differ and `overwrite` is false.
        InputError: A report format failed.
    """
    scan_images = html_writer.build_scan_images(findings, scan)
    store = _open_compatible(output, [findings], overwrite)
    with store.lock(), store.keep_open():
        if scan.source:
            source_index.store_address(source_index.get_address(scan))
        store.save_result(findings, metadata=ScanMetadata.from_scan(scan, store.directory), images=scan_images)
        if error := scan_files.export_scan(store, store.require_scan(findings.scan_id), lambda: scan):
            raise error
    return scan_files.get_report_path(Path(output), findings.scan_id)


def write_cohort(outcomes: Sequence[Outcome], output: PathLike, *, overwrite: bool = False) -> None:
    """Adds outcomes to a results directory, and writes its tables, findings.json and index.html.

    Args:
        outcomes: The scans to list. The reports of one whose findings differ from the stored ones are deleted.
        output: The results directory.
        overwrite: Whether to write even if the directory has results of other models or settings.

    Raises:
        UsageError: The settings differ and `overwrite` is false.
    """
    store = _open_compatible(output, [item.findings for item in outcomes if item.findings is not None], overwrite)
    with store.lock(), store.keep_open():
        for outcome in outcomes:
            _save_outcome(store, outcome)
    table_export.export_tables(store)


def _open_compatible(output: PathLike, results: Sequence[Findings], overwrite: bool) -> Store:
    settings = get_settings(results[-1]) if results and not overwrite else {}
    scan_ids = [findings.scan_id for findings in results if get_settings(findings) == settings]
    return open_output(output, settings, scan_ids, has_clinical=any(findings.assessment for findings in results))


def _save_outcome(store: Store, outcome: Outcome) -> None:
    record = store.get_scan(outcome.id)
    if outcome.findings is None:
        store.save_status(outcome.id, outcome.status, outcome.reason, outcome.identifiers)
    elif record and outcome.findings in (record.findings, record.outcome.findings):
        store.save_identifiers(outcome.id, outcome.identifiers)
    else:
        store.save_result(outcome.findings, identifiers=outcome.identifiers)
        deletions = dict.fromkeys(exports.list_exports(store, outcome.id))
        content_hash = store.require_scan(outcome.id).content_hash
        scan_files.publish_reports(store, outcome.id, scan_files.StagedReports(content_hash, deletions))
