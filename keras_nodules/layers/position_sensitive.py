"""The classification head of 3DDCNN: position-sensitive pooling, and the decoding of its votes."""

from typing import Any

import keras
import numpy as np
from keras import KerasTensor, ops

from keras_nodules.errors import UsageError

ANCHOR_MM = 10


@keras.saving.register_keras_serializable("keras_nodules")
class PositionSensitivePooling(keras.layers.Layer):
    """Splits a cube of score maps into bins, averages each bin over its own maps, and returns the bins' mean.

    The channels are `bins**3` groups, in the bins' (z, y, x) order. The output has one group's channels.

    Args:
        bins: Number of bins along each axis.

    Raises:
        UsageError: On build, if `bins` does not divide the sides, or `bins**3` the channel count.
    """

    def __init__(self, bins: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bins = bins

    def build(self, input_shape: tuple[int, ...]) -> None:
        if any(side % self.bins for side in input_shape[1:4]) or input_shape[4] % self.bins**3:
            expected = f"multiples of bins={self.bins}, and the channel count a multiple of {self.bins**3}"
            raise UsageError(f"the input sides must be {expected}; received {input_shape[1:]}")

    def call(self, maps: KerasTensor) -> KerasTensor:
        bin_count = self.bins**3
        window = tuple(side // self.bins for side in maps.shape[1:4])
        pooled = ops.average_pool(maps, window, window)  # On JAX, Keras's default for the strides fails.
        pooled = ops.reshape(pooled, (-1, bin_count, bin_count, maps.shape[4] // bin_count))
        return ops.sum(pooled * ops.cast(np.eye(bin_count)[..., None] / bin_count, pooled.dtype), axis=(1, 2))


@keras.saving.register_keras_serializable("keras_nodules")
class Levels(keras.layers.Layer):
    """Decodes (n, 10) votes, for non-nodule, five malignancy levels and a box, into the four `OUTPUTS`.

    `classes` are the six class probabilities, and `probability` is that of any nodule. `malignancy` is the probability
    of levels 4 and 5 plus half that of level 3, given a nodule. `box` is the z, y, x offset from the patch's centre and
    the diameter, in mm.
    """

    OUTPUTS = ("probability", "classes", "malignancy", "box")

    def call(self, votes: KerasTensor) -> tuple[KerasTensor, ...]:
        non_nodule, levels, offsets, size = ops.split(votes, [1, 6, 9], axis=1)
        weighted_levels = ops.softmax(levels) * ops.convert_to_tensor([0, 0, 0.5, 1, 1], self.compute_dtype)
        return (
            ops.sigmoid(ops.logsumexp(levels, axis=1, keepdims=True) - non_nodule),
            ops.softmax(votes[:, :6]),
            ops.sum(weighted_levels, axis=1, keepdims=True),
            ops.concatenate([offsets, ops.exp(size)], axis=1) * ANCHOR_MM,
        )

    def declare_metadata(self) -> dict[str, Any]:
        """Returns the `outputs` field of `NetworkMetadata`."""
        return {"outputs": dict(zip(self.OUTPUTS, self.output, strict=True))}
