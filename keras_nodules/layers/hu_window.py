"""Intensity windowing, the first layer of every model."""

from typing import Any

import keras
from keras import KerasTensor, ops

from keras_nodules.errors import UsageError


@keras.saving.register_keras_serializable("keras_nodules")
class HUWindow(keras.layers.Layer):
    """Maps Hounsfield units linearly to [0, 1] and clips them, so that a convolution's zero padding is air.

    It computes in float32 under any precision policy, because bfloat16 cannot distinguish -1000 from -1002.

    Args:
        low: The HU value that maps to 0.
        high: The HU value that maps to 1.

    Raises:
        UsageError: If `low` is not less than `high`.
    """

    def __init__(self, low: float = -1000, high: float = 400, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        if low >= high:
            raise UsageError(f"low must be less than high; received {low=}, {high=}")
        self.low, self.high = low, high

    def call(self, voxels: KerasTensor) -> KerasTensor:
        return ops.clip((voxels - self.low) * (1 / (self.high - self.low)), 0, 1)
