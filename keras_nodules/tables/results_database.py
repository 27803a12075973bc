"""Opens the SQLite files of a results directory. `store` owns their content; packages below it only read them."""

import contextlib
import errno
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from keras_nodules.storage import check_format_version
from keras_nodules.tables.validation import POSITION, SPHERE

FORMAT_VERSION = 1
FILE_NAME = "results.sqlite"
READINGS_FILE_NAME = "verdicts.sqlite"  # An export of the two tables of readings.
_BUSY_TIMEOUT_SECONDS = 60
_FEEDBACK_COLUMNS = ["seriesuid", *SPHERE, "reader", "verdict", "malignancy", "fully_read", "saved", "type"]


@contextlib.contextmanager
def connect(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens a database in autocommit mode, and creates it if it does not exist.

    Args:
        path: The SQLite file.

    Yields:
        A connection whose rows are `sqlite3.Row`.

    Raises:
        OSError: The file is damaged or locked, or the disk is full.
        InputError: The file has a newer format.
    """
    # In write-ahead log mode even a reader creates files, unless the database is declared immutable.
    uri = path.absolute().as_uri() + "?immutable=1" * (not os.access(path.parent, os.W_OK))
    with translate_errors(path):
        connection = sqlite3.connect(uri, uri=True, timeout=_BUSY_TIMEOUT_SECONDS, autocommit=True)
        with contextlib.closing(connection):
            connection.row_factory = sqlite3.Row
            check_format_version(path, connection.execute("PRAGMA user_version").fetchone()[0], FORMAT_VERSION)
            yield connection


@contextlib.contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Converts SQLite's errors in the block to an `OSError` whose `filename` is `path`."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        is_disk_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        raise OSError(errno.ENOSPC if is_disk_full else errno.EIO, str(error), str(path)) from error


def find_readings(directory: Path) -> Path | None:
    """Returns the database that has the readings of the results `directory`, or None if there is none."""
    return next((directory / name for name in (FILE_NAME, READINGS_FILE_NAME) if (directory / name).exists()), None)


def read_feedback_table(path: Path, *, blind: bool = False) -> pd.DataFrame:
    """Reads the latest readings of all scans.

    Args:
        path: A results database, or its export of readings.
        blind: Whether to use each reader's last revision from before other readers' decisions became visible.

    Returns:
        A table with the columns of `tables.read_feedback`.

    Raises:
        OSError: The database cannot be read.
    """
    query = """
        SELECT * FROM saves LEFT JOIN marks ON save = id
        WHERE id IN (SELECT max(id) FROM saves WHERE blind OR NOT ? GROUP BY seriesuid, folded)
    """
    with connect(path) as connection:
        cursor = connection.execute(query, [blind])
        rows = pd.DataFrame(map(_convert_mark, cursor), columns=_FEEDBACK_COLUMNS)
    dtypes = dict.fromkeys(rows, str) | dict.fromkeys([*SPHERE, "malignancy"], float) | {"fully_read": bool}
    return rows.astype(dtypes).set_axis(pd.RangeIndex(1, len(rows) + 1, name="line"))


def _convert_mark(row: sqlite3.Row) -> dict[str, object]:
    """Applies the reader's corrected centre and type. A database of release 0.3.0 has no column `finding`."""
    values = dict(row)
    finding = json.loads(values.get("finding") or "{}")
    position = dict(zip(POSITION, finding["position_mm"], strict=True)) if finding else {}
    return values | position | {"verdict": values["verdict"] or "", "type": finding.get("type", "")}
