"""Converts readings to and from the JSON of the scan page. An invalid request is aborted with status 400."""

import json
import math
from typing import Any

import flask

from keras_nodules import clinical, tables
from keras_nodules.assessment import Annotation, Reading
from keras_nodules.cad import Finding, Mask
from keras_nodules.store import serialization

_MAX_ANNOTATION_COUNT = 1000
_MAX_TEXT_LENGTH = 300
_MAX_COORDINATE_MM, _MAX_SIZE_MM = 1e5, 500
# The fields of a reader's finding. Its category and its change are derived, so they are not accepted.
_RANGES = {
    **dict.fromkeys(["diameter_mm", "long_mm", "short_mm"], (0.1, _MAX_SIZE_MM)),
    **dict.fromkeys(["probability", "malignancy"], (0, 1)),
    **dict.fromkeys(["density_hu", "image", *tables.LIDC_CHARACTERISTICS], (-1e12, 1e12)),
    "core_mm": (0, _MAX_SIZE_MM),
    "volume_mm3": (1e-3, _MAX_SIZE_MM**3),
}
_CHOICES = {
    **dict.fromkeys(["zone", "lobe"], ("upper", "middle", "lower")),
    "type": clinical.TYPES,
    "kind": ("nodule", "mass"),
    "side": ("left", "right"),
}


def serialize_reading(reading: Reading) -> dict[str, Any]:
    """Returns `reading` in JSON types, with its annotations under the key `marks`."""
    fields = dict(vars(reading))
    fields["marks"] = [
        vars(annotation) | {"finding": annotation.finding and serialization.serialize_finding(annotation.finding)}
        for annotation in fields.pop("annotations")
    ]
    return json.loads(serialization.dump_json(fields))


def parse_reading(body: Any, scan_id: str, reader: str) -> Reading:
    """Returns the reading of `scan_id` by `reader` that a request's `body` has."""
    match body:
        case {
            "marks": list(marks),
            "fully_read": bool(fully_read),
            "finished": bool(finished),
            "findings_hash": str(findings_hash),
            "revision": int(revision),
        } if len(marks) <= _MAX_ANNOTATION_COUNT and findings_hash.isascii() and len(findings_hash) <= _MAX_TEXT_LENGTH:
            annotations = tuple(map(_parse_annotation, marks))
            return Reading(scan_id, reader, annotations, fully_read, finished, findings_hash, revision)
    flask.abort(
        400,
        f"a reading must have up to {_MAX_ANNOTATION_COUNT} marks, fully_read, finished, findings_hash and revision",
    )


def parse_points(body: Any) -> list[tuple[float, float, float]]:
    """Returns the one or two positions in `body["points_mm"]`."""
    match body:
        case {"points_mm": [_] | [_, _] as points}:
            return list(map(_parse_position, points))
    flask.abort(400, "points_mm must be a list of one or two positions")


def parse_finding(body: Any, *, allow_unmeasured: bool = False) -> Finding:
    """Returns the finding in `body`. With `allow_unmeasured`, a missing `diameter_mm` becomes 0."""
    if not isinstance(body, dict):
        flask.abort(400, "finding must be an object")
    fields = {name: body[name] for name in (*_RANGES, *_CHOICES) if body.get(name) is not None}
    for name, value in fields.items():
        if not (value in _CHOICES[name] if name in _CHOICES else _is_in_range(value, *_RANGES[name])):
            flask.abort(400, f"{name} must be in {_CHOICES.get(name) or list(_RANGES[name])}")
    if ("long_mm" in fields) != ("short_mm" in fields) or not (allow_unmeasured or "diameter_mm" in fields):
        flask.abort(400, "a finding must have diameter_mm, and both or neither of long_mm and short_mm")
    other_types = body.get("other_types") or []
    if not (isinstance(other_types, list) and all(name in clinical.TYPES for name in other_types)):
        flask.abort(400, f"other_types must be a list of members of {clinical.TYPES}")
    defaults: dict[str, Any] = {"diameter_mm": 0.0, "probability": 1.0}
    return Finding(
        _parse_position(body.get("position_mm")),
        **defaults | fields,
        other_types=tuple(other_types),
        mask=_parse_mask(body["mask"]) if body.get("mask") else None,
    )


def _parse_annotation(body: Any) -> Annotation:
    match body:
        case {
            "position_mm": position,
            "diameter_mm": diameter,
            "verdict": "accepted" | "rejected" | "" as verdict,
            "malignancy": None | 1 | 2 | 3 | 4 | 5 as rating,
            "note": str(note),
        } if (diameter is None or _is_in_range(diameter, *_RANGES["diameter_mm"])) and note.isprintable():
            finding = parse_finding(body["finding"]) if body.get("finding") else None
            return Annotation(_parse_position(position), diameter, verdict, rating, note[:_MAX_TEXT_LENGTH], finding)
    flask.abort(
        400,
        "a mark must have position_mm, a diameter_mm above 0 or null, a verdict, a malignancy of 1-5 or null, a note",
    )


def _parse_position(value: Any) -> tuple[float, float, float]:
    match value:
        case [x, y, z] if all(_is_in_range(item, -_MAX_COORDINATE_MM, _MAX_COORDINATE_MM) for item in value):
            return float(x), float(y), float(z)
    flask.abort(400, "a position must be three numbers")


def _parse_mask(body: Any) -> Mask:
    try:
        _parse_position(body["origin"])
        is_valid = body["spacing"] == 1 and len(body["shape"]) == 3 and math.prod(body["shape"]) <= _MAX_SIZE_MM**3
        if is_valid and (mask := Mask.from_dict(body)).voxels.any():
            return mask
    except KeyError, TypeError, ValueError:
        pass
    flask.abort(400, "mask must be a non-empty mask at 1 mm, as findings.json stores it")


def _is_in_range(value: Any, low: float, high: float) -> bool:
    return isinstance(value, int | float) and low <= value <= high
