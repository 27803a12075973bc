"""Training on reader feedback. The study's scans have nodules at LARGE and SMALL."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from keras_nodules import cad, data, tasks, training, zoo
from keras_nodules.data import augmentation, pipeline
from keras_nodules.tasks import detection_losses
from keras_nodules.training import Fit, Propose, Recipe, negative_mining, sampling, validation

PAGE = (Path(__file__).parents[2] / "docs" / "feedback.md").read_text()
LARGE, SMALL, REJECTED, DISPUTED = (-27, 2, 5), (28, -3, -8), (25, 8, 20), (-30, -9, -21)
HEADER = "seriesuid,coordX,coordY,coordZ,diameter_mm,reader,verdict,malignancy,fully_read\n"


def format_feedback_rows(scan, reader, fully_read, decisions):
    return "".join(
        f"{scan},{x},{y},{z},8,{reader},{verdict},,{fully_read}\n" for (x, y, z), verdict in decisions.items()
    )


@pytest.fixture(scope="module")
def opened_shards(study, tmp_path_factory):
    """Subset 0 is not fully read, and its SMALL was missed by all. Subset 1 is fully read, and 2 has no feedback."""
    directory = tmp_path_factory.mktemp("feedback")
    beside_large = (-27, 2, 11)
    (directory / "readers.csv").write_text(
        HEADER
        + format_feedback_rows("1.2.0", "Ann", "no", {LARGE: "accepted", REJECTED: "rejected", DISPUTED: "accepted"})
        + format_feedback_rows(
            "1.2.0", "Bob", "no", {LARGE: "accepted", beside_large: "rejected", DISPUTED: "rejected"}
        )
        + format_feedback_rows("1.2.1", "Ann", "yes", {LARGE: "accepted", SMALL: "missed", DISPUTED: ""})
        + format_feedback_rows("1.2.1", "Bob", "no", {LARGE: "accepted"})
    )
    candidates = pd.read_csv(study / "candidates.csv")
    candidates[candidates["class"] == 0].to_csv(directory / "candidates.csv", index=False)
    options = {"feedback": [directory / "readers.csv"], "candidates": directory / "candidates.csv"}
    assert data.prepare([study], directory / "shards", **options) == []
    return data.Shards.open(directory / "shards")


@pytest.fixture
def fixed_detections(monkeypatch):
    """Makes every detector return the same four candidates in every scan."""
    rows = np.c_[[LARGE, SMALL, REJECTED, (20, -10, 15)], [8] * 4, [0.9, 0.8, 0.4, 0.2]]
    monkeypatch.setattr(cad, "detect", lambda *_, **__: rows)
    monkeypatch.setattr(cad.Cascade, "detect_candidates", lambda *_: rows)


def test_prepare_converts_decisions_to_labels_and_skips_scans_without_feedback(opened_shards):
    assert opened_shards.subsets == [0, 1]
    (partly_read,), (fully_read,) = opened_shards.select([0]), opened_shards.select([1])
    assert (partly_read.fully_read, fully_read.fully_read) == (False, True)
    assert (partly_read.nodules.tolist(), partly_read.candidates.tolist()) == ([[*LARGE, 8]], [[*REJECTED, 0]])
    assert partly_read.excluded.tolist() == fully_read.excluded.tolist() == [[*DISPUTED, 8]]
    assert (len(fully_read.nodules), len(fully_read.candidates)) == (2, 12)
    fully_read_shards = dataclasses.replace(
        opened_shards, scans=[dataclasses.replace(scan, fully_read=True) for scan in opened_shards]
    )
    assert fully_read_shards.digest != opened_shards.digest


def test_background_and_mined_negatives_require_a_fully_read_scan(opened_shards, fixed_detections):
    partly_read, fully_read = opened_shards.select([0]), opened_shards.select([1])
    assert len(partly_read.sample_background_points(100)) == 0 < len(fully_read.sample_background_points(100))
    assert negative_mining.mine_false_positives(None, partly_read, Propose())[:, 1:].tolist() == [[*REJECTED]]
    assert negative_mining.mine_false_positives(None, fully_read, Propose())[:, 1:].tolist() == [
        [*REJECTED],
        [20, -10, 15],
    ]


def test_detection_metrics_count_false_positives_only_in_fully_read_scans(opened_shards, fixed_detections, caplog):
    metrics = tasks.Detection().compute_metrics(
        validation.build_evaluation_predictor(cad.Detector(None, 1, 0)), opened_shards
    )
    assert (metrics["scans"], metrics["nodules"], metrics["threshold"]) == (1, 3, pytest.approx(0.3))
    metrics = tasks.Detection().compute_metrics(
        validation.build_evaluation_predictor(cad.Detector(None, 1, 0)), opened_shards.select([0])
    )
    assert ("cpm" in metrics, metrics["threshold"], "not calibrated" in caplog.text) == (False, 0.5, True)


@pytest.mark.parametrize(("model", "size", "mosaic"), [("nodule_net", 60, False), ("cmixnet_detector", 40, True)])
def test_detection_loss_penalizes_only_rejected_findings_in_partly_read_scans(opened_shards, model, size, mosaic):
    tiling, augmentation_config = (
        zoo.card(model).tiling,
        dataclasses.replace(augmentation.NO_AUGMENTATION, flip=True, swap=1, shift=3, warp=0.5),
    )
    fit = Fit(learning_rate=(0, 0), size=size, mosaic=mosaic, batch_size=2, augmentation=augmentation_config)

    def count_penalized_cells(negatives):
        """Returns the number of cells whose score the gradient lowers."""
        nodules = opened_shards.collect_points(lambda scan: scan.nodules[: not scan.fully_read])
        dataset = sampling.build_stage_dataset(
            fit, opened_shards, tasks.Detection(), pipeline.Pool(nodules, 1), {"listed": negatives}, seed=0
        )
        patches, targets = next(iter(dataset))
        side = (patches.shape[1] - 2 * tiling.margin) // tiling.cell
        maps = tf.Variable(tf.zeros([2, side, side, side, 5 * max(len(tiling.anchors), 1)]))
        with tf.GradientTape() as tape:
            loss = (detection_losses.compute_anchor_loss if tiling.anchors else detection_losses.compute_heatmap_loss)(
                targets, maps, tiling=tiling
            )
        gradients = tape.gradient(loss, maps).numpy()[..., ::5]
        assert (gradients < 0).any()
        return (gradients > 0).any(axis=-1).sum() / (8 if mosaic else 1)

    def build_points(position, *, fully_read):
        return opened_shards.collect_points(lambda scan: np.array([position], float)[: scan.fully_read == fully_read])

    assert count_penalized_cells(build_points(SMALL, fully_read=False)) == 0
    assert 1 <= count_penalized_cells(build_points(REJECTED, fully_read=False)) <= 20
    assert count_penalized_cells(build_points(REJECTED, fully_read=True)) >= 50


def test_valid_mask_covers_only_the_reviewed_regions(opened_shards):
    partly_read = opened_shards.select([0])
    (sample,) = pipeline.stream_all_samples(partly_read, [pipeline.Pool(np.array([[0.0, *SMALL]]), 0)], size=72)
    (shard,) = partly_read
    positions = shard.get_grid().to_world(
        shard.get_grid().to_index([SMALL]) + np.argwhere(sample["valid"][..., 0]) - 35.5
    )
    assert len(positions) == pytest.approx(np.pi / 6 * 10**3, rel=0.1)
    assert np.linalg.norm(positions - REJECTED, axis=1).max() < 6


def test_prepare_keeps_annotations_alongside_feedback(study, tmp_path):
    (tmp_path / "ann.csv").write_text(
        HEADER + format_feedback_rows("1.2.0", "Ann", "no", {LARGE: "rejected", DISPUTED: "missed"})
    )
    scans, files = [study / "subset0", study / "subset1"], {"annotations": [study / "annotations.csv"]}
    assert data.prepare(scans, tmp_path, feedback=[tmp_path], lung_mask=False, **files) == []
    counts_by_scan = {
        scan.id: (len(scan.nodules), len(scan.candidates), scan.fully_read) for scan in data.Shards.open(tmp_path)
    }
    assert counts_by_scan == {"1.2.0": (3, 0, False), "1.2.1": (2, 0, True)}


def test_prepare_rejects_feedback_that_does_not_match_the_scans(study, tmp_path, run_command):
    def run_prepare(*flags):
        status, _, stderr = run_command("prepare", study / "subset0", "--nolung_mask", f"--output={tmp_path}", *flags)
        return status, stderr.splitlines()[-1]

    file = tmp_path / "ann.csv"
    file.write_text(re.search(r"```csv\n(.*?)```", PAGE, re.DOTALL)[1])
    assert run_prepare() == (2, "error: give --annotations, --feedback or both")
    assert "see --feedback" in run_prepare(f"--annotations={file}")[1]
    assert "ann.csv, line 6: seriesuid must name one of the given scans" in run_prepare(f"--feedback={file}")[1]
    assert not list(tmp_path.glob("*.tfrecord"))
    assert run_prepare(f"--feedback={file}", "--skip_unknown")[0] == 0
    file.write_text(HEADER + format_feedback_rows("1.2.0", "Ann", "no", {LARGE: "", (300, 0, 0): "missed"}))
    assert "ann.csv, line 3: (300, 0, 0) lies outside" in run_prepare(f"--feedback={file}")[1]


@pytest.mark.slow
def test_documented_feedback_commands_fine_tune_a_detector(study, shards, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    Path("scans").symlink_to(study)
    Path("new_scans").symlink_to(study / "subset1")
    recipe = Recipe([Fit(steps=1, learning_rate=(1e-3, 0), batch_size=2)], model_args={"width": 0.25})
    initial_card = training.train("nodule_net", shards, "tiny", recipe=recipe, subsets=[0], validation_subsets=[])
    first, *others = (line.split() for line in re.findall(r"^    keras-nodules (.*)", PAGE, re.MULTILINE))
    fast_flags = {
        "scan": ["--reducer=none", "--malignancy=none", "--meter=none"],
        "train": ["--steps=2", "--batch_size=2"],
    }
    assert run_command(*first, "--detector=tiny", *fast_flags["scan"])[0] == 0

    Path("feedback").mkdir()
    for scan, rows in pd.read_csv("first/candidates.csv").groupby("seriesuid"):
        decisions = {tuple(row): "rejected" for row in rows[["coordX", "coordY", "coordZ"]].to_numpy()[:5]}
        decisions |= {LARGE: "missed", SMALL: "missed"}
        for reader in ("Ann", "Bob"):
            text = format_feedback_rows(scan, reader, "yes" if scan == "1.2.1" else "no", decisions)
            Path(f"feedback/{scan}-{reader}.csv").write_text(HEADER + text)
    for name, *arguments in others:
        arguments = [argument.replace("--init=nodule_net", "--init=tiny") for argument in arguments]
        status, _, stderr = run_command(name, *arguments, *fast_flags.get(name, []))
        assert status == 0, stderr
    card = zoo.card("tuned")
    assert card.init["sha256"] == initial_card.sha256 != card.sha256
    assert ("cpm" in card.figures, card.training_data["scans"]) == (True, 2)
    assert pd.read_csv("second/scans.csv")["threshold"].tolist() == [pytest.approx(card.threshold, abs=1e-4)]
