"""Reads the clinical CSV files, and assigns each row to its scans."""

from collections.abc import Collection, Mapping

import pandas as pd

from keras_nodules import tables
from keras_nodules.clinical import vitals
from keras_nodules.clinical.patients import COLUMNS, Patient, parse_features
from keras_nodules.errors import InputError
from keras_nodules.storage import PathLike


def read(patients_csv: PathLike | None, vitals_csv: PathLike | None, scans: Mapping[str, str]) -> dict[str, Patient]:
    """Reads the clinical features of each scan's patient.

    Args:
        patients_csv: The file of reported features, or None.
        vitals_csv: The file of wearable readings, or None.
        scans: The patient id by scan id: the manifest's `patient`, or else DICOM's PatientID, or else "".

    Returns:
        A `Patient` for every scan id. It is empty if neither file has a row for that scan.

    Raises:
        InputError: A file has an unknown column, value, scan or patient, or `patients_csv` has two rows for one scan.

    Example:
        >>> patients = clinical.read("patients.csv", "readings.csv", {"scan1": "00123", "scan2": "P7"})
    """
    reported = {} if patients_csv is None else _read_reported_features(patients_csv, scans)
    measured = {} if vitals_csv is None else _read_measured_symptoms(vitals_csv, scans)
    return {scan_id: Patient(reported.get(scan_id, {}), measured.get(scan_id, {})) for scan_id in scans}


def _read_reported_features(path: PathLike, scans: Mapping[str, str]) -> dict[str, dict[str, float]]:
    text = tables.read_clinical(path, COLUMNS)
    values = parse_features(text, path, COLUMNS)
    features_by_scan = {}
    for scan_id, lines in _group_lines_by_scan(text, scans, path).items():
        if len(lines) > 1:
            raise InputError(path, f"scan {scan_id!r} already has a row on line {lines[0]}", line=lines[1])
        features_by_scan[scan_id] = values.loc[lines[0]].dropna().to_dict()
    return features_by_scan


def _read_measured_symptoms(path: PathLike, scans: Mapping[str, str]) -> dict[str, dict[str, vitals.MeasuredSymptom]]:
    text = tables.read_clinical(path, vitals.COLUMNS)
    rows = vitals.parse_readings(text, path)
    lines_by_scan = _group_lines_by_scan(text, scans, path)
    return {scan_id: vitals.detect_symptoms(rows.loc[lines]) for scan_id, lines in lines_by_scan.items()}


def _group_lines_by_scan(text: pd.DataFrame, scans: Mapping[str, str], path: PathLike) -> dict[str, list[int]]:
    """Returns the lines of each scan that has any. A row without a seriesuid applies to all of its patient's scans."""
    scan_ids, patient_ids = text["seriesuid"], text["patient"]
    has_scan_id = scan_ids != ""
    _require_known_ids(scan_ids[has_scan_id], scans, path, "seriesuid must name one of the given scans")
    message = "patient must be the PatientID of a given scan, or a patient in the scans' manifest"
    _require_known_ids(patient_ids[~has_scan_id], set(scans.values()), path, message)
    expected_ids = scan_ids.map(dict(scans)).fillna("")
    is_mismatch = (expected_ids != "") & (patient_ids != "") & (expected_ids != patient_ids)
    message = "patient must be the one that the manifest or the header gives this seriesuid"
    tables.reject_rows(is_mismatch, patient_ids, path, message)
    scan_lines, patient_lines = scan_ids.groupby(scan_ids).groups, patient_ids[~has_scan_id].groupby(patient_ids).groups
    return {
        scan_id: lines
        for scan_id, patient_id in scans.items()
        if (lines := sorted([*scan_lines.get(scan_id, ()), *patient_lines.get(patient_id, ())]))
    }


def _require_known_ids(ids: pd.Series, known_ids: Collection[str], path: PathLike, message: str) -> None:
    is_unknown = ~ids.isin(set(known_ids))
    if is_unknown.any() and ids[is_unknown].iloc[0] in {known_id.lstrip("0") for known_id in known_ids}:
        message += ", with the leading zeros that a spreadsheet drops"
    tables.reject_rows(is_unknown, ids, path, message)
