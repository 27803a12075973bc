"""Parses text columns into validated numbers and dates. An error names the line of the first invalid row."""

import contextlib
import datetime
import re
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from keras_nodules.errors import InputError
from keras_nodules.storage import PathLike
from keras_nodules.tables.csv_io import normalize_column_names, require_unique_columns

POSITION = ["coordX", "coordY", "coordZ"]
SPHERE = [*POSITION, "diameter_mm"]
# A finding lies within the travel range of a scanner table, but a detector may predict any position.
_MAX_FINDING_MM, _MAX_CANDIDATE_MM = 3000, 100_000
_SUMMARY_ROW_PATTERN = r"((grand |sub)?totals?|sum|average|mean):?"
_DATE_FORMATS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d")
_MIN_YEAR, _MAX_YEAR = 1900, 2250  # De-identification shifts dates by up to two centuries.
_TIME_PATTERN = re.compile(r"[T ,]+\d\d?:\d\d.*")

# A column's expected values in words, and a predicate on its numbers. A text column has no predicate.
ColumnRule = tuple[str, Callable[[pd.Series], pd.Series] | None]
TEXT: ColumnRule = ("filled in", None)
ANY_NUMBER: ColumnRule = ("a number", np.isfinite)
BINARY: ColumnRule = ("0 or 1", lambda values: values.isin([0, 1]))
POINT_RULES = {"seriesuid": TEXT} | dict.fromkeys(POSITION, ANY_NUMBER)


def build_range_rule(minimum: float, maximum: float) -> ColumnRule:
    """Returns the rule that accepts numbers from `minimum` to `maximum`, inclusive."""
    return f"a number from {minimum:g} to {maximum:g}", lambda values: values.between(minimum, maximum)


def validate_columns(
    frame: pd.DataFrame, path: PathLike, required: Mapping[str, ColumnRule], optional: Mapping[str, ColumnRule]
) -> pd.DataFrame:
    """Validates text columns, and converts the numeric ones to floats in place.

    Args:
        frame: A table of text, indexed by line number.
        path: Its file, for error messages.
        required: The rules of the columns that allow no blank cells.
        optional: The rules of the columns that allow blank cells, which become NaN in a numeric column.

    Returns:
        `frame`.

    Raises:
        InputError: A cell violates its rule, or the last row is a spreadsheet's summary row.
    """
    rules = {**required, **optional}
    names = frame.columns.intersection(list(rules))
    if "coordX" in names and "seriesuid" in names:
        last_id = frame["seriesuid"].tail(1)
        is_summary = last_id.str.fullmatch(_SUMMARY_ROW_PATTERN, case=False)
        reject_rows(is_summary, last_id, path, "a row of totals is not a position; delete it")
    decimal_separator = _detect_decimal_separator(frame[name] for name in names if rules[name] is not TEXT)
    for name in names:
        text, (expected, predicate) = frame[name], rules[name]
        if predicate is None:
            is_invalid = (text == "") & (name in required)
        else:
            frame[name] = _parse_numbers(text, decimal_separator)
            is_invalid = ~predicate(frame[name]) & (name in required or ~_is_blank(text))
            if text[is_invalid & frame[name].isna()].str.contains(r",|\..*\.").any():
                expected += ", with one decimal separator throughout the file and no thousands separators"
        reject_rows(is_invalid, text, path, f"{name} must be {expected}")
        if name in SPHERE:
            limit_mm = _MAX_FINDING_MM if "diameter_mm" in required or "verdict" in frame else _MAX_CANDIDATE_MM
            _reject_dropped_decimal_points(text[frame[name].abs() >= limit_mm], path)
    return frame


def select_text_columns(frame: pd.DataFrame, names: Collection[str], path: PathLike) -> pd.DataFrame:
    """Selects columns as text, ignoring case, spaces and punctuation in their names.

    Args:
        frame: A table with columns of any dtype.
        names: The canonical names to select.
        path: The table's file, for error messages.

    Returns:
        Those of `names` that `frame` has, in the order of `names`, with "" for every missing value.

    Raises:
        InputError: Two columns match one name.
    """
    canonical_names = normalize_column_names(map(str, frame.columns), names)
    require_unique_columns([name for name in canonical_names if name in names], str(path))
    selected = frame.set_axis(canonical_names, axis=1)[[name for name in names if name in canonical_names]]
    text = selected.astype(str).where(selected.notna(), "")
    return text.mask(_is_blank(text), "")


def parse_bounded_columns(
    text: pd.DataFrame, ranges: Mapping[str, tuple[float, float]], path: PathLike
) -> pd.DataFrame:
    """Parses the text columns that have a valid range.

    Args:
        text: A table of text, indexed by line number.
        ranges: The inclusive minimum and maximum by column name.
        path: The table's file, for error messages.

    Returns:
        The columns of `text` that are in `ranges`, as floats with NaN for blank cells.

    Raises:
        InputError: A cell is not a number within its range.
    """
    rules = {name: build_range_rule(*limits) for name, limits in ranges.items()}
    return validate_columns(text.filter(list(ranges)), path, {}, rules)


