"""The process for all I/O besides the pages: it receives, watches, retrieves, sends and exports the tables."""

import functools
import threading
import time
from collections.abc import Callable

from keras_nodules import report
from keras_nodules.pacs import retention, storage_scu
from keras_nodules.pacs.directory_watcher import DirectoryWatcher
from keras_nodules.pacs.inbox import Inbox
from keras_nodules.pacs.outbox import Outbox
from keras_nodules.pacs.query_retrieve import PriorRetriever
from keras_nodules.pacs.settings import Settings
from keras_nodules.pacs.storage_scp import NETWORK_TIMEOUT_S, StorageScp
from keras_nodules.pacs.supervisor import run_loop
from keras_nodules.store import Store

_POLL_INTERVAL_S = 0.5
_RETENTION_INTERVAL_S = 3600
_MAX_CPU_FRACTION = 0.05  # For each of the two loops whose cost grows with the number of files or scans.


class DicomWorker:
    """Opens the DICOM port, and then runs one thread for each kind of I/O.

    Args:
        settings: The service's configuration.

    Raises:
        OSError: The port cannot be opened. The `filename` is the address.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._store = settings, Store(settings.output)
        try:
            self._server = StorageScp(Inbox(self._store), settings)
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"{settings.host}:{settings.port}") from error

    def get_port(self) -> int:
        """Returns the port that the DICOM server is bound to."""
        return self._server.port

    def run(self) -> None:
        """Runs until the process is killed."""
        settings, store = self._settings, self._store
        steps: dict[str, Callable[[], float]] = {"the export of the tables": self._export_tables}
        if settings.watch:
            steps["the watched directory"] = functools.partial(_copy_new_files, DirectoryWatcher(settings.watch, store))
        if destination := settings.destination:
            send_objects = functools.partial(storage_scu.send_due_objects, Outbox(store), destination, settings)
            steps["the outbox"] = lambda: 0 if send_objects() else _POLL_INTERVAL_S
        if settings.archive:
            retriever = PriorRetriever(store, settings.archive, settings.ae_title)
            steps["the retrieval of priors"] = lambda: 0 if retriever.retrieve_next() else _POLL_INTERVAL_S
        if settings.retention_days is not None:
            steps["the deletion of expired files"] = functools.partial(self._apply_retention, settings.retention_days)
        for name, run_step in steps.items():
            threading.Thread(target=run_loop, args=(name, run_step), daemon=True).start()
        run_loop("the removal of aborted transfers", self._remove_stale_transfers)

    def _export_tables(self) -> float:
        start_s = time.thread_time()
        if self._store.revision:
            report.export_tables(self._store)
        return _compute_delay(time.thread_time() - start_s)

    def _apply_retention(self, retention_days: float) -> float:
        retention.delete_expired_series(self._store, retention_days)
        return _RETENTION_INTERVAL_S

    def _remove_stale_transfers(self) -> float:
        self._server.remove_stale_transfers()
        return NETWORK_TIMEOUT_S


def _copy_new_files(watcher: DirectoryWatcher) -> float:
    start_s = time.thread_time()
    new_files = watcher.poll_directory()
    poll_cost_s = time.thread_time() - start_s
    for fingerprint, paths in new_files.items():
        watcher.copy_files(fingerprint, paths)
    return _compute_delay(poll_cost_s)


def _compute_delay(cpu_time_s: float) -> float:
    return max(_POLL_INTERVAL_S, cpu_time_s / _MAX_CPU_FRACTION)
