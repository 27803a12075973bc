"""Layers that compute a nodule's size and density from its soft segmentation mask."""

import math

import keras
from keras import KerasTensor, ops

SOLID_HU = -300  # The usual threshold for the solid component of a subsolid nodule.


def _compute_sphere_diameter(volume: KerasTensor) -> KerasTensor:
    return ops.power(volume * (6 / math.pi), 1 / 3)


def _compute_top_k_mask(rows: KerasTensor, counts: KerasTensor) -> KerasTensor:
    """Returns 1 at each row's `counts` highest values. Bisection is several times faster than sorting."""
    threshold = ops.min(rows, axis=1, keepdims=True)
    step = ops.max(rows, axis=1, keepdims=True) - threshold
    for _ in range(22):
        step = step / 2
        reaches_count = ops.sum(ops.cast(rows >= threshold + step, rows.dtype), axis=1, keepdims=True) >= counts
        threshold = ops.where(reaches_count, threshold + step, threshold)
    return ops.cast(rows >= threshold, rows.dtype)


@keras.saving.register_keras_serializable("keras_nodules")
class MaskDiameter(keras.layers.Layer):
    """Computes the diameter of the sphere with the mask's volume, times a correction factor.

    Takes `[mask_logits, log_correction]`, the second of shape (n, 1). Returns (n, 1) diameters in mm.
    """

    def call(self, inputs: list[KerasTensor]) -> KerasTensor:
        logits, correction = inputs
        return _compute_sphere_diameter(ops.sum(ops.sigmoid(logits), axis=(1, 2, 3)) + 1) * ops.exp(correction)


@keras.saving.register_keras_serializable("keras_nodules")
class Densitometry(keras.layers.Layer):
    """Computes a nodule's volume, mean HU and solid component diameter from `[voxels_hu, mask_logits, diameter]`.

    The nodule is the voxels with the highest logits, as many as a sphere of `diameter` contains, so an oversegmented
    mask does not dilute the density with lung.
    """

    def call(self, inputs: list[KerasTensor]) -> tuple[KerasTensor, KerasTensor, KerasTensor]:
        voxel_count = math.prod(inputs[0].shape[1:])
        voxels, logits = (ops.reshape(cube, (-1, voxel_count)) for cube in inputs[:2])
        volume = inputs[2] ** 3 * (math.pi / 6)
        mask = _compute_top_k_mask(logits, ops.clip(ops.round(volume), 1, voxel_count))
        density, solid_fraction = (
            ops.sum(values * mask, axis=1, keepdims=True) / ops.sum(mask, axis=1, keepdims=True)
            for values in (voxels, ops.cast(voxels > SOLID_HU, voxels.dtype))
        )
        return volume, density, _compute_sphere_diameter(solid_fraction * volume)