def parse_dates(text: pd.Series, path: PathLike) -> pd.Series:
    """Parses a text column of dates. A cell is accepted only if all formats that match it give the same date.

    Args:
        text: The column, indexed by line number. A time of day is ignored.
        path: The table's file, for error messages.

    Returns:
        Timestamps at midnight, with NaT for blank cells.

    Raises:
        InputError: A cell is ambiguous, is not a date, or has an implausible year.
    """
    possible_dates = text.map({cell: _list_possible_dates(cell) for cell in set(text)})
    counts, message = possible_dates.map(len), f"{text.name} must be year-month-day, as in 2024-03-31"
    reject_rows(counts > 1, text, path, f"{message}, since the day and month could be either way round")
    reject_rows((counts == 0) & (text != ""), text, path, message)
    is_implausible = possible_dates.map(lambda dates: any(not _MIN_YEAR <= date.year <= _MAX_YEAR for date in dates))
    reject_rows(is_implausible, text, path, f"{text.name} must have a year from {_MIN_YEAR} to {_MAX_YEAR}")
    return pd.to_datetime(possible_dates.map(lambda dates: min(dates, default=None)))


def numeric_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Selects the extra columns of a table that contain only numbers and blank cells.

    Args:
        frame: A table from one of the readers.

    Returns:
        Those columns as floats, with NaN for blank cells. The ids, position, diameter and class are excluded.
    """
    extra = frame.drop(columns=[*POINT_RULES, "diameter_mm", "class", "patient", "source_seriesuid"], errors="ignore")
    texts = {name: column.astype(str).where(column.notna(), "") for name, column in extra.items()}
    numbers = pd.DataFrame(
        {name: _parse_numbers(text, _detect_decimal_separator([text])) for name, text in texts.items()},
        index=frame.index,
    )
    return numbers[[name for name, text in texts.items() if numbers[name].count() == (~_is_blank(text)).sum() > 0]]


def require_known_scans(frame: pd.DataFrame, ids: Iterable[str], path: PathLike) -> None:
    """Checks that every row refers to a given scan.

    Args:
        frame: A table with `seriesuid`.
        ids: The ids of the given scans.
        path: The table's file, for error messages.

    Raises:
        InputError: A `seriesuid` is not in `ids`.
    """
    is_unknown = ~frame["seriesuid"].isin(set(ids))
    reject_rows(is_unknown, frame["seriesuid"], path, "seriesuid must name one of the given scans")


def require_inside_scan(frame: pd.DataFrame, is_inside: ArrayLike, path: PathLike) -> None:
    """Checks that every position lies inside its scan.

    Args:
        frame: A table with `seriesuid` and `POSITION`.
        is_inside: One boolean per row.
        path: The table's file, for error messages.

    Raises:
        InputError: A position is outside. If most are, the message suggests a wrong coordinate system.
    """
    outside = frame[~np.asarray(is_inside, bool)]
    if outside.empty:
        return
    position = ", ".join(f"{value:g}" for value in outside[POSITION].iloc[0])
    message = f"({position}) lies outside scan {outside['seriesuid'].iloc[0]}"
    if len(outside) > 1:
        message += f" ({len(outside)} of {len(frame)} rows lie outside)"
    if 2 * len(outside) > len(frame):
        message += "; the positions look like voxel or RAS coordinates, and must be LPS millimetres"
    raise InputError(path, message, line=outside.index[0])


def reject_rows(is_invalid: pd.Series, text: pd.Series | None, path: PathLike, message: str) -> None:
    """Rejects a table that has an invalid row.

    Args:
        is_invalid: One boolean per row, indexed by line number.
        text: The column whose first invalid cell is quoted, or None to quote nothing.
        path: The table's file.
        message: The requirement that the rows violate.

    Raises:
        InputError: A row is invalid. The error has the line of the first one, and the number of such rows.
    """
    if is_invalid.any():
        line_number, row_count = is_invalid.idxmax(), is_invalid.sum()
        received = "" if text is None else f"; found {text[is_invalid].iloc[0][:100]!r}"
        count_suffix = f" ({row_count} such rows)" if row_count > 1 else ""
        raise InputError(path, f"{message}{received}{count_suffix}", line=line_number)


def _reject_dropped_decimal_points(large_values: pd.Series, path: PathLike) -> None:
    message = (
        f"{large_values.name} is too large for millimetres: a spreadsheet set to decimal commas reads the point in "
        "40.123 as a thousands separator; open the original file with English number settings"
    )
    reject_rows(large_values.str.fullmatch(r"\W?\d+(,0*)?"), large_values, path, message)


def _is_blank(text: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
    return text.isin(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"])


def _detect_decimal_separator(columns: Iterable[pd.Series]) -> str:
    # In a file with decimal points, the comma in 1,298 may be a thousands separator, so such a cell is rejected.
    return "." if any("." in cell for column in columns for cell in column) else ","


def _parse_numbers(text: pd.Series, decimal_separator: str) -> pd.Series:
    """Returns floats, with NaN where a cell is not a finite number."""

    def parse_number(cell: str) -> float:
        try:
            return float(cell.replace(decimal_separator, ".").replace("\N{MINUS SIGN}", "-").replace("_", "?"))
        except ValueError:
            return np.nan

    values = pd.Series(map(parse_number, text.tolist()), index=text.index, dtype=float)
    return values.where(np.isfinite(values))


def _list_possible_dates(cell: str) -> set[datetime.datetime]:
    date_text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", _TIME_PATTERN.sub("", cell))  # DICOM's YYYYMMDD
    dates = set()
    for date_format in _DATE_FORMATS:
        with contextlib.suppress(ValueError):
            dates.add(datetime.datetime.strptime(" ".join(re.findall(r"\w+", date_text)), date_format))
    return dates
