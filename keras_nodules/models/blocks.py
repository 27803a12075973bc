"""Building blocks that the model families share."""

import functools

import keras
import numpy as np
from keras import KerasTensor

from keras_nodules import zoo
from keras_nodules.errors import UsageError
from keras_nodules.layers import DetectionMap, Features

Size = int | tuple[int, int, int]
# TensorFlow has no float16 3D pooling kernels for the CPU.
MaxPooling = functools.partial(keras.layers.MaxPooling3D, dtype="float32")
AveragePooling = functools.partial(keras.layers.AveragePooling3D, dtype="float32")


def scale_channels(filters: int, width: float) -> int:
    """Scales a channel count.

    Args:
        filters: The channel count at full width.
        width: The multiplier.

    Returns:
        The rounded product, at least 1.

    Raises:
        UsageError: `width` is not positive.
    """
    if not width > 0:
        raise UsageError(f"width must be above 0; received {width}")
    return max(round(filters * width), 1)


def build_patch_input() -> KerasTensor:
    """Returns the input of a patch model, of shape (n, 48, 48, 48, 1)."""
    return keras.Input((*[zoo.PATCH_SIZE] * 3, 1), name="patch")


def crop_centre(x: KerasTensor, size: int, *, name: str) -> KerasTensor:
    """Returns the central cube of `x`, with `size` cells per side, through a layer called `name`."""
    return keras.layers.Cropping3D((x.shape[1] - size) // 2, name=name)(x)


def pad_input(x: KerasTensor, kernel: Size, stride: Size, *, name: str) -> KerasTensor:
    """Zero-pads a convolution's input, so that each output side is the input side divided by `stride`, rounded up.

    This replaces padding="same", whose kernel gradient takes oneDNN about 70 times as long without AVX-512.

    Args:
        x: The input features.
        kernel: The convolution's kernel size.
        stride: The convolution's stride.
        name: The prefix of the layer names.

    Returns:
        The padded features.
    """
    padding = tuple((np.broadcast_to(np.subtract(kernel, stride) + 1, 3) // 2).tolist())
    return keras.layers.ZeroPadding3D(padding, name=f"{name}_pad")(x) if any(padding) else x


def apply_batch_norm(x: KerasTensor, *, name: str, gain: float = 1) -> KerasTensor:
    """Returns `x` after a batch normalization whose scale is initialized to `gain`."""
    gamma = keras.initializers.Constant(gain)
    return keras.layers.BatchNormalization(momentum=0.95, epsilon=1e-5, gamma_initializer=gamma, name=f"{name}_bn")(x)


def apply_conv(
    x: KerasTensor,
    filters: int,
    kernel: Size = 3,
    stride: Size = 1,
    *,
    name: str,
    relu: bool = True,
    gain: float = 1,
    padded: bool = True,
) -> KerasTensor:
    """Applies a convolution, batch normalization and ReLU.

    Args:
        x: The input features.
        filters: The number of output channels.
        kernel: The kernel size.
        stride: The stride.
        name: The prefix of the layer names.
        relu: Whether to apply the ReLU.
        gain: The initial scale of the batch normalization.
        padded: Whether to zero-pad the input.

    Returns:
        The output features.
    """
    if padded:
        x = pad_input(x, kernel, stride, name=name)
    x = keras.layers.Conv3D(filters, kernel, stride, use_bias=False, name=f"{name}_conv")(x)
    x = apply_batch_norm(x, name=name, gain=gain)
    return keras.layers.ReLU(name=f"{name}_relu")(x) if relu else x


def merge_residual(shortcut: KerasTensor, branch: KerasTensor, *, name: str) -> KerasTensor:
    """Returns the ReLU of the sum of `shortcut` and `branch`."""
    return keras.layers.ReLU(name=f"{name}_out")(keras.layers.Add(name=f"{name}_add")([shortcut, branch]))


def apply_unpadded_block(x: KerasTensor, filters: int, *, name: str) -> KerasTensor:
    """Returns `x` after an unpadded residual convolution with `filters` channels, one cell smaller at each face."""
    shortcut = keras.layers.Cropping3D(1, name=f"{name}_crop")(x)
    if x.shape[-1] != filters:
        shortcut = apply_conv(shortcut, filters, 1, name=f"{name}_0", relu=False)
    return merge_residual(shortcut, apply_conv(x, filters, name=f"{name}_1", relu=False, padded=False), name=name)


def apply_bottleneck(
    x: KerasTensor, inner_filters: int, outer_filters: int, stride: int, *, name: str, shortcut_kernel: int = 1
) -> KerasTensor:
    """Applies ResNet's bottleneck block.

    The branch's scale is initialized to 0.5, because from zero it would remain nearly unused after a short run.

    Args:
        x: The input features.
        inner_filters: The number of channels of the 3x3x3 convolution.
        outer_filters: The number of output channels.
        stride: The stride.
        name: The prefix of the layer names.
        shortcut_kernel: The kernel size of the projection shortcut, if one is needed.

    Returns:
        The output features.
    """
    shortcut = x
    if stride > 1 or x.shape[-1] != outer_filters:
        shortcut = apply_conv(x, outer_filters, shortcut_kernel, stride, name=f"{name}_0", relu=False)
    x = apply_conv(apply_conv(x, inner_filters, 1, name=f"{name}_1"), inner_filters, 3, stride, name=f"{name}_2")
    return merge_residual(shortcut, apply_conv(x, outer_filters, 1, name=f"{name}_3", relu=False, gain=0.5), name=name)


def _apply_dense(x: KerasTensor, units: int, *, name: str) -> KerasTensor:
    return keras.layers.Dropout(0.5, name=f"{name}_dropout")(keras.layers.Dense(units, "relu", name=name)(x))


def apply_probability_head(x: KerasTensor) -> KerasTensor:
    """Returns one sigmoid unit on `x`, which is equivalent to the papers' two-class softmax."""
    return keras.layers.Dense(1, "sigmoid", dtype="float32", name="probability")(x)


def build_classifier(
    patch: KerasTensor, features: KerasTensor, *units: int, name: str, include_top: bool
) -> keras.Model:
    """Completes a patch model.

    Args:
        patch: The model's input.
        features: The backbone's feature vector.
        *units: The size of each hidden dense layer of the head.
        name: The model's name.
        include_top: Whether to add the head.

    Returns:
        A model that outputs one probability or, without `include_top`, `features`.
    """
    x = Features(name="trunk")(features)
    if include_top:
        for index, unit_count in enumerate(units, 1):
            x = _apply_dense(x, unit_count, name=f"dense{index}" if len(units) > 1 else "dense")
        x = apply_probability_head(x)
    return keras.Model(patch, x, name=name)


def apply_detection_head(x: KerasTensor, layout: DetectionMap, log_size: float = 0) -> KerasTensor:
    """Adds the detection map that `layers.Peaks` decodes. Its logit bias starts at -3, because nodules are rare.

    Args:
        x: The input features.
        layout: The layer that declares the map's geometry.
        log_size: The initial bias of the log diameter.

    Returns:
        A map with five channels per anchor.
    """
    initial_bias = [-3.0, 0, 0, 0, log_size] * max(len(layout.tiling.anchors), 1)
    initializers = {"kernel_initializer": "zeros", "bias_initializer": keras.initializers.Constant(initial_bias)}
    return layout(keras.layers.Conv3D(len(initial_bias), 1, dtype="float32", name="map", **initializers)(x))
