"""Selects the identifiers with which the outputs can be joined to a site's own lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from keras_nodules import tables
from keras_nodules.ct.source import Identifiers
from keras_nodules.errors import UsageError
from keras_nodules.tables.scan_inputs import DATE_COLUMNS, ScanInput, find_column

if TYPE_CHECKING:
    from keras_nodules.cohort.options import Options

_HEADER_FIELDS = ("patient_id", "accession_number", "study_uid", "study_date", "series_description")
# The manifest columns that are included without being requested, with their accepted names.
_DEFAULT_COLUMNS = {
    "patient": ("patient",),
    "accession": ("accession", "accession_number", "accession_no"),
    "date": DATE_COLUMNS,
}


def get_identifiers(options: Options, headers: Identifiers, cells: Mapping[str, str] | None = None) -> dict[str, str]:
    """Selects the identifiers of one scan. A manifest column is included only if it is allowed by name.

    Args:
        options: The run's options.
        headers: The identifiers in the scan's DICOM headers.
        cells: The scan's manifest row, by column.

    Returns:
        The non-blank values by output column. Empty unless `options.identifiers` is set.
    """
    if not options.identifiers:
        return {}
    cells = cells or {}
    requested_columns = {
        f"manifest_{name}" if name in _HEADER_FIELDS else name: (name,) for name in options.identifier_columns
    }
    identifiers = {
        name: cells[column]
        for name, accepted_names in (_DEFAULT_COLUMNS | requested_columns).items()
        if (column := find_column(cells, accepted_names))
    }
    identifiers |= {name: str(getattr(headers, name) or "") for name in _HEADER_FIELDS}
    return {name: value for name, value in identifiers.items() if value}


def validate_identifier_columns(names: Sequence[str], has_identifiers: bool) -> None:
    """Raises `UsageError` if columns are requested without identifiers, or one of `names` is a name or birth date."""
    if names and not has_identifiers:
        raise UsageError("--identifier_columns needs --identifiers")
    for name in names:
        if tables.is_personal_column(name):
            raise UsageError(f"--identifier_columns must not include a name or birth date; received {name!r}")


def require_identifier_columns(names: Sequence[str], scans: Sequence[ScanInput]) -> None:
    """Raises `UsageError` if one of `names` is a column of none of the manifest rows among `scans`."""
    columns = {column for item in scans for column in item.columns}
    for name in names:
        if not find_column(columns, [name]):
            raise UsageError(f"--identifier_columns must name a manifest column other than a path; received {name!r}")
