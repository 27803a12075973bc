import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from keras_nodules import metrics
from keras_nodules.metrics import intervals


@given(st.integers(0, 2000), st.integers(1, 2000))
def test_compute_wilson_interval_matches_scipy(first, second):
    for success_count in (first, second):
        expected = stats.binomtest(success_count, first + second).proportion_ci(method="wilson")
        actual = intervals.compute_wilson_interval(success_count / (first + second), first + second)
        assert actual == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(("scan_count", "expected_low"), [(1, 0), (6, 0.610), (200, 0.981)])
def test_perfect_detection_has_an_interval_of_nonzero_width(build_table, scan_count, expected_low):
    rows = [(str(index), 0, 5) for index in range(scan_count)]
    nodules = build_table("diameter_mm", rows)
    summary = metrics.froc(build_table("probability", rows), nodules, seriesuids=nodules["seriesuid"]).summary(
        resamples=20
    )
    estimate = metrics.estimated_cpm([1] * scan_count, [[0]] * scan_count, resamples=20)
    for interval in (summary["interval"], estimate["interval"], *summary["sensitivity_intervals"]):
        assert interval == pytest.approx([expected_low, 1], abs=1e-3)


def test_auc_interval_of_six_positives_covers_the_true_value():
    rng, labels = np.random.default_rng(0), np.repeat([1, 0], [6, 60])
    true_auc = stats.norm.cdf(2.5 / np.sqrt(2))
    scores = rng.normal(2.5 * labels, size=(40, len(labels)))
    low, high = np.transpose([metrics.classification(labels, row, resamples=10)["intervals"]["auc"] for row in scores])
    assert np.mean((low <= true_auc) & (true_auc <= high)) >= 0.95 and low.max() < 0.8


@pytest.mark.parametrize(("scan_count", "low", "p_value"), [(1, -1, 1), (5, -1, 1), (8, 0.351, 2**-7)])
def test_cpm_difference_of_few_scans_is_not_overconfident(build_table, scan_count, low, p_value):
    rows = [(str(index), 0, 5) for index in range(scan_count)]
    nodules, predictions = build_table("diameter_mm", rows), build_table("probability", rows)
    curves = [metrics.froc(table, nodules, seriesuids=nodules["seriesuid"]) for table in (predictions, predictions[:0])]
    result = metrics.cpm_difference(*curves)
    assert (*result["interval"], result["p_value"]) == pytest.approx((low, 1, p_value), abs=1e-3)
