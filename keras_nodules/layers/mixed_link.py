"""CMixNet's mixed link, and a grouped convolution that runs efficiently on a CPU."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, ops

from keras_nodules.errors import UsageError

# With fewer channels, a dense convolution gains less from skipping zeros than it loses by splitting.
_MIN_SPLIT_CHANNELS = 24
_use_portable_kernels = contextvars.ContextVar("portable", default=False)


@contextlib.contextmanager
def portable_kernel_scope() -> Iterator[None]:
    """Returns a context in which traced graphs use no GPU-only kernel."""
    token = _use_portable_kernels.set(True)
    try:
        yield
    finally:
        _use_portable_kernels.reset(token)


@keras.saving.register_keras_serializable("keras_nodules")
class GroupedConv3D(keras.layers.Conv3D):
    """`Conv3D(groups=...)` with the same weights and numbers.

    TensorFlow has no CPU kernel for it, so Keras falls back to XLA, which is slow and which TF Serving lacks. On a
    CPU this layer runs a few dense convolutions with block-diagonal kernels. On a GPU it runs the native kernel.
    """

    def convolution_op(self, inputs: KerasTensor, kernel: KerasTensor) -> KerasTensor:
        if self.groups == 1 or not (
            _use_portable_kernels.get() or keras.distribution.list_devices()[0].startswith("cpu")
        ):
            return super().convolution_op(inputs, kernel)
        group_channels = kernel.shape[-2]
        divisors = [n for n in range(1, self.groups + 1) if self.groups % n == 0]
        splits = max((n for n in divisors if self.groups // n * group_channels >= _MIN_SPLIT_CHANNELS), default=1)
        groups = self.groups // splits
        diagonal = np.tile(np.kron(np.eye(groups), np.ones((group_channels, self.filters // self.groups))), splits)
        dense = ops.tile(kernel, (1, 1, 1, groups, 1)) * ops.cast(diagonal, kernel.dtype)
        axis, convolve = -1 if self.data_format == "channels_last" else 1, super().convolution_op
        if splits == 1:
            return convolve(inputs, dense)
        return ops.concatenate(list(map(convolve, ops.split(inputs, splits, axis), ops.split(dense, splits, -1))), axis)


@keras.saving.register_keras_serializable("keras_nodules")
class MixedLink(keras.layers.Layer):
    """Mixed link, equation 7 of the CMixNet paper: takes `[S, update]` and returns `(S + inner) || outer`.

    Args:
        growth: Number of trailing channels of `update` that form `outer`. The other channels form `inner`.
        fixed: Whether `inner` is added to the first channels of `S`, as in a dual-path network. Otherwise it is added
            to the last channels, so that its offset advances as `S` grows.

    Raises:
        UsageError: On build, if `update` has fewer than `growth` channels, or `inner` more than `S`.

    Example:
        >>> state = MixedLink(growth=8)([state, update])
    """

    def __init__(self, growth: int = 8, fixed: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.growth, self.fixed = growth, fixed

    def build(self, input_shape: list[tuple[int, ...]]) -> None:
        state_channels, update_channels = (shape[-1] for shape in input_shape)
        if not 0 <= update_channels - self.growth <= state_channels:
            expected = f"{self.growth} to {state_channels + self.growth}"
            raise UsageError(f"the update must have {expected} channels; received {update_channels}")

    def compute_output_shape(self, input_shape: list[tuple[int, ...]]) -> tuple[int, ...]:
        return (*input_shape[0][:-1], input_shape[0][-1] + self.growth)

    def call(self, inputs: list[KerasTensor]) -> KerasTensor:
        state, update = inputs
        width = update.shape[-1] - self.growth
        inner, outer = ops.split(update, [width], -1)
        first, last = ops.split(state, [width if self.fixed else state.shape[-1] - width], -1)
        return ops.concatenate([first + inner, last, outer] if self.fixed else [first, last + inner, outer], -1)
