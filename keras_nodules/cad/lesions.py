"""Turns a segmentation into findings of large lesions, and into reasons for review."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from keras_nodules import ct, metrics, zoo
from keras_nodules.cad.findings import Finding
from keras_nodules.cad.masks import Mask
from keras_nodules.cad.roles import view
from keras_nodules.cad.segmenter import Segmentation, Segmenter
from keras_nodules.ct.morphology import compute_equivalent_diameter, dilate, fill_holes
from keras_nodules.ct.scan import Box

MIN_MASS_DIAMETER_MM = 30
MIN_LESION_DIAMETER_MM = 15
MIN_OPACITY_ML = 25
MIN_LESION_PROBABILITY = 0.02
# From the mean probability of a lesion's voxels. A small lesion needs more, since hilar vessels resemble it.
_SCORE_TO_PROBABILITY = {"mass": metrics.Calibration(3.5, -6.0), "nodule": metrics.Calibration(5.0, -10.5)}
_MIN_LESION_ML = np.pi / 6 * (MIN_LESION_DIAMETER_MM / 10) ** 3
_LARGE_OPACITY_ML = 100
_SMALL_LUNGS_ML, _SMALL_CHEST_PROBABILITY = 400, 0.8
_MIN_LUNG_OVERLAP = 0.05
_MIN_OPACITY_SCORE = 0.75
_MAX_MEDIASTINUM_MM = 120
_CONTEXT_MM = 15
_NON_AERATED_CONTEXT_MM = 150  # Reaches across a whole lung that the lung mask lacks.
_POINT_CONTEXT_MM = 140
_EDGE_HU = -400  # Midway between lung and soft tissue.


@dataclasses.dataclass(frozen=True)
class Lesions:
    """What a segmenter found in a scan.

    Attributes:
        findings: The lesions from 15 mm, by descending size, with masks but without measurements.
        review: For each large opacity, a sentence with its location and volume.
    """

    findings: Sequence[Finding] = ()
    review: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class _Region:
    """A connected region of a segmentation: its box, and in that box its mask and its probabilities."""

    box: Box
    mask: Mask
    probabilities: np.ndarray

    @property
    def score(self) -> float:
        return min(float(self.probabilities[self.mask.voxels].mean()), 1.0)


def detect_lesions(scan: ct.Scan, lungs: ct.Lungs, segmenter: Segmenter | None = None) -> Lesions:
    """Detects the large lesions and the opacities of a scan.

    Args:
        scan: The scan, at 1 mm.
        lungs: The lung mask of `scan`.
        segmenter: The model. The default is `lesion_net`.

    Returns:
        The lesions and the reasons for review.

    Example:
        >>> masses = [lesion for lesion in cad.detect_lesions(scan, ct.lungs(scan)).findings if lesion.kind == "mass"]
    """
    box = lungs.box(scan, _NON_AERATED_CONTEXT_MM if lungs.review else _CONTEXT_MM)
    segmentation = (segmenter or view(zoo.DEFAULT_SEGMENTER)).segment(scan, box)
    lesion_regions, opacities = _find_regions(segmentation)
    # In a chest far smaller than any that the model trained on, normal anatomy has the size of a lesion.
    is_small_chest = Mask(lungs.unwidened, lungs.grid).volume_mm3 < 1000 * _SMALL_LUNGS_ML
    min_probability = _SMALL_CHEST_PROBABILITY if is_small_chest else MIN_LESION_PROBABILITY
    findings = [
        lesion
        for lesion in _iter_findings(scan, lesion_regions)
        if lesion.probability >= min_probability and _is_in_chest(lesion, lungs)
    ]
    findings.sort(key=lambda finding: -finding.diameter_mm)
    return Lesions(findings, tuple(_describe_opacity(opacity, segmentation, lungs) for opacity in opacities))


def segment_lesion_at(scan: ct.Scan, position_mm: ArrayLike, segmenter: Segmenter | None = None) -> Finding | None:
    """Segments the large lesion at a position that a reader has chosen.

    Args:
        scan: The scan, at 1 mm.
        position_mm: An LPS position.
        segmenter: The model. The default is `lesion_net`.

    Returns:
        The lesion with its mask but without measurements, whatever its probability. None if no lesion of 15 mm or more
        contains the position.
    """
    if not scan.contains(position_mm).all():
        return None
    starts = np.maximum(np.rint(scan.grid.to_index(position_mm)[0]).astype(int) - _POINT_CONTEXT_MM, 0)
    stops = np.minimum(starts + 2 * _POINT_CONTEXT_MM, scan.voxels.shape)
    segmentation = (segmenter or view(zoo.DEFAULT_SEGMENTER)).segment(scan, tuple(map(slice, starts, stops)))
    lesions = _iter_findings(scan, _find_regions(segmentation)[0])
    return next((lesion for lesion in lesions if lesion.mask and lesion.mask.contains(position_mm).any()), None)


def merge_lesions(candidates: Sequence[Finding], lesions: Sequence[Finding]) -> tuple[list[Finding], list[Finding]]:
    """Combines the two models' results, so that each lesion is one finding.

    A mass absorbs the candidates in it. A smaller lesion passes its mask to the best candidate in it, or becomes a
    candidate if there is none. Either way, the finding has the highest of their probabilities.

    Args:
        candidates: The nodule candidates, by descending probability.
        lesions: The findings of `detect_lesions`.

    Returns:
        The candidates, by descending probability, and the masses.
    """
    candidates, masses = list(candidates), []
    for lesion in lesions:
        indices = [
            index
            for index, candidate in enumerate(candidates)
            if not candidate.merged and candidate.mask is None and _contains_candidate(lesion, candidate)
        ]
        members = [lesion, *(candidates[index] for index in indices)]
        scores: dict[str, Any] = {
            "probability": max(member.probability for member in members),
            "confidence": "probable" if any(member.is_probable for member in members) else "uncertain",
        }
        if lesion.kind == "mass":
            masses.append(dataclasses.replace(lesion, **scores))
        elif indices:
            best_index = indices.pop(0)
            candidates[best_index] = dataclasses.replace(candidates[best_index], mask=lesion.mask, **scores)
        else:
            candidates.append(lesion)
        for index in indices:
            candidates[index] = dataclasses.replace(candidates[index], merged=True)
    return sorted(candidates, key=lambda candidate: -candidate.probability), masses


def _contains_candidate(lesion: Finding, candidate: Finding) -> bool:
    """Tests the candidate's centre, and the points half a radius from it along each axis, to include the rim."""
    offsets = np.vstack([np.zeros(3), np.eye(3), -np.eye(3)]) * candidate.diameter_mm / 4
    return lesion.mask is not None and bool(lesion.mask.contains(np.array(candidate.position_mm) + offsets).any())


