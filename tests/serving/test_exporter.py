import json
import shutil
import sys

import grpc
import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2, prediction_service_pb2_grpc

from keras_nodules import layers, models, serving, zoo
from keras_nodules.cad import views
from keras_nodules.serving import saved_model, warmup

DETECTORS = zoo.names("detection")
VOLUME_MODELS = [*DETECTORS, *zoo.names("lesions")]


def generate_noise(*shape):
    """Returns uniform noise in HU whose mean rises with the batch index."""
    return np.stack([np.random.default_rng(n).uniform(-1000, 400 * n, (*shape[1:], 1)) for n in range(shape[0])])


def predict(server, model, signature="serving_default", **inputs):
    """Sends a gRPC request without this package's client."""
    request = predict_pb2.PredictRequest(model_spec={"name": model, "signature_name": signature})
    for name, values in inputs.items():
        request.inputs[name].CopyFrom(tf.make_tensor_proto(values, tf.float32))
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        outputs = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=300).outputs
    return {name: tf.make_ndarray(tensor) for name, tensor in outputs.items()}


def read_meta_graph(directory):
    return saved_model_pb2.SavedModel.FromString((directory / "saved_model.pb").read_bytes()).meta_graphs[0]


def list_graph_nodes(directory):
    graph = read_meta_graph(directory).graph_def
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in zoo.names() if name not in VOLUME_MODELS])
def test_served_patch_model_matches_keras(name, runs, server):
    network = runs[name].network
    inputs = {"patch": generate_noise(2, 48, 48, 48), "clinical": np.array([[3, 3], [-3, np.nan]])}
    inputs = {tensor.name: inputs[tensor.name].astype(np.float32) for tensor in network.inputs}
    expected = keras.Model(network.inputs, models.named_outputs(network))(list(inputs.values()))
    if "p32_gate" in [layer.name for layer in network.layers]:
        expected["attention"] = views.attention_maps(network, inputs["patch"])["p32_gate"]
    served = predict(server, name, **inputs)
    assert served.keys() == expected.keys()
    for output, values in expected.items():
        np.testing.assert_allclose(served[output], values, rtol=1e-4, atol=1e-5, err_msg=output)
    first = served.get("probability", served.get("diameter_mm"))
    assert not np.allclose(first[0], first[1], rtol=2e-4, atol=2e-5), "the output must depend on the input"


@pytest.mark.slow
@pytest.mark.parametrize("name", DETECTORS)
def test_served_detector_returns_sorted_keras_peaks_padded_with_zeros(name, runs, server):
    tiling = zoo.card(name).tiling
    volumes = generate_noise(2, *np.array([32, 48, 16]) + 2 * tiling.margin).astype(np.float32)
    cells = (
        layers.Peaks(tiling.cell, tiling.margin, tiling.anchors)(runs[name].network(volumes)).numpy().reshape(2, -1, 5)
    )
    served = predict(server, name, volume=volumes)
    assert served["detections"].shape == (2, served["count"].max(), 5)
    for rows, count, expected in zip(served["detections"], served["count"], cells, strict=True):
        expected = expected[expected[:, 4] > 1e-5]
        assert count == len(expected) > 1
        assert np.abs(rows[:count, None] - expected).max(axis=2).min(axis=0).max() < 1e-3
        assert (np.diff(rows[:, 4]) <= 0).all() and not rows[count:].any()


@pytest.mark.slow
def test_served_segmenter_matches_keras(runs, server):
    volumes = generate_noise(2, 32, 48, 16).astype(np.float32)
    served = predict(server, "lesion_net", volume=volumes)["classes"]
    assert served.shape == (2, 32, 48, 16, 4) and not np.allclose(served[0], served[1], atol=1e-3)
    np.testing.assert_allclose(served, runs["lesion_net"].network(volumes), atol=1e-5)


@pytest.mark.slow
def test_served_refinement_is_flip_equivariant_and_matches_keras(runs, server):
    patch = generate_noise(2, 48, 48, 48)[1]
    symmetric = np.pad(patch[:24, :24, :24], [(0, 24)] * 3 + [(0, 0)], "symmetric")
    rows = predict(server, "nodule_net", "refine", patch=np.stack([patch, patch[:, ::-1], symmetric]))["detection"]
    assert abs(rows[0, 1] - 23.5) > 1e-3
    np.testing.assert_allclose(rows[1], rows[0] * (1, -1, 1, 1, 1) + (0, 47, 0, 0, 0), atol=1e-4)
    cell = layers.Peaks(4)(runs["nodule_net"].network(symmetric[None, 4:-4, 4:-4, 4:-4])).numpy().ravel()
    np.testing.assert_allclose(rows[2], [23.5, 23.5, 23.5, *cell[3:]], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.names())
