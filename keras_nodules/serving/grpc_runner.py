"""Runs an export's signatures over gRPC."""

import os

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from keras_nodules import zoo
from keras_nodules.errors import InputError
from keras_nodules.serving.contract import MAX_BATCH_SIZE, get_pinned_name

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # The default is 4 MB, and a batch of masks has 8 MB.
    ("grpc.enable_http_proxy", 0),  # Patient data is sent only to the given address, never through a proxy.
]


class GrpcRunner:
    """A `views.SignatureRunner` for one model on a server.

    Args:
        address: HOST:PORT of the gRPC API.
        model_name: The name under which the model is served.
        card: The card of the model, which gives the hash of its weights.
        timeout: The timeout of one request, in seconds.
        tls: False, True to trust the public certificate authorities, or the PEM certificates to trust.
    """

    def __init__(self, address: str, model_name: str, card: zoo.Card, *, timeout: float, tls: bool | bytes) -> None:
        self._address, self._model_name, self._card, self._timeout = address, model_name, card, timeout
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Otherwise gRPC also logs the errors that it raises.
        if tls:
            credentials = grpc.ssl_channel_credentials(None if tls is True else tls)
            channel = grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        else:
            channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)

    def __call__(self, signature: str, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the outputs of `signature` for `inputs`, or raises an `InputError` if a request fails."""
        # With batching enabled, the server rejects a request that exceeds its batch size.
        starts = range(0, max(1, *map(len, inputs.values())), MAX_BATCH_SIZE)
        batches = [
            self._predict(signature, {name: rows[start : start + MAX_BATCH_SIZE] for name, rows in inputs.items()})
            for start in starts
        ]
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    def _predict(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        request = predict_pb2.PredictRequest(
            model_spec={"name": self._model_name, "signature_name": get_pinned_name(signature, self._card)},
            inputs={name: tf.make_tensor_proto(np.asarray(rows, np.float32)) for name, rows in inputs.items()},
        )
        try:
            response = self._stub.Predict(request, timeout=self._timeout)
        except grpc.RpcError as error:
            raise InputError(self._address, self._format_error(error)) from error
        return {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}

    def _format_error(self, error: grpc.RpcError) -> str:
        name, code, details = self._model_name, error.code(), " ".join((error.details() or "").split())
        if code == grpc.StatusCode.UNAVAILABLE:
            return f"the server cannot be reached; check that it is running, its gRPC port, and TLS ({details})"
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return f"the server did not respond within the timeout of {self._timeout:g} s"
        if code == grpc.StatusCode.NOT_FOUND:
            return f"the server has no model named {name} ({details})"
        if code == grpc.StatusCode.FAILED_PRECONDITION and "signature" in details:
            sha256 = self._card.weights_hash[:12]
            return f"the server's {name} is not an export of the weights in the local card ({sha256}); export it again"
        return f"the server failed to run {name} ({code.name}: {details})"
