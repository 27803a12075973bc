"""Metrics of a binary classifier, and its rank correlation with readers' ratings.

`scipy.stats` and scikit-learn take a second to import, so they are imported lazily.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_nodules.errors import InputError
from keras_nodules.metrics import bootstrap
from keras_nodules.metrics.intervals import compute_wilson_interval, widen_auc_interval


def compute_auc(labels: ArrayLike, scores: ArrayLike) -> float:
    """Computes the area under the ROC curve. A tie counts half.

    Args:
        labels: 0 or 1 for each sample.
        scores: Each sample's score, which may be -inf.

    Returns:
        The AUC.

    Raises:
        InputError: If the labels are not both 0 and 1, or a score is missing or NaN.
    """
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(*_rank_scores(labels, scores)))


def compute_roc_curve(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Computes the corners of the ROC curve.

    Args:
        labels: 0 or 1 for each sample.
        scores: Each sample's score, which may be -inf.

    Returns:
        The false positive rates and the true positive rates.

    Raises:
        InputError: If the labels are not both 0 and 1, or a score is missing or NaN.
    """
    from sklearn.metrics import roc_curve

    return roc_curve(*_rank_scores(labels, scores))[:2]


def auc_difference(
    labels: ArrayLike, scores: ArrayLike, reference: ArrayLike, *, resamples: int = 1000, seed: int = 0
) -> dict[str, Any]:
    """Compares two models' AUCs by a paired bootstrap.

    Args:
        labels: 0 or 1 for each sample.
        scores: The model's score for each sample.
        reference: The reference model's score for each sample.
        resamples: Number of bootstrap resamples.
        seed: The random seed.

    Returns:
        The `difference` (model minus reference), its 95% `interval` and its two-sided `p_value`.

    Raises:
        InputError: If the labels are not both 0 and 1, or a score is missing or NaN.
    """
    models = [_split_by_label(labels, scores), _split_by_label(labels, reference)]
    model_aucs, reference_aucs = _bootstrap_aucs(models, resamples, seed).T
    observed = compute_auc(labels, scores) - compute_auc(labels, reference)
    return bootstrap.summarize_difference(observed, model_aucs - reference_aucs, min(map(len, models[0])))


def classification(
    labels: ArrayLike, scores: ArrayLike, *, threshold: float = 0.5, resamples: int = 1000, seed: int = 0
) -> dict[str, Any]:
    """Computes a binary classifier's metrics with 95% confidence intervals.

    The AUC's interval is a bootstrap stratified by class, widened for a small sample. The others are Wilson intervals.

    Args:
        labels: 0 or 1 for each sample.
        scores: Each sample's score.
        threshold: The lowest score that is a positive prediction.
        resamples: Number of bootstrap resamples.
        seed: The random seed.

    Returns:
        `auc`, `sensitivity`, `specificity`, `accuracy`, `ppv` and `npv`, their `intervals`, the `threshold` and the
        `counts`. A predictive value is None if there is no prediction of its class.

    Raises:
        InputError: If the labels are not both 0 and 1, or a score is missing or NaN.

    Example:
        >>> classification([0, 0, 1, 1], [0.1, 0.6, 0.7, 0.9])["specificity"]
        0.5
    """
    positives, negatives = _split_by_label(labels, scores)
    tp, fp = int(np.sum(positives >= threshold)), int(np.sum(negatives >= threshold))
    fn, tn = len(positives) - tp, len(negatives) - fp
    auc, aucs = compute_auc(labels, scores), _bootstrap_aucs([(positives, negatives)], resamples, seed)
    auc_interval = widen_auc_interval(bootstrap.compute_interval(aucs[:, 0]), auc, len(positives), len(negatives))
    metrics: dict[str, float | None] = {"auc": auc}
    intervals: dict[str, list | None] = {"auc": auc_interval}
    for name, (correct_count, error_count) in {
        "sensitivity": (tp, fn),
        "specificity": (tn, fp),
        "accuracy": (tp + tn, fp + fn),
        "ppv": (tp, fp),
        "npv": (tn, fn),
    }.items():
        metrics[name], intervals[name] = _estimate_proportion(correct_count, correct_count + error_count)
    counts = {"true_positives": tp, "false_negatives": fn, "true_negatives": tn, "false_positives": fp}
    counts |= {"positives": len(positives), "negatives": len(negatives)}
    return {**metrics, "intervals": intervals, "threshold": float(threshold), "counts": counts}


