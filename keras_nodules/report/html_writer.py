"""Renders a scan's HTML page from stored data."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from keras_nodules import __version__, assessment, clinical, ct, storage
from keras_nodules.cad import Findings
from keras_nodules.cad.numbering import SliceNumbering
from keras_nodules.report import content, images, messages, scripts, worklist
from keras_nodules.report.subject import Subject
from keras_nodules.store import ScanRecord, exports, serialization

_PROJECTION_PLANES = (images.CORONAL, images.SAGITTAL)


def build_scan_images(findings: Findings, scan: ct.Scan) -> dict[str, Any]:
    """Extracts all that a scan's page needs from its voxels.

    Args:
        findings: The findings to show.
        scan: The scan that they belong to, at 1 mm.

    Returns:
        The images and the slice geometry in JSON types. The keys are stored in the results database.
    """
    scan.require_millimetres()
    numbering = SliceNumbering.from_scan(scan)
    layout = numbering.layout
    axial_slices = [images.render_axial_slice(scan, finding.position_mm) for finding in findings]
    return {
        "geometry": {
            "bounds": scan.get_bounds().tolist(),
            "shape": list(map(int, layout.shape)),
            "labels": numbering.labels,
            "origins": layout.to_world([(k, 0, 0) for k in range(layout.shape[0])]).tolist(),
            "steps": layout.steps[1:].tolist(),
        },
        "numbering": numbering.description,
        "slice_labels": numbering.get_labels([finding.position_mm for finding in findings]),
        "projections": [images.render_projection(scan, plane).uri for plane in _PROJECTION_PLANES],
        "axial_slices": [{"uri": image.uri, "frames": image.frames} for image in axial_slices],
        "patches": [images.serialize_patch(scan, finding, numbering) for finding in findings],
    }


def render_scan_page(
    record: ScanRecord, scan_images: Mapping[str, Any], template: jinja2.Template | None = None, **context: Any
) -> str:
    """Renders the self-contained page of a scan that has a result.

    Args:
        record: The scan.
        scan_images: Its stored `build_scan_images`.
        template: A template that extends scan.html. By default, scan.html itself.
        **context: Further variables for `template`, which can also replace `comparison_url` and `report_content`.

    Returns:
        The HTML.
    """
    assert record.conclusion is not None and record.findings is not None
    findings, geometry = record.conclusion.findings, scan_images["geometry"]
    first_position, last_position = geometry["bounds"]
    grid, shape = ct.Grid(first_position), np.rint(np.subtract(last_position, first_position)[::-1] + 1).astype(int)
    file_stem, serialized_findings = exports.get_file_stem(record.id), serialization.to_dict(record.findings)
    variables = {
        "record": record,
        "findings": findings,
        "changes": record.conclusion.changes,
        "comparison_url": f"../{exports.CHANGES_DIRECTORY}/{file_stem}/index.html",
        "report_content": record.reading and content.build_report_content(record),
        "numbering": scan_images["numbering"],
        "slice_labels": scan_images["slice_labels"],
        "projections": [
            images.EncodedImage(plane, uri, plane.compute_frames(grid, shape, [0]))
            for plane, uri in zip(_PROJECTION_PLANES, scan_images["projections"], strict=True)
        ],
        "axial_slices": [images.EncodedImage(images.AXIAL, **fields) for fields in scan_images["axial_slices"]],
        "patches": scan_images["patches"],
        "scan_metadata": geometry
        | {
            "name": file_stem,
            "seriesuid": record.id,
            "fingerprint": storage.hash_json(serialized_findings, sort_keys=True),
            "findings_hash": assessment.hash_findings(record.findings),
            "findings": serialized_findings["findings"],
        },
    }
    return (template or get_environment().get_template("scan.html")).render(variables | context)


def write_scan_page(subject: Subject, path: Path) -> None:
    """Writes the page of `subject` to `path`."""
    scan_images = subject.images or build_scan_images(subject.findings, subject.scan)
    path.write_bytes(render_scan_page(subject.record, scan_images).encode(errors="replace"))


def render_template(template_name: str, **context: Any) -> str:
    """Returns the report template `template_name`, rendered with the variables in `context`."""
    return get_environment().get_template(template_name).render(context)


@functools.cache
def get_environment(*packages: str) -> jinja2.Environment:
    """Returns the cached Jinja environment that loads the report templates and the templates of `packages`."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in ("keras_nodules.report", *packages)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        clinical=clinical, images=images, messages=messages, worklist=worklist, version=__version__
    )
    environment.globals["build_import_map"] = scripts.build_import_map
    return environment
