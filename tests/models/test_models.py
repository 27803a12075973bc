import functools
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_nodules import data, layers, models, tasks, zoo
from keras_nodules.cad import views
from keras_nodules.errors import UsageError
from keras_nodules.training import Fit, sampling

PAPER_PARAMETER_COUNTS = {"mp_acnn1": 43_634_882, "mp_acnn2": 6_006_338, "mp_acnn3": 801_434, "cacnnid": 33_000_000}


@pytest.fixture(scope="module")
def get_batch(shards):
    shard_set, fit = data.Shards.open(shards), Fit(learning_rate=(0, 0), batch_size=4)

    @functools.cache
    def get_first_batch(task):
        positives, negatives = task.build_pools(shard_set, training=True)
        return next(
            iter(sampling.build_stage_dataset(fit, shard_set, task, positives, {"listed": negatives.points}, seed=0))
        )

    return get_first_batch


@pytest.mark.parametrize("name", PAPER_PARAMETER_COUNTS)
def test_builders_default_to_the_papers_parameter_count(name):
    with keras.StatelessScope(initialize_variables=False):
        assert zoo.build(name).count_params() == pytest.approx(PAPER_PARAMETER_COUNTS[name], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.names())
def test_gradient_step_lowers_the_loss_and_keras_file_round_trips(name, get_batch, tmp_path):
    keras.utils.set_random_seed(0)
    model, task = zoo.build(name, width=0.125), tasks.get_task(zoo.get_architecture(name).task)
    patches, targets = get_batch(task)
    training_model = task.build_training_model(model)
    dropout_seeds = [(seed, seed.numpy()) for seed in model.variables if "seed" in seed.name]

    def compute_loss():
        for seed, value in dropout_seeds:
            seed.assign(value)
        return tf.reduce_mean(task.build_loss(model)(targets, training_model(patches, training=True)))

    with tf.GradientTape() as tape:
        initial_loss = compute_loss()
    gradients = tape.gradient(initial_loss, model.trainable_variables)
    assert all(gradient is not None for gradient in gradients)
    # A small step, because a measurement is discontinuous where a voxel enters the mask.
    norm = tf.linalg.global_norm(gradients)
    learning_rate = 1e-3 * initial_loss / norm**2
    for variable, gradient in zip(model.trainable_variables, gradients, strict=True):
        variable.assign_sub(learning_rate * gradient)
    assert float((initial_loss - compute_loss()) / initial_loss) == pytest.approx(
        1e-3, rel=0.5
    )  # The first-order prediction.

    model.save(tmp_path / "model.keras")
    restored = keras.saving.load_model(tmp_path / "model.keras")
    keras.tree.map_structure(
        functools.partial(np.testing.assert_allclose, atol=1e-6), restored(patches), model(patches)
    )


def test_cmixnet_builders_have_table_3_shapes_and_30_blocks():
    with keras.StatelessScope(initialize_variables=False):
        detector, classifier = models.cmixnet_detector(), models.cmixnet()
    stages = [detector.get_layer(f"stage{index}_2_link").output.shape[-1] for index in range(1, 7)]
    assert stages == [48, 72, 96, 120, 152, 248]
    assert [detector.get_layer(f"up{index}_join").output.shape[-1] for index in (5, 6)] == [216, 224]
    assert detector.compute_output_shape((1, 96, 96, 96, 1)) == (1, 24, 24, 24, 15)
    assert sum(isinstance(layer, layers.MixedLink) for layer in classifier.layers) == 30


def test_mrpn_and_3ddcnn_have_the_papers_outputs_and_depths():
    with keras.StatelessScope(initialize_variables=False):
        detector, classifier = models.mrpn(), models.dcnn3d()
    assert [output.shape[-1] for output in detector.get_layer("proposals").outputs] == [14, 28]
    assert sum(type(layer) is keras.layers.Conv3D for layer in detector.get_layer("vgg16").layers) == 13
    assert sum(isinstance(layer, keras.layers.Add) for layer in classifier.layers) == 33
    shapes = {name: output.shape[1] for name, output in models.named_outputs(classifier).items()}
    assert shapes == {"probability": 1, "classes": 6, "malignancy": 1, "box": 4}


