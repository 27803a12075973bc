"""The two layers with which CACNNID emphasizes the centre of a patch."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor, ops

from keras_nodules.errors import UsageError


@keras.saving.register_keras_serializable("keras_nodules")
class CentralPooling(keras.layers.Layer):
    """Max pooling with small windows at the centre and large windows at the edges.

    Args:
        windows: The window sizes along an axis, in voxels. All three spatial axes use the same sizes.

    Raises:
        UsageError: On build, if an input side differs from `sum(windows)`.
    """

    def __init__(self, windows: Sequence[int] = (4, 3, 2, 1, 1, 1, 1, 1, 1, 2, 3, 4), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.windows = tuple(windows)

    def build(self, input_shape: tuple[int, ...]) -> None:
        if set(input_shape[1:4]) != {sum(self.windows)}:
            raise UsageError(
                f"each input side must equal sum(windows)={sum(self.windows)}; received {input_shape[1:4]}"
            )

    def call(self, x: KerasTensor) -> KerasTensor:
        split_indices = list(itertools.accumulate(self.windows))[:-1]
        for axis in (1, 2, 3):
            parts = ops.split(x, split_indices, axis)
            maxima = [ops.max(part, axis, keepdims=True) if part.shape[axis] > 1 else part for part in parts]
            x = ops.concatenate(maxima, axis)
        return x


@keras.saving.register_keras_serializable("keras_nodules")
class CenterResidual(keras.layers.Layer):
    """Computes `x + center(x)`: adds the central half of a cube, upsampled by a transposed convolution.

    Raises:
        UsageError: On build, if an input side is not a multiple of 4.
    """

    def build(self, input_shape: tuple[int, ...]) -> None:
        sides = input_shape[1:4]
        if any(side % 4 for side in sides):
            raise UsageError(f"each input side must be a multiple of 4; received {sides}")
        self.crop = keras.layers.Cropping3D(tuple(side // 4 for side in sides), dtype=self.dtype_policy)
        self.enlarge = keras.layers.Conv3DTranspose(input_shape[-1], 2, 2, name="enlarge", dtype=self.dtype_policy)
        self.enlarge.build(self.crop.compute_output_shape(input_shape))

    def call(self, x: KerasTensor) -> KerasTensor:
        return x + self.enlarge(self.crop(x))
