import shutil

import numpy as np
import pytest

from keras_nodules import cad, zoo
from keras_nodules.cad import frozen_graph

PATCHES = np.random.default_rng(0).normal(-500, 300, (2, 48, 48, 48, 1)).astype(np.float32)


def test_load_frozen_predictor_uses_cache_and_rebuilds_corrupt_entry(tmp_path, monkeypatch):
    builds, load = [], zoo.load
    expected = load("baseline_cnn")(PATCHES)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setattr(zoo, "load", lambda model: builds.append(model) or load(model))

    def load_and_count_builds():
        outputs = frozen_graph.load_frozen_predictor("baseline_cnn").predict(PATCHES)
        np.testing.assert_allclose(outputs["probability"], expected, atol=1e-4)
        return len(builds)

    assert [load_and_count_builds(), load_and_count_builds()] == [1, 1]
    (cache_path,) = tmp_path.rglob("*.graph")
    cache_path.write_bytes(cache_path.read_bytes()[:-100])
    assert [load_and_count_builds(), load_and_count_builds()] == [2, 2]
    monkeypatch.setenv("KERAS_HOME", str(cache_path))  # A regular file makes the cache directory unwritable.
    assert load_and_count_builds() == 3


def test_load_frozen_predictor_does_not_cache_run_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "home"))
    shutil.copytree(zoo.get_model_directory("baseline_cnn"), tmp_path / "run")
    assert frozen_graph.load_frozen_predictor(tmp_path / "run").predict(PATCHES)["probability"] == pytest.approx(
        zoo.load("baseline_cnn")(PATCHES), abs=1e-4
    )
    assert not (tmp_path / "home").exists()


def test_patch_model_reuses_outputs_of_embedded_measurement_model():
    meter, gbm = cad.view("nodule_meter"), cad.view("cmixnet_gbm")
    meter_outputs = meter.predict(PATCHES)
    enlarged_outputs = meter_outputs | {"diameter_mm": meter_outputs["diameter_mm"] + 20}
    reused_scores, enlarged_scores, recomputed_scores = (
        gbm.predict(PATCHES, outputs_by_digest=outputs_by_digest)["probability"][:, 0]
        for outputs_by_digest in (
            {meter.digest: meter_outputs},
            {meter.digest: enlarged_outputs},
            {"another meter": enlarged_outputs},
        )
    )
    np.testing.assert_allclose([reused_scores, recomputed_scores], [gbm(PATCHES)] * 2, atol=1e-6)
    assert (enlarged_scores > reused_scores + 0.01).all()
