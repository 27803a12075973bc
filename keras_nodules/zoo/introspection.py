"""Derives a network's declared outputs, backbone and supported tasks from its layers. Keras is imported lazily."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from keras_nodules.errors import UsageError
from keras_nodules.storage import hash_bytes
from keras_nodules.zoo.cards import Card, Tiling
from keras_nodules.zoo.recipes import LESION_GRID_MM, PATCH_SIZE

if TYPE_CHECKING:
    import keras

MEASUREMENT_OUTPUTS = ("diameter_mm", "volume_mm3", "density_hu", "core_mm", "types", "mask")
_PATCH_SHAPE = (PATCH_SIZE, PATCH_SIZE, PATCH_SIZE, 1)
_VOLUME_SHAPE = (None, None, None, 1)
_BIAS_SHIFT = 1e4  # Outweighs the activations of a network that takes HU without a window.


@dataclasses.dataclass(frozen=True)
class NetworkMetadata:
    """The tensors and geometry that a network's layers declare, each by a method `declare_metadata() -> dict`.

    Attributes:
        features: The backbone's output.
        attention: An attention map on 8x8x8 cells that divide the patch's central 32 voxels.
        outputs: Additional outputs, by name.
        classifier_features: The trailing features of a boosted model: its classifier network's probability, any LIDC
            characteristics, and its backbone features.
        measurements: The outputs of an embedded measurement model, by that model's names. A caller that already has
            them can supply them and skip that computation.
        tiling: A detector's map geometry.
        segmentation: A lesion model's class probabilities.
    """

    features: Any = None
    attention: Any = None
    outputs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    classifier_features: Any = None
    measurements: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tiling: Tiling | None = None
    segmentation: Any = None


def get_network_metadata(network: keras.Model) -> NetworkMetadata:
    """Returns what the top-level layers of `network` declare. A later layer overrides an earlier one."""
    declarations = [layer.declare_metadata() for layer in network.layers if hasattr(layer, "declare_metadata")]
    return NetworkMetadata(**{name: value for fields in declarations for name, value in fields.items()})


def named_outputs(model: keras.Model) -> dict[str, Any]:
    """Collects a model's outputs and the additional outputs that its layers declare.

    Args:
        model: A functional model.

    Returns:
        The symbolic tensors by name. A single unnamed output is called `probability`.

    Example:
        >>> outputs = keras.Model(model.input, named_outputs(model))(patches)
    """
    output = model.outputs[0] if len(model.outputs) == 1 else model.output
    outputs = dict(output) if isinstance(output, dict) else {"probability": output}
    return outputs | dict(get_network_metadata(model).outputs)


def get_backbone(network: keras.Model) -> keras.Model:
    """Extracts a network's feature extractor.

    Args:
        network: A functional model.

    Returns:
        A model from its inputs to its declared features, which shares its weights.

    Raises:
        UsageError: If `network` declares no features.
    """
    import keras

    if (features := get_network_metadata(network).features) is None:
        raise UsageError(f"the model must mark its features with layers.Features(); received {network.name}")
    return keras.Model(network.inputs[0] if len(network.inputs) == 1 else network.inputs, features, name=network.name)


def add_network_metadata(network: keras.Model, card: Card) -> Card:
    """Returns a copy of `card` with the `input`, `tiling` and `parameters` of `network`."""
    metadata = get_network_metadata(network)
    is_segmenter = metadata.segmentation is not None
    shape = list(_VOLUME_SHAPE if metadata.tiling or is_segmenter else _PATCH_SHAPE)
    spacing_mm = LESION_GRID_MM if is_segmenter else 1
    input_spec = {"shape": shape, "axes": "zyx, LPS", "mm": spacing_mm, "unit": "HU"} | dict(card.input)
    return dataclasses.replace(card, input=input_spec, tiling=metadata.tiling, parameters=network.count_params())


def hash_weights(network: keras.Model) -> str:
    """Returns the SHA-256 of the current values of all weights of `network`."""
    return hash_bytes(b"".join(variable.numpy().tobytes() for variable in network.weights))


def ensure_functional(network: keras.Model) -> keras.Model:
    """Returns `network` or, if it has no `keras.Input` (a subclassed model), a model that calls it on a patch."""
    import keras

    if getattr(network, "inputs", None):
        return network
    patch = keras.Input(_PATCH_SHAPE, name="patch")
    return keras.Model(patch, network(patch), name=network.name)


def get_supported_tasks(network: keras.Model) -> list[str]:
    """Determines the tasks that a network's inputs and outputs are compatible with.

    Args:
        network: A functional model.

    Returns:
        The task names. A probability output supports both `candidates` and `malignancy`, because its meaning cannot
        be derived from the layers.

    Raises:
        UsageError: If it is compatible with no task. The message gives the expected inputs or outputs.
    """
    input_shapes, tiling = [tuple(tensor.shape[1:]) for tensor in network.inputs], get_network_metadata(network).tiling
    expected_shape = _VOLUME_SHAPE if tiling else _PATCH_SHAPE
    if input_shapes not in ([expected_shape], [_VOLUME_SHAPE]):
        expected = f"volumes of shape {expected_shape}"
        if not tiling:
            expected = f"patches of shape {expected_shape}, which it may crop"
        raise UsageError(f"the model must take {expected}; received {', '.join(map(str, input_shapes))}")
    if tiling:
        return ["detection"]
    if get_network_metadata(network).segmentation is not None:
        return ["lesions"]
    outputs = named_outputs(network)
    output_shapes = {name: tuple(getattr(output, "shape", ())[1:]) for name, output in outputs.items()}
    if output_shapes.keys() >= set(MEASUREMENT_OUTPUTS):
        return ["measurement"]
    if output_shapes.get("probability") != (1,):
        expected = f"one probability of shape (1,), a layers.DetectionMap, or {', '.join(MEASUREMENT_OUTPUTS)}"
        raise UsageError(f"the model must output {expected}; received {output_shapes}")
    _validate_probability(network)
    return ["candidates", "malignancy"]


def _validate_probability(network: keras.Model) -> None:
    """Rejects logits and a one-class softmax, which would otherwise train and score without raising an error.

    An untrained network's logits may all lie between 0 and 1, so it also runs with its biases shifted. A probability
    stays in range with any weights.
    """
    import keras
    import numpy as np

    model = keras.Model(network.inputs[0], named_outputs(network)["probability"])
    patches = np.random.default_rng(0).normal([-850, 40], 50, (*_PATCH_SHAPE[:3], 2)).T[..., None].astype(np.float32)
    biases = [weight for weight in network.weights if weight.name == "bias"]
    outputs = []
    for shift in (0, -_BIAS_SHIFT, _BIAS_SHIFT):
        with keras.StatelessScope([(bias, keras.ops.add(bias.value, shift)) for bias in biases]):
            outputs.append(keras.ops.convert_to_numpy(keras.ops.cast(model(patches, training=False), "float32")))
    scores = np.ravel(outputs)
    scores = scores[~np.isnan(scores)]  # The shift can overflow a deep network.
    if (scores < 0).any() or (scores > 1).any() or (scores == 1).all():
        received = "is always 1" if (scores == 1).all() else "is not limited to the range 0 to 1"
        raise UsageError(
            f"the model must output a probability, so end it in a sigmoid; received {network.name}, whose output"
            f" {received}"
        )
