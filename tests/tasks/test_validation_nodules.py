import dataclasses

import pytest

from keras_nodules import cad, data, zoo
from keras_nodules.tasks import validation_nodules


def test_select_unique_nodules_counts_a_duplicate_only_in_its_crop(shards):
    shard_set = data.Shards.open(shards).select([0, 1])
    first, second = shard_set
    crop = dataclasses.replace(first, id="crop", source_seriesuid=first.series, lungs=None, nodules=first.nodules[1:])
    rows = validation_nodules.select_unique_nodules(dataclasses.replace(shard_set, scans=[first, second, crop]))
    assert rows == {first: [0], second: [0, 1], crop: [0]}


def test_get_threshold_never_applies_the_detector_threshold_to_a_fused_score():
    detector, reducer = zoo.card(zoo.DEFAULT_DETECTOR), zoo.card(zoo.DEFAULT_REDUCER)
    assert cad.get_threshold(detector) == detector.threshold
    assert cad.get_threshold(detector, reducer) == reducer.cascade["threshold"]
    tuned_detector = dataclasses.replace(detector, sha256="other", threshold=0.99, cascade=None)
    assert cad.get_threshold(tuned_detector, reducer) == pytest.approx(1 / (1 + 99**-0.3))
    calibrated_detector = dataclasses.replace(
        tuned_detector, cascade={"reducer_sha256": reducer.weights_hash, "threshold": 0.6}
    )
    assert cad.get_threshold(calibrated_detector, reducer) == 0.6
