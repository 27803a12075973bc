import os
import platform
import subprocess
import sys

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="TensorFlow has oneDNN only on x86-64")
IMPORT_SCRIPT = """
import sys, warnings
from keras_nodules import zoo
zoo.load("baseline_cnn")
from keras_nodules import backend, training
from tensorflow.python.util import _pywrap_util_port
print(_pywrap_util_port.IsMklEnabled(), "xgboost" in sys.modules)

_pywrap_util_port.IsMklEnabled = lambda: False  # As on a CPU without AVX-512 when TensorFlow was imported first.
with warnings.catch_warnings(record=True) as caught:
    backend._configure_backend()
print(*(warning.message for warning in caught), sep="\\n")
"""


@pytest.mark.slow
def test_load_enables_onednn_or_warns_and_training_does_not_import_xgboost():
    environment = {name: value for name, value in os.environ.items() if name != "TF_ENABLE_ONEDNN_OPTS"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    output = subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], env=environment, text=True)
    status, warning = output.splitlines()
    assert status == "True False" and "TF_ENABLE_ONEDNN_OPTS=1" in warning


@hypothesis.given(*[strategies.tuples(*[strategies.integers(1, high)] * 3) for high in (7, 4, 3)])
def test_kernel_gradient_with_explicit_padding_equals_tensorflows(sides, kernel_sides, strides):
    import tensorflow as tf

    from keras_nodules import backend

    def compute_gradient(inputs, kernel_shape, output_gradient, strides, padding, *_):
        paddings.append(padding)
        return tf.raw_ops.Conv3DBackpropFilterV2(
            input=inputs, filter_sizes=kernel_shape, out_backprop=output_gradient, strides=strides, padding=padding
        )

    rng, paddings = np.random.default_rng(0), []
    inputs = rng.normal(size=(2, *sides, 2)).astype(np.float32)
    output_gradient = rng.normal(size=(2, *-(-np.array(sides) // strides), 3)).astype(np.float32)
    arguments = inputs, [*kernel_sides, 2, 3], output_gradient, [1, *strides, 1], "SAME"
    expected = compute_gradient(*arguments)
    np.testing.assert_allclose(backend._with_explicit_padding(compute_gradient)(*arguments), expected, atol=1e-4)
    assert paddings == ["SAME", "VALID"]
