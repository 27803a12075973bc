"""A reader for each kind of table. Each returns a DataFrame indexed by line number, as docs/tables.md describes."""

from collections.abc import Collection, Mapping
from pathlib import Path

import pandas as pd

from keras_nodules.errors import InputError
from keras_nodules.storage import PathLike
from keras_nodules.tables.csv_io import ID_COLUMNS, read_text
from keras_nodules.tables.validation import (
    ANY_NUMBER,
    BINARY,
    POINT_RULES,
    SPHERE,
    TEXT,
    ColumnRule,
    build_range_rule,
    reject_rows,
    select_text_columns,
    validate_columns,
)

UNMEASURED_DIAMETER_MM = 10.0
# The characteristics that LIDC's readers rated besides malignancy, with the maximum of each scale. All start at 1.
LIDC_CHARACTERISTICS = {
    "texture": 5,  # From non-solid to solid.
    "calcification": 6,  # 6 is absent, and 3 is solid calcification.
    "spiculation": 5,
    "lobulation": 5,
}
# The (texture, calcification) ratings that stand for a nodule type in training labels.
RATINGS_BY_TYPE = {"solid": (5, 6), "part-solid": (3, 6), "non-solid": (1, 6), "calcified": (5, 3)}

_NODULE_RULES: dict[str, ColumnRule] = POINT_RULES | {"diameter_mm": ("a number above 0", lambda values: values > 0)}
_RATING_RULES = {"malignancy": build_range_rule(1, 5)}
_DECISIONS = {"": "", "accepted": "accepted", "missed": "accepted", "rejected": "rejected"}
_TYPES = {name: name for name in ("", *RATINGS_BY_TYPE)}
_YES_NO = {"": ""} | dict.fromkeys(["yes", "y", "true", "1"], "yes") | dict.fromkeys(["no", "n", "false", "0"], "no")


def read_manifest(path: PathLike) -> pd.DataFrame:
    """Reads a manifest, which lists scans and their files.

    Args:
        path: A CSV file with `seriesuid` and `path`, and optionally `patient`, `subset`, `mask`, `lobes` and
            `source_seriesuid`.

    Returns:
        The table, with its paths resolved against the manifest's directory. Blank text cells are "".

    Raises:
        InputError: The file is invalid, or a `seriesuid` is repeated.
    """
    subset: ColumnRule = ("a whole number from 0", lambda values: values.between(0, 2**31) & (values % 1 == 0))
    optional = {"patient": TEXT, "subset": subset, "mask": TEXT, "lobes": TEXT, "source_seriesuid": TEXT}
    frame = _read_table(path, {"seriesuid": TEXT, "path": TEXT}, optional)
    reject_rows(frame["seriesuid"].duplicated(), frame["seriesuid"], path, "seriesuid must be unique")
    directory = Path(path).absolute().parent
    for name in frame.columns.intersection(["path", "mask", "lobes"]):
        frame[name] = frame[name].map(lambda cell: cell and str(directory / cell.replace("\\", "/")))
    return frame.astype({"subset": "Int64"}) if "subset" in frame else frame


def read_annotations(path: PathLike) -> pd.DataFrame:
    """Reads annotated nodules.

    Args:
        path: A CSV file with `seriesuid` and `SPHERE`, and optionally `malignancy` (1-5) or `malignant` (0 or 1).

    Returns:
        The table. Blank optional numbers are NaN.

    Raises:
        InputError: The file is invalid, or is a feedback file.

    Example:
        >>> nodules = tables.read_annotations("annotations.csv")
        >>> positions_mm = nodules[tables.POSITION].to_numpy()
    """
    optional = _RATING_RULES | {"malignant": BINARY}
    text = read_text(path, _NODULE_RULES, [*_NODULE_RULES, *optional, "verdict"])
    if "verdict" in text:
        raise InputError(path, "with a verdict column this is readers' feedback, not a list of nodules; see --feedback")
    return validate_columns(text, path, _NODULE_RULES, optional)


def read_feedback(path: PathLike) -> pd.DataFrame:
    """Reads readers' decisions on findings.

    A row without a position applies only to its scan. Ids and reader names are read verbatim, so NA is a name.

    Args:
        path: A CSV file with `seriesuid`, `SPHERE` and `verdict`, and optionally `reader`, `malignancy`, `fully_read`,
            `saved` and `type`. `diameter_mm` is blank for a nodule that was not measured.

    Returns:
        A table with all those columns. `verdict` is `accepted`, `rejected` or "". A blank `reader` defaults to the only
        reader that the file names, or else to "". `fully_read` is a boolean that defaults to its value in that reader's
        other rows for the scan, or else to False. `saved` is a timestamp as text.

    Raises:
        InputError: The file is invalid, or the rows of one reading disagree on `fully_read`.
    """
    columns = [*_NODULE_RULES, "reader", "verdict", *_RATING_RULES, "fully_read", "saved", "type"]
    cells = read_text(path, [*_NODULE_RULES, "verdict"], columns).reindex(columns=columns, fill_value="")
    text = select_text_columns(cells, columns, path)
    decisions = _parse_choices(text["verdict"], _DECISIONS, path, "accepted, missed, rejected or blank")
    is_finding = (text[[*SPHERE, "verdict", *_RATING_RULES]] != "").any(axis=1)
    optional_rules = {"diameter_mm": _NODULE_RULES["diameter_mm"]} | _RATING_RULES
    numbers = validate_columns(text[is_finding].copy(), path, POINT_RULES, optional_rules)[[*SPHERE, *_RATING_RULES]]
    types = _parse_choices(text["type"], _TYPES, path, f"{', '.join(RATINGS_BY_TYPE)} or blank")
    frame = validate_columns(cells[["seriesuid", "reader"]].copy(), path, {"seriesuid": TEXT}, {}).join(numbers)
    reader_names = frame.loc[frame["reader"] != "", "reader"]
    if reader_names.str.casefold().nunique() == 1:
        frame["reader"] = reader_names.iloc[0]
    answers = _parse_choices(text["fully_read"], _YES_NO, path, "yes, no or blank")
    fully_read = (answers == "yes").groupby([frame["seriesuid"], frame["reader"]]).transform("any")
    is_inconsistent = fully_read & (answers == "no")
    reject_rows(is_inconsistent, None, path, "fully_read is no here, but yes in another row of this reading")
    return frame.assign(verdict=decisions, fully_read=fully_read, saved=text["saved"], type=types)[columns]


