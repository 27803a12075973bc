"""Decides whether a nodule that two scans show has changed in size."""

import dataclasses
import math

import numpy as np

from keras_nodules import clinical, ct
from keras_nodules.cad import characterization, matching, resolution
from keras_nodules.cad.classification import PatchModel
from keras_nodules.cad.findings import Finding
from keras_nodules.ct.morphology import compute_equivalent_diameter

type History = tuple[clinical.Visit, ...]

# In the diameter of the equal-volume sphere. For a small nodule, a volume change of 25% is far less than a voxel.
_MIN_DIAMETER_CHANGE_MM = 0.4
# Real growth adds tissue, even where vessels and the chest wall dilute the ratio. A different segmentation adds none.
_MIN_TISSUE_RATIO = 1.07
_TISSUE_MARGIN_MM = 2
_AXES_TOLERANCE_MM, _AXES_TOLERANCE_FRACTION = 1.5, 0.15


def compute_volume_limit(prior: clinical.Nodule, current: clinical.Nodule) -> float:
    """Returns the volume ratio from which `current` differs from `prior`. It is below 1 if `current` is smaller."""
    diameter_mm = compute_equivalent_diameter(prior.get_volume())
    if current.get_volume() >= prior.get_volume():
        return max(clinical.REPEATABILITY, (1 + _MIN_DIAMETER_CHANGE_MM / diameter_mm) ** 3)
    return min(1 / clinical.REPEATABILITY, (1 - _MIN_DIAMETER_CHANGE_MM / diameter_mm) ** 3)


def classify_sizes(prior: clinical.Nodule, current: clinical.Nodule) -> str:
    """Classifies a change by volume, and checks it against the axes.

    Args:
        prior: The prior measurements, adjusted to the slices of the current scan.
        current: The current measurements.

    Returns:
        `grown`, `stable` or `shrunk`, or "" if the volume and the axes disagree.
    """
    log_ratio, size_change_mm = math.log(current.get_volume() / prior.get_volume()), current.size_mm - prior.size_mm
    if abs(log_ratio) < abs(math.log(compute_volume_limit(prior, current))):
        tolerance_mm = max(_AXES_TOLERANCE_MM, _AXES_TOLERANCE_FRACTION * prior.size_mm)
        return "stable" if round(abs(size_change_mm), 1) <= tolerance_mm else ""
    if log_ratio * round(size_change_mm, 1) <= 0:
        return ""
    return "grown" if log_ratio > 0 else "shrunk"


def measure_change(
    match: matching.Match, prior_scan: ct.Scan, scan: ct.Scan, history: History, meter: PatchModel
) -> tuple[str, str, History]:
    """Compares a nodule's two timepoints at the thicker of their slices.

    Args:
        match: A nodule that both scans show, with its `displacement`.
        prior_scan: The prior scan.
        scan: The current scan.
        history: The nodule's earlier visits, of which the last is `prior_scan`.
        meter: The measurement model.

    Returns:
        The change, which is "" if it is indeterminate; the reason for that, or ""; and `history`, adjusted to the
        slices of `scan`.
    """
    assert match.prior is not None and match.current is not None and match.displacement is not None
    prior, prior_region = _measure_at_slices(match.prior, prior_scan, scan, match.displacement, meter)
    current, current_region = _measure_at_slices(match.current, scan, prior_scan, -match.displacement, meter)
    for source, target in [(match.prior, prior), (current, match.current)]:
        if source is not target:
            nodules = source.to_nodule(), target.to_nodule()
            history = tuple(
                dataclasses.replace(visit, nodule=resolution.adjust_nodule(visit.nodule, *nodules)) for visit in history
            )
    prior_nodule, nodule = history[-1].nodule, match.current.to_nodule()
    change = classify_sizes(prior_nodule, nodule)
    differences = (
        f"its volume differs by {nodule.get_volume() / prior_nodule.get_volume() - 1:+.0%} "
        f"and its mean diameter by {nodule.size_mm - prior_nodule.size_mm:+.1f} mm"
    )
    if not change:
        return "", f"Indeterminate: {differences}, which disagree.", history
    if change == "stable":
        return change, "", history
    larger, region, displacement, other_region = (
        (current, current_region, -match.displacement, prior_region)
        if change == "grown"
        else (prior, prior_region, match.displacement, current_region)
    )
    if (
        _MIN_TISSUE_RATIO * matching.compute_tissue_ratio(larger, region, displacement, other_region, _TISSUE_MARGIN_MM)
        > 1
    ):
        return "", f"Indeterminate: {differences}, but both dates show about as much tissue there.", history
    return change, "", history


def _measure_at_slices(
    finding: Finding, scan: ct.Scan, other_scan: ct.Scan, displacement: np.ndarray, meter: PatchModel
) -> tuple[Finding, ct.Scan]:
    """Returns `finding` and its surroundings at the slices of `other_scan`, if those are thicker."""
    region = resolution.match_slices(scan, finding, other_scan, displacement)
    if region is scan or finding.kind == "mass":  # A mass is far larger than a slice.
        return finding, region
    return characterization.characterize_findings([finding], region, {"meter": meter}, {})[0], region
