"""The states of a received series.

A new file makes it `waiting`, from any state. After the series timeout it is `processing`, and then `done`, `failed`,
`skipped` (it is not a scan) or `unsuitable`: a failure, such as thick slices, that another series can make redundant.
"""

import dataclasses
import datetime
import sqlite3
import time

from keras_nodules.store import Store, hash_identifier

IS_PENDING = "state IN ('waiting', 'processing')"
"""The SQL condition for a row of `series` that has yet to be processed."""


@dataclasses.dataclass(frozen=True)
class QueueEntry:
    """A received series without a current result.

    Attributes:
        id: The series UID, or the id of an image file.
        state: `receiving`, `waiting`, `processing`, `failed` or `skipped`.
        reason: Why it failed, was skipped or was postponed.
        file_count: The number of its files.
        arrived: When its latest file arrived.
    """

    id: str
    state: str
    reason: str
    file_count: int
    arrived: datetime.datetime


class Queue:
    """The series in the inbox, by state.

    Args:
        store: The results database.
        series_timeout_s: The time without a new file after which a series can be dequeued.
    """

    def __init__(self, store: Store, series_timeout_s: float) -> None:
        self._store, self._series_timeout_s = store, series_timeout_s

    def list_pending(self) -> list[QueueEntry]:
        """Returns the series that have yet to be processed, oldest first."""
        return self._select_entries(f"{IS_PENDING} ORDER BY arrived")

    def list_skipped(self, limit: int) -> list[QueueEntry]:
        """Returns the latest `limit` series that are not scans, latest first."""
        return self._select_entries("state = 'skipped' ORDER BY arrived DESC LIMIT ?", limit)

    def get_entry(self, scan_id: str) -> QueueEntry | None:
        """Returns the series with the id `scan_id`, or None if it is unknown or its result is current."""
        return next(iter(self._select_entries("key = ? AND state != 'done'", hash_identifier(scan_id))), None)

    def dequeue_series(self) -> sqlite3.Row | None:
        """Marks the series that has been idle for longest as `processing`, and returns it. One that crashed goes last.

        There is one consumer, so a series that is still `processing` was interrupted, and is dequeued again.
        """
        next_key = f"""SELECT key FROM series LEFT JOIN tasks ON name = key WHERE {IS_PENDING} AND arrived <= ?
            ORDER BY coalesce(crash_count, 0), arrived LIMIT 1"""
        latest_arrival = time.time() - self._series_timeout_s
        if not self._store.query(next_key, latest_arrival):
            return None
        update = f"UPDATE series SET state = 'processing' WHERE key = ({next_key}) RETURNING *"
        return next(iter(self._store.execute(update, latest_arrival)), None)

    def finish_series(self, key: str, state: str, reason: str = "") -> bool:
        """Sets the final `state` of the series `key`. Returns False, and changes nothing, if a file has come since."""
        with self._store.transaction():
            update = "UPDATE series SET state = ?, reason = ? WHERE key = ? AND state = 'processing' RETURNING study"
            rows = self._store.execute(update, state, reason, key)
            if rows and state == "done":
                update = "UPDATE series SET state = 'waiting', reason = '' WHERE study = ? AND state = 'unsuitable'"
                self._store.execute(update, rows[0]["study"])
        return bool(rows)

    def postpone_series(self, key: str, reason: str) -> None:
        """Moves the series `key` to the end of the queue, in case the error `reason` is specific to it."""
        update = "UPDATE series SET state = 'waiting', reason = ?, arrived = ? WHERE key = ?"
        self._store.execute(update, reason, time.time(), key)

    def get_blocking_error(self) -> str:
        """Returns why a pending series was postponed, or ""."""
        return self._store.query(f"SELECT max(reason) FROM series WHERE {IS_PENDING}")[0][0] or ""

    def _select_entries(self, condition: str, *parameters: object) -> list[QueueEntry]:
        rows = self._store.query(
            f"""SELECT id, CASE
                    WHEN state = 'waiting' AND arrived > ? THEN 'receiving'
                    WHEN state = 'unsuitable' THEN 'failed'
                    ELSE state END,
                reason, (SELECT count(*) FROM files WHERE files.series = key), arrived
                FROM series WHERE {condition}""",
            time.time() - self._series_timeout_s,
            *parameters,
        )
        return [
            QueueEntry(scan_id, state, reason, file_count, datetime.datetime.fromtimestamp(arrived, datetime.UTC))
            for scan_id, state, reason, file_count, arrived in rows
        ]
