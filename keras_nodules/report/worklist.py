"""The text of a worklist: its counts, and the labels and reasons of its scans."""

import re

from keras_nodules.assessment import Priority
from keras_nodules.report import messages
from keras_nodules.store import ScanRecord, ScanSummary, Store, worklist

PAGE_SIZE = 100
GROUP_LABELS = {
    "": "All scans",
    "unfinished": "Not finished",
    **{priority.name.lower(): priority.value for priority in Priority},
    "finished": "Finished",
    "disputed": "Readers disagree",
}
ORDER_DESCRIPTION = (
    "Urgent scans come first: Lung-RADS 4B or 4A, or a mass. Then come those that were not processed, those to review, "
    "and the rest. Within each, the order is by category and then by malignancy. Finished scans come last."
)
_UID_SUFFIX_LENGTH = 8


def format_counts(store: Store, reader: str | None = None) -> str:
    """Returns the number of scans in `store` and in each group. It counts the disagreements that `reader` may see."""
    counts = {priority.value.lower(): count for priority, count in store.count_priorities().items()}
    counts["finished"] = worklist.count_scans(store, group="finished")
    scan_count = sum(counts.values())
    group_text = ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)
    if disputed_count := worklist.count_scans(store, group="disputed", reader=reader):
        group_text += f" (readers disagree on {disputed_count:,})"
    return f"{scan_count:,} scan{'s' * (scan_count != 1)}: {group_text}".removesuffix(": ")


def list_reasons(scan: ScanSummary) -> list[tuple[str, str]]:
    """Returns the sentences on `scan` as (label, text). The first explains its priority, or is its reader's result."""
    if scan.finding_count is None:
        return [("No result:", f"{scan.reason or 'the run stopped before this scan'}.")]
    reasons = [("Review:", f"{reason}.") for reason in scan.review]
    if scan.follow_up_problem:
        reasons.append(("Not compared with its prior:", f"{scan.follow_up_problem}."))
    reasons.insert(0 if scan.priority is Priority.URGENT else len(reasons), ("Model:" * scan.is_finished, scan.reason))
    if scan.reader_name:
        reasons.insert(0, (f"{scan.reader_name}:", scan.reader_next_step))
    return reasons + [("", messages.TRAINING_SCAN_WARNING)] * bool(scan.seen)


def format_patient(scan: ScanRecord | ScanSummary) -> str:
    """Returns the patient id if `scan` has identifiers, and otherwise the scan's label."""
    return scan.identifiers.get("patient") or scan.identifiers.get("patient_id") or format_scan_label(scan.id)


def format_title(scan: ScanRecord | ScanSummary) -> str:
    """Returns `format_patient(scan)`, with the date if `scan` has identifiers."""
    date = scan.identifiers.get("date") or scan.identifiers.get("study_date")
    return ", ".join(filter(None, [format_patient(scan), date]))


def list_identifiers(scan: ScanRecord | ScanSummary) -> list[str]:
    """Returns the identifiers that `format_title` omits, each as `name: value`."""
    title_values = format_title(scan).split(", ")
    remaining = {name: value for name, value in scan.identifiers.items() if value and value not in title_values}
    return [f"{name.replace('_', ' ')}: {value}" for name, value in remaining.items() if name != "study_uid"]


def format_scan_label(scan_id: str) -> str:
    """Returns a short display label for `scan_id`. A long UID is cut to its suffix, where a scanner's UIDs differ."""
    if not re.fullmatch(r"\d+(\.\d+)+(-\d+)?", scan_id):
        return scan_id
    return f"Scan …{scan_id[-_UID_SUFFIX_LENGTH:]}" if len(scan_id) > 2 * _UID_SUFFIX_LENGTH else f"Scan {scan_id}"
