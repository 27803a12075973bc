"""Knowledge distillation: a teacher's probabilities and features are a richer training signal than binary labels."""

from typing import Any

import keras
import tensorflow as tf

from keras_nodules.zoo import introspection

_TEMPERATURE = 3.0
_SIMILARITY_LOSS_WEIGHT = 10.0


class Distiller(keras.Model):
    """Returns the outputs of `training_model`, and adds the distillation losses to `losses`.

    Args:
        student: The network in training.
        training_model: `student` with the outputs that the task's loss takes.
        teacher: A trained network for the same task. It is not updated.
    """

    def __init__(self, student: keras.Model, training_model: keras.Model, teacher: keras.Model) -> None:
        super().__init__(autocast=False)
        student_outputs = {"task": training_model.output} | _get_distilled_outputs(student)
        self._student = keras.Model(student.inputs[0], student_outputs)
        teacher_model = keras.Model(teacher.inputs[0], _get_distilled_outputs(teacher))
        # Keras does not track a model inside a closure, so the teacher's weights are not trainable variables.
        self._run_teacher = lambda patches: teacher_model(patches, training=False)
        self.built = True

    def call(self, patches: tf.Tensor, training: bool = False) -> Any:
        """Runs the student and the teacher on `patches`, and returns the outputs of `training_model`."""
        student = self._student(patches, training=training)
        teacher = tf.nest.map_structure(tf.stop_gradient, self._run_teacher(patches))
        student_logits = _compute_logits(student["probability"]) / _TEMPERATURE
        teacher_logits = _compute_logits(teacher["probability"]) / _TEMPERATURE
        self.add_loss(_TEMPERATURE**2 * tf.reduce_mean(_compute_kl_divergence(teacher_logits, student_logits)))
        if "features" in student and "features" in teacher:
            difference = _compute_similarities(student["features"]) - _compute_similarities(teacher["features"])
            self.add_loss(_SIMILARITY_LOSS_WEIGHT * tf.reduce_mean(difference**2))
        return student["task"]


def _get_distilled_outputs(network: keras.Model) -> dict[str, Any]:
    """Returns the `probability` tensor of `network`, and its `features` if it declares them."""
    outputs = {"probability": introspection.named_outputs(network)["probability"]}
    features = introspection.get_network_metadata(network).features
    return outputs if features is None else outputs | {"features": features}


def _compute_logits(probability: tf.Tensor) -> tf.Tensor:
    probability = tf.cast(probability, tf.float32)
    return tf.math.log(probability + 1e-12) - tf.math.log(1 - probability + 1e-7)


def _compute_kl_divergence(target_logits: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns the Kullback-Leibler divergence between two Bernoulli distributions."""
    cross_entropy, targets = tf.nn.sigmoid_cross_entropy_with_logits, tf.sigmoid(target_logits)
    return cross_entropy(targets, logits) - cross_entropy(targets, target_logits)


def _compute_similarities(features: tf.Tensor) -> tf.Tensor:
    """Returns the batch's pairwise similarity matrix (Tung and Mori 2019), whose shape is independent of the width."""
    rows = tf.reshape(tf.cast(features, tf.float32), [tf.shape(features)[0], -1])
    rows = tf.math.l2_normalize(rows - tf.reduce_mean(rows, 0), 1, epsilon=1e-6)
    return rows @ tf.transpose(rows)
