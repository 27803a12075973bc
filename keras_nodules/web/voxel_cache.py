"""Reads the voxels of the scans that are open in a viewer."""

import contextlib
import threading

import numpy as np

from keras_nodules import cohort, ct
from keras_nodules.ct.source import Stack, convert_image_errors
from keras_nodules.errors import InputError
from keras_nodules.store import ScanRecord, Store

_MAX_OPEN_SCANS = 4  # An open image file can be in memory whole.


class VoxelCache:
    """Keeps the most recently used scans open. It is thread-safe.

    Args:
        store: The results whose scans are read.
    """

    def __init__(self, store: Store) -> None:
        self._loader = cohort.ScanLoader(store)
        self._stacks: dict[tuple[str, str], tuple[Stack, contextlib.ExitStack]] = {}
        self._stack_lock, self._scan_lock = threading.Lock(), threading.Lock()

    def read_slice(self, record: ScanRecord, index: int, slice_count: int) -> bytes:
        """Reads a stored slice.

        Args:
            record: The scan.
            index: The slice's index in stored order.
            slice_count: The number of slices that the reader's page expects.

        Returns:
            Little-endian int16 HU.

        Raises:
            InputError: The files are gone, or have another number of slices.
        """
        with self._stack_lock, convert_image_errors("the scan"):
            key = record.id, record.metadata.to_json()  # The metadata has a hash of the voxels.
            stack, _ = self._stacks[key] = self._stacks.pop(key) if key in self._stacks else self._open_stack(record.id)
            if len(self._stacks) > _MAX_OPEN_SCANS:
                self._stacks.pop(next(iter(self._stacks)))[1].close()
            if stack.layout.shape[0] != slice_count or index >= slice_count:
                raise InputError(None, "its slices have changed since this page was loaded; reload it")
            pixels = stack.read_slice(index)
        return np.clip(np.rint(pixels), -(2**15), 2**15 - 1).astype("<i2").tobytes()

    def load_scan(self, record: ScanRecord) -> ct.Scan:
        """Returns the scan of `record` at 1 mm, or raises `InputError` if its files are gone."""
        with self._scan_lock:
            return self._loader.load(record.id)

    def close(self) -> None:
        """Closes the open files."""
        with self._stack_lock:
            while self._stacks:
                self._stacks.popitem()[1][1].close()

    def _open_stack(self, scan_id: str) -> tuple[Stack, contextlib.ExitStack]:
        exit_stack = contextlib.ExitStack()
        return exit_stack.enter_context(self._loader.get_source(scan_id).open()), exit_stack
