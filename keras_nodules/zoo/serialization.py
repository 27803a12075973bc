"""Serializes networks, and loads them without running or importing code that a file names. Keras is imported lazily."""

from __future__ import annotations

import contextlib
import io
import json
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_nodules.errors import InputError, UsageError
from keras_nodules.storage import AnyPath, hash_text
from keras_nodules.zoo import introspection, registry

if TYPE_CHECKING:
    import keras

_BUILTIN_TASKS = ("detection", "candidates", "malignancy", "measurement")
# Keras layers that run code, or open files, which their configuration names.
_UNSAFE_CLASSES = {"Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"}
# Checkpoints store an architecture hash over these modules' names in release 0.3.0. Current name -> hashed name.
_HASHED_LAYER_MODULES = {
    "boosted_trees": "trees",
    "hu_window": "window",
    "measurement": "measures",
    "metadata": "declarations",
    "peak_detection": "peaks",
    "position_sensitive": "voting",
}


def validate_network(network: keras.Model, task: str) -> None:
    """Checks, before training, that a custom network supports a task and can be loaded after it is saved.

    Args:
        network: The value that the builder returned.
        task: The task that it must support. A custom task is not checked.

    Raises:
        UsageError: If `network` is not a functional model, or does not support `task`.
        InputError: If its configuration cannot be deserialized safely.
    """
    if not hasattr(network, "layers") or not getattr(network, "inputs", None):
        raise UsageError(f"the builder must return a keras.Model that starts from a keras.Input; received {network!r}")
    if task in _BUILTIN_TASKS and task not in (tasks := introspection.get_supported_tasks(network)):
        raise UsageError(f"the model must be for {task}; received one whose outputs are for {' or '.join(tasks)}")
    with custom_layer_scope(network):
        deserialize_network(serialize_network(network), None)


@contextlib.contextmanager
def precision_scope(*, mixed: bool) -> Iterator[None]:
    """Sets the dtype policy of the layers that are created in this context, unless they specify their own.

    Args:
        mixed: Whether the policy is `mixed_float16` instead of `float32`.
    """
    import keras

    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_float16" if mixed else "float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous_policy)


def custom_layer_scope(network: keras.Model) -> contextlib.AbstractContextManager:
    """Returns a context in which Keras can deserialize the custom layer classes of `network`."""
    import keras

    classes = {type(layer) for layer in _iter_layers(network) if not type(layer).__module__.startswith("keras.")}
    return keras.saving.custom_object_scope(keras.saving.get_custom_objects() | {cls.__name__: cls for cls in classes})


def serialize_network(network: keras.Model, *, float32: bool = True) -> str:
    """Serializes a network's layers, without weights or compile settings.

    Args:
        network: The network.
        float32: Whether to reset every dtype policy to float32, which all CPUs and servers support.

    Returns:
        The Keras configuration as JSON.
    """
    config = json.loads(network.to_json()) | {"compile_config": None}
    for node in _iter_config_nodes(config):
        if float32 and node.get("class_name") == "DTypePolicy":
            node["config"]["name"] = "float32"
    return json.dumps(config)


def deserialize_network(config_json: str, path: object) -> keras.Model:
    """Builds an untrained network from the output of `serialize_network`.

    Args:
        config_json: The Keras configuration as JSON.
        path: The file that it came from, for error messages.

    Returns:
        The network.

    Raises:
        InputError: If the configuration has an unsafe layer, or a custom object that is not available.
    """
    import keras

    return keras.models.model_from_json(config_json, _resolve_custom_objects(json.loads(config_json), path))


def compute_architecture_hash(network: keras.Model) -> str:
    """Hashes a network's configuration. Checkpoints store the result, so it must be stable across releases.

    Args:
        network: The network.

    Returns:
        A SHA-256 that ignores the name suffixes and object ids that Keras generates anew in each build.
    """
    config_json = re.sub(r'_\d+(?=")|"shared_object_id": \d+', "", serialize_network(network))
    for module, hashed_module in _HASHED_LAYER_MODULES.items():
        config_json = config_json.replace(f'"keras_nodules.layers.{module}"', f'"keras_nodules.layers.{hashed_module}"')
    return hash_text(config_json)


