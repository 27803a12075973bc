"""A CSV file with one box per row, whose columns are mapped to the fields of a box."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from keras_nodules import tables
from keras_nodules.errors import InputError, UsageError
from keras_nodules.importers import cases
from keras_nodules.importers.box_geometry import BoxFormat
from keras_nodules.importers.cases import Case, CaseReader
from keras_nodules.tables.csv_io import normalize_column_names, read_text
from keras_nodules.tables.scan_inputs import discover_scans
from keras_nodules.tables.validation import ANY_NUMBER, BINARY, TEXT, build_range_rule, validate_columns

_MIN, _MAX, _SIZE = ([f"{prefix}{axis}" for axis in "XYZ"] for prefix in ("min", "max", "size"))
# The sets of fields that define a box, with their box modes, in order of preference.
_FIELD_SETS = [
    ("cccwhd", tables.POSITION + ["diameter_mm"] * 3),
    ("cccwhd", tables.POSITION + _SIZE),
    ("xyzxyz", _MIN + _MAX),
    ("xyzwhd", _MIN + _SIZE),
]
_LABEL_RULES = {"malignant": BINARY, "malignancy": build_range_rule(1, 5)}
_DEFAULT_FIELDS = ["seriesuid", "patient", *tables.SPHERE, *_MIN, *_MAX, *_SIZE, *_LABEL_RULES]


def list_cases(
    inputs: Sequence[Path], *, columns: Mapping[str, str] | None = None, coordinates: str = "lps"
) -> Iterator[CaseReader]:
    """Lists the scans of a table of boxes.

    Args:
        inputs: The table, then its scans. Without scans, those that it names are looked up in its directory.
        columns: The table's column for each field whose name differs. Further fields become annotation columns.
        coordinates: The coordinate system of the boxes.

    Yields:
        A reader for each scan. A given scan without a row has no nodules, unless a row names an unknown scan.

    Raises:
        UsageError: The first input is a directory.
        InputError: The table is invalid.
    """
    path, *scan_paths = inputs
    if path.is_dir():
        raise UsageError(f"--format=boxes takes the CSV file first, then its scans; received the directory '{path}'")
    table = _read_fields(path, columns or {})
    box_mode, box_fields = next(((mode, fields) for mode, fields in _FIELD_SETS if {*fields} <= {*table}), ("", []))
    if not box_mode:
        expected = "; or ".join(", ".join(dict.fromkeys(fields)) for _, fields in _FIELD_SETS)
        raise InputError(path, f"needs the columns {expected}. Map other names with --columns=FIELD=COLUMN")
    box_format = BoxFormat(box_mode, coordinates)
    table = validate_columns(table, path, {"seriesuid": TEXT} | dict.fromkeys(box_fields, ANY_NUMBER), _LABEL_RULES)
    scans, skipped = discover_scans(scan_paths or [path.parent])
    scans_by_id = {scan.id: scan for scan in scans}

    def read_case(scan_id: str) -> Case:
        rows = table[table["seriesuid"] == scan_id]
        if scan_id not in scans_by_id:
            reason = next((entry.reason for entry in skipped if entry.id == scan_id), "it is not among the inputs")
            raise InputError(path, f"the scan {scan_id!r} cannot be used: {reason}", line=rows.index[0])
        scan = scans_by_id[scan_id].resolve_source()
        boxes, location = rows[box_fields].to_numpy(float), f"{path}, scan {scan_id}"
        spheres = box_format.to_spheres(
            boxes, cases.read_layout(scan.source), location, is_size_mm="diameter_mm" in box_fields
        )
        further_columns = rows.drop(columns=[*tables.ID_COLUMNS, *tables.SPHERE, *_MIN, *_MAX, *_SIZE], errors="ignore")
        patient = next(iter(rows.get("patient", [])), "") or scan.patient
        return Case(dataclasses.replace(scan, patient=patient), spheres.join(further_columns.reset_index(drop=True)))

    # After a row with a mistyped id, its scan would otherwise be listed as free of nodules.
    lists_all_scans = scan_paths and len(table) and table["seriesuid"].isin(scans_by_id).all()
    for scan_id in dict.fromkeys([*table["seriesuid"], *(scans_by_id if lists_all_scans else [])]):
        yield functools.partial(read_case, scan_id)


def _read_fields(path: Path, columns: Mapping[str, str]) -> pd.DataFrame:
    """Returns the mapped and the default fields as text. Other columns, which may identify patients, are dropped."""
    mapped = dict(zip(normalize_column_names(columns, _DEFAULT_FIELDS), columns.values(), strict=True))
    unmapped = set(_DEFAULT_FIELDS) - set(normalize_column_names(mapped.values(), _DEFAULT_FIELDS))
    columns_by_field = {field: field for field in _DEFAULT_FIELDS if field in unmapped} | mapped
    required_columns = dict.fromkeys([mapped.get("seriesuid", "seriesuid"), *mapped.values()])
    text = read_text(path, required_columns, list(columns_by_field.values()))
    return pd.DataFrame({field: text[column] for field, column in columns_by_field.items() if column in text})
