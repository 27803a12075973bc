"""Imports Keras, and configures TensorFlow's CPU kernels. Import this module before `keras` or `tensorflow`.

On a CPU without AVX-512, TensorFlow disables oneDNN, and some steps of the zoo's networks take a hundred times as
long. TensorFlow reads the switch once, when it is imported.
"""

import os
import platform
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

_ONEDNN_VARIABLE = "TF_ENABLE_ONEDNN_OPTS"


def _configure_backend() -> None:
    if "tensorflow" not in sys.modules:
        os.environ.setdefault(_ONEDNN_VARIABLE, "1")
    import keras

    if keras.backend.backend() != "tensorflow" or platform.machine() not in ("x86_64", "AMD64"):
        return
    import tensorflow as tf
    from tensorflow.python.ops import gen_nn_ops
    from tensorflow.python.util import _pywrap_util_port

    if tf.config.list_physical_devices("GPU"):
        return
    # TensorFlow has no public API to query oneDNN, or to replace a registered gradient.
    if _pywrap_util_port.IsMklEnabled():
        gen_nn_ops.conv3d_backprop_filter_v2 = _with_explicit_padding(gen_nn_ops.conv3d_backprop_filter_v2)
    elif os.environ.get(_ONEDNN_VARIABLE) != "0":
        warnings.warn(
            "TensorFlow was imported without oneDNN, so 3D networks run and train many times slower on this CPU."
            f" Restart Python, and import keras_nodules.layers before Keras, or set {_ONEDNN_VARIABLE}=1.",
            RuntimeWarning,
            stacklevel=2,
        )


def _with_explicit_padding(compute_kernel_gradient: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a 3D convolution's kernel gradient zero-pad its input itself, which gives the same values.

    Without AVX-512, oneDNN has no optimized kernel for the gradient of `padding="same"`, so enabling it would
    otherwise slow down users' own networks.
    """
    import tensorflow as tf

    def compute_padded_gradient(
        inputs: Any,
        kernel_shape: Any,
        output_gradient: Any,
        strides: Sequence[int],
        padding: str | bytes,
        data_format: str = "NDHWC",
        dilations: Sequence[int] = (1, 1, 1, 1, 1),
        name: str | None = None,
    ) -> Any:
        if tf.compat.as_str(padding) == "SAME" and data_format == "NDHWC":
            kernel_extent = (tf.convert_to_tensor(kernel_shape)[:3] - 1) * dilations[1:4] + 1
            padded_sides = (tf.shape(output_gradient)[1:4] - 1) * strides[1:4] + kernel_extent
            total = tf.maximum(padded_sides - tf.shape(inputs)[1:4], 0)
            paddings = tf.pad(tf.stack([total // 2, total - total // 2], axis=1), [[1, 1], [0, 0]])
            inputs, padding = tf.pad(inputs, paddings), "VALID"
        return compute_kernel_gradient(
            inputs, kernel_shape, output_gradient, strides, padding, data_format, dilations, name
        )

    return compute_padded_gradient


_configure_backend()