def finalize_layer_state(network: keras.Model) -> None:
    """Refreshes state that layers derive from their weights, such as Normalization's. Call it after assigning them."""
    for layer in _iter_layers(network):
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()


def clone_network(network: keras.Model, *, float32: bool = True) -> keras.Model:
    """Copies a network and its weights.

    Args:
        network: The network.
        float32: Whether the copy computes in float32, whatever the original's dtype policy.

    Returns:
        A network that shares no variable with `network`.

    Raises:
        InputError: If its configuration cannot be deserialized safely.
    """
    with custom_layer_scope(network):
        clone = deserialize_network(serialize_network(network, float32=float32), None)
    clone.set_weights(network.get_weights())
    finalize_layer_state(clone)
    return clone


def load_keras_file(path: AnyPath) -> keras.Model:
    """Loads a model that `keras.Model.save` wrote, without its optimizer.

    Args:
        path: The `.keras` file.

    Returns:
        The model.

    Raises:
        InputError: If the file is invalid, has an unsafe layer, or needs a custom object that is not available.
    """
    import keras

    content = path.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            config = json.loads(archive.read("config.json"))
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise InputError(path, f"not a model that Keras 3 saved ({error})") from error
    custom_objects = _resolve_custom_objects(config | {"compile_config": None}, path)
    with tempfile.TemporaryDirectory() as directory:  # Keras requires a local file with a lowercase suffix.
        (local_path := Path(directory, "model.keras")).write_bytes(content)
        try:
            return keras.saving.load_model(local_path, custom_objects, compile=False)
        except (ValueError, TypeError, OSError, zipfile.BadZipFile) as error:
            raise InputError(path, "Keras cannot load it", str(error).partition("\n")[0][:200]) from error


def _resolve_custom_objects(config: dict[str, Any], path: object) -> dict[str, type]:
    """Finds the custom layers of `config` among imported modules. Unlike Keras, it imports none that a file names."""
    import keras

    registry.get_architectures()  # The built-in layers register themselves on import.
    custom_objects = {}
    for node in _iter_config_nodes(config):
        class_name, module = node.get("class_name"), str(node.get("module", "keras") or "__main__")
        if class_name in _UNSAFE_CLASSES:
            cause = f"its {class_name} would run code that the file contains or names; write it as a layer class"
            raise InputError(path, cause)
        if not isinstance(class_name, str) or module.partition(".")[0] == "keras":
            continue
        name = str(node["config"] if class_name == "function" else node.get("registered_name") or class_name)
        if keras.saving.get_registered_object(name) or (module == "builtins" and hasattr(keras.activations, name)):
            continue
        if not (layer_class := _find_layer_class(class_name, module)):
            raise InputError(
                path,
                f"it needs the custom object {name}: import the module that defines it first, as --import=MODULE does,"
                " or pass it to zoo.load in custom_objects; unless it is a layer, decorate it with"
                " keras.saving.register_keras_serializable()",
            )
        custom_objects[name] = layer_class
    return custom_objects


def _find_layer_class(class_name: str, module_name: str) -> type | None:
    import keras

    # A class from a script or notebook is saved under `__main__`, and any imported module may define it now.
    modules = [sys.modules.get(module_name), *(sys.modules.copy().values() if module_name == "__main__" else ())]
    members = (getattr(module, "__dict__", {}).get(class_name) for module in modules)
    return next((member for member in members if isinstance(member, type) and issubclass(member, keras.Layer)), None)


def _iter_config_nodes(config: object) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict):
        yield config
    if isinstance(config, dict | list):
        for value in config.values() if isinstance(config, dict) else config:
            yield from _iter_config_nodes(value)


def _iter_layers(network: keras.Model) -> Iterator[keras.Layer]:
    """Yields the network and all nested layers. Keras's public `layers` omits those inside a custom layer."""
    return iter(network._flatten_layers())
