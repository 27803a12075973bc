"""The task of the 3DDCNN: six-class classification and box regression."""

import keras
import tensorflow as tf

from keras_nodules.data.samplers import MulticlassSampler
from keras_nodules.data.shards import Shards
from keras_nodules.layers.position_sensitive import ANCHOR_MM
from keras_nodules.tasks.base import EvaluationPredictor, Loss, Metrics, Tensors, compute_smooth_l1, register
from keras_nodules.tasks.candidates import Candidates
from keras_nodules.tasks.malignancy import Malignancy
from keras_nodules.zoo import introspection


@register
class Multiclass(MulticlassSampler, Candidates):
    """Classifies a patch as background or one of five malignancy levels, and regresses the nodule's box."""

    name = "levels"
    supported_tasks = ("candidates", "malignancy")

    def build_training_model(self, network: keras.Model) -> keras.Model:
        """Returns `network` with all of its named outputs."""
        return keras.Model(network.input, introspection.named_outputs(network))

    def build_loss(self, network: keras.Model) -> Loss:
        """Returns the sum of the classification and box losses."""
        return _compute_loss

    def compute_metrics(self, predictor: EvaluationPredictor, shards: Shards) -> Metrics:
        """Returns the metrics of `Candidates`, and under `malignancy` those of `Malignancy`, if there are any."""
        malignancy = Malignancy().compute_metrics(predictor, shards)
        return super().compute_metrics(predictor, shards) | ({"malignancy": malignancy} if malignancy else {})


def _compute_loss(targets: tf.Tensor, outputs: Tensors) -> tf.Tensor:
    """Returns the six-class cross-entropy, factored into nodule and level, plus smooth L1 on the box."""
    is_nodule, levels, box = tf.split(targets, [1, 5, 4], axis=1)
    loss = keras.losses.binary_crossentropy(is_nodule, outputs["probability"])
    loss += 0.5 * keras.losses.categorical_crossentropy(levels, outputs["classes"][:, 1:] + 1e-12)
    offset_losses = compute_smooth_l1((outputs["box"][:, :3] - box[:, :3]) / ANCHOR_MM)
    size_loss = compute_smooth_l1(tf.math.log(outputs["box"][:, 3] / tf.maximum(box[:, 3], 1)))
    # A MixUp sample has no box, and neither has a positive candidate without a nearby annotation.
    has_box = (is_nodule[:, 0] == 1) & (box[:, 3] > 0) & (tf.norm(box[:, :3], axis=1) < box[:, 3] + 5)
    return loss + tf.where(has_box, 0.5 * (tf.reduce_sum(offset_losses, axis=1) + size_loss), 0.0)
