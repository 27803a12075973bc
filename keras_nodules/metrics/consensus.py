"""Groups the rows of readers' feedback into findings, and computes the readers' consensus on each."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy
from scipy.spatial import distance

from keras_nodules import tables
from keras_nodules.errors import InputError
from keras_nodules.metrics import evaluation_output
from keras_nodules.storage import PathLike
from keras_nodules.tables import results_database

OUTCOMES = ("accepted", "rejected", "disputed", "unreviewed")
_TYPE_RATINGS = pd.DataFrame(tables.RATINGS_BY_TYPE, ["texture", "calcification"], dtype=float).T
_READING_KEY = ["seriesuid", "reader"]
_MIN_MERGE_DISTANCE_MM = 3.5  # Covers 2 mm along every axis. A detector's own findings are over 4 mm apart.


def load_feedback(paths: Sequence[PathLike], *, blind: bool = False) -> pd.DataFrame:
    """Reads feedback, and assigns each row to a finding.

    Of one reader's saves of a scan, the latest counts. An unnamed reader is identified by the file's name.

    Args:
        paths: Feedback files, directories of them, or results directories.
        blind: Whether to take a reading room's readings as they were before the readers could see each other's.

    Returns:
        The rows, with their `.file` path, its display `.name`, and their `finding` index (-1 without a position).

    Raises:
        InputError: If there is no feedback, or a file is invalid.
    """
    files = {file.resolve(): file for path in paths for file in _find_feedback_files(Path(path))}
    named_files = zip(files.values(), evaluation_output.get_display_names(list(files)), strict=True)
    rows = pd.concat([_read_rows(file, blind).assign(**{".name": name}) for file, name in named_files])
    if rows.empty:
        raise InputError(", ".join(map(str, paths)), "the feedback has no rows")
    readers = rows["reader"].groupby(rows["reader"].str.casefold()).transform("first")
    rows["reader"] = readers.where(readers != "", rows[".name"])
    # A save with a timestamp is a complete reading, so it also withdraws the nodules that it no longer lists.
    rows = rows[rows["saved"].isna() | _is_latest(rows, "saved", _READING_KEY)]
    finding_indices = np.full(len(rows), -1)
    for scan_rows in rows.groupby("seriesuid").indices.values():
        positioned_rows = scan_rows[rows["coordX"].iloc[scan_rows].notna()]
        finding_indices[positioned_rows] = finding_indices.max() + 1 + _cluster_rows(rows.iloc[positioned_rows])
    return _drop_superseded_answers(rows.assign(finding=finding_indices))


def aggregate_by_reader(rows: pd.DataFrame) -> pd.DataFrame:
    """Averages each reader's rows about each finding.

    Args:
        rows: The result of `load_feedback`.

    Returns:
        Indexed by finding and reader: the mean position, diameter and `malignancy`, the `texture` and `calcification`
        that the `type` stands for, and the fraction of decisions that are `accepted`. A blank value is NaN.
    """
    rows = rows[rows["finding"] >= 0]
    rows = rows.assign(accepted=rows["verdict"].map({"accepted": 1, "rejected": 0}).astype(float))
    rows = rows.join(_TYPE_RATINGS, on="type")
    return rows.groupby(["finding", "reader"])[[*tables.SPHERE, "accepted", "malignancy", *_TYPE_RATINGS]].mean()


def compute_consensus(rows: pd.DataFrame) -> pd.DataFrame:
    """Combines all readers' rows about each finding.

    Args:
        rows: The result of `load_feedback`.

    Returns:
        One row per finding: its `seriesuid`, the readers' mean position, diameter and ratings, and an `outcome` from
        `OUTCOMES`. The diameter is NaN if no reader measured it.
    """
    findings = aggregate_by_reader(rows).groupby("finding").mean()
    acceptance = findings.pop("accepted")
    outcome = np.select([acceptance == 1, acceptance == 0, acceptance.notna()], OUTCOMES[:3], OUTCOMES[3])
    return findings.join(rows.groupby("finding")["seriesuid"].first()).assign(outcome=outcome)


def count_outcomes(findings: pd.DataFrame) -> dict[str, int]:
    """Returns how many `findings`, from `compute_consensus`, have each of `OUTCOMES`."""
    return {outcome: int((findings["outcome"] == outcome).sum()) for outcome in OUTCOMES}


def _find_feedback_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Skips hidden files, and the lock files of open spreadsheets.
    files = sorted(file for file in path.rglob("[!.~]*") if tables.FILE_NAME_PATTERN.search(file.name))
    database_path = results_database.find_readings(path)
    if database_path or (path / "findings.json").exists():
        files = [file for file in files if "feedback" in str(file.relative_to(path)).casefold()]
        if database_path and len(results_database.read_feedback_table(database_path)):
            files.insert(0, database_path)
        if not files:
            raise InputError(path, "these results have no verdicts yet, and no CSV with feedback in its name")
    if not files:
        raise InputError(path, "the directory has no CSV files")
    return files


def _read_rows(path: Path, blind: bool) -> pd.DataFrame:
    """Reads a file's rows. `.time` is a row's `saved` timestamp or, without one, the file's modification time."""
    if path.suffix == ".sqlite" and path.exists():
        rows = results_database.read_feedback_table(path, blind=blind)
    else:
        rows = tables.read_feedback(path)
    times = pd.to_datetime(rows["saved"], format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    is_invalid = times.isna() & (rows["saved"] != "")
    tables.reject_rows(is_invalid, rows["saved"], path, "saved must be an ISO 8601 time, or blank")
    # A manually added row has no timestamp, and belongs to the file's reading of the same scan and reader.
    saved = times.fillna(times.groupby([rows["seriesuid"], rows["reader"].str.casefold()]).transform("max"))
    modified = pd.Timestamp(path.stat().st_mtime_ns // 1000, unit="us", tz="UTC")
    return rows.assign(saved=saved, **{".file": str(path), ".time": saved.fillna(modified)})


def _is_latest(rows: pd.DataFrame, time_column: str, group_columns: list[str]) -> pd.Series:
    return rows[time_column] == rows.groupby(group_columns)[time_column].transform("max")


def _drop_superseded_answers(rows: pd.DataFrame) -> pd.DataFrame:
    """Files without timestamps may each hold part of a reading, so a later file overrides only what it answers."""
    answers = rows.assign(**{".time": rows[".time"].where((rows["verdict"] != "") | rows["malignancy"].notna())})
    rows = rows.assign(fully_read=rows["fully_read"] & _is_latest(rows, ".time", _READING_KEY))
    return rows[answers[".time"].isna() | _is_latest(answers, ".time", ["finding", "reader"])]


def _cluster_rows(rows: pd.DataFrame) -> np.ndarray:
    """Returns a finding index for each of one scan's rows, by complete-linkage clustering of their positions."""
    if len(rows) < 2:
        return np.arange(len(rows))
    first, second = np.triu_indices(len(rows), 1)
    radii, readers = rows["diameter_mm"].fillna(0).to_numpy() / 2, rows["reader"].to_numpy()
    # Two readers may annotate a large nodule far apart. One reader's two annotations on it are two findings.
    shared_radii = np.minimum(radii[first], radii[second]) * (readers[first] != readers[second])
    merge_distances = np.maximum(shared_radii, _MIN_MERGE_DISTANCE_MM)
    linkage = hierarchy.linkage(distance.pdist(rows[tables.POSITION]) / merge_distances, "complete")
    return hierarchy.fcluster(linkage, 1, "distance") - 1
