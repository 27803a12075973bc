"""The nodule measurement task."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nodules import clinical, zoo
from keras_nodules.data.samplers import MeasurementSampler
from keras_nodules.data.shards import Shards
from keras_nodules.metrics.subgroups import CALCIFICATION_LIMIT, TEXTURE_LIMITS
from keras_nodules.tasks import validation_nodules
from keras_nodules.tasks.base import EvaluationPredictor, Loss, Metrics, Task, Tensors, compute_smooth_l1, register
from keras_nodules.zoo import recipes


@register
class Measurement(MeasurementSampler, Task):
    """Predicts a nodule's segmentation mask, diameter and type."""

    name = "measurement"
    supported_tasks = ("measurement",)
    recipe = recipes.MEASUREMENT_RECIPE
    supports_mixup = False

    def build_loss(self, network: keras.Model) -> Loss:
        """Returns the weighted sum of the mask, diameter and type losses."""
        return _compute_loss

    def get_contract_fields(self, card: zoo.Card) -> dict[str, Any]:
        """Returns the column names of `types`. A measurement model has no threshold."""
        return {"threshold": None, "columns": {"types": clinical.TYPES}}

    def compute_metrics(self, predictor: EvaluationPredictor, shards: Shards) -> Metrics:
        """Evaluates the diameters and the types.

        Args:
            predictor: The measurement model.
            shards: The validation shards.

        Returns:
            The nodule count, the diameter error, and the confusion matrix of the types, with a row per reference type.
        """
        targets, outputs = validation_nodules.predict_nodules(predictor, shards)
        errors = outputs["diameter_mm"][:, 0] - targets[:, 0]
        types, confusion_matrix = _derive_types(targets[:, 1:]).numpy(), np.zeros([len(clinical.TYPES)] * 2, int)
        np.add.at(confusion_matrix, (types[types >= 0], outputs["types"][types >= 0].argmax(axis=1)), 1)
        return {
            "nodules": len(errors),
            "diameter_error_mm": {
                "median": float(np.median(np.abs(errors))),
                "90th_percentile": float(np.quantile(np.abs(errors), 0.9)),
                "bias": float(np.median(errors)),
            },
            "types": dict(zip(clinical.TYPES, confusion_matrix.tolist(), strict=True)),
        }


def _compute_loss(targets: Tensors, outputs: Tensors) -> tf.Tensor:
    """Returns smooth L1 on the log diameter, plus cross-entropy on the type and the mask where they are labelled."""
    border = (targets["mask"].shape[1] - outputs["mask"].shape[1]) // 2
    mask, voxel_axes = targets["mask"][:, *[slice(border, -border or None)] * 3], (1, 2, 3, 4)
    cross_entropy = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(mask, outputs["mask"]), voxel_axes)
    volume = tf.reduce_sum(mask, voxel_axes)
    # Normalized by volume, so that large nodules do not dominate.
    mask_loss = tf.where(volume > 0, cross_entropy / (volume + 200), 0.0)
    diameter_loss = compute_smooth_l1(
        tf.math.log(outputs["diameter_mm"][:, 0] / targets["nodules"][:, 0, 3]), beta=0.03
    )
    types = tf.one_hot(_derive_types(targets["ratings"]), len(clinical.TYPES))
    return mask_loss + 3 * diameter_loss + 0.3 * keras.losses.categorical_crossentropy(types, outputs["types"])


def _derive_types(ratings: tf.Tensor | np.ndarray) -> tf.Tensor:
    """Maps rows of `Shard.get_ratings` to indices in `clinical.TYPES`, or to -1 without a texture rating."""
    types = tf.fill(tf.shape(ratings)[:1], -1)
    for name, limit in TEXTURE_LIMITS.items():
        types = tf.where(ratings[:, 1] < limit, clinical.TYPES.index(name), types)
    return tf.where(ratings[:, 2] < CALCIFICATION_LIMIT, clinical.TYPES.index("calcified"), types)
