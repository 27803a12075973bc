"""Runs one job on many scans, locally or on a Dask cluster, with per-scan failures and cached results."""

from keras_nodules.jobs.job import Job, Result, attribute_errors, process_scan
from keras_nodules.jobs.runner import compute_cache_key, run_job, run_resumable_job

__all__ = ["Job", "Result", "attribute_errors", "compute_cache_key", "process_scan", "run_job", "run_resumable_job"]
