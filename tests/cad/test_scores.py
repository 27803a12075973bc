"""Tests of a finding's probability and malignancy outputs."""

import dataclasses
import shutil

import numpy as np
import pytest

import keras_nodules
from keras_nodules import cad, ct, metrics, report, tables, zoo
from keras_nodules.zoo import model_directory


def test_detect_candidates_applies_tta_only_above_threshold():
    voxels = np.full((60, 60, 160), -900, np.int16)
    voxels[30, 30, 30], voxels[30, 30, 120] = 90, 1
    rows, patch_maxima = np.array([[30, 30, 30, 5, 0.5], [30, 30, 120, 5, 0.5]]), []

    def score_patches(patches):
        patch_maxima.extend(patches.max(axis=(1, 2, 3, 4)).tolist())
        return patches.max(axis=(1, 2, 3, 4)) / 100

    cascade = cad.Cascade(cad.Detector(lambda volume: rows, 4, 0), score_patches)
    scores = cascade.detect_candidates(ct.Scan(voxels, ct.Grid((0, 0, 0))), None)[:, 4]
    assert (patch_maxima.count(90), patch_maxima.count(1)) == (4, 1)
    assert scores == pytest.approx([1 / (1 + 9**-0.7), 1 / (1 + 99**0.7)])


def test_calibration_changes_probabilities_but_not_findings(tmp_path):
    image, _ = ct.phantom(3, size_mm=(200, 150, 120), nodules=[(-42, 4, 10, 14), (45, -10, -12, 9)])
    card, run_directory = (
        zoo.card(zoo.DEFAULT_REDUCER),
        shutil.copytree(zoo.get_model_directory(zoo.DEFAULT_REDUCER), tmp_path / "uncalibrated"),
    )
    calibration, cascade = metrics.Calibration(**card.cascade["calibration"]), dict(card.cascade)
    del cascade["calibration"]
    model_directory.write_card(dataclasses.replace(card, cascade=cascade), run_directory)
    calibrated, raw = (
        keras_nodules.analyze(image, reducer=reducer) for reducer in (zoo.DEFAULT_REDUCER, run_directory)
    )
    assert [finding.position_mm for finding in calibrated] == [finding.position_mm for finding in raw]
    assert [finding.probability for finding in calibrated.candidates] == [
        calibration(finding.probability) for finding in raw.candidates
    ]
    assert (raw.threshold, calibrated.threshold) == (cascade["threshold"], calibration(cascade["threshold"]))
    assert calibrated.threshold != raw.threshold


def test_analyze_reports_lidc_characteristics_in_table_and_json(real_series):
    findings = keras_nodules.analyze(real_series)
    sphere = keras_nodules.analyze(ct.phantom(nodules=[(45, 5, 0, 14)])[0])[0]
    assert findings[0].spiculation > 2.5 > sphere.spiculation
    assert findings[0].texture > 4 and findings[0].calcification > 5
    ratings = {name: getattr(findings[0], name) for name in tables.LIDC_CHARACTERISTICS}
    assert findings.table().iloc[0][list(ratings)].to_dict() == pytest.approx(ratings, abs=0.05)
    assert report.from_dict(report.to_dict(findings))[0] == findings[0]
