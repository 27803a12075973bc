import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
import xgboost

from keras_nodules import cad, ct, training, zoo
from keras_nodules.training import Fit, Recipe, trainer
from keras_nodules.zoo import recipes, registry

pytestmark = pytest.mark.slow
SMALL_MODEL_FLAGS = ["--model=baseline_cnn", '--model_args={"width": 0.25}']
FAST_FLAGS = ["--steps=2", "--batch_size=4", "--detector=none"]


def test_fine_tuning_keeps_a_frozen_backbone_and_inherits_training_series(shards, tmp_path, run_command):
    first, second = tmp_path / "first", tmp_path / "second"
    common = [f"--data={shards}", *FAST_FLAGS]
    assert (
        run_command("train", *SMALL_MODEL_FLAGS, *common, f"--output={first}", "--subsets=0", "--validation_subsets=")[
            0
        ]
        == 0
    )
    flags = [f"--init={first}", "--freeze", "--subsets=2", "--validation_subsets=0,1", "--learning_rate=0.1"]
    status, stdout, log = run_command("train", *common, *flags, f"--output={second}")
    assert (status, "validation metrics before fine-tuning: AUC" in log, "AUC" in stdout) == (0, True, True)
    assert "1 validation scans are skipped" in log
    assert [zoo.has_seen(zoo.card(second), f"1.2.{index}") for index in range(3)] == [True, False, True]
    old, new = (np.load(run / zoo.WEIGHTS_FILENAME) for run in (first, second))
    assert {name.split("/")[0] for name in old if (old[name] != new[name]).any()} == {"dense1", "dense2", "probability"}


def test_early_stopping_restores_the_best_weights_and_logs_the_losses(shards, tmp_path, monkeypatch):
    validation_losses, weights = iter([3, 1, 2, 2, 0]), []

    def build_validation_function(self, fit):
        return lambda: weights.append(self._network.get_weights()[-1]) or next(validation_losses)

    monkeypatch.setattr(trainer.Trainer, "_build_validation_function", build_validation_function)
    recipe = Recipe([Fit(steps=20, learning_rate=(0.01, 0), batch_size=4)], model_args={"width": 0.1})
    for _ in range(2):
        assert training.train("baseline_cnn", shards, tmp_path, recipe=recipe, patience=2).recipe["steps"] == 4
        assert zoo.load(tmp_path).get_weights()[-1] == weights[1] != weights[3]
    events = tf.data.TFRecordDataset(sorted(map(str, (tmp_path / "logs").iterdir()))).as_numpy_iterator()
    tags = [value.tag for event in events for value in tf.compat.v1.Event.FromString(event).summary.value]
    assert (tags.count("validation_loss"), (tmp_path / "curves.png").is_file()) == (4, True)


@pytest.mark.parametrize("flag", ["--mixed_precision", "--xla"])
def test_gpu_options_also_train_on_a_cpu(flag, shards, tmp_path, run_command):
    assert (
        run_command(
            "train", *SMALL_MODEL_FLAGS, *FAST_FLAGS, f"--data={shards}", f"--output={tmp_path}", "--patience=5", flag
        )[0]
        == 0
    )
    assert np.isfinite(np.load(tmp_path / "checkpoint" / "history.npz")["rows"]).all()
    assert zoo.load(tmp_path).dtype_policy.name == "float32"


def test_train_fits_a_boosted_model_with_clinical_features(study, shards, tmp_path, run_command, monkeypatch):
    (tmp_path / "patients.csv").write_text("seriesuid,age,smoking\n1.2.0,70,yes\n1.2.1,,no\n")
    run, clinical = tmp_path / "run", f"--clinical={tmp_path / 'patients.csv'}"
    flags = ['--model_args={"width": 0.125}', "--steps=1", "--batch_size=2", clinical]
    assert run_command("train", "--model=cmixnet_gbm", f"--data={shards}", f"--output={run}", *flags)[0] == 0
    card, model = zoo.card(run), zoo.load(run)
    assert (card.training_data["patients"], zoo.card(run / "cmixnet").training_data["patients"]) == (2, 1)
    assert card.input["clinical"] == ["age", "smoking"]

    inputs = [ct.patches(ct.read(study / "subset1"), [(-27, 2, 5), (28, -3, -8)]), np.float32([[np.nan, 0], [70, 1]])]
    features = zoo.load(run, include_top=False)(inputs)
    expected = xgboost.Booster(model_file=run / zoo.BOOSTER_FILENAME).predict(xgboost.DMatrix(np.array(features)))
    np.testing.assert_allclose(model(inputs)[:, 0], expected, atol=1e-5)

    status, stdout, _ = run_command("scan", study, f"--malignancy={run}", clinical, f"--output={tmp_path}")
    assert (status, "already in the imaging score" in stdout, "trained on this scan" in stdout) == (0, True, True)
    assert "Malignancy is readers' suspicion, not pathology." in stdout

    monkeypatch.setattr(trainer.Trainer, "run_stages", lambda _: None)
    tuned = training.train(None, shards, tmp_path / "tuned", init=run, labels="pathology", validation_subsets=[])
    assert (tuned.members, tuned.init["sha256"], tuned.labels) == (card.members, card.sha256, "pathology")
    assert zoo.card(tmp_path / "tuned" / "cmixnet").init["sha256"] == card.members["cmixnet"]
    assert "| malignancy labels | pathology |" in (tmp_path / "tuned" / "README.md").read_text()


