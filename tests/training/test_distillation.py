import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_nodules import layers, training, zoo
from keras_nodules.errors import UsageError
from keras_nodules.training import trainer
from keras_nodules.training.distillation import Distiller

FAST_OPTIONS = {"steps": 2, "batch_size": 4, "detector": "none", "model_args": {"width": 0.1}}


def build_network(seed, units):
    keras.utils.set_random_seed(seed)
    x = keras.Input((4,))
    features = layers.Features()(keras.layers.BatchNormalization()(keras.layers.Dense(units)(x)))
    return keras.Model(x, keras.layers.Dense(1, "sigmoid")(features))


def test_distiller_trains_the_student_without_labels_and_keeps_the_teacher_frozen():
    student, teacher, x = build_network(0, 8), build_network(1, 5), tf.random.stateless_normal([256, 4], [0, 0])
    initial_weights, optimizer = teacher.get_weights(), keras.optimizers.Adam(0.03)
    optimizer.build(student.trainable_variables)
    distiller = Distiller(student, student, teacher)
    step = trainer.build_train_step(tf.distribute.get_strategy(), distiller, optimizer, lambda _, outputs: 0 * outputs)
    losses = [float(step((x, x))) for _ in range(200)]
    assert losses[-1] < losses[0] / 100
    np.testing.assert_allclose(student(x, training=True), teacher(x), atol=0.02)
    assert all((old == new).all() for old, new in zip(initial_weights, teacher.get_weights(), strict=True))


@pytest.mark.slow
def test_student_card_includes_the_teachers_training_series(shards, tmp_path):
    teacher = training.train("baseline_cnn", shards, tmp_path / "a", subsets=[0], validation_subsets=[], **FAST_OPTIONS)
    split = {"subsets": [2], "validation_subsets": [0]}
    card = training.train("baseline_cnn", shards, tmp_path / "b", teacher=tmp_path / "a", **split, **FAST_OPTIONS)
    assert (card.teacher["sha256"], card.figures) == (teacher.weights_hash, {})
    assert [zoo.has_seen(card, f"1.2.{index}") for index in range(3)] == [True, False, True]
    with pytest.raises(UsageError, match="has a different teacher"):
        training.train("baseline_cnn", shards, tmp_path / "b", **split, **FAST_OPTIONS)


@pytest.mark.parametrize(
    ("model", "teacher", "cause"),
    [
        ("nodule_net", "nodule_sieve", "teacher requires a single network"),
        ("baseline_cnn", "cmixnet", "for candidates"),
    ],
)
def test_train_rejects_a_teacher_for_another_task(model, teacher, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        training.train(model, tmp_path, tmp_path, teacher=teacher)
