"""Decides when a study's conclusion is sent, and puts its DICOM objects in the outbox.

A scan that is received with a destination has a row in `deliveries`, which a trigger marks as due whenever its
conclusion changes. Each conclusion that differs from the study's last sent one becomes a row in `versions`.
"""

import json
import logging
import sqlite3
import time

from keras_nodules.cohort import ScanLoader
from keras_nodules.pacs.log_messages import format_scan_id
from keras_nodules.pacs.outbox import Outbox
from keras_nodules.pacs.queue import IS_PENDING
from keras_nodules.pacs.settings import Settings
from keras_nodules.store import ScanRecord, Store

_STUDY_SCANS = "SELECT id FROM scans WHERE study = (SELECT study FROM scans WHERE id = ?)"
_STUDY_VERSIONS = f"versions WHERE scan_id IN ({_STUDY_SCANS})"

_log = logging.getLogger(__name__)


class Deliveries:
    """The scans whose results are sent.

    Args:
        store: The results database.
        settings: The study timeout, the kinds of objects, and whether priors are retrieved.
    """

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings, self._outbox = store, settings, Outbox(store)

    def schedule_scan(self, scan_id: str, series_key: str, *, needs_reading: bool = False) -> None:
        """Marks a new result as due, and also the other scans of its study, since the primary series may change.

        Args:
            scan_id: The scan.
            series_key: Its row in `series`.
            needs_reading: Whether to send only a verified version.
        """
        insert = "REPLACE INTO deliveries (scan_id, series, needs_reading) VALUES (?, ?, ?)"
        self._store.execute(insert, scan_id, series_key, needs_reading)
        self._store.execute(f"UPDATE deliveries SET is_due = true WHERE scan_id IN ({_STUDY_SCANS})", scan_id)

    def retry_failed(self) -> None:
        """Marks the scans whose objects could not be built as due."""
        self._store.execute("UPDATE deliveries SET is_due = true WHERE problem != ''")

    def get_problem(self) -> str:
        """Returns why the objects of a scan could not be built, or ""."""
        rows = self._store.query("SELECT scan_id, problem FROM deliveries WHERE problem != '' LIMIT 1")
        return next(
            (f"The results of {format_scan_id(scan_id)} were not sent: {cause}." for scan_id, cause in rows), ""
        )

    def get_next_due(self) -> sqlite3.Row | None:
        """Returns a due row of `deliveries` whose study is complete and compared, or None.

        A study also waits for the retrieval of its prior, unless that has failed before.
        """
        rows = self._store.query(
            f"""SELECT deliveries.* FROM deliveries INDEXED BY deliveries_due
            JOIN scans ON scans.id = scan_id JOIN series AS own ON own.key = deliveries.series
            WHERE is_due AND NOT follow_up_due
            AND NOT EXISTS (SELECT 1 FROM series WHERE study = own.study AND (arrived > ? OR {IS_PENDING}))
            AND NOT (? AND own.study IN (SELECT study FROM retrievals WHERE NOT is_done AND attempt_count = 0))
            LIMIT 1""",
            *(time.time() - self._settings.study_timeout_s, bool(self._settings.archive)),
        )
        return next(iter(rows), None)

    def enqueue_results(self, delivery: sqlite3.Row) -> None:
        """Replaces the study's unsent version with the scan's current conclusion, if that has not been sent.

        Args:
            delivery: The return value of `get_next_due`. It stays due if its inputs change during the call.

        Raises:
            InputError: The scan's files are gone, or its headers are invalid.
            OSError: The objects cannot be stored.
        """
        from keras_nodules.report import dicom_objects  # It imports highdicom, which the web process does not need.

        store, record = self._store, self._store.get_scan(delivery["scan_id"])
        if not record or not record.is_primary or (delivery["needs_reading"] and not record.reading):
            store.execute("UPDATE deliveries SET is_due = false WHERE scan_id = ?", delivery["scan_id"])
            return
        predecessors, version = self._list_latest_sent(record), None
        content = record.content_hash, record.metadata.header_study
        if content not in [(row["content_hash"], row["header_study"]) for row in predecessors]:
            version = dicom_objects.build_version(
                record,
                ScanLoader(store).get_source(record.id),
                self._settings.send_objects,
                number=predecessors[0]["number"] + 1 if predecessors else 1,
                predecessors=[json.loads(row["report"]) for row in predecessors if row["report"]],
            )
        with store.transaction():
            is_current = store.query("SELECT 1 FROM scans WHERE id = ? AND content_hash = ?", record.id, content[0])
            if not is_current or self._list_latest_sent(record) != predecessors:
                return
            unsent_ids = f"SELECT id FROM {_STUDY_VERSIONS} AND NOT is_sent"
            replaced = store.query(f"SELECT number FROM outbox WHERE version IN ({unsent_ids})", record.id)
            store.execute(f"DELETE FROM versions WHERE id IN ({unsent_ids})", record.id)
            if version:
                [(version_id,)] = store.execute(
                    "INSERT INTO versions VALUES (NULL, ?, ?, ?, ?, ?, false) RETURNING id",
                    *(record.id, version.number, *content, version.report and json.dumps(version.report)),
                )
                self._outbox.enqueue_objects(delivery["series"], version_id, version.contents)
            # Reopening a reading does not withdraw its verified version: the next finished reading replaces it.
            update = "UPDATE deliveries SET is_due = false, needs_reading = ?, problem = '' WHERE scan_id = ?"
            store.execute(update, bool(record.reading), record.id)
        for row in replaced:
            self._outbox.delete_object(row["number"])

    def record_failure(self, scan_id: str, cause: str) -> None:
        """Stops building the objects of `scan_id` until its conclusion changes or the service restarts."""
        _log.warning("%s: its results are not sent: %s", format_scan_id(scan_id), cause)
        self._store.execute("UPDATE deliveries SET is_due = false, problem = ? WHERE scan_id = ?", cause, scan_id)

    def _list_latest_sent(self, record: ScanRecord) -> list[sqlite3.Row]:
        """Returns the study's last sent version. A migrated study has one for each series."""
        rows = self._store.query(f"SELECT * FROM {_STUDY_VERSIONS} AND is_sent ORDER BY number DESC, id", record.id)
        return [row for row in rows if row["number"] == rows[0]["number"]]
