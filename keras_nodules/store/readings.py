"""Reads and appends the rows of readings. `Store` calls these inside its transactions."""

import dataclasses
import datetime
import json

from keras_nodules.assessment import Annotation, Reading
from keras_nodules.store import serialization
from keras_nodules.store.database import Database


class RevisionConflictError(Exception):
    """Another client has saved the reading since the revision on which this one is based."""


def list_readings(database: Database, scan_id: str) -> list[Reading]:
    """Returns each reader's latest reading of `scan_id`, ordered by reader."""
    rows = database.query(
        "SELECT * FROM saves WHERE id IN (SELECT max(id) FROM saves WHERE seriesuid = ? GROUP BY folded)"
        " ORDER BY folded",
        scan_id,
    )
    return [
        Reading(
            scan_id,
            row["reader"],
            _list_annotations(database, row["id"]),
            fully_read=bool(row["fully_read"]),
            finished=bool(row["finished"]),
            findings_hash=row["search"],
            revision=row["id"],
            saved=row["saved"],
        )
        for row in rows
    ]


def append_reading(database: Database, reading: Reading) -> Reading:
    """Adds a revision of a reading, unless it equals the latest one.

    Args:
        database: The results database, in a transaction.
        reading: The reading, with the `revision` on which it is based.

    Returns:
        The stored reading, with its `revision` and `saved`.

    Raises:
        RevisionConflictError: `reading.revision` is not the reader's latest revision for the scan.
    """
    latest = next((stored for stored in list_readings(database, reading.scan_id) if stored.is_by(reading.reader)), None)
    if latest and latest == reading:
        return latest
    if reading.revision != (latest.revision if latest else 0):
        raise RevisionConflictError
    saved = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    folded_name = reading.reader.casefold()
    rows = database.query("SELECT folded FROM saves WHERE seriesuid = ? AND finished", reading.scan_id)
    finished_readers = {row["folded"] for row in rows}
    is_blind = folded_name not in finished_readers or finished_readers == {folded_name}
    [(revision,)] = database.execute(
        "INSERT INTO saves VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING id",
        *(reading.scan_id, reading.reader, folded_name, saved, reading.findings_hash),
        *(reading.fully_read, reading.finished, is_blind),
    )
    for annotation in reading.annotations:
        database.execute(
            "INSERT INTO marks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(revision, *annotation.position_mm, annotation.diameter_mm),
            *(annotation.verdict, annotation.malignancy, annotation.note),
            annotation.finding and serialization.dump_json(serialization.serialize_finding(annotation.finding)),
        )
    return dataclasses.replace(reading, revision=revision, saved=saved)


def reopen_readings(database: Database, scan_id: str) -> None:
    """Clears `finished` and `fully_read` after `scan_id` has received more slices. The annotations are kept."""
    for reading in list_readings(database, scan_id):
        append_reading(database, dataclasses.replace(reading, finished=False, fully_read=False))


def _list_annotations(database: Database, revision: int) -> tuple[Annotation, ...]:
    return tuple(
        Annotation(
            (row["coordX"], row["coordY"], row["coordZ"]),
            *(row["diameter_mm"], row["verdict"], row["malignancy"], row["note"]),
            finding=row["finding"] and serialization.deserialize_finding(json.loads(row["finding"])),
        )
        for row in database.query("SELECT * FROM marks WHERE save = ? ORDER BY rowid", revision)
    )
