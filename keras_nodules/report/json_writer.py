"""Reads findings.json, and formats its parts."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_nodules import __version__, storage
from keras_nodules.jobs.result_entries import FINDINGS_FORMAT_VERSION
from keras_nodules.report import messages
from keras_nodules.store import Outcome, ScanRecord, serialization

FILENAME = "findings.json"
FOOTER = "\n]}\n"


def format_header() -> str:
    """Returns the text of findings.json before its first scan."""
    header = {"format_version": FINDINGS_FORMAT_VERSION, "software": f"keras_nodules {__version__}"}
    return json.dumps(header | {"notes": messages.CAVEATS, "scans": []}).removesuffix("]}")


def format_entry(record: ScanRecord) -> str:
    """Returns the entry of one scan in findings.json, on one line."""
    entry: dict[str, Any] = {"seriesuid": record.id, "status": record.status, "reason": record.reason}
    if record.identifiers:
        entry["identifiers"] = dict(record.identifiers)
    if conclusion := record.conclusion:
        findings = conclusion.findings
        entry |= {"malignancy": findings.malignancy, "lung_rads": conclusion.lung_rads}
        entry["lung_rads_if_confirmed"] = conclusion.lung_rads_if_confirmed
        entry |= {"next_step": conclusion.next_step} | serialization.to_dict(findings)
    return json.dumps(entry, allow_nan=False)


def read(path: storage.PathLike) -> list[Outcome]:
    """Reads a findings.json.

    Args:
        path: The file.

    Returns:
        The outcome of each scan, in file order.

    Raises:
        InputError: The file is missing, damaged, or from a newer release.

    Example:
        >>> for outcome in report.read("results/findings.json"):
        ...     print(outcome.id, outcome.status)
    """
    with serialization.open_json_export(Path(path), FINDINGS_FORMAT_VERSION) as content:
        return list(map(_deserialize_outcome, content["scans"]))


def _deserialize_outcome(entry: Mapping[str, Any]) -> Outcome:
    findings = serialization.from_dict(entry) if "findings" in entry else None
    return Outcome(entry["seriesuid"], entry["status"], entry["reason"], findings, entry.get("identifiers", {}))
