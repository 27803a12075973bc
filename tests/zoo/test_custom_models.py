"""Custom networks in every command."""

import json
import sys
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest
from keras.initializers import Constant

import keras_nodules
from keras_nodules import cad, ct, data, layers, serving, training, zoo
from keras_nodules.errors import InputError, UsageError
from keras_nodules.training import Fit, Recipe
from keras_nodules.zoo import registry, serialization

pytestmark = pytest.mark.slow
TRAIN_OPTIONS = {"steps": 2, "batch_size": 4, "detector": "none", "validation_subsets": []}
PATCHES = np.random.default_rng(0).normal(-500, 300, (2, 48, 48, 48, 1)).astype(np.float32)
MODULE = """
import keras
from keras_nodules import layers

class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x

def net():
    patch = keras.Input((48, 48, 48, 1))
    x = Twice()(keras.layers.GlobalAveragePooling3D()(layers.HUWindow()(patch)))
    return keras.Model(patch, keras.layers.Dense(1, "sigmoid")(x))
"""


def build_classifier(side=48, outputs=1, activation="sigmoid"):
    stack = [layers.HUWindow(), keras.layers.Conv3D(4, 8, 8), layers.Features(pooled=True), keras.layers.Flatten()]
    return keras.Sequential([keras.Input((side, side, side, 1)), *stack, keras.layers.Dense(outputs, activation)])


def build_detector():
    volume = keras.Input((None, None, None, 1))
    x = keras.layers.Conv3D(5, 4, 4)(layers.HUWindow()(volume))
    return keras.Model(volume, layers.DetectionMap(cell=4, stride=4, halo=16)(x))


