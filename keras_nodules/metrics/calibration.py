"""Platt scaling: maps a candidate's score to the probability that it is a nodule."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from keras_nodules.metrics.detection import FROC_RATES
from keras_nodules.metrics.estimated_froc import threshold_at

NODULES_PER_SCAN = 1186 / 888  # LUNA16's prevalence. Crops give the nodules' scores, but not their prevalence.
_MIN_SAMPLES_PER_CLASS = 10


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A linear map from a score's logit to its probability's logit. The default is the identity.

    Attributes:
        slope: The factor on the score's logit.
        intercept: The offset.
    """

    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def fit(cls, nodule_scores: ArrayLike, false_positive_scores: Sequence[ArrayLike]) -> Self:
        """Fits the map on the scores above the threshold for the highest of `FROC_RATES`.

        Args:
            nodule_scores: Each nodule's score, or -inf for a missed nodule.
            false_positive_scores: One array of scores per scan.

        Returns:
            The calibration. It is the identity if a class has under ten such scores, or the slope is not positive.
        """
        from sklearn.linear_model import LogisticRegression

        nodules, min_score = np.ravel(nodule_scores), threshold_at(false_positive_scores, max(FROC_RATES))
        positives, negatives = (
            scores[scores >= min_score] for scores in (nodules, np.concatenate(list(false_positive_scores)))
        )
        if min(counts := [len(positives), len(negatives)]) < _MIN_SAMPLES_PER_CLASS:
            return cls()
        weights = np.repeat([NODULES_PER_SCAN * len(false_positive_scores) / len(nodules), 1], counts)
        logits = special.logit(np.clip(np.r_[positives, negatives], 1e-7, 1 - 1e-7))
        regression = LogisticRegression(alpha=0.1).fit(logits[:, None], np.repeat([1, 0], counts), weights)
        return cls(regression.coef_.item(), regression.intercept_.item()) if regression.coef_ > 0 else cls()

    def __call__(self, score: float) -> float:
        """Returns the calibrated probability of `score`. The map is monotonic, and preserves 0 and 1."""
        if self == Calibration():  # A custom detector's scores may lie outside [0, 1], where the logit is undefined.
            return score
        return float(special.expit(self.slope * special.logit(score) + self.intercept))
