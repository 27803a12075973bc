"""Estimates a CPM from nodules and false positives of different scans, such as crops and whole scans."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from keras_nodules.errors import InputError, UsageError
from keras_nodules.metrics import bootstrap
from keras_nodules.metrics.detection import FROC_RATES, MAX_PREDICTIONS_PER_SCAN, Froc, cpm_difference

type Scores = tuple[ArrayLike, Sequence[ArrayLike]]


class EstimatedFroc(Froc):
    """A FROC curve whose false positives come from only some of the scans that its nodules come from.

    At r false positives per scan, a nodule is detected if it outscores the false positive of rank floor(r x scans) + 1.
    """

    @classmethod
    def from_scores(cls, nodule_scores: ArrayLike, false_positive_scores: Sequence[ArrayLike]) -> Self:
        """Returns the curve of `nodule_scores`, and of `false_positive_scores`, which has one array per scan."""
        nodules, scans = _validate_nodule_scores(nodule_scores), _validate_false_positive_scores(false_positive_scores)
        scan_indices = np.repeat(range(len(scans)), list(map(len, scans)))
        counts = {"nodules": len(nodules), "scans": len(scans)}
        return cls(nodules, np.zeros(len(nodules), int), np.concatenate(scans), scan_indices, counts)

    @classmethod
    def from_froc(cls, curve: Froc, is_whole_scan: np.ndarray) -> Self:
        """Returns `curve` with only the false positives and the count of the scans for which `is_whole_scan` holds."""
        is_counted, scan_count = is_whole_scan[curve.false_positive_scan_indices], int(is_whole_scan.sum())
        counts = {"scans": scan_count, "crops": len(is_whole_scan) - scan_count}
        return dataclasses.replace(
            cls(**vars(curve)),
            false_positive_scores=curve.false_positive_scores[is_counted],
            false_positive_scan_indices=(np.cumsum(is_whole_scan) - 1)[curve.false_positive_scan_indices[is_counted]],
            false_positive_rows=curve.false_positive_rows[is_counted],
            counts=curve.counts | counts | {"false_positives": int(is_counted.sum())},
        )

    @property
    def metric_name(self) -> str:
        """The name of `cpm` in tables and plots."""
        return "estimated CPM"

    @property
    def pair_count(self) -> int:
        """The nodule count, or 1 if a single scan leaves the variance of the false positives unknown."""
        return len(self.nodule_scores) if self.counts["scans"] > 1 else 1

    def compute_sensitivities(self, rates: ArrayLike = FROC_RATES) -> np.ndarray:
        """Returns the sensitivity at each of `rates`, in false positives per scan."""
        return _compute_sensitivities(self.nodule_scores, self.split_false_positive_scores(), rates)

    def bootstrap_sensitivities(
        self, rates: ArrayLike = FROC_RATES, *, resamples: int = 1000, seed: int = 0
    ) -> np.ndarray:
        """Returns the (resamples, rates) sensitivities, with both nodules and scans resampled.

        The draws depend only on `seed` and the counts, which pairs two models.
        """
        nodules, scans, rows = self.nodule_scores, self.split_false_positive_scores(), []
        for rng in bootstrap.spawn_generators(resamples, seed):
            sampled_nodules = rng.choice(nodules, len(nodules))
            sampled_scans = [scans[index] for index in rng.integers(len(scans), size=len(scans))]
            rows.append(_compute_sensitivities(sampled_nodules, sampled_scans, rates))
        return np.array(rows)

    def split_false_positive_scores(self) -> list[np.ndarray]:
        """Returns the false positives' scores, one array per scan."""
        scores, scan_indices = self.false_positive_scores, self.false_positive_scan_indices
        return [scores[scan_indices == index] for index in range(self.counts["scans"])]


