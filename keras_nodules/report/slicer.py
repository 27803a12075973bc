"""Writes findings as 3D Slicer markups."""

import json
from pathlib import Path
from typing import Any

from keras_nodules.cad import Finding, Findings
from keras_nodules.cad.findings import LUNG_RADS_DISCLAIMER
from keras_nodules.report import messages
from keras_nodules.report.subject import Subject

_SCHEMA_URL = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)


def write_markups(subject: Subject, path: Path) -> None:
    """Writes `subject.findings` to `path` as a point list in LPS coordinates."""
    path.write_text(json.dumps(_build_markups(subject.findings), indent=2, allow_nan=False) + "\n")


def _build_markups(findings: Findings) -> dict[str, Any]:
    """The point list is locked, so that an accidental drag cannot move a finding."""
    control_points = [
        {
            "id": str(number),
            "label": f"{number}: {finding.size}",
            "description": _format_description(finding, findings.malignancy_disclaimer),
            "position": [float(value) for value in finding.position_mm],
            "positionStatus": "defined",
        }
        for number, finding in enumerate(findings, 1)
    ]
    point_list = {"type": "Fiducial", "coordinateSystem": "LPS", "coordinateUnits": "mm", "locked": True}
    return {"@schema": _SCHEMA_URL, "markups": [point_list | {"controlPoints": control_points}]}


def _format_description(finding: Finding, malignancy_disclaimer: str) -> str:
    labels = [finding.kind.capitalize(), finding.site, "" if finding.image is None else f"image {finding.image}"]
    sentences = [f"{', '.join(filter(None, labels))}. Nodule score {finding.probability:.3f}."]
    if finding.type:
        sentences.append(f"Type {messages.format_types(finding)}.")
    if finding.malignancy is not None:
        sentences.append(f"Malignancy {finding.malignancy:.2f}. {malignancy_disclaimer}")
    if finding.lung_rads:
        change_text = f" as {finding.change}" if finding.change else ""
        sentences.append(f"Category {finding.lung_rads}{change_text}. {LUNG_RADS_DISCLAIMER}")
    return " ".join(filter(None, [*sentences, finding.note, messages.RESEARCH_NOTICE]))
