import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from keras_nodules import metrics
from keras_nodules.errors import InputError

SCORES = st.lists(st.sampled_from([-np.inf, -1, 0, 0.5, 1, 2]), min_size=1)


@given(SCORES, SCORES)
def test_compute_auc_equals_the_fraction_of_concordant_pairs(positives, negatives):
    pairs = np.greater.outer(positives, negatives) + np.equal.outer(positives, negatives) / 2
    labels = [True] * len(positives) + [False] * len(negatives)
    assert metrics.compute_auc(labels, positives + negatives) == pytest.approx(pairs.mean())


def test_classification_returns_wilson_intervals():
    result = metrics.classification([1, 1, 1, 0, 0, 0, 0, 0], [0.9, 0.6, 0.1, 0.8, 0.7, 0.55, 0.2, 0.0], threshold=0.6)
    proportions = {"sensitivity": (2, 3), "specificity": (3, 5), "accuracy": (5, 8), "ppv": (2, 4), "npv": (3, 4)}
    for name, (correct, total) in proportions.items():
        assert result[name] == correct / total
        assert result["intervals"][name] == pytest.approx(
            stats.binomtest(correct, total).proportion_ci(method="wilson")
        )


def test_classification_auc_interval_matches_a_naive_bootstrap():
    rng = np.random.default_rng(0)
    classes = rng.normal(1, 1, 40), rng.normal(0, 1, 100)
    aucs = [np.greater.outer(*(rng.choice(scores, len(scores)) for scores in classes)).mean() for _ in range(1000)]
    result = metrics.classification([1] * 40 + [0] * 100, np.concatenate(classes))
    assert result["intervals"]["auc"] == pytest.approx(np.percentile(aucs, [2.5, 97.5]), abs=0.015)


def test_classification_ppv_is_none_without_positive_predictions():
    result = json.loads(json.dumps(metrics.classification([0, 1], [0.1, 0.2], resamples=5), allow_nan=False))
    assert (result["ppv"], result["intervals"]["ppv"], result["auc"]) == (None, None, 1)


@pytest.mark.parametrize(
    ("labels", "scores"), [([1, 1], [0, 1]), ([-1, 0, 1], [0, 1, 2]), ([0, 1], [0, np.nan]), ([0, 1], [0]), ([], [])]
)
def test_compute_auc_rejects_invalid_labels_and_scores(labels, scores):
    with pytest.raises(InputError, match="labels"):
        metrics.compute_auc(labels, scores)


def test_auc_difference_interval_matches_a_naive_paired_bootstrap():
    rng = np.random.default_rng(0)
    labels = np.repeat([1, 0], [40, 100])
    reference = rng.normal(labels, 1)
    scores = reference + rng.normal(0.3 * labels, 0.3)
    differences = []
    for _ in range(1000):
        indices = rng.integers(40, size=40), rng.integers(40, 140, size=100)
        auc, reference_auc = (
            np.greater.outer(values[indices[0]], values[indices[1]]).mean() for values in (scores, reference)
        )
        differences.append(auc - reference_auc)
    result = metrics.auc_difference(labels, scores, reference)
    assert result["interval"] == pytest.approx(np.percentile(differences, [2.5, 97.5]), abs=0.005)
    assert metrics.auc_difference(labels, scores, 2 * scores) == {"difference": 0, "interval": [0, 0], "p_value": 1}


def test_rank_correlation_omits_unrated_nodules():
    ratings, scores = [1, 2, np.nan, 3, 4, 5], [0.1, 0.3, 0.0, 0.2, 0.8, 0.9]
    assert metrics.rank_correlation(ratings, scores) == pytest.approx(0.9)
    assert metrics.rank_correlation([np.nan] * 6, scores) == metrics.rank_correlation([5] * 6, scores) == 0
    paired = metrics.rank_correlation_difference(ratings, np.nan_to_num(ratings), scores, resamples=50)
    assert paired["difference"] == pytest.approx(0.1) and paired["interval"][0] >= 0