def read_excluded(path: PathLike) -> pd.DataFrame:
    """Reads excluded findings, which count as neither true nor false positives.

    Args:
        path: A CSV file with `seriesuid` and `SPHERE`.

    Returns:
        The table. As in LUNA16, a diameter of -1 is replaced by `UNMEASURED_DIAMETER_MM`.

    Raises:
        InputError: The file is invalid.
    """
    diameter: ColumnRule = ("a number above 0, or -1", lambda values: (values > 0) | (values == -1))
    frame = _read_table(path, POINT_RULES | {"diameter_mm": diameter}, {})
    return frame.replace({"diameter_mm": {-1.0: UNMEASURED_DIAMETER_MM}})


def read_candidates(path: PathLike) -> pd.DataFrame:
    """Reads candidate positions.

    Args:
        path: A CSV file with `seriesuid` and `POSITION`, and optionally `class` (0 or 1 in every row).

    Returns:
        The table.

    Raises:
        InputError: The file is invalid.
    """
    return _read_points(path, POINT_RULES)


def read_predictions(path: PathLike) -> pd.DataFrame:
    """Reads scored candidates.

    Args:
        path: A CSV file with the columns of `read_candidates` and `probability`, which may be any finite score.

    Returns:
        The table.

    Raises:
        InputError: The file is invalid.
    """
    return _read_points(path, POINT_RULES | {"probability": ANY_NUMBER})


def read_scan_list(path: PathLike) -> pd.DataFrame:
    """Reads a list of scans.

    Args:
        path: One id per line without a header, as in LUNA16, or any CSV file with `seriesuid`.

    Returns:
        A table with `seriesuid`, and `status` if the file has it.

    Raises:
        InputError: The file is invalid.
    """
    return _read_table(path, {"seriesuid": TEXT}, {"status": TEXT}, allow_id_list=True)


def read_seriesuids(path: PathLike) -> list[str]:
    """Returns the distinct ids of `read_scan_list(path)`, in file order."""
    return read_scan_list(path)["seriesuid"].unique().tolist()


def read_clinical(path: PathLike, columns: Collection[str]) -> pd.DataFrame:
    """Reads a table of clinical data as text.

    Args:
        path: A CSV file in which each row has a `seriesuid`, a `patient` or both.
        columns: The other allowed columns. Any further one is rejected, so that a misspelt feature is not treated as
            missing.

    Returns:
        `seriesuid`, `patient` and those of `columns` that the file has, with "" for missing values.

    Raises:
        InputError: The file is invalid, has an unknown column, or has a row without an id.
    """
    known_columns = [*ID_COLUMNS, *columns]
    frame = read_text(path, [], known_columns, is_clinical=True)
    if unnamed_columns := [name for name in frame if name not in known_columns]:
        raise InputError(path, f"{unnamed_columns[0].replace('_', ' ')} has values but no name")
    ids = frame.reindex(columns=ID_COLUMNS, fill_value="")
    reject_rows((ids == "").all(axis=1), None, path, "seriesuid or patient must be filled in")
    return ids.join(select_text_columns(frame, columns, path))


def _parse_choices(text: pd.Series, choices: Mapping[str, str], path: PathLike, expected: str) -> pd.Series:
    values = text.str.casefold().map(choices)
    reject_rows(values.isna(), text, path, f"{text.name} must be {expected}")
    return values


def _read_points(path: PathLike, required: Mapping[str, ColumnRule]) -> pd.DataFrame:
    frame = _read_table(path, required, {"class": BINARY})
    if "class" not in frame:
        return frame
    reject_rows(frame["class"].isna(), pd.Series("", frame.index), path, "class must be 0 or 1")
    return frame.astype({"class": int})


def _read_table(
    path: PathLike,
    required: Mapping[str, ColumnRule],
    optional: Mapping[str, ColumnRule],
    *,
    allow_id_list: bool = False,
) -> pd.DataFrame:
    text = read_text(path, required, [*required, *optional], allow_id_list=allow_id_list)
    return validate_columns(text, path, required, optional)
