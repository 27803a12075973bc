"""Evaluates a model on validation shards, and records the metrics and thresholds in its card."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import keras

from keras_nodules import cad, tasks, zoo
from keras_nodules.cad import views
from keras_nodules.data import Shards
from keras_nodules.training.boosting import ClinicalFeatures
from keras_nodules.zoo import introspection

_logger = logging.getLogger(__name__)


def add_validation_metrics(
    network: keras.Model,
    card: zoo.Card,
    validation_shards: Shards,
    clinical_features: ClinicalFeatures,
    paired_models: Sequence[str],
) -> zoo.Card:
    """Evaluates a network alone and, for a detector or a reducer, in a cascade.

    Args:
        network: The network to evaluate.
        card: Its model card.
        validation_shards: The shards to evaluate on.
        clinical_features: The clinical features by scan id.
        paired_models: The first is the other model of the cascade. If empty, the zoo's default is used.

    Returns:
        `card` with its metrics and threshold, or unchanged if the shards have no nodules.
    """
    if not len(validation_shards.get_nodule_points()):
        _logger.warning(
            "no validation nodules: the model card has no metrics, and its threshold of 0.5 is not calibrated"
        )
        return card
    card, task = introspection.add_network_metadata(network, card), tasks.get_task(card.task)
    predictor = views.build_keras_predictor(network, card)
    metrics = task.compute_metrics(
        build_evaluation_predictor(predictor, threshold=card.threshold, clinical_features=clinical_features),
        validation_shards,
    )
    threshold = metrics.pop("threshold") if card.tiling else card.threshold
    card = dataclasses.replace(
        card, validation_data=summarize_shards(validation_shards), threshold=threshold, figures=metrics
    )
    if task.paired_role:
        paired_model = next(iter(paired_models), zoo.DEFAULT_REDUCER if card.tiling else zoo.DEFAULT_DETECTOR)
        cascade_metrics = _compute_cascade_metrics(predictor, card, task.paired_role, paired_model, validation_shards)
        card = dataclasses.replace(card, cascade=cascade_metrics)
    return card


def build_evaluation_predictor(
    predictor: Any,
    reducer: cad.Classifier | None = None,
    *,
    threshold: float = 0.5,
    clinical_features: ClinicalFeatures | None = None,
) -> tasks.EvaluationPredictor:
    """Adapts a predictor to the interface that tasks evaluate.

    Args:
        predictor: A `cad.Detector` or a `cad.PatchModel`.
        reducer: For a detector, the false-positive reduction model that follows it.
        threshold: For a detector, the threshold to keep if the shards cannot calibrate one.
        clinical_features: For a patch model, the clinical features by scan id.

    Returns:
        The argument of `Task.compute_metrics` and `Task.predict_scan`.
    """
    if isinstance(predictor, cad.Detector):
        detect = cad.Cascade(predictor, reducer).detect_candidates
        return tasks.EvaluationPredictor(detect=detect, stride=predictor.stride, threshold=threshold)
    if isinstance(predictor, cad.Segmenter):
        return tasks.EvaluationPredictor(segment=predictor.predict)
    features_by_scan = clinical_features or {}
    return tasks.EvaluationPredictor(
        lambda patches, scan_id: predictor.predict(patches, [features_by_scan.get(scan_id, {})] * len(patches))
    )


def _compute_cascade_metrics(
    predictor: Any, card: zoo.Card, paired_role: str, paired_model: str, validation_shards: Shards
) -> dict[str, Any] | None:
    """Returns the metrics of the cascade with `paired_model`, including a threshold for its fused score."""
    paired_card = zoo.card(paired_model)
    if any(zoo.has_seen(paired_card, shard.series) for shard in validation_shards):
        return None  # Metrics and thresholds from its training scans would be optimistically biased.
    stages = [(predictor, card), (cad.view(paired_model), paired_card)]
    (detector, detector_card), (reducer, reducer_card) = stages if card.tiling else reversed(stages)
    task, threshold = tasks.Detection(), cad.get_threshold(detector_card, reducer_card)
    metrics = task.compute_metrics(
        build_evaluation_predictor(detector, reducer, threshold=threshold), validation_shards
    )
    if "cpm" in metrics and not card.tiling:
        if (detector_card.validation_data or {}).get("sha256") == validation_shards.digest:
            detector_metrics = detector_card.figures
        else:
            detector_metrics = task.compute_metrics(build_evaluation_predictor(detector), validation_shards)
        metrics["cpm_of_detector"] = detector_metrics["cpm"]
    return {paired_role: paired_card.architecture, f"{paired_role}_sha256": paired_card.weights_hash} | metrics


def summarize_shards(shards: Shards) -> dict[str, Any]:
    """Summarizes a data set for a model card.

    Args:
        shards: The training or validation shards.

    Returns:
        Their subsets, their hash, and the counts of patients, whole scans, crops and nodules.
    """
    crop_count = sum(not shard.is_whole_scan for shard in shards)
    return {
        "subsets": shards.subsets,
        "patients": len({shard.patient for shard in shards}),
        "scans": len(shards) - crop_count,
        "crops": crop_count,
        "nodules": len(shards.get_nodule_points()),
        "sha256": shards.digest,
    }
