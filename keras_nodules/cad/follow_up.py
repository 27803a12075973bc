"""The entry point from two scans to their changes."""

import dataclasses

import SimpleITK as sitk

from keras_nodules import clinical, ct
from keras_nodules.cad import changes, recommendations
from keras_nodules.cad.cascade import Cascade
from keras_nodules.cad.loader import load
from keras_nodules.storage import PathLike


def compare(
    prior: PathLike | sitk.Image | ct.Scan,
    current: PathLike | sitk.Image | ct.Scan,
    *,
    days: float | None = None,
    guideline: str = "lung-rads",
    patient: clinical.Patient | None = None,
    cascade: Cascade | None = None,
) -> changes.Changes:
    """Detects the nodules in two scans of one patient, and classifies the change of each.

    Args:
        prior: The prior scan: a DICOM directory, an image file, a SimpleITK image or a `ct.Scan`.
        current: The current scan, in any of those forms.
        days: The interval from `prior` to `current`. Defaults to the days between their study dates.
        guideline: The key of `clinical.GUIDELINES` that the next step follows.
        patient: The clinical features at the current scan.
        cascade: The result of `cad.load`, for other models or another threshold.

    Returns:
        The change of each nodule.

    Raises:
        InputError: A scan cannot be read, or shows no lungs.
        UsageError: The PatientIDs differ, the interval is unknown or not positive, or `guideline` is unknown.

    Example:
        >>> for nodule in keras_nodules.compare("path/to/2024", "path/to/2025"):
        ...     print(nodule.change, nodule.position_mm, nodule.doubling_days, nodule.lung_rads)
    """
    recommendations.validate_guideline(guideline)
    prior_scan, scan = ct.read(prior), ct.read(current)
    days = changes.compute_interval_days(prior_scan.identifiers, scan.identifiers, days)
    cascade, lungs = cascade or load(), ct.lungs(scan)
    findings = cascade.build_findings(scan, lungs, cascade.detect_candidates(scan, lungs), patient=patient)
    findings = dataclasses.replace(findings, guideline=guideline)
    return changes.compare(prior_scan, cascade(prior_scan), scan, findings, cascade, days=days, lungs=lungs)
