"""Validation of a scan's size, geometry and voxel values. Sizes are checked on headers, before any allocation."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from keras_nodules.ct.scan import AIR, METAL_HU
from keras_nodules.ct.source import InvalidImageError, Layout, Stack, UnsupportedImageError

MAX_SPACING_MM = 5.0
MAX_STORED_VOXELS = 2**32  # 4,096 slices of 1,024 x 1,024
MAX_LOADED_VOXELS = 2**30  # of the data that is decoded at once, not slice by slice
MAX_RESAMPLED_VOXELS = 2**30  # 700 x 700 x 2,190 mm
MAX_INFLATED_BYTES = 4 * 2**30
MAX_ARCHIVE_BYTES = 16 * 2**30
MAX_ARCHIVE_FILES = 100_000
MAX_HEADER_BYTES = 2**20

DAMAGED_DATA_MESSAGE = "its voxel data is truncated or damaged"
DAMAGED_HEADER_MESSAGE = "its header is truncated or damaged, or is not what the file's suffix indicates"
SINGLE_SLICE_MESSAGE = "a single slice, not a volume"
TOO_THICK_MESSAGE = f"are too thick to process (the limit is {MAX_SPACING_MM:g} mm)"

_MIN_NODULE_DIAMETER_MM = 3
_MAX_WIDTH_MM, _MIN_SPACING_MM = 1000, 0.099  # No scanner's bore is wider, and no clinical pixel finer.
_SCANNER_MATRICES = (512, 768, 1024)


_SAMPLES_PER_SIDE = 64
_MAX_HU = np.iinfo(np.int16).max
_LUNG_HU, _BODY_HU = -900, -300

# Anatomy can change all over a small crop from one slice to the next, but not all over a body's cross-section.
_CROP_MM2, _REGION_MM2, _OUTLIER_MM2 = 6_000, 10_000, 4_000
_EDGE_SLICES = 2  # Resampling blends the outermost slices with the padding, and an object may end abruptly.
_JUMP_HU, _OUTLIER_HU = 50, 400
_MAX_STREAK_HU = 1000  # Over three quarters of a region, only corrupt data differs by more.
_MAX_METAL_FRACTION = 0.25  # of a slice's outlier area; corrupt data has more values above METAL_HU


def check_size(shape: tuple[int, ...], limit: int = MAX_STORED_VOXELS) -> None:
    """Checks the stored voxel count.

    Args:
        shape: The number of slices, rows and columns.
        limit: The maximum voxel count.

    Raises:
        InvalidImageError: The count exceeds `limit`.
    """
    if math.prod(shape) > limit:
        size = " x ".join(map(str, shape[::-1]))
        raise InvalidImageError(f"its header declares {size} voxels, past the limit of {limit:,}")


def check_volume(size: tuple[int, ...], channels: int) -> None:
    """Checks that an image file holds one scalar volume.

    Args:
        size: The size along x, y, z and any further axes.
        channels: The number of components per voxel.

    Raises:
        InvalidImageError: The image is 2D, has several volumes or channels, or is too large.
    """
    if len(size) < 3:
        raise UnsupportedImageError(SINGLE_SLICE_MESSAGE)
    if (volume_count := math.prod(size[3:]) * channels) > 1:
        raise UnsupportedImageError(f"it holds {volume_count} volumes or channels, not one")
    check_size(size[2::-1])


def is_too_thick(thickness_mm: float) -> bool:
    """Returns whether `thickness_mm` exceeds `MAX_SPACING_MM`, allowing for rounding."""
    return thickness_mm > MAX_SPACING_MM + 0.01


def check_spacing(spacing_mm: float) -> None:
    """Checks the slice spacing.

    Args:
        spacing_mm: The distance between neighbouring slices.

    Raises:
        UnsupportedImageError: It exceeds `MAX_SPACING_MM`.
    """
    if is_too_thick(spacing_mm):
        raise UnsupportedImageError(f"slices {spacing_mm:.3g} mm apart {TOO_THICK_MESSAGE}")


def check_slice_gap(thickness_mm: float, spacing_mm: float) -> None:
    """Checks the unimaged gap between neighbouring slices.

    Args:
        thickness_mm: The slice thickness.
        spacing_mm: The distance between slice centres.

    Raises:
        UnsupportedImageError: The gap is wider than the smallest nodule.
    """
    if spacing_mm - thickness_mm > _MIN_NODULE_DIAMETER_MM + 0.01:
        raise UnsupportedImageError(
            f"slices of {thickness_mm:.3g} mm lie {spacing_mm:.3g} mm apart, so a nodule fits between them"
        )


def check_layout(layout: Layout) -> None:
    """Checks that a stored volume can be resampled.

    Args:
        layout: The stored geometry.

    Raises:
        InvalidImageError: The geometry is degenerate or not finite, or its size or spacing is out of range.
    """
    check_size(layout.shape)
    if min(layout.shape) < 2:
        raise UnsupportedImageError(SINGLE_SLICE_MESSAGE)
    is_finite = np.isfinite(layout.steps).all() and np.isfinite(layout.origin).all()
    if not is_finite or abs(np.linalg.det(layout.steps)) <= 0.1 * layout.spacing.prod():
        raise InvalidImageError("its position, spacing or orientation is not valid")
    # A tilted gantry lengthens the step between slices, but not the distance between their planes.
    check_spacing(1 / np.linalg.norm(np.linalg.inv(layout.steps), axis=0).min())
    low, high = layout.get_bounds()
    size = " x ".join(f"{extent:.4g}" for extent in high - low)
    if (high - low + 1).prod() > MAX_RESAMPLED_VOXELS:
        raise InvalidImageError(f"it spans {size} mm, past the limit of {MAX_RESAMPLED_VOXELS:,} voxels at 1 mm")
    if (high - low).min() < 1:
        raise InvalidImageError(f"it spans only {size} mm; is its spacing in millimetres?")


def check_plausible_geometry(layout: Layout) -> None:
    """Rejects a geometry that no clinical CT has, as when a conversion lost or permuted it.

    Args:
        layout: The stored geometry.

    Raises:
        InvalidImageError: The width or spacing is implausible.
    """
    spacing = layout.spacing
    spacing_text = " x ".join(f"{step:.3g}" for step in spacing[::-1])
    width_mm = np.delete(spacing * layout.shape, np.abs(layout.steps[:, 2] / spacing).argmax()).max()
    if width_mm > _MAX_WIDTH_MM or spacing.min() < _MIN_SPACING_MM:
        raise InvalidImageError(
            f"its spacing of {spacing_text} mm is anatomically implausible: the image would be {width_mm:.4g} mm wide"
        )


def check_default_geometry(layout: Layout) -> None:
    """Rejects the default geometry that a converter gives to a bare array.

    Args:
        layout: The stored geometry.

    Raises:
        InvalidImageError: The image has a scanner's matrix, a spacing of 1 mm and no position.
    """
    has_scanner_matrix = any(layout.shape.count(side) > 1 for side in _SCANNER_MATRICES)
    if has_scanner_matrix and (layout.spacing == 1).all() and np.abs(layout.origin).max() <= 1:
        raise InvalidImageError(
            "it has a scanner's matrix but spacing 1 and no position, like an array saved without geometry"
        )


def to_finite_float32(plane: np.ndarray) -> np.ndarray:
    """Converts a slice to float32.

    Args:
        plane: A 2D array.

    Returns:
        The values, copied only if the dtype differs.

    Raises:
        InvalidImageError: A value is complex, NaN or infinite.
    """
    if np.iscomplexobj(plane):
        raise InvalidImageError("its values are complex numbers")
    with np.errstate(over="ignore"):
        values = plane.astype(np.float32, copy=False)
    if plane.dtype.kind == "f" and not np.isfinite(values).all():
        raise InvalidImageError("it holds NaN or infinite values")
    return values


class SliceValidator:
    """Replaces padding with air as slices are read, and stores a subsample of each for `check_values`.

    Args:
        stored: The slices as stored.
    """

    def __init__(self, stored: Stack) -> None:
        self._stored = stored
        self._strides = [max(1, size // _SAMPLES_PER_SIDE) for size in stored.layout.shape[1:]]
        self._pixel_mm2 = stored.layout.spacing[1:].prod()
        self._is_crop = np.prod(stored.layout.shape[1:]) * self._pixel_mm2 < _CROP_MM2
        self._samples: dict[int, np.ndarray] = {}
        self._has_metal = np.zeros(stored.layout.shape[0], bool)

    def create_stack(self) -> Stack:
        """Returns the cleaned slices, without blank ones at either end, which would hide a truncated lung."""
        layout = self._stored.layout
        slices = range(layout.shape[0])
        first, last = (
            (0, slices[-1])
            if self._is_crop
            else (self._find_first_imaged_slice(slices), self._find_first_imaged_slice(slices[::-1]))
        )
        if last - first in (0, slices[-1]):
            return Stack(layout, self._read_slice)
        self._samples.clear()
        return Stack(layout.replace_levels(layout.levels[first : last + 1]), lambda k: self._read_slice(first + k))

    def check_values(self) -> None:
        """Validates the slices that have been read.

        Raises:
            InvalidImageError: The slices are inconsistent, not in Hounsfield units, or clipped to a display window.
        """
        slice_indices = sorted(self._samples)
        samples = np.stack([self._samples[k] for k in slice_indices])
        axis = np.abs(self._stored.layout.steps[0]).argmax()

        def reject_first(sample_indices: Iterable[int], cause: str) -> None:
            if (first := min(sample_indices, default=None)) is not None:
                position = self._stored.layout.to_world([slice_indices[first], 0, 0])[0, axis]
                raise InvalidImageError(f"{cause} at {'xyz'[axis]} = {position:.4g} mm")

        reject_first(_find_blank_slices(samples), "damaged: a slice holds one constant value")
        # In non-axial planes, the table and the skin appear abruptly from one slice to the next.
        if axis == 2 and not self._is_crop and len(samples) > 2 * _EDGE_SLICES + 2:
            sample_area_mm2, clipped = self._pixel_mm2 * np.prod(self._strides), np.maximum(samples, AIR)
            reject_first(
                _find_intensity_jumps(samples, sample_area_mm2),
                "inconsistent slices: the values jump, as with a wrong rescale,",
            )
            if _is_interleaved(clipped):
                raise InvalidImageError(
                    "two acquisitions are mixed: slices resemble the next but one more than the next"
                )
            reject_first(
                _find_outlier_slices(clipped, self._has_metal[slice_indices], sample_area_mm2),
                "inconsistent slices: one is damaged or misplaced",
            )
        _check_hounsfield(samples)
        _check_window(samples)

    def _read_slice(self, k: int) -> np.ndarray:
        plane = to_finite_float32(self._stored.read_slice(k))
        if not self._is_crop:
            plane = _replace_padding(plane)
        self._samples[k] = plane[:: self._strides[0], :: self._strides[1]].copy()
        self._has_metal[k] = plane.max() > METAL_HU
        # Before interpolation, so that padding of -3024 does not bleed into its neighbours.
        return np.clip(plane, AIR, _MAX_HU)

    def _find_first_imaged_slice(self, slices: range) -> int:
        for k in slices:
            if np.ptp(self._read_slice(k)):
                return k if _is_noisy(self._samples[k]) else slices[0]
        return slices[0]


def _is_noisy(sample: np.ndarray) -> bool:
    """Returns whether values vary as measured ones do. A synthetic or masked image may have constant regions."""
    return np.mean(sample[..., 1:] != sample[..., :-1]) > 0.1


def _replace_padding(plane: np.ndarray) -> np.ndarray:
    """Replaces with air the constant corner padding, which scanners and converters do not always declare."""
    corners = plane[[0, 0, -1, -1], [0, -1, 0, -1]].tolist()
    fill = max(corners, key=lambda value: (corners.count(value), value))
    if fill < _LUNG_HU or corners.count(fill) < 2 or fill == plane.min():  # The minimum may be a window's floor.
        return plane
    is_fill = plane == fill
    padding = np.logical_and.accumulate(is_fill, axis=1) | np.logical_and.accumulate(is_fill[:, ::-1], axis=1)[:, ::-1]
    # A larger fraction is a mask around the lungs, whose fill value replaces the body.
    return np.where(padding, np.float32(AIR), plane) if 0.01 < padding.mean() < 0.6 and _is_noisy(plane) else plane


def _find_blank_slices(samples: np.ndarray) -> list[int]:
    """Returns the first index of each run of constant slices between measured ones."""
    varied = np.flatnonzero(np.ptp(samples, axis=(1, 2))).tolist()
    return [a + 1 for a, b in itertools.pairwise(varied) if b > a + 1 and _is_noisy(np.maximum(samples[[a, b]], AIR))]


def _find_intensity_jumps(samples: np.ndarray, sample_area_mm2: float) -> list[int]:
    """Returns the slices in which three quarters of the body, or of the air, differ from the previous slice.

    A wrong rescale shifts them in one direction. The streaks of metal are both bright and dark, and do not count.
    """
    samples = samples.reshape(len(samples), -1)
    change, tissue = np.diff(samples, axis=0), samples > _BODY_HU
    body = tissue[1:] | tissue[:-1]
    jump_indices = []
    for region in body, ~body:
        pair_indices = np.flatnonzero(region.sum(axis=1) * sample_area_mm2 > _REGION_MM2)[_EDGE_SLICES:-_EDGE_SLICES]
        if len(pair_indices):
            increase, decrease, magnitude = (
                _compute_lower_quartiles(values[pair_indices], region[pair_indices])
                for values in (change, -change, np.abs(change))
            )
            tolerance = 3 * np.median(magnitude)
            is_jump = (np.maximum(increase, decrease) > _JUMP_HU + tolerance) | (magnitude > _MAX_STREAK_HU + tolerance)
            jump_indices += pair_indices[is_jump].tolist()
    return [k + 1 for k in jump_indices]


def _compute_lower_quartiles(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns the lower quartile of each row of `values` within `mask`."""
    return np.sort(np.where(mask, values, np.inf))[np.arange(len(values)), mask.sum(axis=1) // 4]


def _find_outlier_slices(samples: np.ndarray, has_metal: np.ndarray, sample_area_mm2: float) -> np.ndarray:
    """Returns the slices with a large region that differs from both neighbours where those agree, except by streaks."""
    previous, current, following = samples[:-2], samples[1:-1], samples[2:]
    difference = np.minimum(np.abs(current - previous), np.abs(current - following))
    outlier_area = ((difference > _OUTLIER_HU) & (np.abs(following - previous) < _OUTLIER_HU / 2)).sum(
        axis=(1, 2)
    ) * sample_area_mm2
    metal_area = (current > METAL_HU).sum(axis=(1, 2)) * sample_area_mm2
    has_streaks = has_metal[1:-1] & (metal_area < _MAX_METAL_FRACTION * outlier_area)
    return np.flatnonzero((outlier_area > _OUTLIER_MM2 + 2 * np.quantile(outlier_area, 0.25)) & ~has_streaks) + 1


def _is_interleaved(samples: np.ndarray) -> bool:
    near, far = (np.abs(samples[step:] - samples[:-step]).mean() for step in (1, 2))
    return near > 1.1 * far and _is_noisy(samples)


def _check_hounsfield(sample: np.ndarray) -> None:
    """Rejects values that cannot be HU. A crop may contain almost no air or no tissue, so neither is required."""
    low, high = sample.min(), sample.max()
    # Soft tissue is the most frequent value, so it reveals an offset. Bone is as bright, but occurs with lung.
    if np.mean((sample > 850) & (sample < 1200)) > np.maximum(0.05, np.mean((sample > -950) & (sample < -60))):
        raise InvalidImageError("values are not Hounsfield units: they look shifted by +1024")
    if np.mean(sample < -1200) > 0.4 and np.mean(sample > -300) < 0.02:
        raise InvalidImageError("values are not Hounsfield units: they look shifted by -1024")
    if low > -30:
        raise InvalidImageError(f"values from {low:.4g} to {high:.4g} are not Hounsfield units, where air is -1000")


def _check_window(sample: np.ndarray) -> None:
    """Rejects a display window, seen as saturation at its limits, unless it spans both lung and soft tissue."""
    floor, ceiling = sample.min(initial=np.inf, where=sample > -1000), sample.max()  # Padding may lie below the floor.
    for limit, is_clipped, lost_tissue in (
        (floor, floor > _LUNG_HU, "the lungs are"),
        (ceiling, ceiling < 0, "soft tissue is"),
    ):
        if is_clipped and np.mean(sample == limit) > 0.05 and _is_noisy(sample):
            raise InvalidImageError(
                f"its values are clipped at {limit:.4g} HU, as by a display window, so {lost_tissue} lost"
            )