def test_freeze_supports_features_that_do_not_feed_the_output(shards, tmp_path):
    fast_options = {"steps": 1, "batch_size": 2, "detector": "none", "validation_subsets": []}
    training.train("3ddcnn", shards, tmp_path / "first", model_args={"width": 0.02, "depth": 26}, **fast_options)
    training.train(
        None, shards, tmp_path / "second", init=tmp_path / "first", freeze=True, learning_rate=1, **fast_options
    )
    old, new = (np.load(tmp_path / run / zoo.WEIGHTS_FILENAME) for run in ("first", "second"))
    assert {name.split("/")[0] for name in old if (old[name] != new[name]).any()} == {"score_maps"}


def test_fusion_copies_zoo_members_or_trains_them_with_the_paper_recipe(shards, tmp_path, monkeypatch):
    training.train("mp_afnet", shards, tmp_path / "short", validation_subsets=[])
    members = zoo.get_architecture("mp_afnet").members
    assert [zoo.card(tmp_path / "short" / name).weights_hash for name in members] == [
        zoo.card(n).weights_hash for n in members
    ]

    monkeypatch.setattr(trainer.Trainer, "run_stages", lambda _: None)
    model_args = {"width": 0.02, "patches": [16]}
    training.train("mp_afnet", shards, tmp_path / "paper", recipe="paper", model_args=model_args, validation_subsets=[])
    cards = [zoo.card(tmp_path / "paper" / name) for name in members]
    assert [(card.recipe["optimizer"], card.model_args) for card in cards] == [("sgd", model_args)] * 3
    assert zoo.card(tmp_path / "paper").members == {card.architecture: card.weights_hash for card in cards}


@pytest.mark.parametrize("uses_init", [True, False])
def test_fusion_fine_tunes_its_members_with_the_learning_rate(uses_init, shards, tmp_path, monkeypatch):
    def build_member():
        patch = keras.Input((48, 48, 48, 1))
        return keras.Model(patch, keras.layers.Dense(1, "sigmoid")(keras.layers.GlobalMaxPooling3D()(patch / 1000)))

    monkeypatch.setattr(registry, "_ARCHITECTURES", dict(zoo.get_architectures()))
    recipe = Recipe(
        [Fit(steps=1, learning_rate=(0.01, 0), batch_size=2, augmentation=recipes.FLIP_AUGMENTATION)], optimizer="sgd"
    )
    zoo.register(task="candidates", name="member", short=recipe)(build_member)
    fusion = dataclasses.replace(zoo.get_architecture("mp_afnet"), members=("member",))
    registry._ARCHITECTURES["mp_afnet"] = fusion
    options = training.Options(validation_subsets=[])
    initial = training.train("mp_afnet", shards, tmp_path / "first", options, recipe=Recipe([], member_recipe="short"))
    start = {"init": tmp_path / "first"} if uses_init else {"members": [tmp_path / "first" / "member"]}
    tuned = training.train("mp_afnet", shards, tmp_path / "tuned", options, learning_rate=0.5, **start)
    member = zoo.card(tmp_path / "tuned" / "member")
    assert member.init["sha256"] == initial.members["member"] != member.sha256 == tuned.members["member"]
    assert member.recipe["stages"][0]["learning_rate"] == [0.5, 0]


def test_train_preserves_untracked_files_and_reports_an_unwritable_directory(shards, tmp_path, run_command):
    (tmp_path / "curves.png").write_text("mine")
    status, _, stderr = run_command(
        "train", *SMALL_MODEL_FLAGS, *FAST_FLAGS, f"--data={shards}", f"--output={tmp_path}"
    )
    assert (status, "curves.png" in stderr, [path.name for path in tmp_path.iterdir()]) == (2, True, ["curves.png"])
    status, _, stderr = run_command(
        "train", *SMALL_MODEL_FLAGS, *FAST_FLAGS, f"--data={shards}", f"--output={tmp_path}/curves.png/run"
    )
    assert (status, "curves.png" in stderr.splitlines()[-1], "on the CPU" in stderr) == (1, True, True)


def test_calibrate_keeps_the_weights_and_stores_a_threshold_per_false_positive_rate(shards, tmp_path, run_command):
    status, stdout, stderr = run_command(
        "calibrate", "--model=baseline_cnn", f"--data={shards}", f"--output={tmp_path}", "--subsets=1"
    )
    assert (status, "which alone has" in stdout, "from 2 nodules and 1 scan" in stdout) == (0, True, True)
    assert "NOT calibrated" in stderr and "data has 2 nodules" in stderr
    detector, card = zoo.card(zoo.DEFAULT_DETECTOR), zoo.card(tmp_path)
    scores = card.cascade["false_alarm_scores"]
    assert (card.weights_hash, cad.get_threshold(detector, card)) == (
        zoo.card("baseline_cnn").weights_hash,
        card.cascade["threshold"],
    )
    for rate in (0, 1, 4):
        assert sum(score >= cad.get_threshold(detector, card, rate) for score in scores) == rate
