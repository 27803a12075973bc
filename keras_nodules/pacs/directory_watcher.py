"""Copies the files that appear in a directory to the inbox. They are never changed or deleted."""

import collections
import contextlib
import logging
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from keras_nodules.ct.io.archives import walk_files
from keras_nodules.pacs import inbox
from keras_nodules.store import Store, hash_identifier

RETRY_DELAY_S = 5

_log = logging.getLogger(__name__)


class DirectoryWatcher:
    """Polls a directory, because network shares send no notification of another machine's files.

    Args:
        directory: The watched directory.
        store: The results database, which has the fingerprints of the files that were copied.
    """

    def __init__(self, directory: Path, store: Store) -> None:
        self._directory, self._store, self._inbox = directory, store, inbox.Inbox(store)
        self._copied: set[str] = set()
        self._uncopied: set[str] = set()
        self._retry_times: dict[str, float] = {}

    def poll_directory(self) -> dict[str, list[Path]]:
        """Returns the new files that are unchanged since the last poll, by fingerprint. A header goes with its data."""
        groups: dict[str | Path, dict[Path, tuple]] = collections.defaultdict(dict)
        for path in walk_files(self._directory):
            with contextlib.suppress(OSError):  # It was deleted since it was listed.
                if stat.S_ISREG((status := path.stat()).st_mode):
                    groups[inbox.get_pair_key(str(path)) or path][path] = str(path), status.st_size, status.st_ctime_ns
        paths = {hash_identifier(*group.values()): list(group) for group in groups.values()}
        with self._store.keep_open():
            self._copied = {
                fingerprint
                for fingerprint in paths
                if fingerprint in self._copied
                or self._store.query("SELECT 1 FROM watched WHERE stamp = ?", fingerprint)
            }
        previous, self._uncopied = self._uncopied, paths.keys() - self._copied
        stable, now = previous & self._uncopied, time.monotonic()
        return {key: paths[key] for key in paths if key in stable and self._retry_times.get(key, now) <= now}

    def copy_files(self, fingerprint: str, paths: list[Path]) -> None:
        """Copies one entry of `poll_directory`. After an I/O error, a later poll returns that entry again."""
        try:
            receipt = self._inbox.add_files((path.name, _read_file(path)) for path in paths)
        except OSError as error:
            if fingerprint not in self._retry_times:
                _log.warning("a watched file could not be copied, and will be retried: %s", error.strerror)
            self._retry_times[fingerprint] = time.monotonic() + RETRY_DELAY_S
            return
        for cause, count in collections.Counter(cause for _, cause in receipt.rejected).items():
            _log.warning("skipped %d watched file%s: %s", count, "s" * (count > 1), cause)
        self._store.execute("REPLACE INTO watched VALUES (?)", fingerprint)
        self._retry_times.pop(fingerprint, None)


def _read_file(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        yield from inbox.iter_chunks(stream)
