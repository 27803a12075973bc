"""The process that holds the models: it processes queued series, compares them, and builds their reports."""

import contextlib
import faulthandler
import importlib
import logging
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence

from keras_nodules import cad, cohort, ct, jobs, report
from keras_nodules.ct.source import Identifiers
from keras_nodules.errors import InputError, UsageError
from keras_nodules.pacs import query_retrieve
from keras_nodules.pacs.crashes import CRASH_REASON, track_task
from keras_nodules.pacs.delivery import Deliveries
from keras_nodules.pacs.inbox import Inbox
from keras_nodules.pacs.log_messages import format_error, format_scan_id
from keras_nodules.pacs.measurement import Measurer
from keras_nodules.pacs.queue import Queue
from keras_nodules.pacs.settings import Settings
from keras_nodules.pacs.supervisor import run_loop
from keras_nodules.report import scan_files
from keras_nodules.store import Outcome, Store
from keras_nodules.tables.scan_inputs import ScanInput
from keras_nodules.zoo import runtime

TASK_TIMEOUT_S = 600
_POLL_INTERVAL_S = 0.1

_log = logging.getLogger(__name__)


class InferenceWorker:
    """Loads the models, and then does the work that it finds in the database, so that a restart resumes it.

    Args:
        settings: The service's configuration.
    """

    def __init__(self, settings: Settings) -> None:
        runtime.start_tensorflow()
        for module in settings.imports:
            importlib.import_module(module)
        self._settings, self._store = settings, Store(settings.output)
        self._inbox, self._loader = Inbox(self._store), cohort.ScanLoader(self._store)
        self._queue, self._deliveries = Queue(self._store, settings.series_timeout_s), Deliveries(self._store, settings)
        self._measurer = Measurer(self._store, settings.options.load_cascade())

    def run(self) -> None:
        """Runs until the process is killed."""
        self._warm_up_models()
        with self._store.keep_open():
            run_loop("inference", self.run_step)

    def run_step(self) -> float:
        """Runs at most one task of each kind, and returns the delay before the next step, in seconds."""
        tasks = [self._process_next_series, self._update_follow_up, self._export_next_scan, self._deliver_next_scan]
        had_work = False
        for run_task in tasks:
            with _exit_on_timeout():
                had_work |= run_task()
        return 0 if had_work or self._index_next_scan() else _POLL_INTERVAL_S

    def measure(self, scan_id: str, points_mm: Sequence[Sequence[float]]) -> cad.Finding:
        """Returns `Measurer.measure` of these arguments."""
        return self._measurer.measure(scan_id, points_mm)

    def _warm_up_models(self) -> None:
        """Traces the networks and compiles the templates, so that the first scan does not wait for that."""
        scan = ct.read(ct.phantom(size_mm=(128, 96, 96), nodules=[(-27, 2, 5, 12)])[0])
        with (
            contextlib.suppress(Exception),  # The first real scan will report the same error.
            tempfile.TemporaryDirectory(dir=self._inbox.scratch_directory) as directory,
        ):
            report.write_scan(self._settings.options.load_cascade()(scan), scan, directory)

    def _process_next_series(self) -> bool:
        if not (series := self._queue.dequeue_series()):
            return False
        try:
            with self._store.lock(), track_task(self._store, series["key"]) as can_run:
                if can_run:
                    self._process_series(series)
                else:
                    self._finish_without_result(series, "failed", CRASH_REASON)
        except (OSError, InputError, UsageError) as error:  # These concern the directory: a full disk or another run.
            self._queue.postpone_series(series["key"], format_error(error))
            raise
        except Exception as error:
            self._finish_without_result(series, "failed", f"processing failed ({format_error(error)})")
        return True

    def _process_series(self, series: sqlite3.Row) -> None:
        sources, skipped = self._inbox.list_sources(series)
        outcomes = [self._process_source(source) for source in sources]
        failures = [entry for entry in skipped if entry.failed]
        if any(outcome.findings is not None for outcome in outcomes):
            for entry in failures:
                self._save_status(entry.id or series["id"], "failed", entry.reason, entry.identifiers)
            self._finish_with_results(series, dict(zip(sources, outcomes, strict=True)))
        elif outcomes:
            self._finish_without_result(series, "failed", outcomes[0].reason, sources[0].identifiers)
        elif skipped:
            entry = (failures or skipped)[0]
            state = "skipped" if not entry.failed else "unsuitable" if entry.unsuitable else "failed"
            self._finish_without_result(series, state, entry.reason, entry.identifiers)
        else:
            self._finish_without_result(series, "failed", "its files have been deleted")

    def _process_source(self, source: ct.Source) -> Outcome:
        settings, item = self._settings, ScanInput(source.id, source)
        if not settings.overwrite:  # `scan --overwrite` may have changed the directory's settings since the start.
            report.open_output(settings.output, settings.options.settings)
        outcome = cohort.process_scan(
            self._store, item, settings.options, overwrite=settings.overwrite, loader=self._loader
        )
        if (findings := outcome.findings) is not None:
            _log.info("%s: %d finding%s", format_scan_id(source.id), len(findings), "s" * (len(findings) != 1))
        return outcome

    def _finish_with_results(self, series: sqlite3.Row, outcomes: dict[ct.Source, Outcome]) -> None:
        """Schedules the retrieval of a prior and the delivery in the transaction that finishes the series."""
        store, settings = self._store, self._settings
        with store.transaction():
            if not self._queue.finish_series(series["key"], "done"):
                return
            is_prior = query_retrieve.is_retrieved_prior(store, series["study"])
            for source, outcome in outcomes.items():
                if outcome.findings is not None and source.identifiers.series_uid:
                    if settings.archive:
                        query_retrieve.schedule_retrieval(store, series["study"], source.id)
                    if settings.destination:
                        self._deliveries.schedule_scan(source.id, series["key"], needs_reading=is_prior)

    def _finish_without_result(
        self, series: sqlite3.Row, state: str, reason: str, headers: Identifiers | None = None
    ) -> None:
        """Scouts and returned results would crowd the tables, so a skipped series is listed only if it had failed."""
        status = "skipped" if state == "skipped" else "failed"
        with self._store.transaction():
            if status == "failed" or self._store.get_scan(series["id"]):
                self._save_status(series["id"], status, reason, headers or Identifiers())
            self._queue.finish_series(series["key"], state, reason)
        _log.info("%s: %s: %s", format_scan_id(series["id"]), status, reason)

    def _save_status(self, scan_id: str, status: str, reason: str, headers: Identifiers) -> None:
        self._store.save_status(scan_id, status, reason, cohort.get_identifiers(self._settings.options, headers))

    def _update_follow_up(self) -> bool:
        if not (record := self._store.get_next_follow_up()):
            return False
        with self._store.lock(), track_task(self._store, f"follow-up {record.key}") as can_run:
            if can_run:
                cohort.update_follow_up(self._store, self._settings.options, self._loader)
            else:  # The scan's own result is still reported and sent.
                self._store.finish_follow_up(record.id, CRASH_REASON)
        return True

    def _export_next_scan(self) -> bool:
        query = "SELECT id FROM scans WHERE content_hash != exported_hash ORDER BY position DESC LIMIT 1"
        if not (record := next(self._store.iter_scans(query), None)):
            return False
        with self._store.lock(), track_task(self._store, f"export {record.key}") as can_run:
            error: InputError | None = InputError(None, CRASH_REASON)
            if can_run:
                error = scan_files.export_scan(self._store, record, lambda: self._loader.load(record.id))
            else:
                scan_files.publish_reports(
                    self._store, record.id, scan_files.StagedReports(record.content_hash, {}, error)
                )
        if error:
            _log.warning("%s: a report was not updated: %s", format_scan_id(record.id), error.cause)
        return True

    def _deliver_next_scan(self) -> bool:
        if not (self._settings.destination and (delivery := self._deliveries.get_next_due())):
            return False
        with track_task(self._store, f"delivery {delivery['series']}") as can_run:
            try:
                if not can_run:
                    raise InputError(None, CRASH_REASON)
                with jobs.attribute_errors(None, "building the DICOM objects", propagate=(OSError,)):
                    self._deliveries.enqueue_results(delivery)
            except InputError as error:
                self._deliveries.record_failure(delivery["scan_id"], error.cause)
        return True

    def _index_next_scan(self) -> bool:
        if not self._store.query("SELECT 1 FROM scans WHERE metadata ->> 'needs_indexing' LIMIT 1"):
            return False
        with self._store.lock(), _exit_on_timeout():
            return bool(cohort.index_scans(self._store, limit=1))


@contextlib.contextmanager
def _exit_on_timeout() -> Iterator[None]:
    """Exits the process if the block takes longer than `TASK_TIMEOUT_S`, even inside a native library."""
    faulthandler.dump_traceback_later(TASK_TIMEOUT_S, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
