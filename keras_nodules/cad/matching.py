"""Matches the nodules of two timepoints, and finds a counterpart for each unmatched nodule."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage, optimize

from keras_nodules import ct
from keras_nodules.cad import characterization, resolution
from keras_nodules.cad.cascade import Cascade
from keras_nodules.cad.classification import score
from keras_nodules.cad.findings import Finding
from keras_nodules.ct import registration
from keras_nodules.ct.registration import MappedPoint

type Position = tuple[float, float, float]

MIN_MATCH_SCORE = 0.05  # The raw score from which a candidate at a nodule's mapped position is that nodule.
# Tissue ratios at a nodule's mapped position. Aerated lung gives under 0.2, and half the volume about 0.6.
_MIN_TISSUE_RATIO, _CONCLUSIVE_TISSUE_RATIO = 0.4, 0.7
_MIN_VOLUME_MM3 = 10
_MIN_OVERLAP_FRACTION = 0.2
_MAX_LUNG_HU = -500
_TRUNCATION_REASON = "its position is not wholly within both scans"


@dataclasses.dataclass(frozen=True)
class Timepoint:
    """One scan of a comparison.

    Attributes:
        scan: The scan.
        nodules: The nodules to track.
        candidates: The candidates that are not findings.
    """

    scan: ct.Scan
    nodules: Sequence[Finding]
    candidates: Sequence[Finding]


@dataclasses.dataclass(frozen=True)
class Match:
    """A nodule at one or both timepoints.

    Attributes:
        prior: The nodule in the prior scan, or None.
        current: The nodule in the current scan, or None.
        displacement: The local displacement from the prior scan to the current scan in mm, or None if it is unknown.
        indeterminate_reason: Why the timepoints cannot be compared. If it is "", a None above means that the nodule
            is absent from that scan.
    """

    prior: Finding | None
    current: Finding | None
    displacement: np.ndarray | None
    indeterminate_reason: str

    @property
    def mapped_position_mm(self) -> Position | None:
        """For a nodule at only one timepoint, its position in the other scan, if that is known."""
        nodule = self.prior or self.current
        if self.displacement is None or not nodule or (self.prior and self.current):
            return None
        x, y, z = (nodule.position_mm + (self.displacement if self.prior else -self.displacement)).tolist()
        return x, y, z


def match_nodules(
    prior: Timepoint, current: Timepoint, to_prior: registration.Registration, cascade: Cascade
) -> list[Match]:
    """Matches the nodules of two timepoints.

    Args:
        prior: The prior timepoint.
        current: The current timepoint.
        to_prior: The registration from the current scan to the prior scan.
        cascade: The models that measure and score the counterpart of an unmatched nodule.

    Returns:
        A match for each of `current.nodules` in order, then one for each remaining nodule of `prior.nodules`.
    """
    points = [to_prior.map_point(nodule.position_mm, nodule.diameter_mm) for nodule in current.nodules]
    is_registered = to_prior.quality >= registration.MIN_QUALITY
    matched_indices = _assign_matches(points, current.nodules, prior.nodules) if is_registered else {}
    matches = []
    for index, (nodule, point) in enumerate(zip(current.nodules, points, strict=True)):
        displacement = np.subtract(nodule.position_mm, point.position_mm)
        if index in matched_indices:
            reason = "" if point.is_imaged else _TRUNCATION_REASON
            matches.append(Match(prior.nodules[matched_indices[index]], nodule, displacement, reason))
        else:
            counterpart, reason = _find_counterpart(nodule, current.scan, point, prior, cascade)
            is_mapped = point.is_imaged and point.is_reliable
            matches.append(Match(counterpart, nodule, displacement if is_mapped else None, reason))
    to_current = to_prior.invert()
    matched_ids = {id(match.prior) for match in matches}
    for nodule in prior.nodules:
        if id(nodule) not in matched_ids:
            point = to_current.map_point(nodule.position_mm, nodule.diameter_mm)
            counterpart, reason = _find_counterpart(nodule, prior.scan, point, current, cascade)
            displacement = np.subtract(point.position_mm, nodule.position_mm)
            is_mapped = point.is_imaged and point.is_reliable
            matches.append(Match(nodule, counterpart, displacement if is_mapped else None, reason))
    return matches


def compute_tissue_ratio(
    nodule: Finding, scan: ct.Scan, displacement: np.ndarray, other_scan: ct.Scan, margin_mm: int = 0
) -> float:
    """Compares the amount of tissue under a nodule's mask in two scans, without a second segmentation.

    Args:
        nodule: A finding of `scan`, with a mask.
        scan: The nodule's scan.
        displacement: The local displacement from `scan` to `other_scan`, in mm.
        other_scan: The scan of the other timepoint.
        margin_mm: The dilation of the mask. A margin makes the ratio nearly independent of image sharpness.

    Returns:
        The tissue in `other_scan` divided by the tissue in `scan`.
    """
    assert nodule.mask is not None
    voxels = np.pad(nodule.mask.voxels, margin_mm)
    voxels = ndimage.binary_dilation(voxels, iterations=margin_mm) if margin_mm else voxels
    positions_mm = nodule.mask.grid.to_world(np.argwhere(voxels) - margin_mm)
    other_contrast = _compute_contrast(other_scan, positions_mm + displacement)
    return other_contrast / max(_compute_contrast(scan, positions_mm), 1.0)


def _compute_contrast(scan: ct.Scan, positions_mm: np.ndarray) -> float:
    """Returns the mean HU minus that of the surrounding lung. Calcium and contrast agent are clipped to soft tissue."""
    block_count = 8 + int(np.ptp(positions_mm, axis=0).max()) // 4
    patch = ct.patches(scan, np.clip(positions_mm.mean(axis=0), *scan.get_bounds()), 4 * block_count)
    block_means = patch.reshape((block_count, 4) * 3).mean(axis=(1, 3, 5))  # Noise would bias a median of voxels.
    lung_values = block_means[(block_means < _MAX_LUNG_HU) & (block_means > ct.AIR)]
    values = ndimage.map_coordinates(scan.voxels, scan.grid.to_index(positions_mm).T, order=1, mode="nearest")
    return float(np.minimum(values, 100).mean() - (np.median(lung_values) if lung_values.size else ct.AIR))


def _assign_matches(
    points: list[MappedPoint], current_nodules: Sequence[Finding], prior_nodules: Sequence[Finding]
) -> dict[int, int]:
    """Maps current indices to prior indices by a minimum-cost assignment, so that no nodule is matched twice."""
    costs = np.ones((len(current_nodules), len(prior_nodules)))
    for row, column in np.ndindex(costs.shape):
        costs[row, column] = min(_compute_match_cost(points[row], current_nodules[row], prior_nodules[column]), 1)
    rows, columns = optimize.linear_sum_assignment(costs)
    return {int(row): int(column) for row, column in zip(rows, columns, strict=True) if costs[row, column] < 1}


def _compute_match_cost(point: MappedPoint, nodule: Finding, other: Finding) -> float:
    """Returns a normalized distance that is below 1 if `other` is at `point`, the mapped position of `nodule`."""
    distance = math.dist(point.position_mm, other.position_mm)
    cost = distance / max(point.tolerance_mm, nodule.diameter_mm / 2, other.diameter_mm / 2)
    if cost < 1 or not (nodule.mask and other.mask) or distance > nodule.diameter_mm + other.diameter_mm:
        return cost
    # Asymmetric growth or a different segmentation shifts the centre, so overlapping masks also match.
    overlap = other.mask.contains(nodule.mask.positions() - nodule.position_mm + point.position_mm).sum()
    return 0.99 if overlap > _MIN_OVERLAP_FRACTION * min(nodule.mask.volume_mm3, other.mask.volume_mm3) else cost


def _find_counterpart(
    nodule: Finding, scan: ct.Scan, point: MappedPoint, other: Timepoint, cascade: Cascade
) -> tuple[Finding | None, str]:
    """Returns the nodule at the other timepoint regardless of its score, or None; and any indeterminate reason."""
    if not point.is_imaged:
        return None, _TRUNCATION_REASON
    if not point.is_reliable:
        return None, "the scans could not be aligned around it"
    if any(_compute_match_cost(point, nodule, neighbour) < 1 for neighbour in other.nodules):
        return None, "on the other date it cannot be told from a neighbouring finding"
    min_probability = cascade.calibration(MIN_MATCH_SCORE)
    candidates = [
        candidate
        for candidate in other.candidates
        if candidate.probability >= min_probability and _compute_match_cost(point, nodule, candidate) < 1
    ]
    displacement = np.subtract(point.position_mm, nodule.position_mm)
    # Thicker slices dilute a small nodule, which would then appear to be absent.
    region = resolution.match_slices(scan, nodule, other.scan, displacement)
    tissue_ratio = compute_tissue_ratio(nodule, region, displacement, other.scan)
    if not candidates and tissue_ratio < _MIN_TISSUE_RATIO:
        return None, ""
    position_mm = candidates[0].position_mm if candidates else point.position_mm
    [counterpart] = characterization.measure(other.scan, position_mm, {"meter": cascade.meter})
    is_ambiguous = not candidates and tissue_ratio < _CONCLUSIVE_TISSUE_RATIO
    is_too_small = not candidates and (counterpart.volume_mm3 or 0) < _MIN_VOLUME_MM3
    if is_too_small and is_ambiguous:
        return None, ""  # The tissue was a vessel or the chest wall.
    if (
        is_too_small
        or _compute_match_cost(point, nodule, counterpart) >= 1
        or (nodule.kind == "mass" and not candidates)
    ):
        return None, "something lies at its position on the other date, but could not be outlined"
    if is_ambiguous and (
        not cascade.reducer or score(cascade.reducer, other.scan, counterpart.position_mm)[0] < MIN_MATCH_SCORE
    ):
        return None, "what lies at its position on the other date may be a vessel, or the nodule when smaller"
    probability = candidates[0].probability if candidates else 0.0
    return dataclasses.replace(
        counterpart, probability=probability, confidence=nodule.confidence, side=nodule.side, zone=nodule.zone
    ), ""
