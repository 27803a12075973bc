"""The database of a results directory. It stores observations, and caches the conclusions that follow from them."""

from keras_nodules.store.database import Database
from keras_nodules.store.migration import open_store
from keras_nodules.store.readings import RevisionConflictError
from keras_nodules.store.records import Outcome, ScanMetadata, ScanRecord, get_scan_key, hash_identifier
from keras_nodules.store.results import Store
from keras_nodules.store.worklist import ScanSummary

__all__ = [
    "Database",
    "Outcome",
    "RevisionConflictError",
    "ScanMetadata",
    "ScanRecord",
    "ScanSummary",
    "Store",
    "get_scan_key",
    "hash_identifier",
    "open_store",
]
