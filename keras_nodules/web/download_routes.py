"""The routes that download the findings and the readers' decisions as CSV."""

from collections.abc import Iterable

import flask

from keras_nodules import tables
from keras_nodules.report import csv_writer, table_export
from keras_nodules.store import worklist
from keras_nodules.tables import results_database
from keras_nodules.web.context import get_context
from keras_nodules.web.security import get_reader_name

routes = flask.Blueprint("downloads", __name__)


@routes.get("/findings.csv")
def download_findings() -> flask.Response:
    """Streams the model's findings in all scans, in the format of the results directory's findings.csv."""
    return _create_response("findings.csv", table_export.stream_table(get_context().store, csv_writer.FINDINGS))


@routes.get("/decisions.csv")
def download_decisions() -> flask.Response:
    """Returns a feedback table of the reader's decisions, and of others' for the scans that both have finished."""
    store, reader = get_context().store, get_reader_name()
    table = results_database.read_feedback_table(store.path).round(2).astype({"malignancy": "Int64"})
    table["fully_read"] = table["fully_read"].map({True: "yes", False: "no"})
    unblinded_readings = worklist.list_unblinded_readings(store, reader)
    rows = [
        row
        for row in table.itertuples(index=False)
        if (name := str(row.reader).casefold()) == reader.casefold() or (row.seriesuid, name) in unblinded_readings
    ]
    return _create_response("decisions.csv", (f"{tables.format_row(row)}\r\n" for row in [table.columns, *rows]))


def _create_response(file_name: str, chunks: Iterable[str]) -> flask.Response:
    headers = {"Content-Disposition": f"attachment; filename={file_name}"}
    return flask.Response((chunk.encode(errors="replace") for chunk in chunks), mimetype="text/csv", headers=headers)
