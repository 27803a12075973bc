"""Connections, transactions and the run lock of a results database."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_nodules import storage
from keras_nodules.tables import results_database

_thread_state = threading.local()


class Database:
    """A results database that any thread or process may use. Disk failures are raised as `OSError`.

    Args:
        directory: The results directory.
        file_name: The name of the SQLite file in it.

    Attributes:
        directory: The results directory, as an absolute path.
        path: The SQLite file.
    """

    def __init__(self, directory: storage.PathLike, file_name: str = results_database.FILE_NAME) -> None:
        self.directory = storage.require_local_path(directory).absolute()
        self.path = self.directory / file_name

    @property
    def revision(self) -> int:
        """A counter that increases with each change that the tables or the worklist show."""
        return self.get_property("revision")

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Returns the lock of the run that writes results. Entering it raises `OutputLockedError` if it is held."""
        return storage.OutputManifest(self.directory, "results").lock()

    @contextlib.contextmanager
    def keep_open(self) -> Iterator[sqlite3.Connection]:
        """Yields a connection that this thread's calls share. While one is open, SQLite keeps its write-ahead log."""
        connections: dict[Path, sqlite3.Connection] = vars(_thread_state).setdefault("connections", {})
        if self.path in connections:
            with results_database.translate_errors(self.path):
                yield connections[self.path]
            return
        with results_database.connect(self.path) as connection:
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;")
            connections[self.path] = connection
            try:
                yield connection
            finally:
                del connections[self.path]

    @contextlib.contextmanager
    def transaction(self, *, read_only: bool = False) -> Iterator[sqlite3.Connection]:
        """Runs a block atomically. Calls inside it, and nested blocks, join the transaction.

        Args:
            read_only: Whether to read from a snapshot, which blocks no writer.

        Yields:
            The connection. What the block wrote is on disk when the outermost block ends.
        """
        with self.keep_open() as connection:
            if connection.in_transaction:
                yield connection
                return
            connection.execute("BEGIN" if read_only else "BEGIN IMMEDIATE")
            try:
                yield connection
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")

    def query(self, sql: str, *parameters: object) -> list[sqlite3.Row]:
        """Returns the rows of a statement that only reads."""
        with self.keep_open() as connection:
            return connection.execute(sql, parameters).fetchall()

    def execute(self, sql: str, *parameters: object) -> list[sqlite3.Row]:
        """Runs a statement that writes, and returns its rows."""
        with self.transaction() as connection:
            return connection.execute(sql, parameters).fetchall()

    def get_property(self, name: str) -> Any:
        """Returns the value of the directory's property `name`, or None."""
        return next((row["value"] for row in self.query("SELECT value FROM properties WHERE name = ?", name)), None)

    def set_property(self, name: str, value: str | int) -> None:
        """Stores `value` as the directory's property `name`."""
        self.execute("REPLACE INTO properties VALUES (?, ?)", name, value)
