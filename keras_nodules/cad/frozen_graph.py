"""Freezes a trained model into a graph of constants, which TensorFlow optimizes and loads without building layers.

With constant weights, TensorFlow folds each batch normalization and ReLU into its convolution. The graphs of shipped
models are cached in the Keras home directory, because building and tracing a deep network takes longer than
inference on a scan.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.grappler import tf_optimizer

from keras_nodules import tasks, zoo
from keras_nodules.cad import views
from keras_nodules.storage import PathLike, write_bytes
from keras_nodules.zoo import introspection

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_GRAPH_SOURCE_PACKAGES = ("layers", "models", "tasks", "zoo")
_CHECKSUM_SIZE = 32
# Scans are fed in their own dtype: TensorFlow casts them into a buffer that it reuses, whereas NumPy would allocate.
_FEED_DTYPES = {"volume": tf.int16}


def load_frozen_predictor(model: PathLike) -> Any:
    """Loads a model as a frozen graph. A shipped model's graph is cached on disk.

    Args:
        model: A zoo name or a model directory.

    Returns:
        A `Detector` or a `PatchModel`, according to the model's task.
    """
    serialized_graph = _load_cached_graph(str(model)) if model in zoo.names() else _freeze_model(model)
    meta_graph = tf.compat.v1.MetaGraphDef.FromString(serialized_graph)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(meta_graph.graph_def, name="")
    # Only the hardware-dependent Grappler passes remain to be run.
    session = tf.compat.v1.Session(graph=graph, config=_build_session_config("remap", "layout"))
    tensor_names = {
        name: [{key: info.name for key, info in infos.items()} for infos in (signature.inputs, signature.outputs)]
        for name, signature in meta_graph.signature_def.items()
    }

    def run_signature(name: str, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        feeds, fetches = tensor_names[name]
        return session.run(fetches, {feeds[key]: value for key, value in inputs.items()})

    input_names = {name: feeds for name, (feeds, _) in tensor_names.items()}
    return views.build_predictor(run_signature, zoo.card(model), input_names)


def _freeze_model(model: PathLike) -> bytes:
    """Returns a serialized MetaGraphDef with the model's signatures and constant weights."""
    network, meta_graph = zoo.load(model), tf.compat.v1.MetaGraphDef()
    measurements = introspection.get_network_metadata(network).measurements
    signatures = tasks.get_task(zoo.card(model).task).build_signatures(network, measurements)
    weights = [(variable, variable.numpy()) for variable in network.variables]
    with (
        tf.Graph().as_default() as graph,
        keras.StatelessScope([(variable, tf.constant(value)) for variable, value in weights]),
    ):
        for name, function in signatures.items():
            (specs,) = function.input_signature
            inputs = {
                key: tf.compat.v1.placeholder(_FEED_DTYPES.get(key, spec.dtype), spec.shape)
                for key, spec in specs.items()
            }
            outputs = function.python_function({key: tf.cast(inputs[key], spec.dtype) for key, spec in specs.items()})
            intermediate_outputs = {key: outputs.pop(key) for key in measurements}
            _fill_signature(meta_graph.signature_def[name], inputs, outputs)
            if intermediate_outputs:  # A session can be fed any tensor, and then skips the ops that compute it.
                _fill_signature(
                    meta_graph.signature_def[views.MEASURED_SIGNATURE], inputs | intermediate_outputs, outputs
                )
    meta_graph.graph_def.CopyFrom(graph.as_graph_def())
    # A session would run these passes at each start. They leave a quarter of the nodes, all hardware-independent.
    # No public API returns that graph: those that a session returns contain kernels specific to its CPU.
    optimized_graph = tf_optimizer.OptimizeGraph(_build_session_config("constfold", "dependency"), meta_graph)
    meta_graph.graph_def.CopyFrom(optimized_graph)
    return meta_graph.SerializeToString()


def _build_session_config(*grappler_passes: str) -> Any:
    """Returns a ConfigProto that enables only `grappler_passes`."""
    return tf.compat.v1.ConfigProto(
        allow_soft_placement=True, graph_options={"rewrite_options": {"optimizers": grappler_passes}}
    )


def _fill_signature(signature: Any, inputs: dict[str, tf.Tensor], outputs: dict[str, tf.Tensor]) -> None:
    for tensor_infos, tensors in [(signature.inputs, inputs), (signature.outputs, outputs)]:
        for key, tensor in tensors.items():
            tensor_infos[key].CopyFrom(tf.compat.v1.saved_model.build_tensor_info(tensor))


def _load_cached_graph(model_name: str) -> bytes:
    """Returns the frozen graph. The file starts with a checksum that detects a stale or corrupt cache entry."""
    keras_home = os.path.expanduser(os.environ.get("KERAS_HOME", "~/.keras"))  # noqa: PTH111
    cache_path = Path(keras_home, "keras_nodules", f"{model_name}.graph")
    cache_key = _compute_cache_key(model_name)

    def compute_checksum(content: bytes) -> bytes:
        return hashlib.sha256(cache_key + content).digest()

    with contextlib.suppress(OSError):
        cache_entry = cache_path.read_bytes()
        if cache_entry[:_CHECKSUM_SIZE] == compute_checksum(content := cache_entry[_CHECKSUM_SIZE:]):
            return content
    content = _freeze_model(model_name)
    with contextlib.suppress(OSError):  # A read-only home directory only disables the cache.
        write_bytes(cache_path, compute_checksum(content) + content)
    return content


def _compute_cache_key(model_name: str) -> bytes:
    """Hashes everything that a graph depends on: library versions, devices, source files and model files."""
    paths = [path for package in _GRAPH_SOURCE_PACKAGES for path in (_PACKAGE_DIRECTORY / package).glob("*.py")]
    for name in (model_name, *(zoo.card(model_name).members or ())):
        paths += Path(str(zoo.get_model_directory(name))).rglob("*.*") if name in zoo.names() else []
    hasher = hashlib.sha256(f"{tf.__version__} {keras.__version__} {tf.config.list_physical_devices()}".encode())
    for path in sorted([*paths, Path(__file__)]):
        hasher.update(path.read_bytes())
    return hasher.digest()
