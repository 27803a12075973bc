"""Measures a lesion at a reader's click or drawn diameter, and rejects a segmentation that the image does not show."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from keras_nodules import clinical, ct
from keras_nodules.cad import characterization, lesions, measurement
from keras_nodules.cad.classification import PatchModel
from keras_nodules.cad.findings import Finding
from keras_nodules.cad.masks import Mask
from keras_nodules.ct.morphology import compute_equivalent_diameter
from keras_nodules.errors import InputError, UsageError

_PATCH_SIZE = 48
_MIN_DRAWN_MM, _MAX_DRAWN_MM = 2, 150
_RESCALED_MM = 24  # A longer drawn diameter is scaled down to this, so that the boundary is inside the patch.
_MIN_LOGIT = 1.0  # The model's logits are below 0 in air, and above 2.5 in a nodule.
_MAX_SHIFT = 2.0  # Of the contour's logit, towards the ends of a drawn diameter.
_MAX_EXTENT_RATIO = 1.5  # Two sizes within this ratio are taken to be of one structure.
_CLICK_TOLERANCE_MM = 3
_MIN_CONTRAST_HU, _MAX_LUNG_HU = 100, -400
_MIN_VISIBLE_FRACTION = 0.25  # A nodule on the pleura borders lung on about half of its surface.


def measure_lesion(
    scan: ct.Scan, points_mm: ArrayLike, models: Mapping[str, PatchModel | None], lungs: ct.Lungs | None = None
) -> Finding:
    """Segments and characterizes the lesion that a reader indicates.

    Args:
        scan: The scan, at 1 mm.
        points_mm: One LPS position inside the lesion, or the two ends of its long axis.
        models: The models by role: `meter`, and optionally `malignancy`.
        lungs: The lung mask, for `side` and `zone`.

    Returns:
        A finding at the centroid of its mask, with a `probability` of 1.

    Raises:
        InputError: A point is outside the scan, or no segmentation has a visible boundary and fits the points.
        UsageError: `models` has no `meter`.

    Example:
        >>> finding = measure_lesion(scan, [(56, 86, -116)], {"meter": cad.view("nodule_meter")})
    """
    points = np.reshape(points_mm, (-1, 3)).astype(float)
    predictors = {role: model for role, model in models.items() if model is not None}
    if "meter" not in predictors:
        raise UsageError("measuring needs a measurement model; received meter=None")
    if len(points) > 1 and not _MIN_DRAWN_MM <= (length_mm := math.dist(*points)) <= _MAX_DRAWN_MM:
        raise InputError(None, f"a diameter must be {_MIN_DRAWN_MM} to {_MAX_DRAWN_MM} mm; received {length_mm:.1f}")
    for finding in _iter_candidates(scan, points, predictors, lungs):
        assert finding.mask is not None
        if (
            _matches_points(finding.mask, points)
            and compute_visible_fraction(scan, finding.mask) >= _MIN_VISIBLE_FRACTION
        ):
            return finding
    raise InputError(None, "no lesion with a complete boundary was found there")


def compute_visible_fraction(scan: ct.Scan, mask: Mask) -> float:
    """Returns the fraction of the shell 1 to 3 mm outside `mask` that is lung, and 100 HU less dense than the mask.

    It is near 0 for a mask in air, in the chest wall or inside a larger lesion.
    """
    margin = 4
    corner = np.rint(scan.grid.to_index(mask.grid.origin)[0]).astype(int) - margin
    inside = np.pad(mask.voxels, margin)
    indices = [
        np.clip(np.arange(start, start + count), 0, limit - 1)
        for start, count, limit in zip(corner, inside.shape, scan.voxels.shape, strict=True)
    ]
    hu = ndimage.gaussian_filter(scan.voxels[np.ix_(*indices)].astype(np.float32), 0.7)
    distances = ndimage.distance_transform_edt(~inside)
    shell_hu = hu[(distances > 1) & (distances <= 3)]
    return float(np.mean(shell_hu <= min(np.percentile(hu[inside], 75) - _MIN_CONTRAST_HU, _MAX_LUNG_HU)))


def _iter_candidates(
    scan: ct.Scan, points: np.ndarray, models: Mapping[str, PatchModel], lungs: ct.Lungs | None
) -> Iterator[Finding]:
    """Yields the characterized segmentations at `points`, in order of preference."""
    if len(points) > 1:
        other_models = {role: model for role, model in models.items() if role != "meter"}
        finding = _segment_diameter(scan, points, models["meter"])
        yield from characterization.characterize_findings([finding], scan, other_models, {}, lungs)
        return
    if (lesion := lesions.segment_lesion_at(scan, points[0])) and lesion.diameter_mm >= _RESCALED_MM:
        lesion = dataclasses.replace(lesion, probability=1.0, confidence="probable")
        yield from characterization.characterize_findings([lesion], scan, models, {}, lungs)
    if _is_whole_nodule(scan, points[0], models["meter"]):
        yield from characterization.measure(scan, points, models, lungs)


def _matches_points(mask: Mask, points: np.ndarray) -> bool:
    """Tests that `mask` is at the click, or spans the drawn diameter."""
    offsets = mask.positions() - points.mean(axis=0)
    if len(points) == 1:
        return bool(np.linalg.norm(offsets, axis=1).min() <= _CLICK_TOLERANCE_MM)
    length_mm = math.dist(*points)
    extent_mm = np.ptp(offsets @ (points[1] - points[0]) / length_mm) + 1
    return bool(1 / _MAX_EXTENT_RATIO <= extent_mm / length_mm <= _MAX_EXTENT_RATIO)


def _is_whole_nodule(scan: ct.Scan, position: np.ndarray, meter: PatchModel) -> bool:
    """Tests that the model finds a structure at `position`, and no larger one in a patch of twice the width.

    In a lesion that exceeds its patch, the model segments a fragment, which can look like a nodule.
    """
    diameter_mm, wide_diameter_mm = (_estimate_diameter(scan, position, scale, meter) for scale in (1, 2))
    return 0 < diameter_mm <= lesions.MIN_MASS_DIAMETER_MM and wide_diameter_mm <= _MAX_EXTENT_RATIO * diameter_mm + 1


def _estimate_diameter(scan: ct.Scan, position: np.ndarray, scale: int, meter: PatchModel) -> float:
    """Returns the equivalent diameter in mm of the mask's component at `position`, or 0 if there is none."""
    logits = _predict_rescaled(scan, position, scale, meter)["mask"][..., 0]
    radius = math.ceil(_CLICK_TOLERANCE_MM / scale)
    box = (slice(len(logits) // 2 - radius, len(logits) // 2 + radius),) * 3
    if logits[box].max() < _MIN_LOGIT:
        return 0.0
    labels = ndimage.label(logits > 0)[0]
    return scale * compute_equivalent_diameter(float(np.sum(labels == labels[box].flat[logits[box].argmax()])))


def _segment_diameter(scan: ct.Scan, endpoints: np.ndarray, meter: PatchModel) -> Finding:
    """Runs the measurement model at the diameter's scale, and moves its contour towards the diameter's ends."""
    centre, length_mm = endpoints.mean(axis=0), math.dist(*endpoints)
    scale = max(1, length_mm / _RESCALED_MM)
    outputs = _predict_rescaled(scan, centre, scale, meter)
    logits = _resize_cube(outputs["mask"][..., 0], 2 * round(scale * len(outputs["mask"]) / 2))
    indices = scan.grid.to_index([centre, *endpoints]) - scan.get_patch_corners(centre, len(logits))
    logits -= np.clip(ndimage.map_coordinates(logits, indices[1:].T, order=1).mean(), -_MAX_SHIFT, _MAX_SHIFT)
    # The line is the long axis, so the mask is limited to a sphere that is slightly larger.
    squared_offsets = [np.square(np.arange(len(logits), dtype=np.float32) - index) for index in indices[0]]
    logits = np.minimum(logits, 4 * (0.6 * length_mm - np.sqrt(sum(np.ix_(*squared_offsets)))))
    fields = measurement.measure_nodule(scan, centre, outputs | {"mask": logits[..., None]})
    x, y, z = fields["mask"].positions().mean(axis=0).tolist()
    fields["diameter_mm"] = clinical.round_to_tenth(compute_equivalent_diameter(fields["volume_mm3"]))
    finding = Finding((x, y, z), probability=1.0, **fields)
    return dataclasses.replace(finding, kind="mass" if finding.mean_mm > lesions.MIN_MASS_DIAMETER_MM else "nodule")


def _predict_rescaled(scan: ct.Scan, centre: np.ndarray, scale: float, meter: PatchModel) -> dict[str, np.ndarray]:
    """Returns the model's outputs for a patch whose voxels are `scale` mm."""
    patch = _resize_cube(ct.patches(scan, centre, 2 * round(scale * _PATCH_SIZE / 2))[0, ..., 0], _PATCH_SIZE)
    return {name: values[0] for name, values in meter.predict(patch[None, ..., None]).items()}


def _resize_cube(cube: np.ndarray, size: int) -> np.ndarray:
    return ndimage.zoom(cube, size / len(cube), order=1, mode="nearest", grid_mode=True)
