"""Converts between a CSV file and the text of its cells."""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from bs4 import UnicodeDammit

from keras_nodules.errors import InputError
from keras_nodules.storage import PathLike, write_atomically

ID_COLUMNS = ["seriesuid", "patient"]
FILE_NAME_PATTERN = re.compile(r"\.(csv|tsv)(\.gz)?$", re.IGNORECASE)

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_LINE_PATTERN = re.compile(r"[^\r\n]*(\r\n?|\n)|[^\r\n]+")  # str.splitlines would also split at a form feed.
_SKIPPED_ROWS = ("", "```")  # A blank row, or the closing fence of a table copied from Markdown.
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 50
# Text that a spreadsheet would evaluate as a formula, or that reading would strip, is escaped with an apostrophe.
_ESCAPE_PATTERN = re.compile(r"'*[=+\-@\s].*|.*\s", re.DOTALL)
_PERSONAL_COLUMN_PATTERN = re.compile(
    r"(pat|pt|subject)?(first|last|middle|full|family|given|sur|fore|nach|vor)?name|.*patient.*name|name.*patient"
    r"|.*birth.*|born|(patient|pt)?dob"
)
_NUMBER_PATTERN = re.compile(r"[-+]?(\d*[.,])?\d+([eE][-+]?\d+)?")


