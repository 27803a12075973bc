"""Validates the arrays that are passed to a loaded network, before Keras traces or runs a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_nodules.errors import UsageError

if TYPE_CHECKING:
    import keras

# Each method, and the name of its input parameter.
_CHECKED_METHODS = dict.fromkeys(["predict", "predict_on_batch", "fit", "evaluate"], "x") | {"call": "inputs"}
_MAX_NORMALIZED_VALUE = 20  # Scaled and standardized images stay within it. CT noise alone exceeds it.


def add_input_checks(network: keras.Model) -> keras.Model:
    """Makes the methods of `network` that take data reject a wrong shape, and intensities that are not HU.

    The checks belong to this instance and are not part of its graph, so files and exports are unchanged.

    Args:
        network: A functional model whose first input is the image.

    Returns:
        `network`.
    """

    def wrap_method(method: Callable[..., Any], parameter: str) -> Callable[..., Any]:
        @functools.wraps(method)
        def call_checked(*args: Any, **kwargs: Any) -> Any:
            _validate_images(args[0] if args else kwargs.get(parameter), network.inputs[0])
            return method(*args, **kwargs)

        return call_checked

    for name, parameter in _CHECKED_METHODS.items():
        setattr(network, name, wrap_method(getattr(network, name), parameter))
    return network


def _validate_images(data: Any, model_input: keras.KerasTensor) -> None:
    images = getattr(data, "element_spec", data)  # A tf.data.Dataset has only shapes until it is iterated.
    while isinstance(images, list | tuple | Mapping) and len(images):
        images = images.get(model_input.name) if isinstance(images, Mapping) else images[0]
    if not (shape := getattr(images, "shape", None)):
        return
    sides = ", ".join(str(size or name) for size, name in zip(model_input.shape, "nzyxc", strict=False))
    expected = f"{model_input.name} must have the shape ({sides}), in Hounsfield units"
    if len(shape) != len(model_input.shape) or any(
        size and expected_size and size != expected_size
        for size, expected_size in zip(tuple(shape)[1:], model_input.shape[1:], strict=True)
    ):
        raise UsageError(f"{expected}; received the shape {tuple(shape)}")
    if isinstance(images, np.ndarray) and images.size:
        low, high = images.min(), images.max()
        if -_MAX_NORMALIZED_VALUE <= low < high <= _MAX_NORMALIZED_VALUE:
            raise UsageError(
                f"{expected}, which the model windows itself; received values from {low:.3g} to {high:.3g}"
            )
