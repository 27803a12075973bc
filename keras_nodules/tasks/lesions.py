"""The task `lesions`: segmentation of lungs, large lesions and opacities on a 3 mm grid."""

import itertools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nodules import zoo
from keras_nodules.data import chest_crops
from keras_nodules.data.chest_synthesis import LESION, OPACITY
from keras_nodules.data.samplers import LesionSampler
from keras_nodules.data.shards import Shards
from keras_nodules.tasks import base
from keras_nodules.tasks.base import EvaluationPredictor, Loss, Metrics, Signatures, Task, Tensors
from keras_nodules.zoo import recipes

_CROSS_ENTROPY_WEIGHT = 4.0
_DICE_WEIGHTS = {LESION: 1.0, OPACITY: 0.2}
_DICE_SMOOTHING = 2000  # In weighted voxels: about one lesion of 25 mm.
_HARD_NEGATIVE_WEIGHT = 4.0
_VALIDATION_CROP_SIZE, _VALIDATION_CROPS_PER_SCAN = 80, 6


@base.register
class Lesions(LesionSampler, Task):
    """Learns a class for each voxel of a chest, from whole scans with synthetic disease."""

    name = "lesions"
    supported_tasks = ("lesions",)
    recipe = recipes.LESION_RECIPE
    supports_mixup = False

    def build_loss(self, network: keras.Model) -> Loss:
        """Returns weighted cross-entropy plus soft Dice."""
        return _compute_loss

    def build_signatures(
        self, network: keras.Model, intermediate_outputs: Mapping[str, Any] | None = None
    ) -> Signatures:
        """Returns the default signature, from a `volume` at 3 mm to the probabilities of its voxels' `classes`."""

        def segment(inputs: Tensors) -> Tensors:
            return {"classes": network(inputs["volume"], training=False)}

        return {base.DEFAULT_SIGNATURE: base.build_signature(segment, volume=(None, None, None, None, 1))}

    def build_warmup_requests(self, card: zoo.Card) -> dict[str, dict[str, np.ndarray]]:
        """Returns the smallest valid volume."""
        return {base.DEFAULT_SIGNATURE: {"volume": base.build_air_volume(recipes.LESION_STRIDE)}}

    def get_contract_fields(self, card: zoo.Card) -> dict[str, Any]:
        """Returns the voxel size, the stride and the names of the classes."""
        geometry = {"spacing_mm": recipes.LESION_GRID_MM, "stride": recipes.LESION_STRIDE}
        return geometry | {"threshold": None, "columns": {"classes": recipes.LESION_CLASSES}}

    def compute_metrics(self, predictor: EvaluationPredictor, shards: Shards) -> Metrics:
        """Returns each class's Dice, pooled over crops of the validation scans with synthetic disease."""
        if not (scan_count := sum(shard.is_whole_scan for shard in shards)):
            return {}
        chests, shapes = chest_crops.read_chests(shards), chest_crops.read_nodule_shapes(shards)
        crops = chest_crops.generate_crops(chests, shapes, size=_VALIDATION_CROP_SIZE, seed=0)
        class_count = len(recipes.LESION_CLASSES)
        confusion = np.zeros(class_count**2, int)
        for crop in itertools.islice(crops, _VALIDATION_CROPS_PER_SCAN * scan_count):
            predictions = predictor.segment(np.rint(crop.voxels).astype(np.int16)).argmax(axis=-1)
            confusion += np.bincount(
                (class_count * crop.labels + predictions)[crop.weights > 0], minlength=class_count**2
            )
        matrix = confusion.reshape(class_count, class_count)
        dice = 2 * matrix.diagonal() / np.maximum(matrix.sum(axis=0) + matrix.sum(axis=1), 1)
        return {"scans": scan_count, "dice": dict(zip(recipes.LESION_CLASSES[1:], dice[1:].tolist(), strict=True))}


def _compute_loss(targets: Tensors, outputs: tf.Tensor) -> tf.Tensor:
    batch_size, class_count = tf.shape(outputs)[0], len(recipes.LESION_CLASSES)
    labels, weights = (tf.reshape(targets[name], [batch_size, -1]) for name in ("labels", "weights"))
    probabilities = tf.unstack(tf.reshape(outputs, [batch_size, -1, class_count]), axis=-1)
    masks = [tf.cast(labels == index, tf.float32) for index in range(class_count)]
    likelihood = tf.add_n([mask * probability for mask, probability in zip(masks, probabilities, strict=True)])
    # Online hard-negative mining: a voxel weighs more, the more confidently it is mistaken for a lesion.
    hardness = 1 + _HARD_NEGATIVE_WEIGHT * tf.stop_gradient((1 - masks[LESION]) * probabilities[LESION])
    loss = -_CROSS_ENTROPY_WEIGHT * tf.reduce_mean(weights * hardness * tf.math.log(likelihood + 1e-12), axis=1)
    for index, dice_weight in _DICE_WEIGHTS.items():
        overlap = tf.reduce_sum(weights * masks[index] * probabilities[index], axis=1)
        total = tf.reduce_sum(weights * (masks[index] + probabilities[index]), axis=1)
        loss += dice_weight * (1 - (2 * overlap + _DICE_SMOOTHING) / (total + _DICE_SMOOTHING))
    return loss
