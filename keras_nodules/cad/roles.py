"""Resolves the models of a cascade by role: their cards, operating point and predictors."""

import functools
from collections.abc import Mapping
from typing import Any

from keras_nodules import metrics, zoo
from keras_nodules.cad.classification import fuse_scores
from keras_nodules.errors import UsageError
from keras_nodules.zoo import serialization

ROLES = {
    "detector": "detection",
    "reducer": "candidates",
    "malignancy": "malignancy",
    "meter": "measurement",
    "segmenter": "lesions",
}
"""The task that the model in each role must support."""


def load_cards(**models: zoo.Model | None) -> dict[str, zoo.Card]:
    """Loads the model cards of a cascade.

    Args:
        **models: The model for each role of `ROLES`. None or `"none"` omits any role but `detector` and
            `segmenter`.

    Returns:
        The cards by role.

    Raises:
        UsageError: A model does not support the task of its role.
    """
    return {
        role: zoo.card(model, task=ROLES[role])
        for role, model in models.items()
        if role in ("detector", "segmenter") or model not in (None, "none")
    }


def get_threshold(
    detector: zoo.Card, reducer: zoo.Card | None = None, false_positives_per_scan: float | None = None
) -> float:
    """Gets the score threshold of an operating point from the validation metrics in the cards.

    For a pair that was never validated together, the default is the fusion of the two models' own thresholds.

    Args:
        detector: The card of the detector.
        reducer: The card of the false-positive reduction model, or None.
        false_positives_per_scan: The operating point. The default is the cards' threshold, at one per scan.

    Returns:
        The threshold on the uncalibrated score.

    Raises:
        UsageError: `false_positives_per_scan` is out of range, or no card has false-positive scores for this pair.
    """
    cascade_metrics = _get_cascade_metrics(detector, reducer)
    if false_positives_per_scan is None:
        return cascade_metrics["threshold"]
    # Users pass this value as `false_alarms`, so the messages use that name.
    if not 0 <= false_positives_per_scan <= zoo.MAX_FALSE_POSITIVES_PER_SCAN:
        raise UsageError(
            f"false_alarms must be from 0 to {zoo.MAX_FALSE_POSITIVES_PER_SCAN}; received {false_positives_per_scan}"
        )
    if "false_alarm_scores" not in cascade_metrics:
        names = " and ".join(card.architecture for card in (detector, reducer) if card)
        raise UsageError(
            f"false_alarms needs a model card with the false-positive scores of {names}; "
            "run `keras-nodules calibrate` to write one"
        )
    scores = cascade_metrics["false_alarm_scores"]
    allowed_count = false_positives_per_scan * cascade_metrics["scans"]
    # If no false positive is allowed, the threshold is midway between the highest-scoring one and 1.
    return metrics.threshold_at([scores], allowed_count) if allowed_count >= 1 else (1 + max(scores, default=0)) / 2


def get_calibration(detector: zoo.Card, reducer: zoo.Card | None = None) -> metrics.Calibration:
    """Gets the mapping from a cascade's raw score to a probability.

    Args:
        detector: The card of the detector.
        reducer: The card of the false-positive reduction model, or None.

    Returns:
        The calibration that was fitted for exactly these models, or the identity if there is none.
    """
    return metrics.Calibration(**_get_cascade_metrics(detector, reducer).get("calibration", {}))


def _get_cascade_metrics(detector: zoo.Card, reducer: zoo.Card | None) -> Mapping[str, Any]:
    if reducer is None:
        return {**detector.figures, "threshold": detector.threshold}
    for card, paired_role, paired_card in [(reducer, "detector", detector), (detector, "reducer", reducer)]:
        if card.cascade and card.cascade.get(f"{paired_role}_sha256") == paired_card.weights_hash:
            return card.cascade
    return {"threshold": float(fuse_scores(detector.threshold, reducer.threshold))}


def view(model: Any) -> Any:
    """Loads a model as a predictor, and caches it for later calls.

    Args:
        model: A zoo name, a run directory, a `.keras` file or a `keras.Model`.

    Returns:
        A `Detector` for a detection model, a `Segmenter` for a lesion model, and a `PatchModel` for any other.

    Raises:
        InputError: The model's files cannot be loaded.

    Example:
        >>> probabilities = cad.view("mp_acnn2")(ct.patches(scan, positions_mm))
    """
    return _load_predictor(model, zoo.card(model).weights_hash)


@functools.lru_cache(maxsize=8)
def _load_predictor(model: zoo.Model, _weights_hash: str) -> Any:
    """Builds the predictor. `_weights_hash` is part of the cache key, so that a retrained directory is reloaded."""
    from keras_nodules import backend  # noqa: F401 - must be imported before Keras.
    from keras_nodules.cad import frozen_graph, views

    card = zoo.card(model)
    if zoo.is_keras_model(model):
        return views.build_keras_predictor(zoo.load(model), card)
    if card.is_builtin:
        return frozen_graph.load_frozen_predictor(model)
    # Custom layers may hold eager tensors, as Keras's Normalization does, which a frozen graph cannot capture.
    return views.build_keras_predictor(serialization.clone_network(zoo.load(model)), card)