def test_mp_acnn2_has_16_blocks_per_path_and_returns_features_without_top():
    model = models.mp_acnn2(width=0.25, include_top=False)
    add_layer_paths = [layer.name[:3] for layer in model.layers if isinstance(layer, keras.layers.Add)]
    assert [add_layer_paths.count(path) for path in ("p16", "p32", "p48")] == [16] * 3
    assert model.output_shape == (None, 216)


def test_single_patch_model_ignores_voxels_outside_its_crop():
    model = models.mp_acnn3(width=0.25, patches=[16], attention=False)
    patches = np.float32(np.random.default_rng(0).uniform(-1000, 400, (3, 48, 48, 48, 1)))
    patches[1, 16:32, 16:32, 16:32] = patches[0, 16:32, 16:32, 16:32]
    first, same_centre, other = np.ravel(model(patches))
    assert first == same_centre != other
    with pytest.raises(UsageError, match="attention gates"):
        views.attention_maps(model, patches)


def test_mp_afnet_shares_member_weights_and_exposes_their_attention():
    members = [models.mp_acnn1(width=0.05, patches=[16]), models.mp_acnn3(width=0.25, patches=[32, 48])]
    fusion = models.mp_afnet(members=members)
    assert {id(weight) for weight in fusion.weights} == {id(weight) for member in members for weight in member.weights}
    maps = views.attention_maps(fusion, np.zeros((2, 48, 48, 48, 1), np.float32))
    assert set(maps) == {"mp_acnn1/p16_gate", "mp_acnn3/p32_gate", "mp_acnn3/p48_gate"}
    assert all(alpha.shape == (2, 8, 8, 8) and 0 < alpha.min() <= alpha.max() < 1 for alpha in maps.values())


@pytest.mark.parametrize("options", [{"width": 0}, {"patches": [24]}, {"depth": 3}])
def test_build_rejects_invalid_options_with_the_received_value(options):
    with pytest.raises(UsageError, match="received"):
        zoo.build("mp_acnn3", **options)


JAX_PROGRAM = """
import sys, keras, numpy as np
from keras_nodules import zoo
from keras_nodules.zoo import introspection
model_args = {"3ddcnn": {"depth": 26}} | dict.fromkeys(zoo.get_architecture("mp_afnet").members, {"patches": [32]})
import jax
for name in zoo.get_architectures():
    with keras.StatelessScope(initialize_variables=False):
        model = zoo.build(name, width=0.125, **model_args.get(name, {}))
    model = keras.Model(model.input, introspection.named_outputs(model))
    parts = model.trainable_variables, model.non_trainable_variables
    shapes = [[jax.ShapeDtypeStruct(v.shape, v.dtype) for v in part] for part in parts]
    outputs, _ = jax.eval_shape(model.stateless_call, *shapes, np.zeros((2, 48, 48, 48, 1), "float32"))
    assert {len(output) for output in outputs.values()} == {2}, name
    print(name)
print(*np.ravel(zoo.load("baseline_cnn")(np.zeros((1, 48, 48, 48, 1), "float32"))))
"""


@pytest.mark.slow
def test_every_architecture_runs_on_jax():
    stdout = subprocess.check_output(
        [sys.executable, "-c", JAX_PROGRAM], env=os.environ | {"KERAS_BACKEND": "jax"}, text=True
    )
    *names, probability = stdout.split()
    assert sorted(names) == zoo.names()
    assert float(probability) == pytest.approx(
        np.ravel(zoo.load("baseline_cnn")(np.zeros((1, 48, 48, 48, 1))))[0], abs=1e-4
    )
