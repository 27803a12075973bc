"""A fake tensorflow_model_server on the loopback interface. It must never import keras_nodules.

Like the real server, it loads each model's highest version into a Session, replays its warm-up requests, and enforces
its maximum batch size. It implements gRPC's Predict and REST's columnar predict.
"""

import argparse
import gc
import http.server
import json
import re
import sys
from concurrent import futures
from pathlib import Path

import grpc
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2, prediction_service_pb2_grpc
from tensorflow_serving.config import model_server_config_pb2


def decode_inputs(request):
    return {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}


class Model:
    def __init__(self, base):
        directory = max(Path(base).glob("[0-9]*"), key=lambda path: int(path.name))
        self.session = tf.compat.v1.Session(graph=tf.Graph())
        with self.session.graph.as_default():
            self.signatures = tf.compat.v1.saved_model.load(self.session, ["serve"], str(directory)).signature_def
        batching = directory / "batching_params.pbtxt"
        self.max_batch_size = batching.exists() and int(
            re.search(r"max_batch_size { value: (\d+)", batching.read_text())[1]
        )
        for record in tf.data.TFRecordDataset(directory / "assets.extra" / "tf_serving_warmup_requests"):
            request = prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request
            self.run(request.model_spec.signature_name, decode_inputs(request))

    def run(self, name, inputs):
        signature = self.signatures[name or "serving_default"]
        (size,) = set(map(len, inputs.values()))
        assert not self.max_batch_size or size <= self.max_batch_size, "the request is larger than a batch"
        assert set(inputs) == set(signature.inputs), "the inputs are not the signature's"
        outputs = self.session.run(
            {key: tensor.name for key, tensor in signature.outputs.items()},
            {signature.inputs[key].name: values for key, values in inputs.items()},
        )
        assert set(map(len, outputs.values())) == {size}, "an output's first axis is not the batch"
        return outputs


class GrpcServicer(prediction_service_pb2_grpc.PredictionServiceServicer):
    def Predict(self, request, context):
        name, signature = request.model_spec.name, request.model_spec.signature_name or "serving_default"
        if name not in MODELS:
            context.abort(grpc.StatusCode.NOT_FOUND, f"Servable not found for request: Latest({name})")
        if signature not in MODELS[name].signatures:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f'Serving signature key "{signature}" not found.')
        assert {tensor.dtype for tensor in request.inputs.values()} == {tf.float32.as_datatype_enum}
        outputs = MODELS[name].run(signature, decode_inputs(request))
        return predict_pb2.PredictResponse(outputs={key: tf.make_tensor_proto(value) for key, value in outputs.items()})


class RestHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        model = MODELS[re.fullmatch(r"/v1/models/(\w+):predict", self.path)[1]]
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        outputs = {
            key: rows.tolist() for key, rows in model.run(request.get("signature_name"), request["inputs"]).items()
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"outputs": outputs if len(outputs) > 1 else outputs.popitem()[1]}).encode())


if __name__ == "__main__":
    sys.modules["keras_nodules"] = None
    gc.disable()  # Otherwise it spends seconds traversing the lists of a REST request.
    parser = argparse.ArgumentParser()
    for flag in ("--port", "--rest_api_port", "--model_config_file"):
        parser.add_argument(flag, required=True)
    for flag in ("--enable_batching", "--enable_per_model_batching_parameters"):
        parser.add_argument(flag, action="store_true")
    flags = parser.parse_args()
    config = text_format.Parse(Path(flags.model_config_file).read_text(), model_server_config_pb2.ModelServerConfig())
    MODELS = {model.name: Model(model.base_path) for model in config.model_config_list.config}
    server = grpc.server(futures.ThreadPoolExecutor(1), options=[("grpc.max_receive_message_length", -1)])
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(GrpcServicer(), server)
    server.add_insecure_port(f"127.0.0.1:{flags.port}")
    server.start()
    http.server.HTTPServer(("127.0.0.1", int(flags.rest_api_port)), RestHandler).serve_forever()
