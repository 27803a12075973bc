"""95% score intervals, which stay valid for the samples on which a percentile bootstrap is too narrow."""

from collections.abc import Callable, Sequence

import numpy as np

Z_SQUARED = 1.959963984540054**2
_SMALL_SAMPLE_COUNT = 50


def compute_wilson_interval(proportion: float, sample_count: int) -> list[float]:
    """Returns Wilson's interval, [low, high], for an observed `proportion` of `sample_count` samples."""
    return _invert_score_test(proportion, lambda value: value * (1 - value) / sample_count)


def widen_sensitivity_interval(
    interval: Sequence[float], sensitivity: float, nodule_count: int, scan_count: int
) -> list[float]:
    """Corrects the bootstrap interval of a detector's metric for a small sample.

    Args:
        interval: The bootstrap interval.
        sensitivity: The observed sensitivity, CPM or average precision.
        nodule_count: Number of nodules.
        scan_count: Number of scans.

    Returns:
        [0, 1] for one scan, which gives no estimate of the variance between scans. For a small sample or a zero width,
        the union with Wilson's interval. Otherwise `interval`.
    """
    if scan_count < 2:
        return [0.0, 1.0]
    return _widen_interval(interval, compute_wilson_interval(sensitivity, nodule_count), nodule_count)


def widen_auc_interval(interval: Sequence[float], auc: float, positive_count: int, negative_count: int) -> list[float]:
    """Corrects the bootstrap interval of an AUC for a small sample.

    Args:
        interval: The bootstrap interval.
        auc: The observed AUC.
        positive_count: Number of positives.
        negative_count: Number of negatives.

    Returns:
        For a small class or a zero width, the union with the score interval from the variance of Hanley and McNeil
        (1982). Otherwise `interval`.
    """

    def compute_variance(value: float) -> float:
        covariances = (positive_count - 1) * (1 - value) / (2 - value) + (negative_count - 1) * value / (1 + value)
        return value * (1 - value) * (1 + covariances) / (positive_count * negative_count)

    return _widen_interval(interval, _invert_score_test(auc, compute_variance), min(positive_count, negative_count))


def _widen_interval(interval: Sequence[float], score_interval: Sequence[float], sample_count: int) -> list[float]:
    if sample_count >= _SMALL_SAMPLE_COUNT and not np.isclose(interval[0], interval[1]):
        return list(interval)
    return [min(interval[0], score_interval[0]), max(interval[1], score_interval[1])]


def _invert_score_test(observed: float, compute_variance: Callable[[float], float]) -> list[float]:
    """Returns the range of true values in [0, 1] that are within 1.96 of their standard errors of `observed`."""
    from scipy.optimize import brentq

    def compute_excess(value: float) -> float:
        return (value - observed) ** 2 - Z_SQUARED * compute_variance(value)

    inside = float(np.clip(observed, 1e-12, 1 - 1e-12))  # At 0 and 1, `observed` itself is a root.
    return [float(end if abs(end - observed) < 1e-9 else brentq(compute_excess, inside, end)) for end in (0, 1)]
