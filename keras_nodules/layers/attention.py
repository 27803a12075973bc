"""The additive attention gate of the MP-ACNN paper."""

from typing import Any

import keras
from keras import KerasTensor, ops

from keras_nodules.errors import UsageError


@keras.saving.register_keras_serializable("keras_nodules")
class AttentionGate(keras.layers.Layer):
    """Additive attention gate, equations 7 and 8 of the MP-ACNN paper.

    Takes the features `x` and the gating signal `g`, which may be coarser than `x` by an integer factor on each axis.
    Returns `x * alpha` and `alpha = sigmoid(psi(relu(W_x x + W_g g + b_g)) + b_psi)`.

    Args:
        filters: Number of intermediate channels.
        shown: Whether reports draw this gate's `alpha`. It must then have 8x8x8 cells on the central 32 voxels.

    Raises:
        UsageError: On build, if the spatial shape of `g` does not divide that of `x`.

    Example:
        >>> gated, alpha = AttentionGate(32)([features, deeper_features])
    """

    def __init__(self, filters: int, shown: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters, self.shown = filters, shown
        self.w_x = keras.layers.Conv3D(filters, 1, use_bias=False, name="w_x", dtype=self.dtype_policy)
        self.w_g = keras.layers.Conv3D(filters, 1, name="w_g", dtype=self.dtype_policy)
        self.psi = keras.layers.Conv3D(1, 1, activation="sigmoid", name="psi", dtype=self.dtype_policy)

    def build(self, input_shape: list[tuple[int, ...]]) -> None:
        x_shape, g_shape = input_shape
        factors, remainders = zip(*map(divmod, x_shape[1:4], g_shape[1:4]), strict=True)
        if any(remainders):
            raise UsageError(f"the spatial shape of g must divide that of x, {x_shape[1:4]}; received {g_shape[1:4]}")
        self.enlarge = keras.layers.UpSampling3D(factors, dtype=self.dtype_policy)
        self.w_x.build(x_shape)
        self.w_g.build(g_shape)
        self.psi.build((*x_shape[:-1], self.filters))

    def call(self, inputs: list[KerasTensor]) -> tuple[KerasTensor, KerasTensor]:
        x, g = inputs
        alpha = self.psi(ops.relu(self.w_x(x) + self.enlarge(self.w_g(g))))
        return x * alpha, alpha

    def declare_metadata(self) -> dict[str, KerasTensor]:
        """Returns the `attention` field of `NetworkMetadata` if the gate is `shown`."""
        return {"attention": self.output[1][..., 0]} if self.shown else {}