def _is_in_chest(lesion: Finding, lungs: ct.Lungs) -> bool:
    """Rejects a lesion in an arm, a breast or the abdomen: it barely meets the lungs, and is not between them."""
    if lungs.review and lungs.padding_mask is None:  # The mask may lack the lung around the lesion.
        return True
    if lesion.mask and lungs.contains(lesion.mask.positions()[::7]).mean() >= _MIN_LUNG_OVERLAP:
        return True
    offsets = np.outer(np.arange(0, _MAX_MEDIASTINUM_MM, lungs.grid.spacing), [1, 0, 0])
    return all(lungs.contains(lesion.position_mm + sign * offsets).any() for sign in (1, -1))


def _iter_regions(probabilities: np.ndarray, grid: ct.Grid, min_volume_ml: float) -> Iterator[_Region]:
    """Yields each connected region with probabilities above one half that has at least `min_volume_ml`."""
    labels, _ = ndimage.label(probabilities > 0.5)
    for label, tight_box in enumerate(ndimage.find_objects(labels), 1):
        box = tuple(slice(max(side.start - 2, 0), side.stop + 2) for side in tight_box)
        mask = Mask(labels[box] == label, grid.shift_origin([side.start for side in box]))
        if mask.volume_mm3 >= 1000 * min_volume_ml:
            yield _Region(box, mask, probabilities[box] * dilate(mask.voxels, 1))


