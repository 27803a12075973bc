"""A network's weights as one .npz file: kernels in float16, all other variables in float32, and no pickle."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from keras_nodules.errors import InputError
from keras_nodules.storage import AnyPath, hash_bytes, write_bytes
from keras_nodules.zoo import serialization

if TYPE_CHECKING:
    import keras

_CONFIG_KEY = "layers.json"  # Stored with the weights, so that one SHA-256 covers all that determines the outputs.


@dataclasses.dataclass(frozen=True)
class StoredWeights:
    """The content of a weights file.

    Attributes:
        path: The file's path, for error messages.
        arrays: The variables' values by name.
        network_config: The serialized network if it has no built-in builder, otherwise empty.
    """

    path: AnyPath
    arrays: dict[str, np.ndarray]
    network_config: str

    def assign_to(self, network: keras.Model) -> None:
        """Assigns the stored values to a network's variables.

        Args:
            network: A network of the architecture that the weights were saved from.

        Raises:
            InputError: If the names or shapes of its variables differ from the stored ones.
        """
        variables = dict(_iter_named_variables(network))
        expected_shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
        if {name: array.shape for name, array in self.arrays.items()} != expected_shapes:
            raise InputError(self.path, "the weights' names or shapes do not match the architecture in card.json")
        for name, variable in variables.items():
            variable.assign(self.arrays[name].astype(np.float32))
        serialization.finalize_layer_state(network)


def write_weights(network: keras.Model, path: AnyPath, network_config: str = "") -> str:
    """Writes a network's weights.

    Args:
        network: The network.
        path: The .npz file to write.
        network_config: The serialized network, to store with the weights.

    Returns:
        The file's SHA-256.

    Raises:
        InputError: If a variable is not finite in its stored precision.
    """
    # Batch-norm variances overflow float16, so only kernels are stored in half precision.
    arrays: dict = {
        name: variable.numpy().astype(np.float16 if variable.name == "kernel" else np.float32)
        for name, variable in _iter_named_variables(network)
    }
    for name, values in arrays.items():
        if not np.isfinite(values).all():
            raise InputError(None, f"the variable {name} is not finite; train with a lower learning rate")
    if network_config:
        arrays[_CONFIG_KEY] = np.frombuffer(network_config.encode(), np.uint8)
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return write_and_hash(buffer.getvalue(), path)


def read_weights(path: AnyPath, sha256: str) -> StoredWeights:
    """Reads a weights file.

    Args:
        path: The .npz file.
        sha256: Its expected SHA-256.

    Returns:
        The file's content.

    Raises:
        InputError: If the file has another SHA-256.
    """
    arrays = dict(np.load(io.BytesIO(read_verified_bytes(path, sha256)), allow_pickle=False))
    return StoredWeights(path, arrays, bytes(arrays.pop(_CONFIG_KEY, b"")).decode())


def write_and_hash(content: bytes, path: AnyPath) -> str:
    """Writes `content` to `path` atomically, and returns its SHA-256."""
    write_bytes(path, content)
    return hash_bytes(content)


def read_verified_bytes(path: AnyPath, sha256: str) -> bytes:
    """Reads a weights or trees file and verifies its checksum.

    Args:
        path: The file.
        sha256: Its expected SHA-256.

    Returns:
        The file's content.

    Raises:
        InputError: If the file has another SHA-256.
    """
    content = path.read_bytes()
    if (actual := hash_bytes(content)) != sha256:
        cause = f"the weights are damaged: card.json expects SHA-256 {sha256[:12]}; the file has {actual[:12]}"
        raise InputError(path, cause)
    return content


def _iter_named_variables(network: keras.Model) -> Iterator[tuple[str, keras.Variable]]:
    for layer in network.layers:
        for index, variable in enumerate(layer.weights):
            yield f"{layer.name}/{index}_{variable.name}", variable