def test_export_is_portable_anonymous_and_matches_contract(name, runs, exports):
    directory, card = exports / name / "1", zoo.card(runs[name].directory)
    nodes = list_graph_nodes(directory)
    assert not [node.op for node in nodes if node.op.startswith(("_", "Xla")) or "PyFunc" in node.op]
    assert not [node.name for node in nodes if "GPU" in node.device]
    assert not [node.name for node in nodes if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b]
    content = b"".join(path.read_bytes() for path in (exports / name).rglob("*") if path.is_file())
    for private_text in (card.seen[0], "jane_doe", exports.parents[1], sys.prefix, "keras_nodules/"):
        assert str(private_text).encode() not in content

    contract = json.loads((directory / "assets.extra" / "contract.json").read_text())
    assert (contract["name"], contract["sha256"], contract["unit"]) == (name, card.weights_hash, "HU")
    assert contract["columns"].get("clinical") == card.input.get("clinical")
    signatures = read_meta_graph(directory).signature_def
    records = tf.data.TFRecordDataset(directory / "assets.extra" / warmup.FILE_NAME).as_numpy_iterator()
    specs = [prediction_log_pb2.PredictionLog.FromString(record).predict_log.request.model_spec for record in records]
    for signature, declared in contract["signatures"].items():
        for alias in (signature, declared["pinned"]):
            assert set(signatures[alias].inputs) == set(declared["inputs"])
            assert set(signatures[alias].outputs) == set(declared["outputs"])
            assert (name, alias) in [(spec.name, spec.signature_name) for spec in specs]
    assert (directory / "batching_params.pbtxt").exists() == (name not in VOLUME_MODELS)


@pytest.mark.slow
def test_export_graph_is_independent_of_gpu_and_mixed_precision(runs, exports, tmp_path, monkeypatch):
    monkeypatch.setattr(keras.distribution, "list_devices", lambda: ["gpu:0"])
    keras.config.set_dtype_policy("mixed_float16")
    try:
        directory = serving.export(runs["cmixnet_detector"].directory, tmp_path)
    finally:
        keras.config.set_dtype_policy("float32")
    expected_ops, actual_ops = (
        sorted(node.op for node in list_graph_nodes(path)) for path in (exports / "cmixnet_detector" / "1", directory)
    )
    assert actual_ops == expected_ops


def test_export_increments_version_and_never_overwrites_without_serving_extra(runs, run_command, tmp_path, monkeypatch):
    for module in [name for name in sys.modules if name.startswith("tensorflow_serving")]:
        monkeypatch.setitem(sys.modules, module, None)
    for module in ("contract", "saved_model", "warmup"):
        monkeypatch.delitem(sys.modules, f"keras_nodules.serving.{module}", raising=False)
        monkeypatch.delattr(serving, module, raising=False)
    arguments = "export", f"--model={runs['baseline_cnn'].directory}", f"--output={tmp_path}"
    assert run_command(*arguments, "--version=9") == (0, f"{tmp_path / '9'}\n", "")
    assert run_command(*arguments) == (0, f"{tmp_path / '10'}\n", "")
    config = tmp_path / "models.config"
    config.write_text(edited_config := config.read_text().replace("/models/", "/srv/"))
    assert (run_command(*arguments)[0], config.read_text()) == (0, edited_config)
    status, _, stderr = run_command(*arguments, "--version=9")
    assert (status, stderr.count("\n")) == (2, 1) and "received 9" in stderr
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["10", "11", "9", "models.config"]


def test_export_config_points_at_the_output_directory_and_takes_a_name(runs, run_command, tmp_path):
    arguments = "export", f"--model={runs['baseline_cnn'].directory}", f"--output={tmp_path / 'site_net'}"
    for flags, name in [([], "baseline_cnn"), (["--name=site"], "site")]:
        assert run_command(*arguments, *flags)[0] == 0
        assert f'name: "{name}" base_path: "/models/site_net"' in (tmp_path / "site_net/models.config").read_text()
    assert json.loads((tmp_path / "site_net/2/assets.extra/contract.json").read_text())["name"] == "site"
    status, _, stderr = run_command(*arguments, '--name=a"b')
    assert (status, "name must consist of" in stderr) == (2, True)


def test_export_is_atomic_on_failure(runs, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        assert list(tmp_path.rglob("saved_model.pb")) and not list(tmp_path.glob("[0-9]*"))
        raise OSError("the disk is full")

    monkeypatch.setattr(saved_model.warmup, "write_requests", raise_disk_full)
    with pytest.raises(OSError, match="disk is full"):
        serving.export(runs["baseline_cnn"].directory, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".keras_nodules"]


def test_export_command_reports_errors_in_single_line(runs, run_command, tmp_path):
    valid, damaged = (
        runs["baseline_cnn"].directory,
        shutil.copytree(runs["baseline_cnn"].directory, tmp_path / "damaged"),
    )
    (damaged / zoo.WEIGHTS_FILENAME).write_bytes(b"")
    for model, output, expected, cause in [
        ("nodule_nett", tmp_path / "out", 2, "received 'nodule_nett'"),
        (damaged, tmp_path / "out", 1, "weights are damaged"),
        (valid, damaged / zoo.CARD_FILENAME, 1, zoo.CARD_FILENAME),
    ]:
        status, _, stderr = run_command("export", f"--model={model}", f"--output={output}")
        assert (status, stderr.count("\n")) == (expected, 1) and cause in stderr
