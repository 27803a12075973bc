"""Metrics for detectors and classifiers, by LUNA16's rules. The plots are in `metrics.plots`."""

from keras_nodules.metrics.calibration import Calibration
from keras_nodules.metrics.classification_metrics import (
    auc_difference,
    classification,
    compute_auc,
    compute_roc_curve,
    rank_correlation,
    rank_correlation_difference,
)
from keras_nodules.metrics.detection import FROC_RATES, Froc, compute_hit_mask, cpm_difference, froc, label_candidates
from keras_nodules.metrics.estimated_froc import estimated_cpm, estimated_cpm_difference, threshold_at

__all__ = [
    "FROC_RATES",
    "Calibration",
    "Froc",
    "auc_difference",
    "classification",
    "compute_auc",
    "compute_hit_mask",
    "compute_roc_curve",
    "cpm_difference",
    "estimated_cpm",
    "estimated_cpm_difference",
    "froc",
    "label_candidates",
    "rank_correlation",
    "rank_correlation_difference",
    "threshold_at",
]
