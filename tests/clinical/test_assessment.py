import dataclasses
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_nodules import clinical
from keras_nodules.errors import UsageError

BINARY_FEATURES = st.dictionaries(st.sampled_from(clinical.FEATURES[1:]), st.sampled_from([0, 1]))


def compute_index(score=0.5, **features):
    return clinical.assess(score, clinical.Patient(features)).index


def test_index_without_features_is_log_odds_of_imaging_score():
    assert compute_index() == compute_index(age=60) == 0
    assert compute_index(0.8) == pytest.approx(math.log(4), abs=0.005)
    assert -10 < compute_index(0) < compute_index(0.01) < compute_index(0.99) < compute_index(1) < 10


@pytest.mark.parametrize(
    ("name", "low", "high", "difference"),
    [("age", 50, 70, 20 * 0.0391), ("smoking", 0, 1, 0.7917), ("cancer_history", 0, 1, 1.3388)],
)
def test_index_uses_published_coefficient_and_centres_missing_feature(name, low, high, difference):
    assert compute_index(**{name: low}) < compute_index() < compute_index(**{name: high})
    assert compute_index(**{name: high}) - compute_index(**{name: low}) == pytest.approx(difference, abs=0.01)


@pytest.mark.parametrize(
    ("results", "ratio"),
    [
        ({"cyfra_21_1": 1}, 0.43 / 0.11),
        ({"cea": 0}, 0.31 / 0.68),
        ({"cyfra_21_1": 1, "cea": 1, "scc": 1}, 0.43 / 0.11),
        ({"cea": 0, "scc": 0}, 0.20 / 0.67),
        ({"ca_125": 1, "scc": 0}, 0.80 / 0.60),
        ({"nse": 1, "ca_19_9": 1, "progrp": 0}, 1),
        ({"nse": 1, "cea": 0}, 0.31 / 0.68),
        ({"progrp": 1}, 0.84 / 0.05),
    ],
)
def test_index_adds_log_likelihood_ratio_of_single_biomarker(results, ratio):
    assert compute_index(**results) == pytest.approx(math.log(ratio), abs=0.005)


@pytest.mark.parametrize(("reported", "reading"), [("yes", 39), ("no", 39), ("yes", 37)])
def test_assess_lists_reported_and_measured_symptom_once_with_zero_points(read_patients, reported, reading):
    patient = read_patients(f"patient,fever,family_history\nP7,{reported},yes", f"patient,temperature_c\nP7,{reading}")[
        "1.2.3"
    ]
    assessment = clinical.assess(0.5, patient)
    assert [(item.name, item.points) for item in assessment.facts[1:]] == [("family_history", 0), ("fever", 0)]
    assert assessment.facts[-1].value.startswith("yes")
    assert ("reported" in assessment.facts[-1].value) == ((reported, reading) != ("yes", 39))


@pytest.mark.parametrize(
    ("score", "features", "expects_advice"),
    [
        (0.29, {}, False),
        (0.3, {}, True),
        (0.7, {"age": 90, "nse": 1}, True),
        (0.71, {}, False),
        (0.5, {"cea": 1}, False),
    ],
)
def test_assess_advises_biomarkers_for_indeterminate_score_without_result(score, features, expects_advice):
    assert ("ordering biomarker tests" in clinical.assess(score, clinical.Patient(features)).advice) == expects_advice


def test_assess_without_imaging_score_lists_features_and_no_index():
    assessment = clinical.assess(None, clinical.Patient({"age": 80, "cough": 1, "cea": 1}))
    assert assessment.index is None
    assert assessment.to_frame()["name"].tolist() == ["age", "cough", "cea", "advice"]
    assert not any(item.points for item in assessment.facts)
    assert "does not rule out cancer" in str(assessment)


@pytest.mark.parametrize("score", [-0.1, 4, math.nan])
def test_assess_rejects_out_of_range_score(score):
    with pytest.raises(UsageError, match="from 0 to 1"):
        compute_index(score)


@given(st.floats(0, 1), BINARY_FEATURES, st.sampled_from(clinical.FEATURES[1:]))
def test_index_is_monotonic_in_binary_features(score, features, name):
    features.pop(name, None)
    assert (
        compute_index(score, **features, **{name: 0})
        <= compute_index(score, **features)
        <= compute_index(score, **features, **{name: 1})
    )


@given(st.floats(0, 1, width=32), BINARY_FEATURES)
def test_assessment_points_sum_to_index_and_text_implies_no_risk_or_stage(score, features):
    assessment = clinical.assess(np.float32(score), clinical.Patient(features))
    serialized = json.loads(json.dumps(dataclasses.asdict(assessment), allow_nan=False))
    assert serialized["imaging_score"] == score
    points = assessment.to_frame().set_index("name")["points"].dropna()
    assert set(points.index) == {"imaging_score", *features, "index"}
    assert points.pop("index") == pytest.approx(points.sum(), abs=1e-9) == serialized["index"]
    assert "not a probability of cancer" in str(assessment)
    assert not re.search("%|stage|mayo|risk", str(assessment), re.IGNORECASE)


def test_manual_lists_every_column_and_matches_example_output(read_patients):
    manual = (Path(__file__).parents[2] / "docs" / "clinical.md").read_text()
    assert [name for name in clinical.patients.COLUMNS if f"`{name}`" not in manual] == []
    patient = read_patients(*re.findall(r"```csv\n(.*?)```", manual, re.DOTALL))["1.2.1"]
    assert str(clinical.assess(0.62, patient)) in manual
