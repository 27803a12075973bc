"""Tiled inference of a detector over a scan."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from keras_nodules import ct
from keras_nodules.errors import UsageError

TILE_SIZE = 384  # Most lungs fit in one tile, so no halo is computed twice.
REFINE_THRESHOLD = 0.1  # Minimum score of a candidate that is refined.
_MIN_NMS_RADIUS_MM = 4.0


@dataclasses.dataclass(frozen=True)
class Detector:
    """A detection function and its tiling parameters.

    Attributes:
        predict: Maps a (z, y, x) volume of HU to rows of z, y, x, diameter and score.
        stride: A tile's corner, and a volume's side lengths minus their margins, must be multiples of it.
        halo: The radius of the receptive field in voxels, as a multiple of `stride`.
        margin: The number of voxels at each face of a volume that are only context.
        refine: Maps 48-voxel patches around high-scoring candidates to one row each, in patch coordinates.
    """

    predict: Callable[[np.ndarray], np.ndarray]
    stride: int
    halo: int
    margin: int = 0
    refine: Callable[[np.ndarray], np.ndarray] | None = None


def detect(
    detector: Detector,
    scan: ct.Scan,
    lungs: ct.Lungs | None = None,
    *,
    max_detections: int = 100,
    tile: int = TILE_SIZE,
    min_diameter_mm: float = 0,
) -> np.ndarray:
    """Detects nodule candidates in a scan.

    Args:
        detector: The detector, as `cad.view` returns it.
        scan: The scan, at 1 mm.
        lungs: The lung mask, or None for the whole scan.
        max_detections: The maximum number of rows.
        tile: The side length of a tile in voxels. It bounds the detector's memory, and does not change the result.
        min_diameter_mm: Smaller candidates are discarded.

    Returns:
        Rows of x, y, z, diameter and score in LPS millimetres, by descending score.

    Raises:
        UsageError: `tile` is not a positive multiple of `detector.stride`, or the scan's spacing is not 1 mm.

    Example:
        >>> rows = cad.detect(cad.view("nodule_net"), scan, ct.lungs(scan))
    """
    scan.require_millimetres()
    if tile < 1 or tile % detector.stride:
        raise UsageError(f"tile must be a positive multiple of detector.stride={detector.stride}; received {tile}")
    shape = np.array(scan.voxels.shape)
    if lungs is None:
        start, stop = np.zeros_like(shape), shape
    else:
        start, stop = np.array([(extent.start, extent.stop) for extent in lungs.box(scan)]).T
    start, stop = start - detector.margin, stop + (start - stop) % detector.stride + detector.margin
    padding = np.maximum([-start, stop - shape], 0).T
    volume = np.pad(scan.voxels[tuple(map(slice, np.maximum(start, 0), stop))], padding, constant_values=ct.AIR)
    rows = np.concatenate(list(_predict_tiles(detector, volume, tile)))
    rows[:, :3] = scan.grid.to_world(rows[:, :3] + start)

    def select_candidates(rows: np.ndarray) -> np.ndarray:
        is_inside = scan.contains(rows[:, :3]) & (lungs is None or lungs.contains(rows[:, :3]))
        return apply_nms(rows[is_inside & (rows[:, 3] >= min_diameter_mm)], max_detections)

    rows = select_candidates(rows)
    if detector.refine and (refine_count := np.sum(rows[:, 4] >= REFINE_THRESHOLD)):
        positions_mm = rows[:refine_count, :3]
        refined_rows = detector.refine(ct.patches(scan, positions_mm)).astype(np.float64)
        refined_rows[:, :3] = scan.grid.to_world(refined_rows[:, :3] + scan.get_patch_corners(positions_mm))
        rows = select_candidates(np.concatenate([refined_rows, rows[refine_count:]]))
    return rows


def apply_nms(rows: np.ndarray, max_detections: int) -> np.ndarray:
    """Applies non-maximum suppression.

    Args:
        rows: Rows of x, y, z, diameter and score.
        max_detections: The maximum number of rows to return.

    Returns:
        The rows whose centre is outside every higher-scoring row that is returned, by descending score.
    """
    rows = rows[np.lexsort((*rows[:, :3].T, -rows[:, 4]))]
    selected_rows: list[np.ndarray] = []
    while len(rows) and len(selected_rows) < max_detections:
        selected_rows.append(rows[0])
        rows = rows[np.linalg.norm(rows[:, :3] - rows[0, :3], axis=1) > max(rows[0, 3] / 2, _MIN_NMS_RADIUS_MM)]
    return np.reshape(selected_rows, (-1, 5))


def _predict_tiles(detector: Detector, volume: np.ndarray, tile_size: int) -> Iterator[np.ndarray]:
    """Yields the detections of each tile in volume coordinates, without those in its halo."""
    offsets = (range(0, length - detector.margin, tile_size) for length in volume.shape)
    for corner in map(np.array, itertools.product(*offsets)):
        start, stop = np.maximum(corner - detector.halo, 0), corner + tile_size + detector.halo
        rows = detector.predict(volume[tuple(map(slice, start, stop))]).astype(np.float64)
        rows[:, :3] += start
        yield rows[((rows[:, :3] + 0.5) // tile_size == corner // tile_size).all(axis=1)]
