"""Deletes received files after the retention period. Results, page images and readings are kept."""

import logging
import time

from keras_nodules.pacs.inbox import Inbox
from keras_nodules.pacs.queue import IS_PENDING
from keras_nodules.store import Store

_SECONDS_PER_DAY = 86_400
# The files of the scans that a comparison or a delivery can still need, relative to the results directory.
_REQUIRED_PATHS = """
    SELECT metadata ->> 'inbox_path' FROM scans AS scan WHERE follow_up_due OR content_hash != exported_hash
    OR id IN (SELECT scan_id FROM deliveries WHERE is_due)
    OR is_primary AND header_patient NOTNULL AND date NOTNULL AND NOT EXISTS (
        SELECT 1 FROM scans AS later WHERE later.header_patient = scan.header_patient AND later.date > scan.date
        AND later.is_primary AND later.status = 'ok'
    )
    OR id IN (
        SELECT prior_id FROM comparisons JOIN scans AS current ON current.id = scan_id
        WHERE current.follow_up_due OR current.metadata ->> 'header_study' IN (
            SELECT study FROM series WHERE arrived >= ?
        )
    )
"""

_log = logging.getLogger(__name__)


def delete_expired_series(store: Store, retention_days: float) -> int:
    """Deletes the files of the studies whose last file arrived more than `retention_days` ago.

    It keeps each patient's latest complete primary series and any later primary ones, since the next study is compared
    with those. It also keeps the prior of a study that has not expired, and any scan with outstanding work.

    Args:
        store: The results database.
        retention_days: The retention period.

    Returns:
        The number of series whose files were deleted.
    """
    inbox, cutoff, deleted_count = Inbox(store), time.time() - retention_days * _SECONDS_PER_DAY, 0
    is_expired = f"""EXISTS (SELECT 1 FROM files WHERE files.series = series.key) AND NOT EXISTS (
        SELECT 1 FROM series AS other WHERE other.study = series.study AND (study != 'images' OR key = series.key)
        AND (arrived >= ? OR {IS_PENDING})
    )"""
    with store.keep_open():
        with store.transaction(read_only=True):
            required = {store.directory / path for (path,) in store.query(_REQUIRED_PATHS, cutoff) if path}
            candidates = store.query(f"SELECT * FROM series WHERE {is_expired}", cutoff)
        for series in candidates:
            if inbox.get_series_directory(series) not in required:
                with store.transaction():  # A file may have arrived since the snapshot.
                    if store.query(f"SELECT 1 FROM series WHERE key = ? AND {is_expired}", series["key"], cutoff):
                        inbox.delete_files(series)
                        deleted_count += 1
    if deleted_count:
        _log.info("deleted the files of %d series that arrived over %g days ago", deleted_count, retention_days)
    return deleted_count
