"""The state and the templates that the routes share."""

from typing import Any

import flask
import jinja2

from keras_nodules import pacs
from keras_nodules.report import html_writer
from keras_nodules.store import ScanRecord
from keras_nodules.web.config import ServerConfig
from keras_nodules.web.voxel_cache import VoxelCache

QUEUE_STATES = ("receiving", "waiting", "processing")


class AppContext:
    """The objects behind one server. Its methods are thread-safe.

    Attributes:
        service: The service that receives and processes scans.
        config: The server's configuration.
        store: The results database.
        voxels: The scans that are open in a viewer.
    """

    def __init__(self, service: pacs.Service, config: ServerConfig) -> None:
        self.service, self.config, self.store = service, config, service.store
        self.voxels = VoxelCache(self.store)

    def get_record(self, key: str) -> ScanRecord:
        """Returns the scan with this `key`, or aborts the request with status 404 if it has no result."""
        record = self.store.find_scan(key)
        if record is None or record.findings is None:
            flask.abort(404, "no such scan has been processed")
        return record

    def is_queued(self, scan_id: str) -> bool:
        """Returns whether `scan_id` is waiting to be processed, or is being processed."""
        entry = self.service.get_queue_entry(scan_id)
        return entry is not None and entry.state in QUEUE_STATES

    def get_queue_warning(self, scan_id: str) -> str:
        """Returns a sentence on why the stored result of `scan_id` may be out of date, or "" if it is current."""
        if (entry := self.service.get_queue_entry(scan_id)) is None:
            return ""
        if entry.state in QUEUE_STATES:
            return "This scan is being processed again, so its findings may change."
        return f"These findings may be out of date, since the scan could not be processed again: {entry.reason}."


def get_context() -> AppContext:
    """Returns the context of the server that handles the current request."""
    return flask.current_app.extensions["context"]


def get_account_name() -> str | None:
    """Returns the name of the reader who has signed in, or None without accounts."""
    return flask.g.get("account_name")


def get_template(name: str) -> jinja2.Template:
    """Returns the template `name` of the reading room or of the reports."""
    return html_writer.get_environment("keras_nodules.web").get_template(
        name, globals={"get_account_name": get_account_name}
    )


def render_template(name: str, **variables: Any) -> bytes:
    """Returns the template `name`, rendered with `variables`, as UTF-8."""
    return get_template(name).render(variables).encode(errors="replace")
