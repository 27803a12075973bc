"""Selects an executor for a job, shows its progress, and caches its results."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from keras_nodules import __version__, storage
from keras_nodules.errors import InputError
from keras_nodules.jobs import executors
from keras_nodules.jobs.job import Job, Result
from keras_nodules.storage import AnyPath
from keras_nodules.tables.scan_inputs import ScanInput

_log = logging.getLogger(__name__)


def run_resumable_job(
    job: Job,
    scans: Sequence[ScanInput],
    cache_directory: AnyPath,
    *,
    name: str,
    worker_count: int = 1,
    scheduler: str | None = None,
) -> tuple[list[Result], Iterator[Result]]:
    """Runs a job on the scans that have no cached result for the same settings and files.

    Args:
        job: The job to run.
        scans: The scans to process.
        cache_directory: Stores the value of each scan that succeeds.
        name: The label of the progress bar.
        worker_count: The number of scans that this machine processes concurrently.
        scheduler: The address of a Dask scheduler whose workers run the job instead.

    Returns:
        The cached results, and an iterator that processes the other scans as it is consumed.
    """
    cache_keys = {item.id: compute_cache_key(job, item) for item in scans}
    cached_results, pending_scans = [], []
    for item in scans:
        path, cache_key = _get_cache_path(cache_directory, item), cache_keys[item.id]
        entry = json.loads(path.read_bytes()) if path.exists() else {}
        if cache_key and entry.get("key") == cache_key and job.is_output_intact(item, entry["value"]):
            cached_results.append(Result(item, entry["value"]))
        else:
            pending_scans.append(item)

    def process_pending_scans() -> Iterator[Result]:
        for result in run_job(
            job,
            pending_scans,
            name=name,
            cached_count=len(cached_results),
            worker_count=worker_count,
            scheduler=scheduler,
        ):
            if not result.error:
                entry = {"key": cache_keys[result.item.id], "value": result.value}
                storage.write_json(_get_cache_path(cache_directory, result.item), entry)
            yield result

    return cached_results, process_pending_scans()


def run_job(
    job: Job,
    scans: Sequence[ScanInput],
    *,
    name: str,
    cached_count: int = 0,
    worker_count: int = 1,
    scheduler: str | None = None,
) -> Iterator[Result]:
    """Runs a job on every scan, for a caller that has its own cache.

    Args:
        job: The job to run.
        scans: The scans to process.
        name: The label of the progress bar.
        cached_count: The number of further scans that were cached, for the log and the progress bar.
        worker_count: The number of scans that this machine processes concurrently.
        scheduler: The address of a Dask scheduler whose workers run the job instead.

    Yields:
        A result for each scan: in order or, on a cluster, in order of completion.
    """
    total_count = cached_count + len(scans)
    if cached_count:
        _log.info("%d of %d scans were done before, with the same settings", cached_count, total_count)
    if not scans:
        return
    if scheduler:
        results = executors.run_on_cluster(job, scans, scheduler)
    elif job.should_read_in_process(scans):
        results = executors.run_in_process(job, scans, worker_count)
    else:
        results = executors.run_with_reader_processes(job, scans, worker_count)
    with contextlib.closing(results):
        yield from tqdm(results, name, total_count, initial=cached_count, unit="scan", disable=total_count == 1 or None)


def compute_cache_key(job: Job, item: ScanInput) -> str:
    """Hashes the package version, the job's settings and the fingerprint of the scan's files.

    Args:
        job: The job whose result is cached.
        item: The scan.

    Returns:
        The key, or "" if the scan's files cannot be listed. Reading the scan then reports the cause.
    """
    try:
        return storage.hash_json([__version__, job.get_settings(item), item.compute_fingerprint()])
    except InputError, OSError:
        return ""


def _get_cache_path(cache_directory: AnyPath, item: ScanInput) -> AnyPath:
    return cache_directory / f"{storage.hash_bytes(item.id.encode(errors='replace'))[:24]}.json"
