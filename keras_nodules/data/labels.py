"""Combines annotations, candidates and reader feedback into the labels of each scan."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import pandas as pd

from keras_nodules import ct, metrics, tables
from keras_nodules.data.shards import CLEARANCE_MM
from keras_nodules.errors import InputError, UsageError
from keras_nodules.metrics import consensus
from keras_nodules.storage import PathLike

_POINT_COLUMNS, _FINDING_COLUMNS = ["seriesuid", *tables.POSITION], ["seriesuid", *tables.SPHERE]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Labels:
    """The label rows of one scan.

    Attributes:
        nodules: Positions and diameters, with the other numeric columns of the annotations.
        excluded: Findings that are neither positives nor negatives.
        candidates: Positions with their `class`.
        source_rows: Every input row that has a position, with its `.file`, and indexed by its line number there.
        fully_read: Whether `nodules` lists every nodule of the scan.
    """

    nodules: pd.DataFrame
    excluded: pd.DataFrame
    candidates: pd.DataFrame
    source_rows: pd.DataFrame
    fully_read: bool

    def to_shard_fields(self) -> dict[str, Any]:
        """Returns the labels as keyword arguments of `Shard`."""
        extra_columns = self.nodules.drop(columns=_FINDING_COLUMNS)
        candidates = self.candidates.loc[self.candidates["class"] >= 0, [*tables.POSITION, "class"]]
        return {
            "nodules": self.nodules[tables.SPHERE].to_numpy(float),
            "labels": {name: column.to_numpy(float) for name, column in extra_columns.items()},
            "excluded": self.excluded[tables.SPHERE].to_numpy(float),
            "candidates": candidates.to_numpy(float),
            "fully_read": self.fully_read,
        }

    def require_inside_scan(self, scan: ct.Scan) -> None:
        """Raises an `InputError` with the file and line of any labelled position that is outside `scan`."""
        for path, rows in self.source_rows.groupby(".file", sort=False):
            tables.require_inside_scan(rows, scan.contains(rows[tables.POSITION]), path)


def read_labels(
    scan_ids: set[str],
    *,
    annotations: Sequence[PathLike],
    feedback: Sequence[PathLike],
    candidates: PathLike | None,
    excluded: Sequence[PathLike],
    skip_unknown: bool,
) -> tuple[dict[str, Labels], set[str]]:
    """Reads the label tables, and splits them by scan.

    Args:
        scan_ids: The scans to label.
        annotations: Tables of nodules.
        feedback: Feedback files or directories. If any is given, a scan that neither they nor the annotations list
            has no labels.
        candidates: A table of candidate positions.
        excluded: Tables of excluded findings.
        skip_unknown: Skip candidates and feedback of scans that are not in `scan_ids`, instead of raising.

    Returns:
        The labels by scan id, and every scan id that occurs in the annotations.

    Raises:
        UsageError: There are neither annotations nor feedback.
        InputError: A table is invalid or empty, or lists an unknown scan.
    """
    if not annotations and not feedback:
        raise UsageError("give --annotations, --feedback or both")
    annotation_tables = [(path, tables.read_annotations(path)) for path in annotations]
    for path, table in annotation_tables:
        if table.empty and not feedback:
            raise InputError(path, "it lists no nodule, so every nodule of these scans would be labelled as background")
    nodules = _concatenate_tables([_select_annotations(table, path, scan_ids) for path, table in annotation_tables])
    excluded_rows = _concatenate_tables([tables.read_excluded(path) for path in excluded])
    source_tables, candidate_tables, labelled_ids, partly_read_ids = [nodules], [], scan_ids, set[str]()
    if feedback:
        rows = _read_feedback(feedback, scan_ids, skip_unknown)
        source_tables.append(rows[rows["finding"] >= 0])
        labelled_ids = {*nodules["seriesuid"], *rows["seriesuid"]}
        partly_read_ids = set(rows["seriesuid"]) - set(rows.loc[rows["fully_read"], "seriesuid"])
        nodules, excluded_rows, negatives = _merge_consensus(nodules, excluded_rows, consensus.compute_consensus(rows))
        candidate_tables.append(negatives.assign(**{"class": 0}))
    if candidates is not None:
        rows = _select_known_scans(tables.read_candidates(candidates), scan_ids, candidates, skip_unknown)
        source_tables.append(rows.assign(**{".file": str(candidates)}))
        rows = rows.assign(**{"class": metrics.label_candidates(rows, nodules, excluded_rows)})
        candidate_tables.append(rows[(rows["class"] == 1) | ~rows["seriesuid"].isin(partly_read_ids)])
    nodules_by_scan = _group_by_scan(nodules.drop(columns=".file", errors="ignore"))
    excluded_by_scan = _group_by_scan(excluded_rows)
    candidates_by_scan = _group_by_scan(
        _concatenate_tables(candidate_tables).reindex(columns=[*_POINT_COLUMNS, "class"])
    )
    sources_by_scan = _group_by_scan(_concatenate_tables(source_tables).reindex(columns=[*_POINT_COLUMNS, ".file"]))
    labels_by_scan = {
        scan_id: Labels(
            nodules_by_scan[scan_id],
            excluded_by_scan[scan_id],
            candidates_by_scan[scan_id],
            sources_by_scan[scan_id],
            fully_read=scan_id not in partly_read_ids,
        )
        for scan_id in labelled_ids
    }
    return labels_by_scan, {scan_id for _, table in annotation_tables for scan_id in table["seriesuid"]}


def _select_annotations(table: pd.DataFrame, path: PathLike, scan_ids: set[str]) -> pd.DataFrame:
    is_known = table["seriesuid"].isin(scan_ids)
    if scan_ids and not is_known.any():
        tables.require_known_scans(table, scan_ids, path)  # Otherwise every nodule would become a negative.
    if not is_known.all():
        _log.warning("%s: %d nodules belong to scans that are not given", path, (~is_known).sum())
    return table[_FINDING_COLUMNS].join(tables.numeric_columns(table)).assign(**{".file": str(path)})[is_known]


def _read_feedback(paths: Sequence[PathLike], scan_ids: set[str], skip_unknown: bool) -> pd.DataFrame:
    rows = consensus.load_feedback(paths)
    # Stricter than for annotations: an added nodule under a mistyped id would be a negative of its fully read scan.
    should_skip = skip_unknown and rows["seriesuid"].isin(scan_ids).any()
    return pd.concat([_select_known_scans(table, scan_ids, path, should_skip) for path, table in rows.groupby(".file")])


def _select_known_scans(table: pd.DataFrame, scan_ids: set[str], path: PathLike, skip_unknown: bool) -> pd.DataFrame:
    if not skip_unknown:
        tables.require_known_scans(table, scan_ids, path)
    return table[table["seriesuid"].isin(scan_ids)]


def _merge_consensus(nodules: pd.DataFrame, excluded: pd.DataFrame, findings: pd.DataFrame) -> tuple[pd.DataFrame, ...]:
    """Returns the nodules, the excluded findings and the negatives. An annotation overrides any reader decision."""
    outcome_counts = consensus.count_outcomes(findings)
    _log.info("feedback: %s", ", ".join(f"{count} {outcome}" for outcome, count in outcome_counts.items()))
    # A nodule without a size can be neither a target nor background, so a region around it is ignored.
    findings.loc[findings["diameter_mm"].isna() & (findings["outcome"] == "accepted"), "outcome"] = "unreviewed"
    findings = findings.fillna({"diameter_mm": tables.UNMEASURED_DIAMETER_MM})
    findings = findings[~metrics.compute_hit_mask(findings, nodules)]
    outcomes = findings.pop("outcome")
    nodules = _concatenate_tables([nodules, findings[outcomes == "accepted"]])
    excluded = _concatenate_tables([excluded, findings[outcomes.isin(["disputed", "unreviewed"])]])
    # A reader may reject a duplicate or off-centre candidate on a nodule, which must not become a negative.
    protected = _concatenate_tables([nodules, excluded]).assign(
        diameter_mm=lambda rows: rows["diameter_mm"] + 2 * CLEARANCE_MM
    )
    return nodules, excluded, findings[(outcomes == "rejected") & ~metrics.compute_hit_mask(findings, protected)]


def _concatenate_tables(parts: list[pd.DataFrame]) -> pd.DataFrame:
    non_empty_parts = [part for part in parts if len(part)]
    return pd.concat(non_empty_parts) if non_empty_parts else pd.DataFrame(columns=_FINDING_COLUMNS)


def _group_by_scan(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Returns the rows by scan id, with an empty table as the default."""
    return collections.defaultdict(lambda: table[:0], list(table.groupby("seriesuid")))
