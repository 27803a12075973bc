"""The service's interface for the web server."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import IO, Self

import filelock

from keras_nodules import cad, cohort
from keras_nodules.errors import InputError
from keras_nodules.pacs import crashes, inbox, query_retrieve
from keras_nodules.pacs.delivery import Deliveries
from keras_nodules.pacs.dicom_worker import DicomWorker
from keras_nodules.pacs.inference_worker import InferenceWorker
from keras_nodules.pacs.outbox import Outbox, OutboxStatus
from keras_nodules.pacs.queue import Queue, QueueEntry
from keras_nodules.pacs.settings import Settings
from keras_nodules.pacs.supervisor import SupervisedProcess
from keras_nodules.store import Store
from keras_nodules.store.records import SERVICE_DIRECTORY


class Service:
    """Receives, processes and sends scans in two child processes while it is entered. Its methods are thread-safe.

    Args:
        settings: The configuration.

    Attributes:
        output: The results directory.
        store: Its database, which can be used once the service is entered.
        port: The DICOM port, once the service is entered.

    Example:
        >>> with pacs.Service(pacs.Settings(output=Path("room"), port=0)) as service:
        ...     print(service.port, service.list_queue())
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self.output, self.port = settings, settings.output, settings.port
        self.store = store = Store(settings.output)
        self._inbox, self._outbox, self._deliveries = inbox.Inbox(store), Outbox(store), Deliveries(store, settings)
        self._queue = Queue(store, settings.series_timeout_s)
        self._dicom_process = SupervisedProcess("DICOM process", functools.partial(DicomWorker, settings))
        self._inference_process = SupervisedProcess(
            "inference process",
            functools.partial(InferenceWorker, settings),
            on_crash=functools.partial(crashes.record_crash, store),
        )

    def __enter__(self) -> Self:
        """Returns when the DICOM port is open. The models may still be loading: see `wait_until_ready`."""
        settings, directory = self._settings, self.output / SERVICE_DIRECTORY
        cohort.Searcher(self.output, settings.options, overwrite=settings.overwrite).open_output()
        directory.mkdir(exist_ok=True)
        directory.chmod(0o700)  # The DICOM files in it contain patients' names.
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(directory / "lock", blocking=False))
            except filelock.Timeout:
                raise InputError(self.output, "another `serve` is using this directory") from None
            self._inbox.prepare_directories()
            self._outbox.prepare_directory()
            self._deliveries.retry_failed()
            crashes.reset_running_tasks(self.store)
            stack.enter_context(self._inference_process)
            stack.enter_context(self._dicom_process).wait_until_ready()
            self.port = self._dicom_process.call_method("get_port")
            settings = dataclasses.replace(settings, port=self.port)  # A restart must reopen the same port.
            self._dicom_process.create_worker = functools.partial(DicomWorker, settings)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def is_healthy(self) -> bool:
        """Whether scans can be received and processed. An unavailable PACS does not affect it."""
        return self._inbox.has_free_space() and self._dicom_process.is_ready and self._inference_process.is_ready

    def wait_until_ready(self) -> None:
        """Returns when the models are loaded, or raises the error that prevents it."""
        self._inference_process.wait_until_ready()

    def add_files(self, files: Iterable[tuple[str, IO[bytes]]]) -> inbox.Receipt:
        """Stores uploaded `files`, as (name, stream), and returns when they are on disk. A full disk is `OSError`."""
        return self._inbox.add_files((name, inbox.iter_chunks(stream)) for name, stream in files)

    def list_queue(self) -> list[QueueEntry]:
        """Returns the series that are `receiving`, `waiting` or `processing`, oldest first."""
        return self._queue.list_pending()

    def list_skipped(self, limit: int = 20) -> list[QueueEntry]:
        """Returns the latest `limit` series that are not scans, such as scouts. The tables do not list those."""
        return self._queue.list_skipped(limit)

    def get_queue_entry(self, scan_id: str) -> QueueEntry | None:
        """Returns the state of the series `scan_id`, or None if it is unknown or its result is current."""
        return self._queue.get_entry(scan_id)

    def get_outbox_status(self) -> OutboxStatus:
        """Returns how many objects have not been sent, and why."""
        return self._outbox.get_status(str(self._settings.destination or ""))

    def get_problem(self) -> str:
        """Returns a sentence on why scans cannot be received, processed, compared or sent, or ""."""
        if not self._inbox.has_free_space():
            return f"No scan is accepted: {inbox.DISK_FULL_MESSAGE}."
        if not self._dicom_process.is_ready:
            return "The DICOM port is closed, and is being opened again."
        if not self._inference_process.is_ready:
            return "The models are loading."
        if cause := self._queue.get_blocking_error():
            return f"Inference is blocked: {cause}."
        if self._settings.archive and (cause := query_retrieve.get_retrieval_problem(self.store)):
            return f"A prior was not retrieved from {self._settings.archive}: {cause}. It is retried."
        return self._deliveries.get_problem() if self._settings.destination else ""

    def measure(self, scan_id: str, points_mm: Sequence[Sequence[float]]) -> cad.Finding:
        """Measures a lesion that a reader has marked.

        Args:
            scan_id: A scan that has a result.
            points_mm: One LPS position in the lesion, or both ends of a diameter.

        Returns:
            The lesion.

        Raises:
            InputError: The scan cannot be read, or nothing can be measured there.
        """
        return self._inference_process.call_method("measure", scan_id, points_mm)
