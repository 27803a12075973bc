"""The DICOM objects that wait to be sent: a private file and a row for each."""

import dataclasses
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path

from keras_nodules import storage
from keras_nodules.pacs.inbox import sync_path
from keras_nodules.pacs.queue import IS_PENDING
from keras_nodules.store import Store
from keras_nodules.store.records import SERVICE_DIRECTORY

MAX_RETRY_DELAY_S = 60


@dataclasses.dataclass(frozen=True)
class OutboxStatus:
    """What has not been sent.

    Attributes:
        destination: The destination as TITLE@HOST:PORT, or "" if there is none.
        pending_count: The number of objects that will be sent or retried.
        problem: Why the last attempt failed, or "".
        rejected_count: The number of objects that are not retried until the service restarts.
        rejection: Why one of those was rejected, or "".
    """

    destination: str = ""
    pending_count: int = 0
    problem: str = ""
    rejected_count: int = 0
    rejection: str = ""


class Outbox:
    """The unsent objects of a results directory.

    Args:
        store: The results database.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._directory = store, store.directory / SERVICE_DIRECTORY / "outbox"

    def prepare_directory(self) -> None:
        """Creates the directory, deletes the files that a kill left without a row, and requeues rejected objects."""
        self._directory.mkdir(0o700, exist_ok=True)
        sync_path(self._directory.parent)
        rows = self._store.execute("UPDATE outbox SET is_rejected = false, tries = 0, due = 0 RETURNING number")
        for path in set(self._directory.iterdir()) - {self.get_path(row["number"]) for row in rows}:
            path.unlink()

    def get_path(self, number: int) -> Path:
        """Returns the file of the object `number`."""
        return self._directory / f"{number}.dcm"

    def get_status(self, destination: str = "") -> OutboxStatus:
        """Returns the counts and causes of the unsent objects, for the given `destination`."""
        query = "SELECT count(*), coalesce(max(problem), '') FROM outbox WHERE is_rejected = ?"
        return OutboxStatus(destination, *self._store.query(query, False)[0], *self._store.query(query, True)[0])

    def enqueue_objects(self, series_key: str, version_id: int | None, contents: Iterable[bytes]) -> None:
        """Adds the DICOM files `contents`, of the series `series_key` and a row of `versions`, and syncs them."""
        with self._store.transaction():
            for content in contents:
                insert = "INSERT INTO outbox (series, version, due) VALUES (?, ?, 0) RETURNING number"
                path = self.get_path(self._store.execute(insert, series_key, version_id)[0]["number"])
                storage.write_bytes(path, content, private=True)
                sync_path(path)
            sync_path(self._directory)

    def list_due(self, limit: int) -> list[sqlite3.Row]:
        """Returns up to `limit` rows to send now. A study with a pending series waits, since its result may change."""
        return self._store.query(
            f"""SELECT * FROM outbox WHERE NOT is_rejected AND due <= ? AND series NOT IN (
                SELECT key FROM series WHERE study IN (SELECT study FROM series WHERE {IS_PENDING})
            ) ORDER BY due, number LIMIT ?""",
            *(time.time(), limit),
        )

    def start_transfer(self, number: int) -> bool:
        """Marks the version of the object `number` as sent. Returns False if a newer version has replaced it."""
        with self._store.transaction():
            rows = self._store.query("SELECT version FROM outbox WHERE number = ?", number)
            if rows:
                self._store.execute("UPDATE versions SET is_sent = true WHERE id = ?", rows[0]["version"])
        return bool(rows)

    def record_failure(self, number: int, problem: str, *, is_rejected: bool) -> None:
        """Schedules the next attempt for the object `number` with exponential backoff, unless it `is_rejected`."""
        self._store.execute(
            """UPDATE outbox SET tries = tries + 1, due = ? + min(1 << min(tries, 30), ?), problem = ?, is_rejected = ?
            WHERE number = ?""",
            *(time.time(), MAX_RETRY_DELAY_S, problem, is_rejected, number),
        )

    def delete_object(self, number: int) -> None:
        """Deletes the row and the file of the object `number`."""
        self._store.execute("DELETE FROM outbox WHERE number = ?", number)
        self.get_path(number).unlink(missing_ok=True)
