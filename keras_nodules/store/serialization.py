"""Converts findings and comparisons to JSON types and back, for the database and for the JSON exports."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from keras_nodules import clinical, storage
from keras_nodules.cad import Change, Changes, Finding, Findings, Mask
from keras_nodules.errors import InputError

CHANGES_FORMAT_VERSION = 1
_SERIALIZED_FIELDS = [field.name for field in dataclasses.fields(Finding) if field.compare]


def dump_json(value: object) -> str:
    """Returns `value` as JSON. It may contain NumPy values. NaN and infinity raise `ValueError`."""
    return json.dumps(value, allow_nan=False, default=lambda numpy_value: numpy_value.tolist())


def to_dict(findings: Findings) -> dict[str, Any]:
    """Converts findings to JSON types.

    Args:
        findings: The findings of one scan.

    Returns:
        Every field except the attention maps, without rounding.
    """
    derived_rows = findings.compute_derived_columns()
    content = {
        "seriesuid": findings.scan_id,
        "threshold": float(findings.threshold),
        "review": findings.review,
        "seen": findings.seen,
        "is_calibrated": findings.is_calibrated,
        "guideline": findings.guideline,
        "followed": findings.followed,
        "models": {role: dict(model) for role, model in findings.models.items()},
        "assessment": findings.assessment and dataclasses.asdict(findings.assessment),
        "findings": [serialize_finding(finding, **row) for finding, row in zip(findings, derived_rows, strict=True)],
        "other_candidates": [serialize_finding(candidate) for candidate in findings.other_candidates],
    }
    return json.loads(dump_json(content))


def from_dict(content: Mapping[str, Any]) -> Findings:
    """Restores findings from JSON types.

    Args:
        content: The output of `to_dict`, or a processed scan's entry in findings.json.

    Returns:
        The findings, without attention maps.
    """
    other_candidates = tuple(map(deserialize_finding, content["other_candidates"]))
    assessment = content["assessment"] and _deserialize_assessment(**content["assessment"])
    threshold, review = float(content["threshold"]), tuple(content["review"])
    findings = Findings(
        content["seriesuid"], other_candidates, threshold, review, content["models"], content["seen"], assessment
    )
    findings = dataclasses.replace(
        findings,
        is_calibrated=content.get("is_calibrated", findings.is_calibrated),
        guideline=content.get("guideline", findings.guideline),
        followed=tuple(content["followed"]) if content.get("followed") else None,
    )
    return findings.replace_findings(tuple(map(deserialize_finding, content["findings"])))


def serialize_finding(finding: Finding, /, **derived_values: Any) -> dict[str, Any]:
    """Returns `derived_values` and the fields of `finding`, omitting values that are None or False."""
    values = derived_values | {name: getattr(finding, name) for name in _SERIALIZED_FIELDS}
    values |= {"mask": finding.mask and finding.mask.to_dict(), "other_types": finding.other_types or None}
    return {name: value for name, value in values.items() if value is not None and value is not False}


def deserialize_finding(row: Mapping[str, Any]) -> Finding:
    """Returns the finding that `serialize_finding` converted to `row`. Derived values are ignored."""
    fields = {name: value for name, value in dict(row).items() if name in _SERIALIZED_FIELDS}
    x, y, z = row["position_mm"]
    fields |= {"position_mm": (x, y, z), "other_types": tuple(row.get("other_types", ()))}
    if "mask" in row:
        fields["mask"] = Mask.from_dict(row["mask"])
    return Finding(**fields)


def serialize_changes(changes: Changes) -> dict[str, Any]:
    """Returns the fields of `changes` in JSON types, except for the current scan's findings."""
    fields = {name: value for name, value in vars(changes).items() if name != "findings"}
    return json.loads(dump_json(fields | {"nodules": list(map(_serialize_change, changes))}))


def deserialize_changes(content: Mapping[str, Any], findings: Findings) -> Changes:
    """Returns the comparison that `serialize_changes` converted to `content`, with the current scan's `findings`."""
    fields = {field.name: content[field.name] for field in dataclasses.fields(Changes) if field.name in content}
    nodules = tuple(map(_deserialize_change, content["nodules"]))
    fields |= {"findings": findings, "nodules": nodules, "review": tuple(content["review"])}
    return Changes(**fields)


def read_changes(path: Path) -> Changes:
    """Reads a changes.json.

    Args:
        path: The file.

    Returns:
        The comparison, with the current scan's findings.

    Raises:
        InputError: The file is missing, damaged, or from a newer release.
    """
    with open_json_export(path, CHANGES_FORMAT_VERSION) as content:
        return deserialize_changes(content, from_dict(content["findings"]))


@contextlib.contextmanager
def open_json_export(path: Path, supported_version: int) -> Iterator[Any]:
    """Yields the content of the JSON file `path`, and converts errors in reading or parsing it to `InputError`."""
    try:
        content = json.loads(path.read_bytes())
        storage.check_format_version(path, content["format_version"], supported_version)
        yield content
    except storage.FormatVersionError:
        raise
    except OSError as error:
        raise InputError(path, f"cannot be read: {error.strerror}") from None
    except KeyError, TypeError, ValueError:
        raise InputError(path, f"damaged, or not a {path.name} of keras_nodules") from None


def _deserialize_assessment(**fields: Any) -> clinical.Assessment:
    fields["facts"] = tuple(clinical.Evidence(**evidence) for evidence in fields["facts"])
    return clinical.Assessment(**fields)


def _serialize_change(change: Change) -> dict[str, Any]:
    return vars(change) | {
        "before": change.before and serialize_finding(change.before),
        "after": change.after and serialize_finding(change.after),
        "history": list(map(dataclasses.asdict, change.history)),
    }


def _deserialize_change(fields: dict[str, Any]) -> Change:
    parsed_fields: dict[str, Any] = {
        "before": fields["before"] and deserialize_finding(fields["before"]),
        "after": fields["after"] and deserialize_finding(fields["after"]),
        "place": fields["place"] and tuple(fields["place"]),
        "history": tuple(_deserialize_visit(**visit) for visit in fields["history"]),
    }
    if fields["note"].startswith(
        "Its two outlines differ"
    ):  # Release 0.3.0 stored this indeterminate change as stable.
        parsed_fields["change"] = ""
    return Change(**fields | parsed_fields)


def _deserialize_visit(nodule: dict[str, Any], **other_fields: Any) -> clinical.Visit:
    nodule_fields: dict[str, Any] = nodule | {"types": tuple(nodule["types"])}
    return clinical.Visit(nodule=clinical.Nodule(**nodule_fields), **other_fields)