def read_text(
    path: PathLike,
    required_columns: Iterable[str],
    known_columns: list[str],
    *,
    allow_id_list: bool = False,
    is_clinical: bool = False,
) -> pd.DataFrame:
    """Reads the cells of a CSV file as text, detecting its encoding, delimiter and header line.

    Args:
        path: The file. It is decompressed if its suffix is `.gz`.
        required_columns: The columns that the header must have.
        known_columns: The canonical names of all required and optional columns.
        allow_id_list: Whether to accept a single column without a header as `seriesuid`.
        is_clinical: Whether to reject unknown columns and to require one of `ID_COLUMNS`.

    Returns:
        The rows below the header, indexed by line number, without blank rows and unnamed empty columns.

    Raises:
        InputError: The file cannot be read or parsed, or its header is invalid.
    """
    try:
        open_file = gzip.open if str(path).lower().endswith(".gz") else open
        with open_file(path, "rb") as file:
            content = file.read()
        if content.startswith(_WORKBOOK_SIGNATURES):
            raise InputError(path, "the file is an Excel workbook, not text; save it as CSV UTF-8")
        text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
        lines = map(re.Match.group, _LINE_PATTERN.finditer(text))
        first_lines = list(itertools.islice(lines, _MAX_HEADER_LINE))
        header_line, delimiter, names = _detect_header(first_lines, known_columns)
        if allow_id_list and "seriesuid" not in names and not any(map(_has_several_cells, first_lines)):
            header_line, delimiter, names = 0, ",", ["seriesuid"]
        if is_clinical:
            _validate_clinical_header(names, known_columns, path, header_line)
        if missing := [name for name in required_columns if name not in names]:
            received = (
                f"line {header_line} has {delimiter.join(names)[:200]!r}" if names else "it starts with no header"
            )
            raise InputError(path, f"needs the columns {', '.join(missing)}; {received}")
        require_unique_columns(names, f"{path}, line {header_line}")
        return _parse_rows(itertools.chain(first_lines[header_line:], lines), names, delimiter, path, header_line)
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(path, f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def write(frame: pd.DataFrame, path: PathLike) -> None:
    """Writes a CSV file atomically. Text that a spreadsheet would evaluate as a formula is escaped.

    Args:
        frame: The table. Its index is not written.
        path: The output file. It is compressed if its suffix is `.gz`.

    Raises:
        OSError: `path` cannot be written.

    Example:
        >>> nodules = tables.read_annotations("annotations.csv")
        >>> tables.write(nodules[nodules["diameter_mm"] > 8], "large.csv")
    """
    escaped = frame.rename(columns=_escape_cell)
    for name in escaped.select_dtypes(exclude=["number", "bool"]):
        escaped[name] = escaped[name].map(_escape_cell)
    with write_atomically(path) as temporary_path:
        # With CRLF as the line terminator, the csv module quotes a cell that contains either character.
        escaped.to_csv(temporary_path, index=False, lineterminator="\r\n", errors="replace")


def format_row(cells: Iterable[object]) -> str:
    """Returns one row as `write` formats it, without the line terminator. Missing values are blank."""
    line = io.StringIO()
    csv.writer(line).writerow(None if pd.isna(cell) else _escape_cell(cell) for cell in cells)
    return line.getvalue().removesuffix("\r\n")


def normalize_column_names(names: Iterable[str], known_columns: Iterable[str]) -> list[str]:
    """Returns `names`, each spelled as in `known_columns` if it differs only in case, spaces and punctuation."""
    canonical_names = {_fold_name(name): name for name in known_columns}
    return [canonical_names.get(_fold_name(name), name) for name in names]


def is_personal_column(name: str) -> bool:
    """Returns whether the column `name` denotes a person's name or birth date, which no output may contain."""
    return bool(_PERSONAL_COLUMN_PATTERN.fullmatch(_fold_name(name)))


def require_unique_columns(names: list[str], location: str) -> None:
    """Raises an `InputError` for `location`, a file or one of its lines, if a non-empty name occurs twice."""
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise InputError(location, f"two columns are named {duplicates[0]!r}")


def _escape_cell(cell: object) -> object:
    is_text = isinstance(cell, str | Path) and not _NUMBER_PATTERN.fullmatch(str(cell))
    return f"'{cell}" if is_text and _ESCAPE_PATTERN.fullmatch(str(cell)) else cell


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _ESCAPE_PATTERN.fullmatch(cell, 1) else cell.strip()


def _has_several_cells(line: str) -> bool:
    return bool(re.search(r"[,;\t]\s*[^,;\s]", line))


def _parse_rows(
    lines: Iterable[str], names: list[str], delimiter: str, path: PathLike, header_line: int
) -> pd.DataFrame:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    width, line_number, line_numbers, cells = len(names), header_line + 1, [], list[str]()
    try:
        for row in reader:
            if "".join(row[width:]).strip():
                raise csv.Error(f"{len(row)} cells where {width} are expected; quote cells that contain {delimiter!r}")
            if "".join(row).strip() not in _SKIPPED_ROWS:
                line_numbers.append(line_number)
                cells.extend(map(_unescape_cell, row[:width] + [""] * (width - len(row))))
            line_number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(path, str(error), line=line_number) from None
    columns = {
        name or f"column_{i + 1}": cells[i::width] for i, name in enumerate(names) if name or any(cells[i::width])
    }
    return pd.DataFrame(columns, index=pd.Index(line_numbers, dtype=int, name="line"), dtype=str)


def _validate_clinical_header(names: list[str], known_columns: list[str], path: PathLike, header_line: int) -> None:
    unknown_columns = [name for name in names if name and name not in known_columns]
    # A line without any known column may be a patient's data row, so the error must not quote it.
    if unknown_columns and set(names) & set(known_columns):
        cause = f"unknown column {unknown_columns[0][:100]!r}; allowed are {', '.join(known_columns)}"
        raise InputError(path, cause, line=header_line)
    if not set(names) & set(ID_COLUMNS):
        raise InputError(path, "needs a header with a column seriesuid or patient")


def _detect_header(lines: list[str], known_columns: list[str]) -> tuple[int, str, list[str]]:
    """Returns the line number, delimiter and canonical names of the first line with the most known columns."""
    headers = []
    for (line_number, line), delimiter in itertools.product(enumerate(lines, 1), _DELIMITERS):
        cells = map(_unescape_cell, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        headers.append((line_number, delimiter, normalize_column_names(cells, known_columns)))
    return max(headers, key=lambda header: len(set(header[2]) & set(known_columns)), default=(0, ",", []))


def _fold_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
