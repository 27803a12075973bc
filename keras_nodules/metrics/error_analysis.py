"""The outcome of each nodule and each false positive of an evaluation."""

import dataclasses

import numpy as np
import pandas as pd

from keras_nodules import tables
from keras_nodules.metrics.detection import Froc
from keras_nodules.metrics.subgroups import RESULT_COLUMNS, compute_subgroups


@dataclasses.dataclass(frozen=True)
class ErrorAnalysis:
    """One predictions file's rows of nodules.csv, false_positives.csv and subgroups.csv.

    Attributes:
        nodules: Each nodule's annotation with its `score`, `rank` and whether it is `detected`.
        false_positives: The false positives, in descending score order.
        positives: The rows of `nodules` that the model should detect. Benign nodules are not among them.
    """

    nodules: pd.DataFrame
    false_positives: pd.DataFrame
    positives: pd.DataFrame

    @property
    def subgroups(self) -> pd.DataFrame:
        """The sensitivity in each subgroup of `positives`."""
        return compute_subgroups(self.positives)

    @property
    def misses(self) -> pd.DataFrame:
        """The positives that are not detected: first those without a score, then in ascending score order."""
        return self.positives[self.positives["detected"] == 0].sort_values("score", na_position="first", kind="stable")


def analyze_detections(
    curve: Froc, predictions: pd.DataFrame, nodules: pd.DataFrame, threshold: float
) -> ErrorAnalysis:
    """Lists a detector's outcomes. A `rank` is among the predictions of one scan, from 1.

    Args:
        curve: The result of `froc`.
        predictions: Its predictions.
        nodules: Its annotations, of the evaluated scans only.
        threshold: The lowest score that is `detected`.

    Returns:
        The analysis. `false_positives_per_scan` is the rate at the threshold that just includes a row.
    """
    ranks = predictions.groupby("seriesuid")["probability"].rank(method="min", ascending=False).to_numpy()
    scores, sorted_negatives = predictions["probability"].to_numpy(), np.sort(curve.false_positive_scores)

    def add_outcomes(table: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
        row_scores = np.where(rows >= 0, scores[rows], np.nan)
        rates = (len(sorted_negatives) - np.searchsorted(sorted_negatives, row_scores)) / curve.counts["scans"]
        outcomes = _add_scores(table, row_scores, np.where(rows >= 0, ranks[rows], np.nan), threshold)
        return outcomes.assign(false_positives_per_scan=np.where(rows >= 0, rates, np.nan))

    outcomes = add_outcomes(nodules, curve.nodule_prediction_rows)
    false_positives = predictions.iloc[curve.false_positive_rows].filter(["seriesuid", *tables.SPHERE])
    return ErrorAnalysis(outcomes, _sort_by_score(add_outcomes(false_positives, curve.false_positive_rows)), outcomes)


def analyze_classifications(samples: pd.DataFrame, nodules: pd.DataFrame | None, threshold: float) -> ErrorAnalysis:
    """Lists a classifier's outcomes. A `rank` is among all samples, from 1.

    Args:
        samples: The `seriesuid`, position, `label` and `score` of each sample.
        nodules: For malignancy, the annotations, whose index includes that of `samples`. None for candidates.
        threshold: The lowest score that is `detected`.

    Returns:
        The analysis. The false positives are the negatives that are detected.
    """
    is_positive = samples["label"] == 1
    if nodules is None:
        table = samples.filter(["seriesuid", *tables.POSITION])
    else:
        table = nodules.loc[samples.index].assign(malignant=is_positive.astype(int))
    ranks = samples["score"].rank(method="min", ascending=False)
    outcomes = _add_scores(table, samples["score"].to_numpy(), ranks.to_numpy(), threshold)
    false_positives = _sort_by_score(outcomes[~is_positive & (outcomes["detected"] == 1)])
    return ErrorAnalysis(outcomes[is_positive | (nodules is not None)], false_positives, outcomes[is_positive])


def _add_scores(table: pd.DataFrame, scores: np.ndarray, ranks: np.ndarray, threshold: float) -> pd.DataFrame:
    personal_columns = [name for name in table if tables.is_personal_column(str(name))]
    return table.drop(columns=[*personal_columns, *RESULT_COLUMNS], errors="ignore").assign(
        score=scores, rank=pd.array(ranks, "Int64"), detected=(scores >= threshold).astype(int)
    )


def _sort_by_score(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("score", ascending=False, kind="stable")
