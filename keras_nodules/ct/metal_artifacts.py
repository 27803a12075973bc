"""Detects the streaks that a metal implant casts across the lungs. Metal without streaks is no reason for review."""

import numpy as np
from scipy import ndimage

from keras_nodules.ct.scan import METAL_HU, Grid, Scan

_STREAK_HU = 120  # the contrast of a ray segment with those at neighbouring angles
_DARK_STREAK_HU = -950  # Some streaks are always as dark as air, unlike the gaps in patchy opacity.
_MAX_STREAK_CM2 = 20  # of lung in one slice; vessels along the rays give up to 9
_SLICE_STEP_MM = 6
_MIN_IMPLANT_MM2 = 20  # The streaks of clips, wires and catheters are short.
_MAX_IMPLANTS = 2  # per slice, largest first
_NEIGHBOUR_DEGREES = 31
_SAMPLE_STEP_MM = 2
_SEGMENT_SAMPLES = 20  # Few vessels follow one ray for half of these.
_RADII_MM = _SAMPLE_STEP_MM * np.arange(1, 8 * _SEGMENT_SAMPLES + 1).reshape(-1, _SEGMENT_SAMPLES)
_ANGLES = np.radians(np.arange(360))
_RAY_OFFSETS = np.multiply.outer([np.sin(_ANGLES), np.cos(_ANGLES)], _RADII_MM)  # (y or x, angle, segment, sample)


def check_metal_streaks(scan: Scan, lung_mask: np.ndarray, grid: Grid) -> list[str]:
    """Checks the axial slices that contain metal for streaks in the lungs.

    Args:
        scan: A scan at 1 mm.
        lung_mask: The lungs without their boundary, as booleans on `grid`.
        grid: The world geometry of `lung_mask`.

    Returns:
        One reason for review, or none.
    """
    origin_index = scan.grid.to_index(grid.origin)[0]
    levels, rows, columns = (
        np.rint((np.arange(size) - start) / grid.spacing).astype(int) + 1
        for size, start in zip(scan.voxels.shape, origin_index, strict=True)
    )
    padded_mask = np.pad(lung_mask, 1)
    streak_z_mm = []
    for z_index in np.flatnonzero(padded_mask.any(axis=(1, 2)).take(levels, mode="clip"))[::_SLICE_STEP_MM]:
        plane = scan.voxels[z_index]
        if np.count_nonzero(plane > METAL_HU) >= _MIN_IMPLANT_MM2:
            mask = padded_mask[levels[z_index]].take(rows, 0, mode="clip").take(columns, 1, mode="clip")
            if any(_measure_streak_cm2(plane, mask, centre) > _MAX_STREAK_CM2 for centre in _locate_implants(plane)):
                streak_z_mm.append(scan.grid.origin[2] + z_index)
    if not streak_z_mm:
        return []
    low, high = streak_z_mm[0] - _SLICE_STEP_MM / 2, streak_z_mm[-1] + _SLICE_STEP_MM / 2
    return [f"streak artifacts from metal cross the lungs from z = {low:.0f} to {high:.0f} mm, and can hide nodules"]


def _locate_implants(plane: np.ndarray) -> list[np.ndarray]:
    """Returns the (y, x) centroids of the largest metal components."""
    is_metal = plane > METAL_HU
    labels, indices = ndimage.label(is_metal)[0][is_metal], np.argwhere(is_metal)
    areas = np.bincount(labels)
    largest = np.argsort(-areas)[:_MAX_IMPLANTS]
    return [indices[labels == label].mean(axis=0) for label in largest if areas[label] >= _MIN_IMPLANT_MM2]


def _measure_streak_cm2(plane: np.ndarray, mask: np.ndarray, centre: np.ndarray) -> float:
    """Returns the area of `mask` on ray segments from `centre` whose median differs from their neighbours'."""
    y, x = (_RAY_OFFSETS + (centre + 0.5)[:, None, None, None]).astype(int)
    indices = np.ravel_multi_index((y, x), plane.shape, mode="clip")
    is_lung = mask.take(indices)
    sample_counts = is_lung.sum(axis=-1)
    is_valid = sample_counts >= _SEGMENT_SAMPLES / 2
    ranked = np.sort(np.where(is_lung, plane.take(indices), METAL_HU))
    medians = np.take_along_axis(ranked, sample_counts[..., None] // 2, -1)[..., 0]
    medians[~is_valid] = np.median(plane[mask])
    if medians.min() > _DARK_STREAK_HU:
        return 0
    baseline = ndimage.median_filter(medians, (_NEIGHBOUR_DEGREES, 1), mode="wrap")
    is_streak = is_valid & (np.abs(medians - baseline) > _STREAK_HU)
    return float((is_streak * sample_counts * _RADII_MM.mean(axis=1)).sum() * _ANGLES[1] * _SAMPLE_STEP_MM / 100)
