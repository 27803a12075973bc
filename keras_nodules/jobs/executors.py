"""Executes a job on scans: with reader processes, in this process, or on a Dask cluster."""

import collections
import itertools
import os
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import loky

from keras_nodules import watchdog
from keras_nodules.errors import InputError, UsageError
from keras_nodules.jobs.job import Job, Result, process_scan
from keras_nodules.tables.scan_inputs import ScanInput

CRASH_MESSAGE = "the reader crashed or ran out of memory on it"
_CONNECT_TIMEOUT_SECONDS = 10


def _create_process() -> loky.ProcessPoolExecutor:
    return loky.ProcessPoolExecutor(1, initializer=watchdog.exit_with_parent, initargs=[os.getpid()])


class _ReaderProcess:
    """A process that reads one scan at a time, so that a crash is attributable to that scan."""

    def __init__(self) -> None:
        self._process = _create_process()

    def submit_scan(self, item: ScanInput) -> None:
        self.item, self._future = item, self._process.submit(item.read_scan)

    def wait_for_scan(self) -> Future:
        """Returns the completed future of the submitted scan, and restarts the process if it crashed."""
        if isinstance(self._future.exception(), loky.BrokenProcessPool):
            self.close()
            self._process, self._future = _create_process(), Future()
            self._future.set_exception(InputError(self.item.path, CRASH_MESSAGE))
        return self._future

    def close(self) -> None:
        self._process.shutdown(kill_workers=True)


def run_with_reader_processes(job: Job, scans: Sequence[ScanInput], worker_count: int) -> Generator[Result]:
    """Runs a job in threads, and decodes scans in child processes, so that a decoder crash fails only one scan.

    Each worker processes one scan while its reader prefetches the next, so memory use is bounded.

    Args:
        job: The job to run.
        scans: The scans to process.
        worker_count: The number of scans that are processed concurrently.

    Yields:
        A result for each scan, in the order of `scans`.
    """
    unread_scans = iter(scans)
    readers = [_ReaderProcess() for _ in scans[:worker_count]]
    try:
        for reader in readers:
            reader.submit_scan(next(unread_scans))
        job.set_up()
        futures: collections.deque[Future[Result]] = collections.deque()
        with ThreadPoolExecutor(worker_count) as pool:
            for reader in itertools.islice(itertools.cycle(readers), len(scans)):
                futures.append(pool.submit(process_scan, job, reader.item, reader.wait_for_scan().result))
                if next_item := next(unread_scans, None):
                    reader.submit_scan(next_item)
                if len(futures) == worker_count:
                    yield futures.popleft().result()
            yield from (future.result() for future in futures)
    finally:
        for reader in readers:
            reader.close()


def run_in_process(job: Job, scans: Sequence[ScanInput], worker_count: int) -> Generator[Result]:
    """Runs a job without child processes, for work that takes less time than starting a reader process.

    Args:
        job: The job to run.
        scans: The scans to process.
        worker_count: The number of scans that are processed concurrently.

    Yields:
        A result for each scan, in the order of `scans`.
    """
    job.set_up()
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(worker_count) as pool:
        yield from pool.map(lambda item: process_scan(job, item, reader.submit(item.read_scan).result), scans)


def run_on_cluster(job: Job, scans: Sequence[ScanInput], scheduler: str) -> Generator[Result]:
    """Runs a job on the workers of a Dask cluster. Dask reschedules the scans of a worker that terminates.

    Args:
        job: The job to run.
        scans: The scans to process.
        scheduler: The address of the Dask scheduler.

    Yields:
        A result for each scan, in order of completion.

    Raises:
        UsageError: Dask is not installed.
        InputError: The connection to the scheduler failed or was lost.
    """
    try:
        import distributed
    except ImportError as error:
        raise UsageError(f"scheduler={scheduler} requires Dask; install keras-nodules[dask]") from error
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(scheduler, f"no Dask scheduler responds at this address ({error})") from error
    with client:
        items = {client.submit(_run_on_worker, job.restrict_to_scan(item), item, pure=False): item for item in scans}
        for future in distributed.as_completed(items, loop=client.loop):
            item = items.pop(future)
            try:
                yield Result(item, *future.result())
            except distributed.KilledWorker:
                cause = "every Dask worker that processed this scan crashed or ran out of memory"
                yield Result(item, error=InputError(item.path, cause))
            except distributed.client.FutureCancelledError as error:
                cause = "the connection to the scheduler was lost; run the same command again to resume"
                raise InputError(scheduler, cause) from error


def _run_on_worker(job: Job, item: ScanInput) -> tuple[object, InputError | None]:
    job.set_up()
    result = process_scan(job, item, item.read_scan)
    return result.value, result.error
