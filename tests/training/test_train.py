import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
import tensorflow as tf

from keras_nodules import data, training, zoo
from keras_nodules.errors import InputError, UsageError
from keras_nodules.tasks import detection_losses as losses
from keras_nodules.training import Fit, Propose, Recipe, trainer

pytestmark = pytest.mark.slow
SMALL_MODEL_FLAGS = ["--model=baseline_cnn", '--model_args={"width": 0.25}', "--batch_size=4", "--detector=none"]


def test_train_resumes_and_writes_a_loadable_model(shards, tmp_path, run_command):
    run = tmp_path / "run"
    status, _, log = run_command("train", *SMALL_MODEL_FLAGS, f"--data={shards}", f"--output={run}", "--steps=3")
    assert (status, "validating on 1 whole scan and 0 crops from subsets [1]" in log) == (0, True)
    first = zoo.card(run)
    status, stdout, log = run_command("train", *SMALL_MODEL_FLAGS, f"--data={shards}", f"--output={run}", "--steps=6")
    assert (status, "resuming at step 3" in log, "AUC" in stdout) == (0, True, True)

    card = zoo.card(run)
    assert (card.recipe["steps"], card.training_data["subsets"]) == (6, [0, 2])
    assert card.sha256 != first.sha256
    assert "1.2." not in json.dumps(card.to_dict()) and str(tmp_path.parent) not in json.dumps(card.to_dict())
    assert zoo.load(run).predict(np.zeros((2, 48, 48, 48, 1)), verbose=0).shape == (2, 1)

    status, _, log = run_command("train", *SMALL_MODEL_FLAGS, f"--data={shards}", f"--output={run}", "--subsets=0")
    assert (status, "has a different data" in log) == (2, True)


def test_train_resumes_after_an_interrupt(shards, tmp_path, monkeypatch):
    recipe = Recipe([Fit(steps=6, learning_rate=(0.01, 0), batch_size=4)], model_args={"width": 0.1})
    progress_values = []

    def get_learning_rate(self, progress):
        progress_values.append(progress)
        if len(progress_values) == 5:
            raise KeyboardInterrupt
        return 0.01

    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Fit, "get_learning_rate", get_learning_rate)
    with pytest.raises(KeyboardInterrupt):
        training.train("baseline_cnn", shards, tmp_path, recipe=recipe, validation_subsets=[])
    with pytest.raises(InputError, match="not a finished training run"):
        zoo.load(tmp_path)
    training.train("baseline_cnn", shards, tmp_path, recipe=recipe, validation_subsets=[])
    assert [round(6 * progress) for progress in progress_values] == [0, 1, 2, 3, 4, 4, 5]


KILL_DURING_CHECKPOINT_SCRIPT = """
import os, signal, sys
import numpy as np
from keras_nodules import cli
from keras_nodules.training import trainer
trainer.CHECKPOINT_SECONDS, save = 0, np.savez
def save_truncated(path, **arrays):
    save(path, **arrays)
    if arrays.get("steps") == 4:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
np.savez = save_truncated
cli.main(sys.argv[1:])
"""


def test_train_restores_optimizer_and_round_after_a_kill_during_a_checkpoint(shards, tmp_path, run_command):
    arguments = ["train", *SMALL_MODEL_FLAGS, f"--data={shards}", f"--output={tmp_path}", "--steps=6", "--rounds=3"]
    arguments += ["--validation_subsets=", "--optimizer=adam"]
    assert (
        subprocess.run([sys.executable, "-c", KILL_DURING_CHECKPOINT_SCRIPT, *arguments]).returncode == -signal.SIGKILL
    )
    status, _, log = run_command(*arguments)
    assert (status, "resuming at step 3" in log) == (0, True)
    # Each round logs its last step, and the optimiser's own count is its only scalar integer.
    assert np.load(tmp_path / "checkpoint" / "history.npz")["rows"][:, 0].tolist() == [2, 4, 6]
    variables = np.load(tmp_path / "checkpoint" / "variables.npz")
    assert [array for array in variables.values() if array.dtype.kind == "i" and not array.ndim] == [6, 6]


def test_train_stops_on_a_non_finite_loss(shards, tmp_path, run_command):
    flags = ["--optimizer=sgd", "--learning_rate=1e30", "--steps=30"]
    status, _, log = run_command("train", *SMALL_MODEL_FLAGS, f"--data={shards}", f"--output={tmp_path}", *flags)
    assert (status, "not finite" in log, (tmp_path / zoo.CARD_FILENAME).exists()) == (1, True, False)


