import pytest

from keras_nodules.metrics.average_precision import compute_precision_recall


@pytest.mark.parametrize(("offset", "diameter", "expected"), [(8, 10, 1), (8.3, 10, 0), (0, 4.7, 1), (0, 4.6, 0)])
def test_prediction_matches_from_an_iou_of_one_tenth(build_table, offset, diameter, expected):
    predictions = build_table("probability", [("a", offset, 1)]).assign(diameter_mm=diameter)
    curve = compute_precision_recall(predictions, build_table("diameter_mm", [("a", 0, 10)]), seriesuids=["a"])
    assert curve.average_precision == expected


def test_duplicate_is_a_false_positive_and_excluded_finding_is_ignored(build_table):
    rows = [("a", 0, 0.9), ("a", 1, 0.8), ("a", 50, 0.7), ("b", 0, 0.6), ("unlisted", 0, 1)]
    nodules = build_table("diameter_mm", [("a", 0, 10), ("b", 0, 10), ("c", 0, 10)])
    predictions = build_table("probability", rows).assign(diameter_mm=10)
    excluded = build_table("diameter_mm", [("a", 50, 10)])
    curve = compute_precision_recall(predictions, nodules, excluded, seriesuids=["a", "b", "c"])
    assert curve.average_precision == pytest.approx((34 + 33 * 2 / 3) / 101)
