"""Measures the lesion that a reader has marked. It runs in the inference process, which has the models."""

import contextlib
import functools
from collections.abc import Sequence

from keras_nodules import cad, cohort, ct
from keras_nodules.cad import interactive
from keras_nodules.errors import InputError
from keras_nodules.store import Store


class Measurer:
    """Keeps the most recently measured scan in memory.

    Args:
        store: The results database.
        cascade: The models.
    """

    def __init__(self, store: Store, cascade: cad.Cascade) -> None:
        self._store, self._cascade = store, cascade
        self._load_scan = functools.lru_cache(maxsize=1)(self._read_scan)

    def measure(self, scan_id: str, points_mm: Sequence[Sequence[float]]) -> cad.Finding:
        """Returns `interactive.measure_lesion` of `points_mm`, a click or a drawn diameter, in the scan `scan_id`."""
        record = self._store.get_scan(scan_id)
        scan, lungs = self._load_scan(scan_id, repr(record and record.metadata.origin))
        models = {"meter": self._cascade.meter, "malignancy": self._cascade.malignancy}
        return interactive.measure_lesion(scan, points_mm, models, lungs)

    def _read_scan(self, scan_id: str, _origin: str) -> tuple[ct.Scan, ct.Lungs | None]:
        """The origin is part of the cache key, so that a series whose files have changed is read again."""
        scan = cohort.ScanLoader(self._store).load(scan_id)
        with contextlib.suppress(InputError):
            return scan, ct.lungs(scan)
        return scan, None
