"""The routes of the worklist, which is queried a page at a time."""

import datetime
from typing import Any

import flask
from flask import request

from keras_nodules import pacs
from keras_nodules.report.worklist import PAGE_SIZE, format_counts
from keras_nodules.store import ScanSummary, worklist
from keras_nodules.web.context import get_context, render_template
from keras_nodules.web.security import find_reader_name

_MAX_SECONDARY_ROWS = 20
_FOLLOW_UP_WARNING = "Being compared with the patient's other scans, so the category may change."

routes = flask.Blueprint("worklist", __name__)


@routes.get("/")
@routes.get("/index.html")
def show_worklist() -> bytes:
    """Returns the worklist's page."""
    limits = {"max_upload_bytes": pacs.MAX_UPLOAD_BYTES, "max_upload_files": pacs.MAX_UPLOAD_FILES}
    return render_template("worklist.html", **_query_worklist(), **limits)


@routes.post("/worklist")
def render_scan_list() -> bytes:
    """Returns the HTML of the rows for the form's `search`, `date`, `group`, `sort` and `page`, counted from 0."""
    return render_template("served_scan_list.html", **_query_worklist())


@routes.post("/worklist/next")
def find_next_scan() -> dict[str, str | None]:
    """Returns the `url` of the first scan that the reader has not finished, after the form's scan key `after`."""
    key = worklist.find_next_scan(get_context().store, request.form["after"], sort=_get_sort(), **_parse_filters())
    return {"url": key and _get_scan_url(key)}


def _query_worklist() -> dict[str, Any]:
    """Returns the variables of served_scan_list.html, from one snapshot of the database."""
    context, filters = get_context(), _parse_filters()
    store, service, secondary_filters = context.store, context.service, filters | {"secondary": True}
    with store.transaction(read_only=True):
        match_count = worklist.count_scans(store, **filters)
        page_index = max(0, min(request.form.get("page", 0, type=int), (match_count - 1) // PAGE_SIZE))
        rows = store.list_worklist(limit=PAGE_SIZE, offset=page_index * PAGE_SIZE, sort=_get_sort(), **filters)
        due_ids = {row["id"] for row in store.query("SELECT id FROM scans WHERE follow_up_due")}
        return {
            "reader": filters["reader"],
            "counts": format_counts(store, filters["reader"]),
            "is_empty": not worklist.count_scans(store),
            "match_count": match_count,
            "rows": rows,
            "warnings": {
                row.id: context.get_queue_warning(row.id) or _FOLLOW_UP_WARNING * (row.id in due_ids) for row in rows
            },
            "secondary_rows": store.list_worklist(limit=_MAX_SECONDARY_ROWS, sort="-date", **secondary_filters),
            "unlisted_secondary_count": worklist.count_scans(store, **secondary_filters) - _MAX_SECONDARY_ROWS,
            "skipped_entries": [] if filters["search"] or filters["date"] else service.list_skipped(),
            "has_clinical_index": any(row.clinical_index is not None for row in rows),
            "has_dates": True,
            "has_readings": True,
            "get_link": _get_link,
            "queue": service.list_queue(),
            "outbox": service.get_outbox_status(),
            "problem": service.get_problem(),
        }


def _parse_filters() -> dict[str, Any]:
    form = request.form
    try:
        date = datetime.date.fromisoformat(form["date"]) if form.get("date") else None
    except ValueError:
        flask.abort(400, f"date must be like 2026-03-31; received {form['date']!r}")
    return {
        "search": form.get("search", ""),
        "date": date,
        "group": form.get("group", ""),
        "reader": find_reader_name(),
    }


def _get_sort() -> str:
    return request.form.get("sort", "priority")


def _get_link(row: ScanSummary) -> str:
    return "" if row.finding_count is None else _get_scan_url(row.key)


def _get_scan_url(key: str) -> str:
    return f"/scans/{key}"
