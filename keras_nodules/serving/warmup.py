"""The warm-up requests that TF Serving replays before it serves a version.

The protobuf messages are encoded by field number, so that exporting does not need the serving extra.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf import wrappers_pb2

FILE_NAME = "tf_serving_warmup_requests"


def write_requests(path: Path, model_name: str, requests: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    """Writes a TFRecord file of `PredictionLog` messages.

    Args:
        path: The output file.
        model_name: The name under which the model is served.
        requests: The input tensors by signature name.
    """
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, inputs in requests.items():
            writer.write(_encode_prediction_log(model_name, signature, inputs))


def _encode_prediction_log(model_name: str, signature: str, inputs: Mapping[str, np.ndarray]) -> bytes:
    model_spec = _encode_field(1, model_name.encode()) + _encode_field(3, signature.encode())  # name, signature_name
    request = _encode_field(1, model_spec)
    for name, values in inputs.items():
        tensor = tf.make_tensor_proto(values).SerializeToString()
        request += _encode_field(2, _encode_field(1, name.encode()) + _encode_field(2, tensor))  # inputs {key, value}
    return _encode_field(6, _encode_field(1, request))  # predict_log {request}


def _encode_field(field_number: int, content: bytes) -> bytes:
    """Encodes a length-delimited field. `field_number` must be at most 15, so that its tag is one byte."""
    return bytes([field_number << 3 | 2]) + wrappers_pb2.BytesValue(value=content).SerializeToString()[1:]
