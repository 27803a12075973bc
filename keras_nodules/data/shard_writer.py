"""The job that crops a scan into blocks and writes its shard."""

import contextlib
import dataclasses
import shutil
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from keras_nodules import ct, jobs, tables
from keras_nodules.data import folds, tfrecord
from keras_nodules.data.labels import Labels
from keras_nodules.errors import InputError
from keras_nodules.storage import AnyPath
from keras_nodules.tables.scan_inputs import ScanInput

BLOCK_SIZE = 112  # Around each positive: a detector's 96-voxel crop, plus a margin for shifts.
LUNG_MARGIN = 28  # Around the lungs and the labelled points: half a 48-voxel patch, plus a margin for shifts.
_MAX_SHARD_BYTES = 40_000_000  # The shard of a large chest.
_MAX_IN_PROCESS_SCANS, _MAX_IN_PROCESS_BYTES = 16, 100_000_000


@dataclasses.dataclass(frozen=True)
class ShardWriter(jobs.Job):
    """Writes one shard per scan. The job's value is the CRC-32 of the shard.

    Attributes:
        output_directory: The directory of the shards.
        labels_by_scan: The labels by scan id.
        subsets: The subsets by scan id.
        lung_mask: Whether to crop scans to their lungs.
    """

    output_directory: AnyPath
    labels_by_scan: Mapping[str, Labels]
    subsets: Mapping[str, int]
    lung_mask: bool

    def get_path(self, item: ScanInput) -> AnyPath:
        """Returns the path of the shard of `item`."""
        return self.output_directory / tfrecord.get_file_name(item.id)

    def require_disk_space(self, scans: Sequence[ScanInput]) -> None:
        """Checks that a local output directory has space for the missing shards.

        Args:
            scans: The scans to write.

        Raises:
            InputError: The estimated size exceeds the free space.
        """
        if not isinstance(self.output_directory, Path):
            return
        new_scans = [item for item in scans if not self.get_path(item).exists()]
        required_bytes = sum(min(2 * _get_source_size(item), _MAX_SHARD_BYTES) for item in new_scans)
        if required_bytes > (free_bytes := shutil.disk_usage(self.output_directory).free):
            cause = f"the shards need about {required_bytes / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB are free"
            raise InputError(self.output_directory, cause)

    def restrict_to_scan(self, item: ScanInput) -> Self:
        """Returns the job with only the labels and the subset of `item`."""
        return dataclasses.replace(
            self, labels_by_scan={item.id: self.labels_by_scan[item.id]}, subsets={item.id: self.subsets[item.id]}
        )

    def get_settings(self, item: ScanInput) -> list:
        """Returns the labels and header fields of the shard of `item`, and `lung_mask`."""
        labels = self.labels_by_scan[item.id]
        return [
            [table.to_csv(index=False) for table in (labels.nodules, labels.excluded, labels.candidates)],
            labels.fully_read,
            self.subsets[item.id],
            folds.get_patient_id(item),
            item.source_seriesuid,
            self.lung_mask,
        ]

    def is_output_intact(self, item: ScanInput, value: int) -> bool:
        """Returns whether the shard of `item` exists and has the CRC-32 `value`."""
        return self.get_path(item).exists() and zlib.crc32(self.get_path(item).read_bytes()) == value

    def should_read_in_process(self, scans: Sequence[ScanInput]) -> bool:
        """Returns whether `scans` are a few small image files. DICOM never qualifies, since its decoders can crash."""
        return (
            len(scans) <= _MAX_IN_PROCESS_SCANS
            and not any(isinstance(item.source, str) or item.source.list_instances() for item in scans)
            and sum(map(_get_source_size, scans)) <= _MAX_IN_PROCESS_BYTES
        )

    def __call__(self, item: ScanInput, scan: ct.Scan) -> int:
        labels, path = self.labels_by_scan[item.id], self.get_path(item)
        labels.require_inside_scan(scan)
        lungs = ct.lungs(scan) if self.lung_mask and max(scan.voxels.shape) > BLOCK_SIZE else None
        label_fields = labels.to_shard_fields()
        boxes = _compute_block_boxes(scan, lungs, label_fields["nodules"], label_fields["candidates"])
        blocks = [scan.crop(box) for box in boxes]
        shard = tfrecord.Shard(
            path,
            item.id,
            folds.get_patient_id(item),
            self.subsets[item.id],
            item.source_seriesuid or item.series_uid,
            _estimate_hu_step(scan.voxels),
            blocks=np.array([[*block.grid.origin, *block.voxels.shape] for block in blocks]),
            lungs=lungs,
            **label_fields,
        )
        mask = ct.read_mask(item.mask, like=scan) if item.mask else None
        tfrecord.write_shard(shard, [(scan.voxels[box], None if mask is None else mask[box]) for box in boxes])
        return zlib.crc32(path.read_bytes())


def _get_source_size(item: ScanInput) -> int:
    with contextlib.suppress(InputError, OSError):  # Reading the scan reports the cause.
        return sum(size for _, size, _ in item.compute_fingerprint())
    return 0


def _compute_block_boxes(
    scan: ct.Scan, lungs: ct.Lungs | None, nodules: np.ndarray, candidates: np.ndarray
) -> list[tuple[slice, ...]]:
    """Returns a box around each positive of a large scan, then the box of the lungs or of the whole scan."""
    boxes = []
    if max(scan.voxels.shape) > BLOCK_SIZE:
        positives = candidates[candidates[:, 3] == 1, :3]
        centres = np.concatenate([nodules[:, :3], positives[tables.match_hits(positives, nodules) < 0]])
        boxes = [_compute_bounding_box(centre[None] + 0.5, BLOCK_SIZE / 2) for centre in scan.grid.to_index(centres)]
    if lungs is None:
        return [*boxes, (slice(None),) * 3]
    corners = np.array([(extent.start, extent.stop) for extent in lungs.box(scan)]).T
    points = scan.grid.to_index(np.concatenate([nodules, candidates])[:, :3])
    return [*boxes, _compute_bounding_box(np.concatenate([corners, points]), LUNG_MARGIN)]


def _compute_bounding_box(indices: np.ndarray, margin: float) -> tuple[slice, ...]:
    edges = np.round([indices.min(axis=0) - margin, indices.max(axis=0) + margin])
    return tuple(map(slice, *np.maximum(edges, 0).astype(int).tolist()))


def _estimate_hu_step(voxels: np.ndarray) -> int:
    """Returns the coarsest quantization step of the central slices. Only uninterpolated slices retain it."""
    middle = len(voxels) // 2
    values_by_slice = [np.unique(plane) for plane in voxels[max(middle - 6, 0) : middle + 6]]
    # A few distinct values can have a large common divisor by chance.
    return max((int(np.gcd.reduce(np.diff(values))) for values in values_by_slice if len(values) >= 16), default=1)
