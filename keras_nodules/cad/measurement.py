"""Computes size, volume, density, type and category from a segmentation. docs/measures.md defines them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage, special

from keras_nodules import clinical, ct
from keras_nodules.cad.masks import Mask
from keras_nodules.ct import diameters
from keras_nodules.ct.morphology import compute_equivalent_diameter

MIN_TYPE_PROBABILITY = 0.2  # A type with at least this probability counts for the category.
TISSUE_HU, SOLID_HU, AERATED_HU, LUNG_HU = 30, -300, -750, -850
_MARGIN_VOXELS = 5  # Around a mask, for its partial-volume rim and some adjacent lung.
_BACKGROUND_LEVEL = -20.0
_IS_DENSE_TYPE = np.isin(clinical.TYPES, ("solid", "calcified"))
_CALCIUM_HU = 400  # Above any contrast-enhanced tissue.
_MIN_TEXTURE_VOLUME_MM3 = 450  # In a smaller nodule, partial-volume effects dominate the interior.
_GROUND_GLASS_FRACTION = 0.4  # The fraction of the interior that rules out a solid nodule.


@dataclasses.dataclass(frozen=True)
class LogitThresholds:
    """Thresholds on the measurement model's mask logits. `benchmarks/measures.py --fit` fits them on training subsets.

    Attributes:
        contour_logit: The level at which readers would draw the contour.
        volume_logit: The level down to which tissue counts for the volume, since blur spreads it past the contour.
    """

    contour_logit: float
    volume_logit: float


DEFAULT_THRESHOLDS = LogitThresholds(contour_logit=0.0, volume_logit=-1.5)


@dataclasses.dataclass(frozen=True)
class _Region:
    """A crop of HU, with a level set that is positive inside the segmentation and increases towards its centre."""

    hu: np.ndarray
    level_set: np.ndarray
    grid: ct.Grid

    @classmethod
    def from_level_set(cls, scan: ct.Scan, level_set: np.ndarray, corner: np.ndarray) -> _Region:
        """Crops `scan` around the foreground. `level_set` starts at the voxel `corner`, and may exceed the scan."""
        (box,) = ndimage.find_objects((level_set > 0).view(np.uint8))
        start = np.maximum(corner + [extent.start - _MARGIN_VOXELS for extent in box], 0)
        stop = np.minimum(corner + [extent.stop + _MARGIN_VOXELS for extent in box], scan.voxels.shape)
        padded = np.pad(level_set, _MARGIN_VOXELS, constant_values=_BACKGROUND_LEVEL)
        cropped = padded[tuple(map(slice, start - corner + _MARGIN_VOXELS, stop - corner + _MARGIN_VOXELS))]
        hu = scan.voxels[tuple(map(slice, start, stop))].astype(np.float32)
        return cls(hu, cropped, scan.grid.shift_origin(start))


def measure_nodule(
    scan: ct.Scan,
    position_mm: ArrayLike,
    model_outputs: Mapping[str, np.ndarray],
    thresholds: LogitThresholds = DEFAULT_THRESHOLDS,
) -> dict[str, Any]:
    """Measures a nodule from the measurement model's outputs.

    Args:
        scan: The scan, at 1 mm.
        position_mm: The LPS centre of the patch that the model was given.
        model_outputs: The model's `mask`, `types` and `diameter_mm` for that patch.
        thresholds: The thresholds on the mask logits.

    Returns:
        Values for the measurement fields of `Finding`, by field name.
    """
    logits = model_outputs["mask"][..., 0]
    corner = scan.get_patch_corners(position_mm, len(logits))[0]
    level_set = np.full(logits.shape, _BACKGROUND_LEVEL, np.float32)
    imaged_box = tuple(map(slice, np.maximum(-corner, 0), scan.voxels.shape - corner))
    level_set[imaged_box] = logits[imaged_box] - thresholds.contour_logit
    level_set += max(0.0, 1 - float(level_set.max()))  # Keeps the mask non-empty where the model has low confidence.
    region = _Region.from_level_set(scan, _keep_central_component(level_set), corner)
    type_probabilities = _override_types_by_density(model_outputs["types"], region)
    volume_level = thresholds.volume_logit - thresholds.contour_logit
    volume_mm3 = _estimate_volume(region, type_probabilities[_IS_DENSE_TYPE].sum(), volume_level)
    diameter_mm = round(model_outputs["diameter_mm"].item(), 1)
    return _measure_region(scan, region, volume_mm3, type_probabilities) | {"diameter_mm": diameter_mm}


def measure_mass(scan: ct.Scan, mask: Mask) -> dict[str, Any]:
    """Measures a mass from its mask.

    Args:
        scan: The scan, at 1 mm.
        mask: The segmentation, aligned with the voxels of `scan`.

    Returns:
        Values for the measurement fields of `Finding`, by field name.
    """
    mask = mask.trim()
    smoothed = ndimage.gaussian_filter(np.pad(mask.voxels, 2).astype(np.float32), 0.7, radius=2)
    corner = np.rint(scan.grid.to_index(mask.grid.origin)[0]).astype(int) - 2
    region = _Region.from_level_set(scan, smoothed - smoothed.max() / 2, corner)
    type_probabilities = _override_types_by_density(np.equal(clinical.TYPES, "solid").astype(float), region)
    diameter_mm = clinical.round_to_tenth(compute_equivalent_diameter(mask.volume_mm3))
    return _measure_region(scan, region, mask.volume_mm3, type_probabilities) | {"diameter_mm": diameter_mm}


def _measure_region(
    scan: ct.Scan, region: _Region, volume_mm3: float, type_probabilities: np.ndarray
) -> dict[str, Any]:
    # Rounded to whole voxels of the original image, so that it equals the label map's volume exactly.
    voxel_mm3 = abs(float(np.linalg.det(scan.layout.steps)))
    volume_mm3 = max(1, round(volume_mm3 / voxel_mm3)) * voxel_mm3
    mask = _select_top_k(region.level_set, round(volume_mm3))
    long_mm, short_mm = _measure_axes(region.level_set)
    possible_types = [
        clinical.TYPES[index]
        for index in np.argsort(-type_probabilities)
        if type_probabilities[index] >= MIN_TYPE_PROBABILITY
    ]
    # The category uses the rounded sizes, so that it is consistent with the displayed values.
    mean_mm = clinical.round_to_tenth((long_mm + short_mm) / 2)
    core_mm = min(_measure_solid_component(region), mean_mm) if "part-solid" in possible_types else None
    decisive_type = clinical.select_decisive_type(mean_mm, possible_types, core_mm or 0)
    return {
        "long_mm": long_mm,
        "short_mm": short_mm,
        "volume_mm3": round(volume_mm3, 2),
        "density_hu": round(float(region.hu[_select_interior(mask)].mean()), 1),
        "core_mm": core_mm if core_mm or decisive_type == "part-solid" else None,
        "type": decisive_type,
        "other_types": tuple(nodule_type for nodule_type in possible_types if nodule_type != decisive_type),
        "lung_rads": clinical.lung_rads(mean_mm, [decisive_type], core_mm or 0),
        "mask": Mask(mask, region.grid).trim(),
    }


def _select_top_k(values: np.ndarray, count: int) -> np.ndarray:
    """Returns a mask of exactly the `count` highest values, with `count` clipped to [1, values.size]."""
    count = min(max(count, 1), values.size)
    mask = np.zeros(values.size, bool)
    mask[np.argpartition(values, -count, axis=None)[-count:]] = True
    return mask.reshape(values.shape)


def _keep_central_component(level_set: np.ndarray) -> np.ndarray:
    """Removes the other connected components, which are neighbouring nodules or vessels."""
    labels, component_count = ndimage.label(level_set > 0)
    if component_count == 1:
        return level_set
    indices = np.argwhere(labels)
    weights = np.exp(-np.square(indices - (len(level_set) - 1) / 2).sum(axis=1) / 18)
    central_label = np.bincount(labels[labels > 0], weights).argmax()
    is_other = ndimage.binary_dilation((labels > 0) & (labels != central_label)) & (labels != central_label)
    return np.where(is_other, np.float32(_BACKGROUND_LEVEL), level_set)


def _measure_axes(level_set: np.ndarray) -> tuple[float, float]:
    """Returns the long and short axial diameters of the zero contour, in mm."""
    foreground_slices = level_set[level_set.max(axis=(1, 2)) > 0]
    padded_slices = np.pad(foreground_slices, [(0, 0), (1, 1), (1, 1)], constant_values=-level_set.max())
    long_mm, short_mm = diameters.measure_axes(map(diameters.extract_contour, padded_slices))
    return clinical.round_to_tenth(long_mm), clinical.round_to_tenth(short_mm)


def _select_interior(mask: np.ndarray) -> np.ndarray:
    """Erodes `mask` by about 2 mm to exclude partial-volume voxels. A smaller nodule keeps its centre."""
    depth = ndimage.gaussian_filter(mask.astype(np.float32), 1.5, mode="constant", radius=4)
    return mask & (depth >= 0.92 * depth[mask].max())


def _estimate_volume(region: _Region, dense_probability: float, volume_level: float) -> float:
    """Sums the tissue fraction of each voxel, since blur and noise redistribute tissue but preserve its sum.

    A subsolid nodule has no known reference density, so the volume of its segmentation is used.
    """
    smoothed = ndimage.gaussian_filter(region.hu, 1)
    lung_values = smoothed[(region.level_set < -3) & (smoothed < -500)]
    lung_hu = np.median(lung_values) if len(lung_values) else LUNG_HU
    # Negative fractions are kept, so that noise cancels.
    tissue_fractions = np.clip((region.hu - lung_hu) / (TISSUE_HU - lung_hu), -0.2, 1)
    tissue_volume = float(np.sum(special.expit(region.level_set - volume_level) * tissue_fractions))
    segmented_volume = float(np.sum(special.expit(region.level_set - 1)))
    weight = float(np.interp(dense_probability, (0.1, 0.35), (0, 1)))
    return weight * tissue_volume + (1 - weight) * segmented_volume


def _override_types_by_density(type_probabilities: np.ndarray, region: _Region) -> np.ndarray:
    """Corrects calcified and ground-glass nodules that the model classifies as solid, from their interior HU."""
    mask = region.level_set > 0
    interior_hu = region.hu[_select_interior(mask)]
    if np.median(interior_hu) >= _CALCIUM_HU:
        return np.equal(clinical.TYPES, "calcified").astype(float)
    ground_glass_fraction = np.mean((interior_hu > AERATED_HU) & (interior_hu < SOLID_HU))
    if mask.sum() < _MIN_TEXTURE_VOLUME_MM3 or ground_glass_fraction < _GROUND_GLASS_FRACTION:
        return type_probabilities
    dense_probability = type_probabilities[_IS_DENSE_TYPE].sum()
    return np.where(_IS_DENSE_TYPE, 0, type_probabilities) + dense_probability * np.equal(clinical.TYPES, "part-solid")


def _measure_solid_component(region: _Region) -> float:
    """Returns the mean of the axes of the largest solid component, or 0 if there is none."""
    mask = region.level_set > 0
    smoothed = ndimage.gaussian_filter(region.hu, 0.5)
    ground_glass_values = smoothed[mask & (smoothed < SOLID_HU)]
    # The midpoint between ground-glass and soft tissue would underestimate a small, strongly curved component.
    threshold_hu = 0.4 * TISSUE_HU + 0.6 * (np.median(ground_glass_values) if len(ground_glass_values) else LUNG_HU)
    labels, component_count = ndimage.label(mask & (smoothed > threshold_hu))
    if not component_count:
        return 0.0
    is_largest = labels == np.bincount(labels[labels > 0]).argmax()
    long_mm, short_mm = _measure_axes(np.where(is_largest, smoothed - threshold_hu, -np.abs(smoothed - threshold_hu)))
    return clinical.round_to_tenth((long_mm + short_mm) / 2)
