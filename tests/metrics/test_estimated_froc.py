import json

import numpy as np
import pytest

from keras_nodules import metrics, tables
from keras_nodules.errors import InputError, UsageError


def test_estimated_cpm_of_deeplung_on_the_validation_split(deeplung, real_data):
    cubes, scans = (tables.read_manifest(real_data / "lidc" / name) for name in ("cubes.csv", "scans.csv"))
    crop_source_ids = cubes.loc[cubes["subset"].isin([1, 6]), "source_seriesuid"]
    nodules = metrics.froc(*deeplung, seriesuids=crop_source_ids).nodule_scores
    negatives = deeplung[0][metrics.label_candidates(*deeplung) == 0]
    whole_scan_ids = scans.loc[scans["subset"].isin([1, 6]), "seriesuid"]
    estimate = metrics.estimated_cpm(
        nodules, [negatives.loc[negatives["seriesuid"] == scan, "probability"] for scan in whole_scan_ids]
    )
    assert (estimate["nodules"], estimate["scans"]) == (257, 3)
    assert estimate["cpm"] == pytest.approx(0.864, abs=5e-4)
    assert estimate["interval"][0] < estimate["cpm"] < estimate["interval"][1]


def test_estimated_cpm_requires_a_nodule_to_outscore_the_next_false_positive():
    estimate = metrics.estimated_cpm([0.95, 0.8, 0.1, -np.inf], [[0.9, 0.7], [0.8]], resamples=20)
    assert estimate["sensitivities"] == [0.25, 0.25, 0.25, 0.5, 0.75, 0.75, 0.75]
    assert json.loads(json.dumps(estimate, allow_nan=False)) == estimate


def test_estimated_cpm_averages_among_best_100_over_the_scans():
    assert metrics.estimated_cpm([50.5, 50], [np.arange(150), []], resamples=1)["among_best_100"] == 0.75


def test_estimated_cpm_interval_resamples_nodules_and_scans():
    assert metrics.estimated_cpm([1, -np.inf], [[0]], resamples=200)["interval"] == [0, 1]
    assert metrics.estimated_cpm([1], [[0], [2] * 20], resamples=200)["interval"] == [0, 1]


@pytest.mark.parametrize(("per_scan", "expected_count"), [(0, 0), (0.5, 1), (1, 2), (1.7, 3), (100, 3)])
def test_threshold_at_admits_the_requested_false_positive_count(per_scan, expected_count):
    scans = np.array([[0.9, 0.2], [0.4, 0.6]])
    assert np.sum(scans > metrics.threshold_at(list(scans), per_scan)) == expected_count


def test_threshold_at_is_zero_without_false_positives():
    assert metrics.threshold_at([[], []]) == 0


@pytest.mark.parametrize(("nodules", "scans"), [([], [[1]]), ([np.nan], [[1]]), ([1], []), ([1], [[np.nan]])])
def test_estimated_cpm_rejects_missing_and_nan_scores(nodules, scans):
    with pytest.raises(InputError, match="at least one"):
        metrics.estimated_cpm(nodules, scans)


def test_estimated_cpm_difference_detects_a_gain_despite_overlapping_intervals():
    rng = np.random.default_rng(0)
    nodules, false_positives = rng.normal(2, 1, 200), list(rng.normal(0, 1, (3, 60)))
    better, reference = (nodules + 0.1, false_positives), (nodules, false_positives)
    unpaired = [metrics.estimated_cpm(*scores) for scores in (better, reference)]
    paired = metrics.estimated_cpm_difference(better, reference)
    assert unpaired[0]["interval"][0] < unpaired[1]["cpm"]
    assert paired["difference"] == pytest.approx(unpaired[0]["cpm"] - unpaired[1]["cpm"])
    assert 0 < paired["interval"][0] < paired["difference"] < paired["interval"][1]
    assert paired["p_value"] < 0.01
    assert metrics.estimated_cpm_difference(better, better) == {"difference": 0, "interval": [0, 0], "p_value": 1}
    with pytest.raises(UsageError, match="200 nodules and 3 scans against 200 nodules and 2 scans"):
        metrics.estimated_cpm_difference(better, (nodules, false_positives[:2]))
