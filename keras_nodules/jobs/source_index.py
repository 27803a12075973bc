"""Maps the scans of a results directory to their source files.

A results directory is shared with others, and paths often contain patient names. It therefore stores only a hash of
each scan's address, and the index from hash to address is in the user's Keras directory.
"""

import contextlib
import dataclasses
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from keras_nodules import ct, storage
from keras_nodules.ct.io import discovery
from keras_nodules.errors import InputError


@dataclasses.dataclass(frozen=True)
class Origin:
    """Hashes that distinguish two scans with the same id, such as two patients' ct.nii.gz.

    The field names are stored keys.

    Attributes:
        place: The hash of the scan's address.
        series: The hash of its series UID, or "" if it has none.
        voxels: The CRC-32 of every fourth voxel along each axis.
    """

    place: str
    series: str
    voxels: int

    @classmethod
    def from_scan(cls, scan: ct.Scan) -> Self:
        """Returns the hashes of `scan`."""
        series_uid = scan.identifiers.series_uid
        return cls(
            storage.hash_json(get_address(scan)),
            series_uid and storage.hash_json(series_uid),
            zlib.crc32(scan.voxels[::4, ::4, ::4].tobytes()),
        )

    def is_same_scan(self, other: Origin) -> bool:
        """Returns whether the series UIDs are equal or, if either is missing, the addresses or the voxels."""
        if self.series and other.series:
            return self.series == other.series
        return self.place == other.place or self.voxels == other.voxels


def get_address(scan: ct.Scan) -> list[str]:
    """Returns a path under which `ct.find` finds `scan`, and its id there. Empty for a scan without a source."""
    if scan.source is None:
        return []
    path = scan.source.path if Path(scan.source.path).exists() else os.path.commonpath(scan.source.list_files())
    return [str(Path(path).resolve()), scan.source.id]


def store_address(address: list[str]) -> None:
    """Adds `address`, a return value of `get_address`, to the index, which only its owner can read."""
    with contextlib.suppress(OSError):  # A read-only home directory must not prevent the results from being written.
        index_path = _get_index_path(storage.hash_json(address))
        storage.write_bytes(index_path, json.dumps(address).encode(), private=True)
        index_path.parent.chmod(0o700)


def find_source(results_directory: storage.PathLike, scan_id: str, origin: Mapping[str, Any] | None) -> ct.Source:
    """Finds the files from which a stored result was computed.

    Args:
        results_directory: The directory that has the result, for the error message.
        scan_id: The scan's id there, for the error message.
        origin: The fields of the scan's `Origin`, or None if they are unknown.

    Returns:
        The scan's source.

    Raises:
        InputError: The files have moved, or another user processed the scan.
    """
    if origin and (index_path := _get_index_path(origin["place"])).exists():
        source_path, source_id = json.loads(index_path.read_bytes())
        for source in discovery.list_entries(source_path)[0]:
            if source.id == source_id:
                return source
    cause = (
        "the source files of this scan are not known on this machine; run `scan` on it again with this output directory"
    )
    raise InputError(results_directory, cause, scan_id)


def _get_index_path(address_hash: str) -> Path:
    return Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras_nodules_sources", f"{address_hash}.json").expanduser()