def rank_correlation(ratings: ArrayLike, scores: ArrayLike) -> float:
    """Computes Spearman's rank correlation between ratings and scores.

    Args:
        ratings: The readers' mean rating of each nodule. A nodule whose rating is NaN is omitted.
        scores: Each nodule's score.

    Returns:
        The correlation, or 0 if either argument is constant.
    """
    from scipy.stats import spearmanr

    rated = _drop_unrated(ratings, scores)
    return float(spearmanr(*rated).statistic) if rated.size and np.ptp(rated, axis=1).all() else 0.0


def rank_correlation_difference(
    ratings: ArrayLike, scores: ArrayLike, reference: ArrayLike, *, resamples: int = 1000, seed: int = 0
) -> dict[str, Any]:
    """Compares two models' rank correlations by a paired bootstrap.

    Args:
        ratings: The readers' mean rating of each nodule. A nodule whose rating is NaN is omitted.
        scores: The model's score for each nodule.
        reference: The reference model's score for each nodule.
        resamples: Number of bootstrap resamples.
        seed: The random seed.

    Returns:
        The `difference` (model minus reference), its 95% `interval` and its two-sided `p_value`.
    """

    def compute_difference(rated: np.ndarray) -> float:
        return rank_correlation(rated[0], rated[1]) - rank_correlation(rated[0], rated[2])

    rated = _drop_unrated(ratings, scores, reference)
    generators = bootstrap.spawn_generators(resamples, seed)
    samples = [compute_difference(rng.choice(rated, rated.shape[1], axis=1)) for rng in generators]
    return bootstrap.summarize_difference(compute_difference(rated), np.array(samples))


def _drop_unrated(ratings: ArrayLike, *scores: ArrayLike) -> np.ndarray:
    stacked = np.array([ratings, *scores], float)
    return stacked[:, ~np.isnan(stacked[0])]


def _split_by_label(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    y_true, y_score = np.asarray(labels).ravel(), np.asarray(scores, float).ravel()
    if len(y_true) != len(y_score) or np.isnan(y_score).any():
        received = f"{len(y_score)} scores, of which {np.isnan(y_score).sum()} are NaN"
        raise InputError(None, f"scores must have one number for each of the {len(y_true)} labels; received {received}")
    if (classes := np.unique(y_true).tolist()) != [0, 1]:
        raise InputError(None, f"labels must contain both 0 and 1, and no other value; received {classes[:5]}")
    return y_score[y_true == 1], y_score[y_true == 0]


def _rank_scores(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Returns labels and score ranks, because scikit-learn rejects the -inf score of a missed nodule."""
    positives, negatives = _split_by_label(labels, scores)
    ranks = np.unique(np.concatenate([positives, negatives]), return_inverse=True)[1]
    return np.repeat([1, 0], [len(positives), len(negatives)]), ranks


def _bootstrap_aucs(models: list[tuple[np.ndarray, np.ndarray]], resamples: int, seed: int) -> np.ndarray:
    """Returns the (resamples, models) AUCs of each model's (positives, negatives), stratified by class.

    Samples on the same segment of every curve are drawn as a group, so 750,000 negatives cost little more than 1,000.
    """
    from sklearn.metrics import auc

    *classes, segment_counts = zip(*(bootstrap.assign_curve_segments(*scores) for scores in models), strict=True)
    groups = [np.unique(np.ravel_multi_index(segments, segment_counts), return_counts=True) for segments in classes]
    group_segments = [np.unravel_index(group_ids, segment_counts) for group_ids, _ in groups]
    rows = []
    for rng in bootstrap.spawn_generators(resamples, seed):
        weights = [rng.multinomial(sizes.sum(), sizes / sizes.sum()) / sizes.sum() for _, sizes in groups]
        row = []
        for positive_segments, negative_segments, segment_count in zip(*group_segments, segment_counts, strict=True):
            tpr = bootstrap.accumulate_segments(positive_segments, weights[0], segment_count)
            fpr = bootstrap.accumulate_segments(negative_segments, weights[1], segment_count)
            row.append(auc(fpr, tpr))
        rows.append(row)
    return np.round(rows, 12)  # Keeps floating-point error from breaking a tie between models.


def _estimate_proportion(success_count: int, total: int) -> tuple[float | None, list[float] | None]:
    if not total:
        return None, None
    return success_count / total, compute_wilson_interval(success_count / total, total)
