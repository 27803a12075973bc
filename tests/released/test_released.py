"""Files that users stored with an earlier release must still load, and its models must give the same outputs.

`run` is a directory that 0.2.0 trained for three steps. golden.json has each shipped model's outputs on three spheres,
and a hash of its variables' shapes in order, which is how checkpoints of version 1 identify variables. `custom.keras`
and the model directory `custom` are `build_custom_network`, as 0.3.0 saved it.
"""

import hashlib
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_nodules import data, layers, training, zoo
from keras_nodules.errors import UsageError
from keras_nodules.zoo import serialization

FIXTURE_DIRECTORY = Path(__file__).parent
GOLDEN = json.loads((FIXTURE_DIRECTORY / "golden.json").read_text())
TRAIN_OPTIONS = {"batch_size": 4, "detector": "none", "model_args": {"width": 0.1}, "validation_subsets": []}
CUSTOM_OUTPUTS = [0.384814, 0.384813, 0.384815]
CUSTOM_HASH = "b6e24240149fdc1371497ba861f20537b5478e0d74341ad6b9caf68edd2dfec2"


def build_sphere_patches():
    distance = np.linalg.norm(np.indices((48, 48, 48)) - 23.5, axis=0)
    solid = np.clip(np.array([1.5, 3, 7])[:, None, None, None] - distance + 0.5, 0, 1)
    return (-850 + 880 * solid + np.random.default_rng(0).normal(0, 30, solid.shape))[..., None].astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.names())
def test_shipped_model_reproduces_its_golden_outputs(name):
    model, golden = zoo.load(name), GOLDEN[name]
    outputs = model(build_sphere_patches())
    maxima = {
        key: np.reshape(value, (3, -1)).max(1)
        for key, value in (outputs if isinstance(outputs, dict) else {"output": outputs}).items()
    }
    assert zoo.card(name).weights_hash[:12] == golden["weights"], f"new weights give {maxima}"
    shapes_hash = hashlib.sha256(repr([tuple(variable.shape) for variable in model.variables]).encode()).hexdigest()
    assert zoo.card(name).members or shapes_hash[:12] == golden["variables"]
    for key, expected in golden["highest"].items():
        np.testing.assert_allclose(maxima[key], expected, rtol=2e-3, atol=1e-5, err_msg=key)


def test_card_of_version_1_loads_with_all_its_keys():
    stored, card = (
        json.loads((FIXTURE_DIRECTORY / "run" / zoo.CARD_FILENAME).read_text()),
        zoo.card(FIXTURE_DIRECTORY / "run"),
    )
    assert (stored.pop("format_version"), card.task) == (1, "candidates")
    assert stored.items() <= card.to_dict().items()


@pytest.mark.slow
def test_checkpoint_of_version_1_resumes_with_its_stored_recipe(shards, tmp_path, monkeypatch):
    run = shutil.copytree(FIXTURE_DIRECTORY / "run", tmp_path / "run")
    stored_card = zoo.card(run)
    monkeypatch.setattr(data.Shards, "digest", stored_card.training_data["sha256"])
    monkeypatch.setitem(
        zoo.get_architecture("baseline_cnn").recipes, "short", zoo.get_architecture("nodule_sieve").recipes["short"]
    )
    for changed_option in [{"batch_size": 8}, {"recipe": "paper"}, {"seed": 1}]:
        with pytest.raises(UsageError, match="has a different"):
            training.train("baseline_cnn", shards, run, steps=3, **TRAIN_OPTIONS | changed_option)
    # Without a further step, the weights are those of the checkpoint.
    assert training.train("baseline_cnn", shards, run, steps=3, **TRAIN_OPTIONS).sha256 == stored_card.sha256
    for steps in (4, 5):
        card = training.train("baseline_cnn", shards, run, steps=steps, **TRAIN_OPTIONS)
        assert (card.recipe["steps"], card.recipe["stages"][0]["steps"]) == (steps, 500)
    stored = np.load(run / "checkpoint" / "variables.npz")
    assert [stored[name] for name in stored if "iteration" in name] == [5] and "conv1/kernel#0" in stored


def build_custom_network():
    """Builds a network with a layer from each module whose path differs from that in 0.3.0's files."""
    tree = {"left_children": [1, -1, -1], "right_children": [2, -1, -1], "split_conditions": [0.3, -1.0, 1.0]}
    tree |= dict.fromkeys(["split_indices", "split_type", "default_left"], (0, 0, 0))
    learner = {
        "gradient_booster": {"name": "gbtree", "model": {"trees": [tree]}},
        "objective": {"name": "binary:logistic"},
        "learner_model_param": {"base_score": "0.5"},
    }
    patch = keras.Input((48, 48, 48, 1))
    x = keras.layers.AveragePooling3D(16)(layers.HUWindow()(patch))
    x = keras.layers.Conv3D(5, 1)(x)
    peaks = keras.layers.GlobalMaxPooling3D()(layers.Peaks(16)(x))
    pooled = layers.PositionSensitivePooling(1)(x)
    trees = layers.BoostedTrees(json.dumps({"learner": learner}))(pooled)
    x = keras.layers.Concatenate()([peaks, pooled, trees, layers.MaskDiameter()([x, pooled])])
    x = layers.Features()(keras.layers.UnitNormalization()(x))
    return keras.Model(patch, keras.layers.Dense(1, "sigmoid")(x))


@pytest.mark.parametrize("name", ["custom.keras", "custom"])
def test_load_reads_a_custom_network_with_the_layer_modules_of_0_3_0(name):
    outputs = zoo.load(FIXTURE_DIRECTORY / name)(build_sphere_patches())
    np.testing.assert_allclose(np.ravel(outputs), CUSTOM_OUTPUTS, atol=1e-5)


def test_keras_loads_a_file_with_the_layer_modules_of_0_3_0():
    outputs = keras.saving.load_model(FIXTURE_DIRECTORY / "custom.keras")(build_sphere_patches())
    np.testing.assert_allclose(np.ravel(outputs), CUSTOM_OUTPUTS, atol=1e-5)


def test_compute_architecture_hash_matches_the_checkpoints_of_0_3_0():
    assert serialization.compute_architecture_hash(build_custom_network()) == CUSTOM_HASH
