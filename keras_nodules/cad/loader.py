"""Loads models into a cascade, and provides the entry point from a scan to its findings."""

from collections.abc import Callable
from typing import Any

import SimpleITK as sitk

from keras_nodules import clinical, ct, zoo
from keras_nodules.cad import roles
from keras_nodules.cad.cascade import Cascade
from keras_nodules.cad.findings import Findings
from keras_nodules.errors import UsageError
from keras_nodules.storage import PathLike


def load(
    detector: zoo.Model = zoo.DEFAULT_DETECTOR,
    reducer: zoo.Model | None = zoo.DEFAULT_REDUCER,
    malignancy: zoo.Model | None = zoo.DEFAULT_MALIGNANCY_MODEL,
    meter: zoo.Model | None = zoo.DEFAULT_MEASUREMENT_MODEL,
    *,
    threshold: float | None = None,
    false_alarms: float | None = None,
    segmenter: zoo.Model = zoo.DEFAULT_SEGMENTER,
    predictor_factory: Callable[[Any], Any] = roles.view,
) -> Cascade:
    """Loads a cascade. Each model is a zoo name, a run directory, a `.keras` file or a `keras.Model`.

    Args:
        detector: The detection model.
        reducer: The false-positive reduction model, or None.
        malignancy: The malignancy model, or None.
        meter: The measurement model, or None.
        threshold: The minimum probability of a finding. The default gives about one false positive per scan.
        false_alarms: Instead of `threshold`, the false positives per validation scan at which to operate.
        segmenter: The model for large lesions and opacities.
        predictor_factory: Converts a model to a predictor. It replaces `cad.view` for remote inference.

    Returns:
        The cascade, with the calibration from its model cards.

    Raises:
        UsageError: `threshold` or `false_alarms` is out of range, both are given, or a model does not support its role.

    Example:
        >>> cascade = cad.load(reducer="mp_acnn2", threshold=0.5)
        >>> findings = cascade(ct.read("path/to/dicom"))
    """
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"threshold must be from 0 to 1; received {threshold}")
    if threshold is not None and false_alarms is not None:
        raise UsageError("give threshold or false_alarms; received both")
    models = {
        "detector": detector,
        "reducer": reducer,
        "malignancy": malignancy,
        "meter": meter,
        "segmenter": segmenter,
    }
    cards = roles.load_cards(**models)
    detector_card, reducer_card = cards["detector"], cards.get("reducer")
    calibration = roles.get_calibration(detector_card, reducer_card)
    if threshold is None:
        threshold = calibration(roles.get_threshold(detector_card, reducer_card, false_alarms))
    predictors = {role: predictor_factory(models[role]) for role in cards}
    return Cascade(**predictors, threshold=threshold, cards=cards, calibration=calibration)


def analyze(
    scan: PathLike | sitk.Image | ct.Scan,
    *,
    detector: zoo.Model = zoo.DEFAULT_DETECTOR,
    reducer: zoo.Model | None = zoo.DEFAULT_REDUCER,
    malignancy: zoo.Model | None = zoo.DEFAULT_MALIGNANCY_MODEL,
    meter: zoo.Model | None = zoo.DEFAULT_MEASUREMENT_MODEL,
    threshold: float | None = None,
    false_alarms: float | None = None,
    segmenter: zoo.Model = zoo.DEFAULT_SEGMENTER,
    lung_mask: bool = True,
    patient: clinical.Patient | None = None,
) -> Findings:
    """Detects and characterizes the nodules and masses in a scan.

    Args:
        scan: A DICOM directory, an image file, a SimpleITK image or a `ct.Scan`.
        detector: The detection model: a zoo name, a run directory, a `.keras` file or a `keras.Model`.
        reducer: The false-positive reduction model, in any of those forms, or None.
        malignancy: The malignancy model, in any of those forms, or None.
        meter: The measurement model, in any of those forms, or None.
        threshold: The minimum probability of a finding. The default gives about one false positive per scan.
        false_alarms: Instead of `threshold`, the false positives per validation scan at which to operate.
        segmenter: The model for large lesions and opacities, in any of those forms.
        lung_mask: Whether to restrict detection to the lungs. Pass False for crops.
        patient: Clinical features for the result's `assessment`.

    Returns:
        The findings, by descending probability.

    Raises:
        InputError: The scan cannot be read, or shows no lungs.
        UsageError: `threshold` or `false_alarms` is out of range, both are given, or a model does not support its role.

    Example:
        >>> for finding in keras_nodules.analyze("path/to/scan"):
        ...     print(finding.position_mm, finding.diameter_mm, finding.probability, finding.malignancy)
    """
    resampled_scan = ct.read(scan)
    cascade = load(
        detector, reducer, malignancy, meter, threshold=threshold, false_alarms=false_alarms, segmenter=segmenter
    )
    return cascade(resampled_scan, lung_mask=lung_mask, patient=patient)
