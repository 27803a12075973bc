"""The routes of one scan: its pages, its voxels, measurements, and a reader's reading of it."""

import dataclasses
from typing import Any

import flask
from flask import request

from keras_nodules import assessment, report
from keras_nodules.assessment import Reading
from keras_nodules.cad.numbering import SliceNumbering
from keras_nodules.report import comparison, content, html_writer, images
from keras_nodules.store import RevisionConflictError, ScanRecord, get_scan_key, serialization
from keras_nodules.web import reading_json
from keras_nodules.web.context import get_context, get_template
from keras_nodules.web.security import get_reader_name

_CHANGED_NOTICE = "This scan has changed. Your decisions are saved: reload the page to finish, once it is processed."

routes = flask.Blueprint("scans", __name__, url_prefix="/scans/<key>")


@routes.get("")
def show_scan(key: str) -> bytes:
    """Returns the scan's page. It has no reader's conclusion, since readings are blind until they are finished."""
    context = get_context()
    record = context.get_record(key)
    assert record.findings is not None
    if (scan_images := context.store.get_images(record.id, "scan")) is None:
        return _read_exported_page(record)
    page = html_writer.render_scan_page(
        record,
        scan_images,
        get_template("served_scan.html"),
        report_content=None,
        comparison_url=_get_url("show_comparison", record.id),
        later_comparison_urls=[_get_url("show_comparison", item) for item in context.store.list_dependents(record.id)],
        queue_warning=context.get_queue_warning(record.id),
        planes=list(map(dataclasses.asdict, images.PLANES)),
    )
    return page.encode(errors="replace")


@routes.get("/comparison")
def show_comparison(key: str) -> bytes:
    """Returns the page of the scan's comparison with its prior."""
    context = get_context()
    record = context.get_record(key)
    changes = record.conclusion and record.conclusion.changes
    if not changes or (comparison_images := context.store.get_images(record.id, "comparison")) is None:
        flask.abort(404, "this scan has not been compared with a prior")
    urls = {"scan": _get_url("show_scan", record.id), "prior": _get_url("show_scan", changes.prior_id), "index": "/"}
    page = comparison.render_page(
        changes, comparison_images, get_template("served_comparison.html"), record=record, urls=urls
    )
    return page.encode(errors="replace")


@routes.get("/slices/<int:index>/of/<int:slice_count>")
def get_slice(key: str, index: int, slice_count: int) -> flask.Response:
    """Returns a stored slice as little-endian int16 HU."""
    context = get_context()
    pixels = context.voxels.read_slice(context.get_record(key), index, slice_count)
    return flask.Response(pixels, mimetype="application/octet-stream")


@routes.post("/patch")
def get_patch(key: str) -> dict[str, Any]:
    """Returns the voxels for the detail views of the finding in the request's body."""
    context, finding = get_context(), reading_json.parse_finding(request.json, allow_unmeasured=True)
    scan = context.voxels.load_scan(context.get_record(key))
    return images.serialize_patch(scan, finding, SliceNumbering.from_scan(scan))


@routes.post("/measure")
def measure_lesion(key: str) -> flask.Response:
    """Returns the serialized finding at the click, or along the diameter, in `points_mm`."""
    context = get_context()
    finding = context.service.measure(context.get_record(key).id, reading_json.parse_points(request.json))
    return flask.Response(
        serialization.dump_json(serialization.serialize_finding(finding)), mimetype="application/json"
    )


@routes.get("/reading")
def get_reading(key: str) -> dict[str, Any]:
    """Returns the reader's reading."""
    return _serialize_for_reader(get_context().get_record(key), get_reader_name())


@routes.put("/reading")
def save_reading(key: str) -> dict[str, Any]:
    """Stores a revision of the reader's reading. It cannot be finished while the scan's findings are out of date."""
    context, reader = get_context(), get_reader_name()
    record = context.get_record(key)
    assert record.findings is not None
    reading, notice = reading_json.parse_reading(request.json, record.id, reader), ""
    is_outdated = reading.findings_hash != assessment.hash_findings(record.findings) or context.is_queued(record.id)
    if is_outdated and (reading.finished or reading.fully_read):
        reading, notice = dataclasses.replace(reading, finished=False, fully_read=False), _CHANGED_NOTICE
    try:
        revision = context.store.save_reading(reading).revision
    except RevisionConflictError:
        flask.abort(409, "this reading was changed elsewhere")
    return _serialize_for_reader(context.get_record(key), reader) | {"revision": revision, "notice": notice}


def _get_url(endpoint: str, scan_id: str) -> str:
    return flask.url_for(f".{endpoint}", key=get_scan_key(scan_id))


def _read_exported_page(record: ScanRecord) -> bytes:
    """Returns the page that release 0.2.0 wrote, whose images are not in the database."""
    path = report.get_report_path(get_context().store.directory, record.id)
    if not path.exists():
        flask.abort(404, "this scan has no stored images; process it again")
    return path.read_bytes()


def _serialize_for_reader(record: ScanRecord, reader: str) -> dict[str, Any]:
    """Returns the reading of `reader`, with a `conclusion` only if it is finished."""
    assert record.findings is not None
    reading = next((item for item in record.readings if item.is_by(reader)), Reading(record.id, reader))
    reading = dataclasses.replace(reading, reader=reader, finished=reading.is_finished_for(record.findings))
    return reading_json.serialize_reading(reading) | {
        "categories": _list_categories(record, reading),
        "conclusion": _serialize_conclusion(record, reading) if reading.finished else None,
    }


def _list_categories(record: ScanRecord, reading: Reading) -> list[dict[str, Any]]:
    """Returns the category that each accepted annotation would have if `reading` were finished now."""
    assert record.findings is not None
    reading = dataclasses.replace(reading, finished=True, findings_hash=assessment.hash_findings(record.findings))
    conclusion = assessment.assess_scan(record.findings, record.comparison, reading).reader
    assert conclusion is not None
    categories = {finding.position_mm: finding.lung_rads for finding in conclusion.findings}
    return [
        {"position_mm": annotation.position_mm, "lung_rads": categories.get(finding.position_mm)}
        for annotation, finding, _ in assessment.list_accepted(record.findings, reading)
        if finding
    ]


def _serialize_conclusion(record: ScanRecord, reading: Reading) -> dict[str, Any]:
    assert record.findings is not None
    findings, report_content = record.findings, content.build_report_content(record, reading)
    macros: Any = html_writer.get_environment().get_template("conclusion.html").module
    others = [item for item in record.readings if item.is_finished_for(findings) and not item.is_by(reading.reader)]
    return {
        "summary_html": macros.summary(report_content),
        "report_html": macros.report(report_content),
        "others": list(map(reading_json.serialize_reading, others)),
        "disagreements": [
            {
                "finding_index": item.finding_index,
                "position_mm": own.position_mm if (own := item.annotations.get(reading.reader)) else None,
            }
            for item in assessment.list_disagreements(findings, [reading, *others])
        ],
    }
