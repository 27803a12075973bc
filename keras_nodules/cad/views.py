"""Builds predictors from a model's signatures, which may run in Keras, in a frozen graph or on a server."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nodules import layers, tasks, zoo
from keras_nodules.cad.classification import ModelRunner, PatchModel
from keras_nodules.cad.detection import Detector
from keras_nodules.cad.segmenter import Segmenter
from keras_nodules.errors import UsageError
from keras_nodules.tasks.base import DEFAULT_SIGNATURE
from keras_nodules.tasks.detection import REFINE_SIGNATURE

MEASURED_SIGNATURE = "measured"  # The default signature, with the embedded measurement model's outputs as inputs.

type SignatureRunner = Callable[..., dict[str, np.ndarray]]
"""Takes a signature's name and, by keyword, its inputs. Returns its named outputs."""


def build_predictor(
    run_signature: SignatureRunner, card: zoo.Card, input_names: Mapping[str, Collection[str]] | None = None
) -> Detector | Segmenter | PatchModel:
    """Wraps a model's signatures as a predictor.

    Args:
        run_signature: Runs one of the model's signatures.
        card: The model's card.
        input_names: The input names of each signature, if the available signatures are known.

    Returns:
        A `Segmenter` for the task `lesions`, a `Detector` if `card` has tiling parameters, or a `PatchModel`.
    """
    if "lesions" in card.tasks:
        return Segmenter(lambda volume: run_signature(DEFAULT_SIGNATURE, volume=volume[None, ..., None])["classes"][0])
    if not (tiling := card.tiling):
        runners: dict[str, ModelRunner] = {}
        if measured_input_names := (input_names or {}).get(MEASURED_SIGNATURE):

            def run_with_measurements(**inputs: np.ndarray) -> dict[str, np.ndarray]:
                return run_signature(MEASURED_SIGNATURE, **{name: inputs[name] for name in measured_input_names})

            runners = dict.fromkeys((card.members or {}).values(), run_with_measurements)
        run_default = functools.partial(run_signature, DEFAULT_SIGNATURE)
        return PatchModel(run_default, card.clinical_feature_names, card.weights_hash, runners)

    def predict_volume(volume: np.ndarray) -> np.ndarray:
        outputs = run_signature(DEFAULT_SIGNATURE, volume=volume[None, ..., None])
        return outputs["detections"][0, : outputs["count"][0]]

    def refine_candidates(patches: np.ndarray) -> np.ndarray:
        return run_signature(REFINE_SIGNATURE, patch=patches)["detection"]

    refine = refine_candidates if tiling.supports_refinement else None
    return Detector(predict_volume, tiling.stride, tiling.halo, tiling.margin, refine)


def build_keras_predictor(network: keras.Model, card: zoo.Card) -> Any:
    """Builds a predictor that reads the network's current weights, so that it can be used during training.

    Args:
        network: The network.
        card: The network's card.

    Returns:
        A `Detector` or a `PatchModel`, according to `card`.
    """
    signatures = tasks.get_task(card.task).build_signatures(network)

    def run_signature(name: str, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        outputs = signatures[name]({key: tf.cast(value, tf.float32) for key, value in inputs.items()})
        return {key: value.numpy() for key, value in outputs.items()}

    return build_predictor(run_signature, card)


def attention_maps(model: keras.Model, patches: np.ndarray) -> dict[str, np.ndarray]:
    """Computes the coefficients of each attention gate.

    In an MP-ACNN, the cells of `p16_gate`, `p32_gate` and `p48_gate` divide the central 16, 32 and 48 voxels evenly.

    Args:
        model: A network with attention gates, or a fusion of such networks.
        patches: HU, of shape (n, 48, 48, 48, 1).

    Returns:
        Coefficients from 0 to 1 of shape (n, 8, 8, 8), by gate name. In a fusion, the name is prefixed with the
        member's, as in `mp_acnn1/p16_gate`.

    Raises:
        UsageError: `model` has no attention gate.
    """
    maps: dict[str, np.ndarray] = {}
    for member in model.layers:
        if isinstance(member, keras.Model):
            maps |= {f"{member.name}/{name}": alpha for name, alpha in attention_maps(member, patches).items()}
    if gates := {layer.name: layer.output[1] for layer in model.layers if isinstance(layer, layers.AttentionGate)}:
        alphas = keras.Model(model.input, gates).predict(patches, verbose=0)
        maps |= {name: alpha[..., 0] for name, alpha in alphas.items()}
    if not maps:
        raise UsageError(f"model must have attention gates, as the MP-ACNNs do; received {model.name}")
    return maps
