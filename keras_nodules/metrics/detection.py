"""LUNA16's hit criterion, FROC curve and CPM on tables of predictions, as its official script computes them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from keras_nodules import tables
from keras_nodules.errors import InputError, UsageError
from keras_nodules.metrics import bootstrap, intervals

FROC_RATES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # False positives per scan.
MAX_PREDICTIONS_PER_SCAN = 100
POSITIVE, NEGATIVE, IGNORED = 1, 0, -1


@dataclass(frozen=True)
class Froc:
    """A FROC curve, stored as the scores of the nodules and false positives.

    Attributes:
        nodule_scores: Each nodule's highest score, or -inf if it was missed.
        nodule_scan_indices: The index of each nodule's scan.
        false_positive_scores: Each false positive's score.
        false_positive_scan_indices: The index of each false positive's scan.
        counts: The numbers of scans, nodules, hits and predictions, by their keys in metrics.json.
        nodule_prediction_rows: The row index of each nodule's highest-scoring prediction, or -1 if it was missed.
        false_positive_rows: The row index of each false positive among the predictions.
    """

    nodule_scores: np.ndarray
    nodule_scan_indices: np.ndarray
    false_positive_scores: np.ndarray
    false_positive_scan_indices: np.ndarray
    counts: dict[str, int]
    nodule_prediction_rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    false_positive_rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    @property
    def metric_name(self) -> str:
        """The name of `cpm` in tables and plots."""
        return "CPM"

    @property
    def pair_count(self) -> int:
        """The number of independent units in a paired comparison."""
        return self.counts["scans"]

    @property
    def cpm(self) -> float:
        """The competition performance metric: the mean sensitivity at `FROC_RATES`."""
        return float(self.compute_sensitivities().mean())

    @property
    def max_false_positives_per_scan(self) -> float:
        """The rate at which the curve ends. The sensitivity is constant beyond it."""
        return len(self.false_positive_scores) / self.counts["scans"]

    def compute_sensitivities(self, rates: ArrayLike = FROC_RATES) -> np.ndarray:
        """Returns the linearly interpolated sensitivity at each of `rates`, in false positives per scan."""
        return self._compute_weighted_sensitivities([np.ones(self.counts["scans"])], rates)[0]

    def bootstrap_sensitivities(
        self, rates: ArrayLike = FROC_RATES, *, resamples: int = 1000, seed: int = 0
    ) -> np.ndarray:
        """Computes the sensitivities in bootstrap resamples of the scans.

        Args:
            rates: False positives per scan.
            resamples: Number of resamples.
            seed: The random seed.

        Returns:
            An array of shape (resamples, rates).
        """
        scan_weights = bootstrap.sample_scan_weights(self.counts["scans"], self.nodule_scan_indices, resamples, seed)
        return self._compute_weighted_sensitivities(scan_weights, rates)

    def compute_intervals(self, sensitivities: ArrayLike, samples: np.ndarray) -> list[list[float]]:
        """Returns the 95% interval of each of `sensitivities`, given its column of bootstrap `samples`."""
        return [
            intervals.widen_sensitivity_interval(interval, value, len(self.nodule_scores), self.counts["scans"])
            for value, interval in zip(np.ravel(sensitivities), bootstrap.compute_interval(samples), strict=True)
        ]

    def compute_operating_point(self, threshold: float) -> dict[str, float]:
        """Returns the `threshold`, and the `sensitivity` and `false_positives_per_scan` of scores at or above it."""
        return {
            "threshold": threshold,
            "sensitivity": float(np.mean(self.nodule_scores >= threshold)),
            "false_positives_per_scan": int(np.sum(self.false_positive_scores >= threshold)) / self.counts["scans"],
        }

    def compute_thresholds(self, rates: ArrayLike = FROC_RATES) -> list[float | None]:
        """Computes the score threshold for each false positive rate.

        Args:
            rates: False positives per scan.

        Returns:
            For each rate, the lowest prediction score that does not exceed it, or None if the highest score does.
        """
        negatives = np.sort(self.false_positive_scores)
        scores = np.unique(np.concatenate([negatives, self.nodule_scores[np.isfinite(self.nodule_scores)]]))
        score_rates = (len(negatives) - np.searchsorted(negatives, scores)) / self.counts["scans"]
        return [next(iter(scores[score_rates <= rate][:1].tolist()), None) for rate in np.ravel(rates)]

    def summary(self, *, resamples: int = 1000, seed: int = 0) -> dict[str, Any]:
        """Summarizes the curve in JSON-serializable values.

        Args:
            resamples: Number of bootstrap resamples.
            seed: The random seed.

        Returns:
            The CPM and the sensitivities at `FROC_RATES` with their 95% intervals, the thresholds and the counts.
        """
        samples = self.bootstrap_sensitivities(resamples=resamples, seed=seed)
        return {
            "cpm": self.cpm,
            "interval": self.compute_intervals(self.cpm, samples.mean(axis=1, keepdims=True))[0],
            "false_positives_per_scan": list(FROC_RATES),
            "sensitivities": self.compute_sensitivities().tolist(),
            "sensitivity_intervals": self.compute_intervals(self.compute_sensitivities(), samples),
            "thresholds": self.compute_thresholds(),
            "curve_ends_at": self.max_false_positives_per_scan,
            "counts": dict(self.counts),
        }

    def _compute_weighted_sensitivities(self, scan_weights: Iterable[np.ndarray], rates: ArrayLike) -> np.ndarray:
        is_hit = np.isfinite(self.nodule_scores)
        hit_segments, fp_segments, segment_count = bootstrap.assign_curve_segments(
            self.nodule_scores[is_hit], self.false_positive_scores
        )
        target_fp_counts = np.asarray(rates, float) * self.counts["scans"]
        rows = []
        for weights in scan_weights:
            nodule_weights, fp_weights = weights[self.nodule_scan_indices], weights[self.false_positive_scan_indices]
            hit_counts = bootstrap.accumulate_segments(hit_segments, nodule_weights[is_hit], segment_count)
            fp_counts = bootstrap.accumulate_segments(fp_segments, fp_weights, segment_count)
            rows.append(np.interp(target_fp_counts, fp_counts, hit_counts) / nodule_weights.sum())
        return np.array(rows)


def froc(
    predictions: pd.DataFrame,
    annotations: pd.DataFrame,
    excluded: pd.DataFrame | None = None,
    *,
    seriesuids: Iterable[str],
) -> Froc:
    """Computes a detector's FROC curve.

    Args:
        predictions: A table from `tables.read_predictions`.
        annotations: The nodules, from `tables.read_annotations`.
        excluded: Findings whose predictions are neither hits nor false positives, from `tables.read_excluded`.
        seriesuids: The scans to evaluate. Rows of other scans are omitted, and a scan without predictions counts.

    Returns:
        The curve.

    Raises:
        InputError: If none of the scans has a nodule.

    Example:
        >>> froc(predictions, annotations, excluded, seriesuids=ids).summary()["cpm"]
    """
    scan_ids = pd.Index(list(seriesuids)).unique()
    nodules = annotations[annotations["seriesuid"].isin(scan_ids)]
    if nodules.empty:
        raise InputError(None, f"a FROC curve needs nodules; annotations has none in the {len(scan_ids):,} seriesuids")
    uncapped = predictions.reset_index(drop=True).loc[lambda table: table["seriesuid"].isin(scan_ids)]
    # With method="max", the predictions that tie with the first one beyond the cap are dropped too.
    ranks = uncapped.groupby("seriesuid")["probability"].rank(method="max", ascending=False)
    capped = uncapped[ranks <= MAX_PREDICTIONS_PER_SCAN]
    scores = capped["probability"].to_numpy(float)

    best_rows, on_nodule, pair_count = np.full(len(nodules), -1), np.zeros(len(capped), bool), 0
    for prediction_rows, nodule_rows in iter_hit_pairs(capped, nodules):
        order = np.argsort(scores[prediction_rows], kind="stable")
        best_rows[nodule_rows[order]] = prediction_rows[order]
        on_nodule[prediction_rows] = True
        pair_count += len(prediction_rows)
    nodule_scores = np.append(scores, -np.inf)[best_rows]
    on_excluded = compute_hit_mask(capped, excluded) & ~on_nodule
    is_false_positive = ~on_nodule & ~on_excluded
    hit_count = int(np.isfinite(nodule_scores).sum())
    counts = {
        "scans": len(scan_ids),
        "nodules": len(nodules),
        "hits": hit_count,
        "missed": len(nodules) - hit_count,
        "marks": len(uncapped),
        "marks_after_cap": len(capped),
        "false_positives": int(is_false_positive.sum()),
        "on_excluded": int(on_excluded.sum()),
        "duplicates": pair_count - hit_count,
    }
    nodule_scans, prediction_scans = (scan_ids.get_indexer(table["seriesuid"]) for table in (nodules, capped))
    return Froc(
        nodule_scores,
        nodule_scans,
        scores[is_false_positive],
        prediction_scans[is_false_positive],
        counts,
        nodule_prediction_rows=np.append(capped.index, -1)[best_rows],
        false_positive_rows=capped.index[is_false_positive].to_numpy(),
    )


def cpm_difference(curve: Froc, reference: Froc, *, resamples: int = 1000, seed: int = 0) -> dict[str, Any]:
    """Compares two detectors' CPMs by a paired bootstrap.

    Args:
        curve: The model's result from `froc`.
        reference: The reference model's result for the same `annotations` and `seriesuids`, so that one seed draws
            the same scans for both.
        resamples: Number of bootstrap resamples.
        seed: The random seed.

    Returns:
        The `difference` (model minus reference), its 95% `interval` and its two-sided `p_value`.

    Raises:
        UsageError: If the curves differ in their scans or nodules.
    """
    has_same_nodules = np.array_equal(curve.nodule_scan_indices, reference.nodule_scan_indices)
    if curve.counts["scans"] != reference.counts["scans"] or not has_same_nodules:
        raise UsageError("curve and reference must come from the same annotations and seriesuids, in the same order")
    model_cpms, reference_cpms = (
        froc_curve.bootstrap_sensitivities(resamples=resamples, seed=seed).mean(axis=1)
        for froc_curve in (curve, reference)
    )
    return bootstrap.summarize_difference(curve.cpm - reference.cpm, model_cpms - reference_cpms, curve.pair_count)


def label_candidates(
    candidates: pd.DataFrame, annotations: pd.DataFrame | None, excluded: pd.DataFrame | None = None
) -> np.ndarray:
    """Labels candidates by the hit criterion.

    Args:
        candidates: A table of positions. If it has a `class` column, that is used instead of `annotations`.
        annotations: The nodules.
        excluded: The excluded findings.

    Returns:
        For each candidate, 1 for a nodule, 0 for a negative, or -1 to ignore it because it hits an excluded finding.
    """
    if "class" in candidates:
        is_nodule = candidates["class"].to_numpy() == 1
    else:
        is_nodule = compute_hit_mask(candidates, annotations)
    return np.select([is_nodule, compute_hit_mask(candidates, excluded)], [POSITIVE, IGNORED], NEGATIVE)


def compute_hit_mask(predictions: pd.DataFrame, findings: pd.DataFrame | None) -> np.ndarray:
    """Tests which predictions hit a finding of their scan.

    Args:
        predictions: A table with `seriesuid` and positions.
        findings: A table with `seriesuid`, positions and diameters, or None for no findings.

    Returns:
        One boolean per prediction.
    """
    is_hit = np.zeros(len(predictions), bool)
    for prediction_rows, _ in iter_hit_pairs(predictions, findings):
        is_hit[prediction_rows] = True
    return is_hit


def iter_hit_pairs(predictions: pd.DataFrame, findings: pd.DataFrame | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs each prediction with every finding that it hits.

    Args:
        predictions: A table with `seriesuid` and positions.
        findings: A table with `seriesuid`, positions and diameters, or None for no findings.

    Yields:
        For each scan, the row indices of the predictions and of the findings, with one entry per pair.
    """
    if findings is None:
        return
    positions, spheres = predictions[tables.POSITION].to_numpy(float), findings[tables.SPHERE].to_numpy(float)
    predictions_by_scan, findings_by_scan = (table.groupby("seriesuid").indices for table in (predictions, findings))
    for scan_id in predictions_by_scan.keys() & findings_by_scan.keys():
        prediction_rows, finding_rows = predictions_by_scan[scan_id], findings_by_scan[scan_id]
        distances = tables.compute_hit_distances(positions[prediction_rows], spheres[finding_rows])
        prediction_indices, finding_indices = np.isfinite(distances).nonzero()
        yield prediction_rows[prediction_indices], finding_rows[finding_indices]