def test_load_never_imports_a_custom_layer_and_explains_how_to_supply_it(shards, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_twice.py").write_text(MODULE)
    flags = ["--steps=1", "--batch_size=2", "--detector=none", "--validation_subsets=", f"--data={shards}"]
    assert run_command("train", "--model=my_twice:net", *flags, "--output=run")[0] == 2
    assert run_command("train", "--model=my_twice:net", "--task=candidates", *flags, "--output=run")[0] == 0
    layer_class = sys.modules.pop("my_twice").Twice
    with pytest.raises(InputError, match=r"custom object Twice.*--import=MODULE"):
        zoo.load("run")
    assert "my_twice" not in sys.modules
    assert zoo.load("run", custom_objects={"Twice": layer_class})(PATCHES).shape == (2, 1)
    assert run_command("export", "--model=run", "--output=served", "--import=my_twice")[0] == 0
    del sys.modules["my_twice"]


def test_train_resumes_a_registered_builder_with_custom_loss_and_augmentation(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_ARCHITECTURES", dict(zoo.get_architectures()))
    recipe = Recipe(
        [Fit(steps=2, learning_rate=(0.01, 0), batch_size=4)],
        loss=lambda targets, outputs: targets[:, 0] + 0 * outputs[:, 0],
        augment=lambda patches, targets: (patches, 0 * targets + 7),
    )
    zoo.register(task="malignancy", name="mine", short=recipe)(build_classifier)
    for steps in (2, 3):
        card = training.train("mine", shards, tmp_path, steps=steps, validation_subsets=[])
    assert (card.tasks, card.recipe["steps"]) == (["malignancy"], 3)
    assert np.load(tmp_path / "checkpoint" / "history.npz")["rows"][:, 1].tolist() == [7, 7]
    zoo.register(task="malignancy", name="mine", short=recipe)(lambda: build_classifier(activation="hard_sigmoid"))
    with pytest.raises(UsageError, match="has a different architecture"):
        training.train("mine", shards, tmp_path, steps=3, validation_subsets=[])
    monkeypatch.undo()
    assert zoo.load(tmp_path, include_top=False)(PATCHES).shape == (2, 4)
    with pytest.raises(UsageError, match="built-in architectures"):
        zoo.register(task="candidates", name="mp_acnn2")(build_classifier)


def test_custom_detector_trains_and_runs_inference(study, shards, tmp_path):
    card = training.train(build_detector, shards, tmp_path, task="detection", **TRAIN_OPTIONS | {"batch_size": 1})
    assert card.tiling == zoo.Tiling(4, 4, 16)
    scan, options = ct.read(study / "subset1"), {"reducer": None, "malignancy": None, "meter": None, "threshold": 1}
    from_directory, from_network = (
        keras_nodules.analyze(scan, detector=model, **options) for model in (tmp_path, zoo.load(tmp_path))
    )
    assert len(from_directory.candidates) > 10
    assert from_network.candidates[0].probability == pytest.approx(from_directory.candidates[0].probability, abs=1e-4)


def test_keras_file_from_fit_works_in_score_scan_and_export(study, shards, tmp_path, run_command):
    model, file = zoo.load("baseline_cnn"), tmp_path / "tuned.keras"
    assert zoo.card(model) == zoo.card("baseline_cnn")
    model.compile("sgd", "binary_crossentropy")
    model.fit(data.dataset(shards, subsets=[0], batch_size=4, training=True).take(1), verbose=0)
    assert (zoo.card(model).figures, zoo.card(model).seen) == ({}, zoo.card("baseline_cnn").seen)
    model.save(file)

    flags = [f"--model={file}", f"--candidates={study / 'candidates.csv'}", f"--output={tmp_path / 'scored.csv'}"]
    assert run_command("score", study, *flags)[0] == 0
    rows, scan = pd.read_csv(tmp_path / "scored.csv").query("seriesuid == '1.2.1'"), ct.read(study / "subset1")
    expected = model(ct.patches(scan, rows[["coordX", "coordY", "coordZ"]].to_numpy()))
    np.testing.assert_allclose(rows["probability"], np.ravel(expected), atol=1e-4)

    status, stdout, _ = run_command("scan", study / "subset1", f"--reducer={file}", f"--output={tmp_path / 'out'}")
    assert (status, "not calibrated" in stdout, "probability" in stdout) == (0, True, False)
    assert pd.read_csv(tmp_path / "out" / "scans.csv")["seen"].isna().all()
    findings = cad.Cascade(zoo.load("nodule_net"), model)(scan)
    assert pd.read_csv(tmp_path / "out" / "findings.csv")["probability"][0] == pytest.approx(
        findings[0].probability, abs=1e-4
    )
    assert run_command("export", f"--model={file}", f"--output={tmp_path / 'served'}")[0] == 0
    assert json.loads((tmp_path / "served/1/assets.extra/contract.json").read_text())["name"] == "tuned"


def test_train_copies_an_in_memory_network_and_export_accepts_it(shards, tmp_path):
    network = build_classifier()
    before = network(PATCHES)
    training.train(network, shards, tmp_path / "run", learning_rate=1e-9, **TRAIN_OPTIONS)
    np.testing.assert_array_equal(network(PATCHES), before)
    np.testing.assert_allclose(zoo.load(tmp_path / "run")(PATCHES), before, atol=1e-2)
    assert [zoo.has_seen(zoo.card(tmp_path / "run"), uid) for uid in ("1.2.0", "1.2.9")] == [True, None]
    assert (serving.export(network, tmp_path / "served") / "saved_model.pb").is_file()


def test_fine_tuning_preserves_normalization_regularizers_and_dict_outputs(shards, tmp_path):
    patch, normalization = keras.Input((48, 48, 48, 1)), keras.layers.Normalization(axis=None)
    normalization.adapt(PATCHES)
    with serialization.precision_scope(mixed=True):
        x = keras.layers.Conv3D(2, 4, 16, kernel_regularizer="l2", activity_regularizer="l1")(normalization(patch))
        x = layers.Features()(keras.layers.Dropout(0.5)(keras.layers.Flatten()(x)))
        network = keras.Model(patch, {"probability": keras.layers.Dense(1, "sigmoid")(x), "embedding": x})
    network.save(file := tmp_path / "mine.keras")
    options = {"freeze": True, "mixed_precision": True, "learning_rate": 1e-9, "optimizer": "sgd"}
    training.train(None, shards, tmp_path / "run", init=file, **options, **TRAIN_OPTIONS)
    for model in (file, tmp_path / "run"):
        np.testing.assert_allclose(cad.view(model)(PATCHES), np.ravel(network(PATCHES)["probability"]), atol=1e-2)
    assert len(zoo.load(tmp_path / "run").trainable_weights) == 4


def test_subclassed_model_loads_and_calibrates_after_its_script_is_imported(shards, tmp_path, monkeypatch):
    class Scripted(keras.Model):
        __module__ = "__main__"

        def call(self, patch):
            return keras.ops.sigmoid(patch[:, 24, 24, 24] / 100)

    (network := Scripted())(PATCHES)
    network.save(file := tmp_path / "mine.keras")
    with pytest.raises(InputError, match="custom object Scripted"):
        zoo.load(file)
    monkeypatch.setitem(globals(), "Scripted", Scripted)
    card = training.calibrate(file, shards, tmp_path / "calibrated", subsets=[0])
    assert card == zoo.card(tmp_path / "calibrated")
    assert card.figures["auc"] > 0.9
    np.testing.assert_allclose(zoo.load(tmp_path / "calibrated")(PATCHES), network(PATCHES))


def test_incompatible_network_error_gives_the_expected_shape_or_output(shards, tmp_path):
    for call in [
        lambda: cad.Cascade(None, build_classifier(side=32)),
        lambda: training.train(lambda: build_classifier(side=32), shards, tmp_path, task="candidates", **TRAIN_OPTIONS),
        lambda: cad.view("baseline_cnn")(PATCHES[:, :32, :32, :32]),
    ]:
        with pytest.raises(UsageError, match=r"\(48, 48, 48, 1\).*received \(32, 32, 32, 1\)"):
            call()
    with pytest.raises(ValueError, match="48, 48, 48, 1"):
        zoo.load("baseline_cnn").predict(PATCHES[:, :32, :32, :32], verbose=0)
    with pytest.raises(UsageError, match="one probability"):
        zoo.card(build_classifier(outputs=2))


@pytest.mark.filterwarnings("ignore:You are using a softmax")
@pytest.mark.parametrize("initial_output", [0.5, 2])
@pytest.mark.parametrize("activation", ["linear", "softmax", "relu", "tanh", "sigmoid", "hard_sigmoid"])
def test_card_accepts_only_outputs_that_are_probabilities(activation, initial_output):
    logit_layer = keras.layers.Dense(1, kernel_initializer="zeros", bias_initializer=Constant(initial_output))
    head = [logit_layer, keras.layers.Activation(activation), keras.layers.Activation("linear", dtype="float32")]
    network = keras.Sequential([keras.Input((48, 48, 48, 1)), keras.layers.GlobalAveragePooling3D(), *head])
    if "sigmoid" in activation:
        assert zoo.card(network).task == "candidates"
        assert logit_layer.bias.numpy() == initial_output
    else:
        with pytest.raises(UsageError, match="end it in a sigmoid"):
            zoo.card(network)


def test_score_rejects_a_classifier_that_returns_logits(study):
    with pytest.raises(UsageError, match="probabilities from 0 to 1; received 2"):
        cad.score(lambda patches: np.full(len(patches), 2), ct.read(study / "subset1"), [(0, 0, 0)])


def test_loaded_network_rejects_wrong_shapes_and_units_on_every_call():
    network = zoo.load("baseline_cnn")
    expected = network.predict(PATCHES, verbose=0)
    for patches, received in [
        (PATCHES[:, :32, :32, :32], r"the shape \(2, 32, 32, 32, 1\)"),
        (PATCHES[..., 0], r"the shape \(2, 48, 48, 48\)"),
        (np.clip((PATCHES + 1000) / 1400, 0, 1), "values from 0 to 1"),
        ((PATCHES - PATCHES.mean()) / PATCHES.std(), "values from -4"),
    ]:
        for method in (network.predict, network.predict_on_batch, network.fit, network.evaluate):
            with pytest.raises(UsageError, match=rf"\(n, 48, 48, 48, 1\), in Hounsfield units.*received {received}"):
                method(x=patches)
        with pytest.raises(ValueError, match=r"48, 48, 48, 1"):
            network(patches)
    np.testing.assert_allclose(network({"patch": PATCHES}), expected, atol=1e-6)
    assert zoo.card(network) == zoo.card("baseline_cnn")


def test_card_of_changed_weights_has_no_stale_threshold_and_unknown_training_data():
    network = zoo.load("nodule_net")
    assert (zoo.card(network).threshold != 0.5, zoo.has_seen(zoo.card(network), "1.2.3")) == (True, False)
    network.weights[-1].assign_add(np.ones(5))
    assert (zoo.card(network).threshold, zoo.has_seen(zoo.card(network), "1.2.3")) == (0.5, None)


def test_load_rejects_a_keras_file_that_names_code(tmp_path):
    for name, layer_config in {
        "Lambda": {"module": "keras.layers", "class_name": "Lambda", "config": {}},
        "Unimported": {"module": "keras_hub.anything", "class_name": "Unimported", "config": {}},
        "Popen": {"module": "subprocess", "class_name": "Popen", "config": {}},
    }.items():
        with zipfile.ZipFile(tmp_path / "a.keras", "w") as archive:
            archive.writestr(
                "config.json", json.dumps({"class_name": "Sequential", "config": {"layers": [layer_config]}})
            )
        with pytest.raises(InputError, match=name):
            zoo.load(tmp_path / "a.keras")


@pytest.mark.parametrize("name", ["baseline_cnn", "nodule_net", "nodule_meter"])
def test_load_without_top_returns_the_trained_backbone(name):
    backbone, full_weights = zoo.load(name, include_top=False), {v.path: v.numpy() for v in zoo.load(name).weights}
    assert backbone.output.shape[1:] == zoo.build(name, include_top=False).output.shape[1:]
    assert 0 < len(backbone.weights) < len(full_weights)
    assert all((full_weights[variable.path] == variable.numpy()).all() for variable in backbone.weights)


def test_backbone_propagates_its_training_series_to_a_new_model(shards, tmp_path):
    training.train(build_classifier, shards, tmp_path / "first", task="candidates", subsets=[1], **TRAIN_OPTIONS)

    def build_with_new_head():
        backbone = zoo.load(tmp_path / "first", include_top=False)
        return keras.Model(backbone.input, keras.layers.Dense(1, "sigmoid", name="top")(backbone.output))

    assert zoo.has_seen(zoo.card(build_with_new_head()), "1.2.1")
    split = {"subsets": [0], "validation_subsets": [1]}
    card = training.train(build_with_new_head, shards, tmp_path / "second", task="candidates", **TRAIN_OPTIONS | split)
    assert (card.figures, zoo.has_seen(card, "1.2.1")) == ({}, True)
    with pytest.raises(UsageError, match="a part of build_with_new_head trained on 1 scans"):
        training.cross_validate(build_with_new_head, shards, tmp_path / "folds", task="candidates")
