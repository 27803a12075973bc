"""Decodes a detector's output map into detections.

A map has five channels for each of a cell's anchors: the logit of a nodule, the z, y, x offset from the cell's centre
to the nodule's, and the logarithm of its diameter. The last four are in units of the anchor's size.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor, ops


def compute_cell_centres(maps: KerasTensor, cell: int, margin: int = 0) -> KerasTensor:
    """Computes the voxel index of each map cell's centre.

    Args:
        maps: A batch of detection maps. Only the spatial shape is used.
        cell: Side of a cell, in voxels.
        margin: The voxel index at which cell 0 starts.

    Returns:
        The (z, y, x) indices, of shape (depth, height, width, 3).
    """
    axes = [ops.cast(ops.arange(side), "float32") * cell + (margin + (cell - 1) / 2) for side in ops.shape(maps)[1:4]]
    return ops.stack(ops.meshgrid(*axes, indexing="ij"), axis=-1)


@keras.saving.register_keras_serializable("keras_nodules")
class Peaks(keras.layers.Layer):
    """Decodes each cell's highest-scoring anchor to z, y, x, diameter and probability.

    The probability is 0 unless the cell is a local maximum of its 3x3x3 neighbourhood.

    Args:
        cell: Side of a cell, in voxels.
        margin: The voxel index at which cell 0 starts.
        anchors: Anchor sizes, in voxels. By default a cell has one anchor, of size `cell`.
    """

    def __init__(self, cell: int, margin: int = 0, anchors: Sequence[float] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.cell, self.margin, self.anchors = cell, margin, tuple(anchors) or (cell,)

    def call(self, maps: KerasTensor) -> KerasTensor:
        best, *others = (
            ops.concatenate([part[..., :1], part[..., 1:4] * size, ops.exp(part[..., 4:]) * size], axis=-1)
            for part, size in zip(ops.split(maps, len(self.anchors), -1), self.anchors, strict=True)
        )
        for other in others:
            best = ops.where(other[..., :1] > best[..., :1], other, best)
        logits = best[..., :1]
        is_peak = logits >= ops.max_pool(logits, 3, 1, "same")
        centres = compute_cell_centres(maps, self.cell, self.margin)
        # Offsets are clipped so that a tile's halo is bounded.
        positions = centres + ops.clip(best[..., 1:4], -3 * self.cell, 3 * self.cell)
        diameters = ops.clip(best[..., 4:], 0.5, 80)
        return ops.concatenate([positions, diameters, ops.where(is_peak, ops.sigmoid(logits), 0)], axis=-1)
