"""The cache of each scan's conclusion, from which the worklist is queried a page at a time."""

import dataclasses
import datetime
import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from keras_nodules.assessment import Priority, get_category_rank, list_disagreements
from keras_nodules.errors import UsageError
from keras_nodules.store import serialization
from keras_nodules.store.database import Database
from keras_nodules.store.records import ScanRecord, get_scan_key

_PRIORITIES = list(Priority)
# SQL expressions. A `:reader` sees other readers' conclusions only after finishing the scan. NULL sees all of them.
_IS_FINISHED_BY_READER = "(is_read AND :reader IN (SELECT value FROM json_each(finished_readers)))"
_IS_UNBLINDED = f"(:reader ISNULL OR {_IS_FINISHED_BY_READER})"
_URGENCY_KEYS = ("is_read", _IS_FINISHED_BY_READER, "priority", "-risk", "-malignancy", "position")
_SORT_KEYS = {
    "priority": _URGENCY_KEYS,
    "scan": (
        "coalesce(summary ->> '$.identifiers.patient', summary ->> '$.identifiers.patient_id', summary ->> 'id')"
        " COLLATE NOCASE",
    ),
    "date": ("date",),
    "lung_rads": ("risk",),
    "reader_lung_rads": (f"iif({_IS_UNBLINDED}, reader_risk, -1)",),
    **{name: (f"summary ->> '{name}'",) for name in ("finding_count", "largest_mm", "malignancy", "clinical_index")},
}
_GROUP_CONDITIONS = {
    "": "true",
    "unfinished": "NOT is_read",
    "unfinished_by_reader": f"NOT {_IS_FINISHED_BY_READER}",
    **{priority.name.lower(): f"NOT is_read AND priority = {index}" for index, priority in enumerate(Priority)},
    "finished": "is_read",
    "disputed": f"disagreement_count AND {_IS_UNBLINDED}",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScanSummary:
    """One row of the worklist. Values that a scan lacks are None or empty.

    Attributes:
        id: The scan's id.
        status: `ok`, `review`, `failed`, `skipped` or `not run`.
        identifiers: The patient and study identifiers by column name.
        date: The study's date, as ISO 8601.
        is_primary: Whether the scan is the series that stands for its study.
        priority: Its group in the worklist.
        reason: One line on the decisive finding or, without a result, the cause.
        review: The reasons to review the scan or its comparison.
        lung_rads: The provisional category.
        next_step: The recommendation.
        note: The explanation of a low category for the finding with the highest malignancy score.
        finding_count: The number of findings. None without a result.
        largest_mm: The mean of the axes of the largest finding.
        malignancy: The highest malignancy score.
        clinical_index: The index of the clinical assessment.
        seen: Whether a model trained on the scan.
        prior_id: The scan that it was compared with.
        prior_days: The interval since that scan.
        change_summary: The nodule count of each change.
        follow_up_problem: Why it was not compared with a prior that it has.
        reader_name: The reader of the latest finished reading.
        reader_lung_rads: The category of that reading.
        reader_next_step: The recommendation of that reading.
        disagreement_count: The number of nodules on which the finished readings disagree.
        readers: Each reader's name, and whether that reader has finished.
    """

    id: str
    status: str
    identifiers: Mapping[str, str]
    date: str = ""
    is_primary: bool
    priority: Priority = Priority.NOT_PROCESSED
    reason: str
    review: Sequence[str] = ()
    lung_rads: str | None = None
    next_step: str = ""
    note: str = ""
    finding_count: int | None = None
    largest_mm: float | None = None
    malignancy: float | None = None
    clinical_index: float | None = None
    seen: bool | None = False
    prior_id: str | None = None
    prior_days: float | None = None
    change_summary: str = ""
    follow_up_problem: str = ""
    reader_name: str = ""
    reader_lung_rads: str | None = None
    reader_next_step: str = ""
    disagreement_count: int = 0
    readers: Sequence[tuple[str, bool]] = ()

    @classmethod
    def from_record(cls, record: ScanRecord) -> Self:
        """Returns the summary of the conclusion of `record`."""
        names = ("id", "status", "identifiers", "is_primary", "reason", "follow_up_problem")
        fields = {name: getattr(record, name) for name in names}
        fields["date"] = str(record.metadata.date or record.identifiers.get("study_date", ""))
        if conclusion := record.conclusion:
            findings = conclusion.findings
            fields |= {name: getattr(conclusion, name) for name in _CONCLUSION_FIELDS}
            fields |= {
                "note": next((item.note for item in findings if item.malignancy == findings.malignancy), ""),
                "finding_count": len(findings),
                "largest_mm": max((finding.mean_mm for finding in findings), default=None),
                "malignancy": findings.malignancy,
                "clinical_index": findings.assessment and findings.assessment.index,
                "seen": findings.seen,
                "disagreement_count": len(list_disagreements(findings, record.readings)),
                "readers": [(reading.reader, reading.is_finished_for(findings)) for reading in record.readings],
            }
            if changes := conclusion.changes:
                fields |= {"prior_id": changes.prior_id, "prior_days": changes.days, "change_summary": changes.summary}
            if (reader := conclusion.reader) and conclusion.reading:
                fields["reader_name"] = conclusion.reading.reader
                fields |= {"reader_lung_rads": reader.lung_rads, "reader_next_step": reader.next_step}
        return cls(**fields)

    @property
    def key(self) -> str:
        """The hash that stands for the scan in URLs."""
        return get_scan_key(self.id)

    @property
    def risk(self) -> int:
        """A sort key that increases with `lung_rads`."""
        return get_category_rank(self.lung_rads)

    @property
    def reader_risk(self) -> int:
        """A sort key that increases with `reader_lung_rads`."""
        return get_category_rank(self.reader_lung_rads)

    @property
    def is_finished(self) -> bool:
        """Whether any reader has finished the scan."""
        return any(is_finished for _, is_finished in self.readers)

    @property
    def is_secondary(self) -> bool:
        """Whether the input was skipped, or another series stands for its study."""
        return self.status == "skipped" or (self.finding_count is not None and not self.is_primary)


_CONCLUSION_FIELDS = ("priority", "reason", "review", "lung_rads", "next_step")
_BLINDED_FIELDS = {"reader_name": "", "reader_lung_rads": None, "reader_next_step": "", "disagreement_count": 0}


def update_summary(database: Database, record: ScanRecord) -> None:
    """Replaces the cached worklist row of `record`."""
    summary = ScanSummary.from_record(record)
    database.execute(
        "REPLACE INTO worklist SELECT position, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ? FROM scans WHERE id = ?",
        *(summary.is_secondary, summary.is_finished, _PRIORITIES.index(summary.priority), summary.risk),
        -1 if summary.malignancy is None else summary.malignancy,
        *(summary.date, summary.reader_risk, summary.disagreement_count),
        json.dumps([name.casefold() for name, is_finished in summary.readers if is_finished]),
        _fold_text("\n".join([record.id, *record.identifiers.values()])),
        serialization.dump_json(vars(summary) | {"priority": summary.priority.name}),
        record.id,
    )


def iter_summaries(
    database: Database, *, limit: int = -1, offset: int = 0, sort: str = "priority", **filters: Any
) -> Iterator[ScanSummary]:
    """Streams worklist rows.

    Args:
        database: The results database.
        limit: The maximum number of rows, or -1 for all.
        offset: The number of rows to skip.
        sort: `priority` (unfinished scans first, and then by priority, category and malignancy), `scan`, `date`,
            `lung_rads`, `reader_lung_rads`, `finding_count`, `largest_mm`, `malignancy` or `clinical_index`. A leading
            `-` reverses it.
        **filters: Any of
            `search`: text in the id or in an identifier;
            `date`: the study's date;
            `group`: `unfinished`, `unfinished_by_reader`, `finished`, `disputed`, or the lowercase name of a
            `Priority`, which selects only unfinished scans;
            `reader`: who asks. Readers' conclusions are blank for the scans that this reader has not finished;
            `secondary`: select the rows with `is_secondary` instead of the others, or both if None;
            `compared`: only the scans with a comparison.

    Yields:
        The summary of each selected scan.

    Raises:
        UsageError: `sort` or `group` is unknown.
    """
    condition, parameters = _build_condition(**filters)
    query = f"""SELECT position, {_IS_UNBLINDED} FROM worklist WHERE {condition}
        ORDER BY {_build_order(sort)} LIMIT :limit OFFSET :offset"""
    with database.transaction(read_only=True) as connection:
        for position, is_unblinded in connection.execute(query, parameters | {"limit": limit, "offset": offset}):
            # A separate lookup, so that sorting reads only the index.
            [(summary,)] = connection.execute("SELECT summary FROM worklist WHERE position = ?", [position])
            fields = json.loads(summary) | ({} if is_unblinded else _BLINDED_FIELDS)
            yield ScanSummary(**fields | {"priority": Priority[fields["priority"]]})


def count_scans(database: Database, **filters: Any) -> int:
    """Returns the number of rows that the `filters` of `iter_summaries` select."""
    return _select_rows(database, "count(*)", **filters)[0][0]


def count_priorities(database: Database, **filters: Any) -> dict[Priority, int]:
    """Returns the number of unfinished scans of each priority that has any, with the `filters` of `iter_summaries`."""
    rows = _select_rows(
        database, "priority, count(*)", "AND NOT is_read GROUP BY priority ORDER BY priority", **filters
    )
    return {_PRIORITIES[index]: count for index, count in rows}


def find_next_scan(database: Database, after_key: str, *, sort: str = "priority", **filters: Any) -> str | None:
    """Finds the next scan to read. The search wraps around at the end of the worklist.

    Args:
        database: The results database.
        after_key: The key of the current scan. If the filters exclude it, the search starts at the first row.
        sort: As for `iter_summaries`.
        **filters: As for `iter_summaries`.

    Returns:
        The key of another scan that has a result and that the `reader` has not finished, or None.
    """
    columns = f"""(SELECT key FROM scans WHERE scans.position = worklist.position),
        priority != {_PRIORITIES.index(Priority.NOT_PROCESSED)} AND {_IS_FINISHED_BY_READER} IS NOT true"""
    rows = _select_rows(database, columns, f"ORDER BY {_build_order(sort)}", **filters)
    start = next((index for index, (key, _) in enumerate(rows) if key == after_key), 0)
    return next((key for key, is_readable in rows[start:] + rows[:start] if is_readable and key != after_key), None)


def list_unblinded_readings(database: Database, reader: str) -> set[tuple[str, str]]:
    """Returns the scan's id and the case-folded name for each finished reading of a scan that `reader` has finished."""
    columns, suffix = "summary ->> 'id', finished_readers", f"AND {_IS_FINISHED_BY_READER}"
    rows = _select_rows(database, columns, suffix, reader=reader, secondary=None)
    return {(scan_id, name) for scan_id, names in rows for name in json.loads(names)}


def _select_rows(database: Database, columns: str, suffix: str = "", **filters: Any) -> list[sqlite3.Row]:
    condition, parameters = _build_condition(**filters)
    with database.keep_open() as connection:
        return connection.execute(f"SELECT {columns} FROM worklist WHERE {condition} {suffix}", parameters).fetchall()


def _build_condition(
    search: str = "",
    date: datetime.date | None = None,
    group: str = "",
    reader: str | None = None,
    secondary: bool | None = False,
    compared: bool = False,
) -> tuple[str, dict[str, object]]:
    if group not in _GROUP_CONDITIONS:
        raise UsageError(f"group must be one of {list(_GROUP_CONDITIONS)}; received {group!r}")
    conditions = {
        _GROUP_CONDITIONS[group]: True,
        "instr(search_text, :search)": search.strip(),
        "date = :date": date,
        "is_secondary = :secondary": secondary is not None,
        "summary ->> 'prior_id' NOTNULL": compared,
    }
    parameters: dict[str, object] = {"search": _fold_text(search.strip()), "date": str(date), "secondary": secondary}
    parameters["reader"] = reader and reader.casefold()
    return " AND ".join(condition for condition, is_used in conditions.items() if is_used), parameters


def _build_order(sort: str) -> str:
    if (keys := _SORT_KEYS.get(sort.removeprefix("-"))) is None:
        raise UsageError(f"sort must be one of {list(_SORT_KEYS)}; received {sort!r}")
    direction = "DESC" if sort.startswith("-") else "ASC"
    return ", ".join([*(f"{key} {direction}" for key in keys), *_URGENCY_KEYS])


def _fold_text(text: str) -> str:
    return text.casefold().encode(errors="replace").decode()
