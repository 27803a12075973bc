"""Formats one scan's rows in each CSV table of a results directory."""

import functools
from collections.abc import Iterable
from typing import Any

import pandas as pd

from keras_nodules import clinical, tables
from keras_nodules.cad import Changes, Findings
from keras_nodules.report import comparison
from keras_nodules.store import ScanRecord

FORMAT_VERSION = 2
SCANS, FINDINGS, CANDIDATES, CLINICAL = "scans.csv", "findings.csv", "candidates.csv", "clinical.csv"
CHANGES = comparison.TABLE_FILENAME


def format_rows(record: ScanRecord) -> dict[str, list[str]]:
    """Returns the lines of `record` in each table that has any, without `seen` and identifier columns."""
    rows = {SCANS: [tables.format_row(_build_scan_row(record).values())]}
    if conclusion := record.conclusion:
        for name, frame in _build_frames(conclusion.findings, conclusion.changes).items():
            rows[name] = list(map(tables.format_row, frame.itertuples(index=False, name=None)))
    return rows


@functools.cache
def get_columns() -> dict[str, list[str]]:
    """Returns the columns of the lines from `format_rows`, by the table's file name."""
    findings = Findings("", (), 0, assessment=clinical.assess(None, clinical.Patient()))
    frames = _build_frames(findings, Changes("", findings, 1, 0, (), ()))
    return {SCANS: list(_build_scan_row(ScanRecord(id="", status="")))} | {name: list(frames[name]) for name in frames}


def rename_identifier_columns(names: Iterable[str]) -> list[str]:
    """Returns the header of each identifier in `names`. One that collides with a column gets the prefix `manifest_`."""
    reserved_names = {column.lower() for columns in get_columns().values() for column in columns}
    return [f"manifest_{name}" if name.lower() in reserved_names else name for name in names]


def _build_frames(findings: Findings, changes: Changes | None) -> dict[str, pd.DataFrame]:
    frames = {FINDINGS: findings.table(), CANDIDATES: findings.table(candidates=True)}
    if findings.assessment:
        frames[CLINICAL] = findings.assessment.to_frame()
        frames[CLINICAL].insert(0, "seriesuid", findings.scan_id)
    if changes:
        frames[CHANGES] = comparison.build_table(changes)
    return frames


def _build_scan_row(record: ScanRecord) -> dict[str, Any]:
    conclusion = record.conclusion
    reader = conclusion and conclusion.reader
    malignancy = conclusion and conclusion.findings.malignancy
    return {
        "seriesuid": record.id,
        "status": record.status,
        "findings": conclusion and len(conclusion.findings),
        "threshold": conclusion and conclusion.findings.threshold,
        "malignancy": round(malignancy, 4) if isinstance(malignancy, float) else malignancy,
        "lung_rads": conclusion and conclusion.lung_rads,
        "seen": conclusion and {True: 1, False: 0, None: None}[conclusion.findings.seen],
        "reason": record.reason,
        "format_version": FORMAT_VERSION,
        "next_step": conclusion and conclusion.next_step,
        "primary": int(record.is_primary),
        "reader_lung_rads": reader and reader.lung_rads,
        "reader_next_step": reader and reader.next_step,
        "lung_rads_if_confirmed": conclusion and conclusion.lung_rads_if_confirmed,
    }