def estimated_cpm(
    nodule_scores: ArrayLike, false_alarms: Sequence[ArrayLike], *, resamples: int = 1000, seed: int = 0
) -> dict[str, Any]:
    """Estimates a detector's CPM.

    At r false positives per scan, a nodule is detected if it outscores the false positive of rank
    floor(r x scans) + 1. The bootstrap resamples both nodules and scans.

    Args:
        nodule_scores: Each nodule's score, or -inf for a missed nodule.
        false_alarms: The false positives' scores, one array per scan.
        resamples: Number of bootstrap resamples.
        seed: The random seed.

    Returns:
        The `cpm`, its 95% `interval`, the `sensitivities` at `FROC_RATES`, the numbers of `nodules` and `scans`, and
        `among_best_100`: the fraction of nodules that outscore a scan's 100th false positive, averaged over the scans.

    Raises:
        InputError: If there is no nodule or no scan, or a score is NaN.

    Example:
        >>> estimated_cpm([0.95, 0.8, -np.inf], [[0.9, 0.7], [0.2]])["sensitivities"]
    """
    curve = EstimatedFroc.from_scores(nodule_scores, false_alarms)
    summary = curve.summary(resamples=resamples, seed=seed)
    is_within_cap = [
        curve.nodule_scores > _get_scores_at_ranks(scores, [MAX_PREDICTIONS_PER_SCAN - 1])
        for scores in curve.split_false_positive_scores()
    ]
    metrics = {name: summary[name] for name in ("cpm", "interval", "sensitivities")}
    return metrics | {"among_best_100": float(np.mean(is_within_cap))} | curve.counts


def estimated_cpm_difference(
    model: Scores, reference: Scores, *, resamples: int = 1000, seed: int = 0
) -> dict[str, Any]:
    """Compares two models' estimated CPMs by a paired bootstrap.

    Args:
        model: The model's `nodule_scores` and `false_alarms`, as `estimated_cpm` takes them.
        reference: The reference model's, for the same nodules and scans in the same order.
        resamples: Number of bootstrap resamples.
        seed: The random seed.

    Returns:
        The `difference` (model minus reference), its 95% `interval` and its two-sided `p_value`.

    Raises:
        InputError: If there is no nodule or no scan, or a score is NaN.
        UsageError: If the two differ in their numbers of nodules or scans.
    """
    curves = EstimatedFroc.from_scores(*model), EstimatedFroc.from_scores(*reference)
    sizes = ["{nodules} nodules and {scans} scans".format_map(curve.counts) for curve in curves]
    if sizes[0] != sizes[1]:
        raise UsageError(
            f"model and reference must score the same nodules and scans; received {sizes[0]} against {sizes[1]}"
        )
    return cpm_difference(*curves, resamples=resamples, seed=seed)


def threshold_at(false_alarms: Sequence[ArrayLike], per_scan: float = 1.0) -> float:
    """Computes the score threshold for a false positive rate.

    Args:
        false_alarms: The false positives' scores, one array per scan.
        per_scan: The target number of false positives per scan.

    Returns:
        The midpoint of the last score within that rate and the next, or 0 if there is no false positive.

    Raises:
        InputError: If there is no scan, or a score is not finite.
        UsageError: If `per_scan` is negative or NaN.
    """
    if not per_scan >= 0:
        raise UsageError(f"per_scan must be at least 0; received {per_scan}")
    scores = np.concatenate(_validate_false_positive_scores(false_alarms))
    if not scores.size:
        return 0.0
    target_count = int(min(per_scan * len(false_alarms), len(scores)))
    return float(_get_scores_at_ranks(scores, np.clip([target_count - 1, target_count], 0, len(scores) - 1)).mean())


def _validate_nodule_scores(nodule_scores: ArrayLike) -> np.ndarray:
    scores = np.asarray(nodule_scores, float).ravel()
    if not scores.size or np.isnan(scores).any():
        received = f"{scores.size} scores, of which {np.isnan(scores).sum()} are NaN"
        raise InputError(None, f"nodule_scores must have at least one score, and no NaN; received {received}")
    return scores


def _validate_false_positive_scores(scores_by_scan: Sequence[ArrayLike]) -> list[np.ndarray]:
    scans = [np.asarray(scores, float).ravel() for scores in scores_by_scan]
    if not scans or not np.isfinite(np.concatenate(scans)).all():
        received = "NaN or infinity" if scans else "no scan"
        raise InputError(None, f"false_alarms must have finite scores for at least one scan; received {received}")
    return scans


def _get_scores_at_ranks(scores: np.ndarray, ranks: ArrayLike) -> np.ndarray:
    """Rank 0 is the highest score. A rank beyond the last gives -inf."""
    return np.append(np.sort(scores)[::-1], -np.inf).take(np.asarray(ranks, int), mode="clip")


def _compute_sensitivities(nodules: np.ndarray, scans: list[np.ndarray], rates: ArrayLike) -> np.ndarray:
    thresholds = _get_scores_at_ranks(np.concatenate(scans), np.floor(np.multiply(rates, len(scans))))
    return (nodules > thresholds[:, None]).mean(axis=1)
