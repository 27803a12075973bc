import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_nodules import metrics, tables
from keras_nodules.errors import InputError, UsageError


def test_froc_matches_the_official_script_on_deeplung(deeplung, real_data):
    summary = metrics.froc(*deeplung, seriesuids=tables.read_seriesuids(real_data / "luna16/seriesuids.csv")).summary()
    assert summary["counts"] == {
        "scans": 888,
        "nodules": 1186,
        "hits": 1136,
        "missed": 50,
        "marks": 55677,
        "marks_after_cap": 52708,
        "false_positives": 46078,
        "on_excluded": 5308,
        "duplicates": 186,
    }
    official = [0.692243, 0.768971, 0.823777, 0.865093, 0.892917, 0.917369, 0.933390]
    assert summary["sensitivities"] == pytest.approx(official, abs=5e-7)
    assert summary["cpm"] == pytest.approx(0.841966, abs=5e-7)
    assert summary["interval"] == pytest.approx([0.815, 0.868], abs=0.005)


def test_froc_counts_hits_duplicates_excluded_and_false_positives(build_table):
    nodules = build_table("diameter_mm", [("a", 0, 10), ("a", 6, 10), ("b", 0, 10), ("unlisted", 0, 10)])
    rows = [("a", 3, 0.8), ("a", -2, 0.1), ("a", 12, 0.95), ("a", 90, 0.9), ("unlisted", 90, 1.0)]
    excluded = build_table("diameter_mm", [("a", 8, 12)])
    froc = metrics.froc(build_table("probability", rows), nodules, excluded, seriesuids=["a", "b", "clean", "a"])
    assert froc.nodule_scores.tolist() == [0.8, 0.8, -np.inf]
    assert [froc.counts[name] for name in ("scans", "false_positives", "on_excluded", "duplicates")] == [3, 1, 1, 1]
    assert froc.compute_sensitivities() == pytest.approx([0, 0] + [2 / 3] * 5)
    assert froc.compute_operating_point(0.8) == {
        "threshold": 0.8,
        "sensitivity": 2 / 3,
        "false_positives_per_scan": 1 / 3,
    }


@pytest.mark.parametrize(
    ("scores", "expected_count"),
    [([0.5] * 100, 100), ([0.5] * 101, 0), (range(150), 100), ([0.9] * 98 + [0.5] * 3, 98)],
)
def test_froc_keeps_only_predictions_above_the_101st_score(build_table, scores, expected_count):
    predictions = build_table("probability", [("a", 50, score) for score in scores])
    froc = metrics.froc(predictions, build_table("diameter_mm", [("a", 0, 5)]), seriesuids=["a"])
    assert froc.counts["marks_after_cap"] == expected_count


@given(st.lists(st.sampled_from([-np.inf, -1, 0, 1, 2]), min_size=1), st.lists(st.integers(-2, 3)), st.integers(1, 9))
def test_compute_sensitivities_interpolates_all_operating_points(nodules, negatives, scan_count):
    nodules, negatives = np.array(nodules, float), np.array(negatives, float)
    froc = metrics.Froc(
        nodules, np.zeros(len(nodules), int), negatives, np.zeros(len(negatives), int), {"scans": scan_count}
    )
    points = [(np.sum(negatives >= score) / scan_count, np.mean(nodules >= score)) for score in range(4, -3, -1)]
    assert froc.compute_sensitivities() == pytest.approx(np.interp(metrics.FROC_RATES, *np.transpose(points)))


def test_bootstrap_sensitivities_resamples_whole_scans_reproducibly(build_table):
    nodules = build_table("diameter_mm", [(scan, x, 5) for scan in "ab" for x in (0, 20)])
    froc = metrics.froc(
        build_table("probability", [("a", 0, 1), ("a", 20, 1)]), nodules, seriesuids=["a", "b", "clean"]
    )
    samples = froc.bootstrap_sensitivities(resamples=200)
    assert set(np.round(samples.ravel() * 6)) == {0, 2, 3, 4, 6}
    assert np.array_equal(samples, froc.bootstrap_sensitivities(resamples=200))
    assert not np.array_equal(samples, froc.bootstrap_sensitivities(resamples=200, seed=1))
    with pytest.raises(UsageError, match="at least 1"):
        froc.summary(resamples=0)


def test_froc_rejects_scans_without_any_nodule(build_table):
    with pytest.raises(InputError, match="needs nodules"):
        metrics.froc(build_table("probability", []), build_table("diameter_mm", [("a", 0, 5)]), seriesuids=["b"])


def test_match_hits_returns_the_nearest_finding_strictly_within_its_radius():
    findings = [[0, 0, 0, 10], [0, 0, 4, 10], [0, 0, -4.5, 0.5]]
    positions = [[3, -4, 0], [3, -3.9, 0], [0, 0, 3], [0, 0, -4], [50, 0, 0]]
    assert tables.match_hits(positions, findings).tolist() == [-1, 0, 1, 0, -1]


def test_match_hits_accepts_empty_inputs():
    assert tables.match_hits([[0, 0, 0]], np.empty((0, 4))).tolist() == [-1]
    assert tables.match_hits(np.empty((0, 3)), [[0, 0, 0, 1]]).shape == (0,)


def test_label_candidates_prefers_a_nodule_to_an_excluded_finding_per_scan(build_table):
    candidates = build_table("note", [("a", 0, ""), ("b", 0, ""), ("a", 4, ""), ("a", 30, "")]).set_axis([9, 2, 2, 5])
    nodules, excluded = build_table("diameter_mm", [("a", 0, 4)]), build_table("diameter_mm", [("a", 0, 10)])
    assert metrics.label_candidates(candidates, nodules, excluded).tolist() == [1, 0, -1, 0]
    assert metrics.label_candidates(candidates, nodules).tolist() == [1, 0, 0, 0]


def test_label_candidates_uses_the_class_column_and_ignores_excluded_negatives(build_table):
    candidates = build_table("class", [("a", 0, 0), ("a", 20, 0), ("a", 20, 1), ("a", 40, 1)])
    nodules, excluded = build_table("diameter_mm", [("a", 0, 4)]), build_table("diameter_mm", [("a", 20, 10)])
    assert metrics.label_candidates(candidates, nodules, excluded).tolist() == [0, -1, 1, 1]
