"""Finds and reads the files of stored scans."""

import contextlib
import dataclasses

from tqdm import tqdm

from keras_nodules import ct
from keras_nodules.ct.io import discovery
from keras_nodules.ct.source import convert_image_errors
from keras_nodules.errors import InputError
from keras_nodules.jobs import source_index
from keras_nodules.store import ScanMetadata, Store
from keras_nodules.tables.scan_inputs import ScanInput

_CACHE_SIZE = 2  # A comparison needs two scans.


class ScanLoader:
    """Reads the scans of a results directory, and keeps the most recently used ones in memory.

    Args:
        store: The results.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._scans: dict[str, tuple[object, ct.Scan]] = {}

    def get_source(self, scan_id: str) -> ct.Source:
        """Finds a scan's files: in the service's inbox, which moves with the directory, or through the source index.

        Args:
            scan_id: A scan that has a result.

        Returns:
            Its source.

        Raises:
            InputError: The files have moved or were deleted.
        """
        metadata = self._get_metadata(scan_id)
        if not metadata.inbox_path:
            return source_index.find_source(self._store.directory, scan_id, metadata.origin)
        sources, _ = discovery.list_entries(self._store.directory / metadata.inbox_path)
        for source in sources:
            # The id of an uploaded image file can differ from its stem.
            if source.id == scan_id or not source.identifiers.series_uid:
                return source
        raise InputError(None, "its files have been removed, or no longer make one scan")

    def load(self, scan_id: str) -> ct.Scan:
        """Reads a scan.

        Args:
            scan_id: A scan that has a result.

        Returns:
            The scan from which that result was computed.

        Raises:
            InputError: The files have moved, or have changed since.
        """
        metadata = self._get_metadata(scan_id)
        cached_origin, scan = self._scans.get(scan_id, (None, None))
        if scan is None or cached_origin != metadata.origin:
            scan = ScanInput(scan_id, self.get_source(scan_id)).read_scan()
            if not metadata.matches_scan(scan):
                raise InputError(scan.path, "its files have changed since its result was stored")
        self.add(scan)
        return scan

    def add(self, scan: ct.Scan) -> None:
        """Caches `scan`, whose result is stored."""
        self._scans.pop(scan.id, None)
        self._scans[scan.id] = self._get_metadata(scan.id).origin, scan
        if len(self._scans) > _CACHE_SIZE:
            del self._scans[next(iter(self._scans))]

    def _get_metadata(self, scan_id: str) -> ScanMetadata:
        record = self._store.get_scan(scan_id)
        return record.metadata if record else ScanMetadata()


def index_scans(store: Store, limit: int = -1) -> int:
    """Reads the headers of migrated scans, so that they can be priors and take part in series selection.

    Args:
        store: The results, whose lock the caller holds.
        limit: The maximum number of scans to index, or -1 for all.

    Returns:
        The number of scans that were tried. One whose files are gone is not tried again.
    """
    rows = store.query("SELECT id FROM scans WHERE metadata ->> 'needs_indexing' LIMIT ?", limit)
    for row in tqdm(rows, "index", unit="scan", disable=len(rows) <= 1 or None):
        record = store.require_scan(row["id"])
        metadata = dataclasses.replace(record.metadata, needs_indexing=False)
        with contextlib.suppress(InputError):
            source = ScanLoader(store).get_source(record.id)
            if source.list_instances():
                with convert_image_errors(source.path), source.open() as stack:
                    metadata = metadata.add_headers(source, stack.layout)
        store.save_metadata(record.id, metadata)
    return len(rows)