def _find_regions(segmentation: Segmentation) -> tuple[list[_Region], list[_Region]]:
    """Returns the lesions, and the opacities that are reasons for review.

    The model divides an irregular tumour between the two classes. So after the large opacities are removed, the classes
    are pooled, and a region is a lesion if enough of it has that class.
    """
    lesion_probabilities, opacity_probabilities = map(segmentation.get_probabilities, ("lesion", "opacity"))
    pooled_probabilities = lesion_probabilities + opacity_probabilities
    opacities = list(_iter_regions(opacity_probabilities, segmentation.grid, _LARGE_OPACITY_ML))
    for opacity in opacities:
        pooled_probabilities[opacity.box][opacity.mask.voxels] = 0
    lesions = []
    for region in _iter_regions(pooled_probabilities, segmentation.grid, _MIN_LESION_ML):
        lesion_fraction = (lesion_probabilities[region.box][region.mask.voxels] > 0.5).mean()
        if lesion_fraction >= 0.5 or lesion_fraction * region.mask.volume_mm3 >= 1000 * _MIN_LESION_ML:
            lesions.append(region)
        elif region.mask.volume_mm3 >= 1000 * MIN_OPACITY_ML:
            opacities.append(region)
    return lesions, [opacity for opacity in opacities if opacity.score >= _MIN_OPACITY_SCORE]


def _iter_findings(scan: ct.Scan, regions: Sequence[_Region]) -> Iterator[Finding]:
    """Yields a finding for each region that measures 15 mm or more on the scan's voxels."""
    for region in regions:
        mask = _refine_mask(scan, region.probabilities, region.mask.grid)
        if (diameter_mm := compute_equivalent_diameter(mask.volume_mm3)) >= MIN_LESION_DIAMETER_MM:
            x, y, z = mask.positions().mean(axis=0).tolist()
            kind = "mass" if diameter_mm >= MIN_MASS_DIAMETER_MM else "nodule"
            yield Finding(
                (x, y, z), diameter_mm, _SCORE_TO_PROBABILITY[kind](region.score), kind=kind, mask=mask.trim()
            )


def _refine_mask(scan: ct.Scan, probabilities: np.ndarray, grid: ct.Grid) -> Mask:
    """Upsamples a lesion to the scan's voxels, and redraws its border with aerated lung from their densities."""
    factor = int(grid.spacing)
    starts = np.rint(scan.grid.to_index(grid.origin)[0] - (factor - 1) / 2).astype(int)
    region = scan.crop(tuple(map(slice, starts, starts + factor * np.array(probabilities.shape))))
    for axis, size in enumerate(region.voxels.shape):  # Linear interpolation, one axis at a time.
        indices = np.clip((np.arange(size) - (factor - 1) / 2) / factor, 0, probabilities.shape[axis] - 1)
        weights = np.maximum(1 - np.abs(indices[:, None] - np.arange(probabilities.shape[axis])), 0)
        probabilities = np.moveaxis(np.tensordot(weights.astype(np.float32), probabilities, (1, axis)), 0, axis)
    is_dense = ndimage.uniform_filter(region.voxels, 3, np.float32) > _EDGE_HU
    return Mask(fill_holes((probabilities > 0.5) & is_dense), region.grid)


def _describe_opacity(opacity: _Region, segmentation: Segmentation, lungs: ct.Lungs) -> str:
    """Returns the review reason for `opacity`, with its volume and location."""
    # `lungs.sides` gives the nearest aerated lung, which for a collapsed lung is the other one.
    areas = (segmentation.get_probabilities("background") < 0.5).sum(axis=(0, 1))
    first_column, last_column = np.flatnonzero(areas > areas.max() / 20)[[0, -1]]
    midline_x = segmentation.grid.to_world([0, 0, (first_column + last_column) / 2])[0, 0]
    positions = opacity.mask.positions()
    left_fraction = (positions[:, 0] > midline_x).mean()
    side = "the left lung" if left_fraction > 0.8 else "the right lung" if left_fraction < 0.2 else "both lungs"
    zones = set(lungs.zones(positions[:: len(positions) // 20]))
    zone_names = ", ".join(zone for zone in ("upper", "middle", "lower") if zone in zones)
    return (
        f"about {round(opacity.mask.volume_mm3 / 1000, -1):.0f} ml of consolidation, ground glass, collapse or "
        f"effusion in {side} ({zone_names} zone{'s' * (len(zones) > 1)}) can hide a tumour"
    )
