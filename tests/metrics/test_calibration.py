import numpy as np
import pytest
from scipy import special

from keras_nodules import metrics
from keras_nodules.metrics.calibration import NODULES_PER_SCAN


def test_fit_recovers_the_true_probability_for_any_crop_count():
    rng = np.random.default_rng(0)
    false_positives = list(special.expit(rng.normal(0, 2, (3000, 6))))
    for crop_count in (4000, 40000):
        calibration = metrics.Calibration.fit(special.expit(rng.normal(4, 2, crop_count)), false_positives)
        # The log of the ratio of these two normal densities is x - 2.
        assert (calibration.slope, calibration.intercept) == pytest.approx(
            (1, np.log(NODULES_PER_SCAN / 6) - 2), abs=0.1
        )
    assert (calibration(0), calibration(1)) == (0, 1)


@pytest.mark.parametrize(
    ("nodules", "false_positives"),
    [([0.9] * 9 + [-np.inf] * 9, [[0.1, 0.2]] * 20), ([0.9] * 20, [[]] * 20), ([0.3] * 20, [[0.3, 0.8]] * 20)],
)
def test_fit_returns_the_identity_for_too_few_or_uninformative_scores(nodules, false_positives):
    assert metrics.Calibration.fit(nodules, false_positives)(0.37) == 0.37