def test_detector_training_with_mining_finds_the_phantom_nodules(study, shards, tmp_path, run_command):
    fit = Fit(
        steps=60,
        learning_rate=(0.02, 0.005),
        batch_size=8,
        negatives={"hard": 1, "background": 1},
        augmentation=data.Augmentation(shift=6),
    )
    recipe = Recipe([fit, Propose(per_scan=5), fit], model_args={"width": 0.5})
    card = training.train("nodule_net", shards, tmp_path / "run", recipe=recipe)
    assert card.figures["cpm"] > 0.7
    assert len(np.load(tmp_path / "run" / "checkpoint" / "negatives-1.npz")["hard"]) == 10
    status, stdout, _ = run_command("scan", study / "subset1", f"--detector={tmp_path / 'run'}", f"--output={tmp_path}")
    assert (status, "finding" in stdout) == (0, True)


def test_heatmap_loss_ignores_padding_and_excluded_findings():
    maps = np.full((4, 8, 8, 8, 5), -20, np.float32)
    maps[:, 2, 2, 2] = 20, 0, 0, 0, np.log(2)
    targets = {"nodules": np.zeros((4, 1, 4), np.float32), "excluded": np.zeros((4, 1, 4), np.float32)}
    targets["valid"] = np.ones((4, 32, 32, 32, 1), bool)
    targets["valid"][1, :12] = False
    targets["excluded"][2] = targets["nodules"][3] = 9.5, 9.5, 9.5, 8
    maps[3, ..., 1:4], maps[3, ..., 4] = 2 - np.moveaxis(np.indices((8, 8, 8)), 0, -1), np.log(2)
    np.testing.assert_allclose(
        losses.compute_heatmap_loss(targets, tf.constant(maps), tiling=zoo.Tiling(4, 4, 0)), [20, 0, 0, 0], atol=1e-3
    )


def test_anchor_loss_targets_the_best_anchor_and_ignores_overlapping_ones():
    maps = np.zeros((4, 8, 8, 8, 3, 5), np.float32)
    maps[..., 0] = -20
    maps[1:, 2, 2, 2, 1] = 20, 0.1, 0, 0, np.log(0.9)
    maps[2, 2, 2, 3, 1, 0] = maps[3, 6, 6, 6, 0, 0] = 20
    nodules = np.float32([[[10.5, 9.5, 9.5, 9]]] * 4)
    targets = {"nodules": nodules, "excluded": 0 * nodules, "valid": np.ones((4, 32, 32, 32, 1), bool)}
    loss = losses.compute_anchor_loss(
        targets, tf.reshape(maps, [4, 8, 8, 8, 15]), tiling=zoo.Tiling(4, 4, 0, 0, (5, 10, 20))
    )
    np.testing.assert_allclose(loss, [10.053, 0, 0, 10], atol=1e-3)


def test_loaded_mp_acnn2_trains_with_compile_and_fit(shards):
    model = zoo.load("mp_acnn2")
    before = model.trainable_weights[0].numpy()
    model.compile("sgd", "binary_crossentropy", run_eagerly=True)
    history = model.fit(data.dataset(shards, subsets=[0, 2], batch_size=4, training=True).take(2), verbose=0).history
    assert np.isfinite(history["loss"]).all()
    assert (model.trainable_weights[0].numpy() != before).any()


def test_train_logs_whole_scans_and_crops_separately_and_explains_skipped_mining(study, shards, tmp_path, run_command):
    crop = sitk.ReadImage(study / "subset0" / "1.2.0.mhd")[21:53, 34:66, 37:69]
    (tmp_path / "subset0").mkdir()
    sitk.WriteImage(crop, tmp_path / "subset0" / "crop.nrrd")
    (annotations := tmp_path / "nodules.csv").write_text(
        "seriesuid,coordX,coordY,coordZ,diameter_mm\ncrop,-27,2,5,12\n"
    )
    assert data.prepare([tmp_path / "subset0"], tmp_path / "crops", annotations=[annotations]) == []
    flags = [
        f"--data={shards}",
        f"--data={tmp_path / 'crops'}",
        f"--output={tmp_path / 'run'}",
        "--validation_subsets=",
    ]
    status, _, log = run_command("train", *SMALL_MODEL_FLAGS, *flags, "--steps=2", "--confident_learning")
    assert status == 0, log
    assert "training on 3 whole scans and 1 crop from subsets [0, 1, 2]" in log
    assert "skipping negative mining (recipe stage ConfidentLearning): it requires 50 training steps" in log


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("mp_acnn3", {"init": "mp_acnn2"}, "model must be omitted or mp_acnn2, .*; received mp_acnn3"),
        (
            None,
            {"init": "mp_acnn2", "model_args": {"width": 1}},
            "model_args must be omitted .*; received {'width': 1}",
        ),
        ("mine.keras", {"init": "mp_acnn2"}, "has its own weights"),
    ],
)
def test_train_names_the_argument_that_conflicts_with_init(model, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        training.train(model, tmp_path, tmp_path, **options)
