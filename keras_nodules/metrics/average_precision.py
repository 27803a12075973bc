"""Average precision at an IoU of 0.1, with COCO's matching and interpolation, as in MONAI and nnDetection."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from keras_nodules import tables
from keras_nodules.metrics import bootstrap, intervals
from keras_nodules.metrics.detection import MAX_PREDICTIONS_PER_SCAN, compute_hit_mask

IOU_THRESHOLD = 0.1
_RECALL_LEVELS = np.linspace(0, 1, 101)


@dataclasses.dataclass(frozen=True)
class PrecisionRecall:
    """A precision-recall curve, stored as the outcomes of the predictions in descending score order.

    Attributes:
        is_matched: Whether each prediction matches a nodule.
        scan_indices: The index of each prediction's scan.
        nodule_scan_indices: The index of each nodule's scan.
        scan_count: Number of scans.
    """

    is_matched: np.ndarray
    scan_indices: np.ndarray
    nodule_scan_indices: np.ndarray
    scan_count: int

    @property
    def average_precision(self) -> float:
        """The mean, over 101 recall levels, of the highest precision at that recall or above."""
        return self._compute_weighted_value(np.ones(self.scan_count))

    def bootstrap_values(self, *, resamples: int = 1000, seed: int = 0) -> np.ndarray:
        """Returns the average precision in each of `resamples` resamples of the scans, drawn with `seed`."""
        scan_weights = bootstrap.sample_scan_weights(self.scan_count, self.nodule_scan_indices, resamples, seed)
        return np.array(list(map(self._compute_weighted_value, scan_weights)))

    def summarize(self, *, resamples: int = 1000, seed: int = 0) -> dict[str, Any]:
        """Returns the `average_precision`, its 95% `interval` from `resamples` and `seed`, and the `iou`."""
        value, samples = self.average_precision, self.bootstrap_values(resamples=resamples, seed=seed)
        interval = intervals.widen_sensitivity_interval(
            bootstrap.compute_interval(samples), value, len(self.nodule_scan_indices), self.scan_count
        )
        return {"average_precision": value, "interval": interval, "iou": IOU_THRESHOLD}

    def _compute_weighted_value(self, scan_weights: np.ndarray) -> float:
        weights = scan_weights[self.scan_indices]
        match_counts = np.cumsum(weights * self.is_matched)
        precisions = np.append(match_counts / np.maximum(np.cumsum(weights), 1), 0)
        recalls = match_counts / scan_weights[self.nodule_scan_indices].sum()
        return float(np.maximum.accumulate(precisions[::-1])[::-1][np.searchsorted(recalls, _RECALL_LEVELS)].mean())


def compute_precision_recall(
    predictions: pd.DataFrame,
    annotations: pd.DataFrame,
    excluded: pd.DataFrame | None = None,
    *,
    seriesuids: Iterable[str],
) -> PrecisionRecall:
    """Matches predictions to nodules by the IoU of their bounding cubes.

    In descending score order, each of a scan's best 100 predictions takes the unmatched nodule that it overlaps most.
    So unlike in a FROC, a duplicate is a false positive.

    Args:
        predictions: A table with `seriesuid`, `tables.SPHERE` as numbers, and `probability`.
        annotations: The nodules, with at least one in `seriesuids`.
        excluded: Findings on which an unmatched prediction is ignored.
        seriesuids: The scans to evaluate.

    Returns:
        The curve.
    """
    scan_ids = pd.Index(list(seriesuids)).unique()
    nodules = annotations[annotations["seriesuid"].isin(scan_ids)]
    ranked = predictions[predictions["seriesuid"].isin(scan_ids)].sort_values(
        "probability", ascending=False, kind="stable"
    )
    ranked = ranked.groupby("seriesuid").head(MAX_PREDICTIONS_PER_SCAN)
    is_matched, cubes = np.zeros(len(ranked), bool), ranked[tables.SPHERE].to_numpy(float)
    rows_by_scan = ranked.groupby("seriesuid").indices
    for scan_id, scan_nodules in nodules.groupby("seriesuid"):
        rows = rows_by_scan.get(scan_id, [])
        ious = _compute_cube_ious(cubes[rows], scan_nodules[tables.SPHERE].to_numpy(float))
        for row, prediction_ious in zip(rows, ious, strict=True):
            if prediction_ious.max() >= IOU_THRESHOLD:
                is_matched[row], ious[:, prediction_ious.argmax()] = True, 0
    is_counted = is_matched | ~compute_hit_mask(ranked, excluded)
    scan_indices, nodule_scan_indices = (scan_ids.get_indexer(table["seriesuid"]) for table in (ranked, nodules))
    return PrecisionRecall(is_matched[is_counted], scan_indices[is_counted], nodule_scan_indices, len(scan_ids))


def _compute_cube_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the (n, m) IoUs of (n, 4) and (m, 4) rows of centre and side length."""
    first_sides, second_sides = first[:, None, 3:], second[:, 3:]
    overlaps = (first_sides + second_sides) / 2 - np.abs(first[:, None, :3] - second[:, :3])
    intersections = np.clip(overlaps, 0, np.minimum(first_sides, second_sides)).prod(axis=-1)
    return intersections / ((first_sides**3 + second_sides**3)[..., 0] - intersections)
