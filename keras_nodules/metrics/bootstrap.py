"""Bootstrap resampling of FROC and ROC curves: curve segments, confidence intervals and paired tests."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_nodules.errors import UsageError
from keras_nodules.metrics.intervals import Z_SQUARED

_MIN_PAIR_COUNT = 6  # With fewer pairs, not even an exact sign test can reach p < 0.05.


def assign_curve_segments(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Assigns each score to a segment of the curve, so that a resample's curve needs no sorting.

    The negatives between two consecutive positives share one horizontal segment, so the curve has few points however
    many negatives there are. A tie between the classes is one diagonal segment.

    Args:
        positives: The positives' scores.
        negatives: The negatives' scores.

    Returns:
        The segment index of each positive and of each negative, in descending score order, and the segment count.
    """
    corners = np.unique(-positives)
    positive_segments, negative_segments = (
        np.searchsorted(corners, -scores, "left") + np.searchsorted(corners, -scores, "right")
        for scores in (positives, negatives)
    )
    return positive_segments, negative_segments, 2 * len(corners) + 1


def accumulate_segments(segment_indices: np.ndarray, weights: np.ndarray, segment_count: int) -> np.ndarray:
    """Computes one coordinate of a curve that starts at the origin.

    Args:
        segment_indices: Each sample's segment, from `assign_curve_segments`.
        weights: Each sample's weight.
        segment_count: Number of segments.

    Returns:
        The cumulative weight at each of the `segment_count + 1` points.
    """
    return np.concatenate([[0], np.cumsum(np.bincount(segment_indices, weights, segment_count))])


def spawn_generators(resamples: int, seed: int) -> list[np.random.Generator]:
    """Creates an independent random generator for each resample.

    Args:
        resamples: Number of resamples.
        seed: The random seed.

    Returns:
        The generators.

    Raises:
        UsageError: If `resamples` is less than 1.
    """
    if resamples < 1:
        raise UsageError(f"resamples must be at least 1; received {resamples}")
    return np.random.default_rng(seed).spawn(resamples)


def sample_scan_weights(
    scan_count: int, nodule_scan_indices: np.ndarray, resamples: int, seed: int
) -> Iterator[np.ndarray]:
    """Resamples scans with replacement. A resample without a nodule has no sensitivity, and is redrawn.

    Args:
        scan_count: Number of scans.
        nodule_scan_indices: The index of each nodule's scan.
        resamples: Number of resamples.
        seed: The random seed.

    Yields:
        For each resample, how often each scan was drawn.
    """
    for rng in spawn_generators(resamples, seed):
        weights = np.zeros(scan_count)
        while not weights[nodule_scan_indices].any():
            weights = np.bincount(rng.integers(scan_count, size=scan_count), minlength=scan_count).astype(float)
        yield weights


def compute_interval(samples: ArrayLike) -> list:
    """Returns the 95% percentile interval, [low, high], of each column of `samples`, which has a row per resample."""
    return np.percentile(np.asarray(samples), [2.5, 97.5], axis=0).T.tolist()


def summarize_difference(observed: float, samples: np.ndarray, pair_count: float = math.inf) -> dict[str, Any]:
    """Summarizes a paired bootstrap test of two models.

    Args:
        observed: The difference of their metrics on the whole data.
        samples: That difference in each resample.
        pair_count: For a metric from 0 to 1, the number of independent units that were resampled.

    Returns:
        The `difference`, its 95% `interval` and its two-sided `p_value`. With fewer than six pairs, those are [-1, 1]
        and 1.
    """
    if pair_count < _MIN_PAIR_COUNT:
        return {"difference": float(observed), "interval": [-1.0, 1.0], "p_value": 1.0}
    tail_count = min(np.sum(samples <= 0), np.sum(samples >= 0))
    p_value = min(1.0, max(2 * (int(tail_count) + 1) / (len(samples) + 1), 2.0 ** (1 - pair_count)))
    interval = compute_interval(samples)
    if observed and np.isclose(*interval):
        # Wilson's upper bound on the fraction of units that are unlike all the observed ones.
        fraction = Z_SQUARED / (pair_count + Z_SQUARED)
        interval = [float(observed + fraction * (limit - observed)) for limit in (-1, 1)]
    return {"difference": float(observed), "interval": interval, "p_value": p_value}
