"""The interface between an export and its clients: signature names, tensor shapes and the batch size."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_nodules import layers, tasks, zoo
from keras_nodules.tasks.base import Signatures
from keras_nodules.zoo import serialization

FORMAT_VERSION = 1
MAX_BATCH_SIZE = 32


def get_pinned_name(signature: str, card: zoo.Card) -> str:
    """Returns the alias of `signature` that contains the hash of `card`'s weights.

    A request by this alias either runs those weights or fails, even if the server loads another version.
    """
    return f"{signature}_v{FORMAT_VERSION}_{card.weights_hash}"


def build_warmup_requests(card: zoo.Card) -> dict[str, dict[str, np.ndarray]]:
    """Returns small valid inputs for each signature that an export of `card`'s model can have."""
    return tasks.get_task(card.task).build_warmup_requests(card)


@contextlib.contextmanager
def open_portable_signatures(model: zoo.Model, card: zoo.Card) -> Iterator[Signatures]:
    """Yields the signatures of `model`. Traced in this context, they use float32 and no GPU-only kernel."""
    with serialization.precision_scope(mixed=False), layers.portable_kernel_scope():
        network = zoo.load(model)
        # A model directory loads in float32. Other models keep the user's dtype policy until they are cloned.
        if not card.recipe or zoo.is_keras_model(model):
            network = serialization.clone_network(network)
        yield tasks.get_task(card.task).build_signatures(network)


def build_contract(card: zoo.Card, signatures: Signatures, model_name: str) -> dict[str, Any]:
    """Describes an export. This traces every signature.

    Args:
        card: The model's card. None of its fields about the training scans is copied.
        signatures: The exported functions by name.
        model_name: The name of the export.

    Returns:
        The content of contract.json.
    """
    signature_specs = {
        name: {
            "pinned": get_pinned_name(name, card),
            "inputs": _format_tensor_specs(function.input_signature[0]),
            "outputs": _format_tensor_specs(function.get_concrete_function().structured_outputs),
        }
        for name, function in signatures.items()
    }
    metadata = {
        "format_version": FORMAT_VERSION,
        "name": model_name,
        "about": card.about,
        "tasks": card.tasks,
        "use": card.use,
        "credit": card.credit,
        "labels": card.labels,
        "sha256": card.weights_hash,
        "axes": ["batch", "z", "y", "x", "channel"],
        "orientation": "LPS: x rises to the patient's left, y to the back, z to the head",
        "spacing_mm": card.input.get("mm", 1),
        "unit": "HU",
    }
    return metadata | tasks.get_task(card.task).get_contract_fields(card) | {"signatures": signature_specs}


def _format_tensor_specs(tensors: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"{tensor.dtype.name}[{', '.join(str(size or '?') for size in tensor.shape)}]"
        for name, tensor in tensors.items()
    }
