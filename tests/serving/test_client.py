import contextlib
import dataclasses
import functools
import shutil
import subprocess
import sys
import threading
from concurrent import futures

import grpc
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import tensorflow as tf
from absl import flags
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from keras_nodules import cad, clinical, ct, serving, zoo
from keras_nodules.errors import InputError, UsageError
from keras_nodules.zoo import model_directory

CASCADE = ("nodule_net", "mp_acnn1", "cmixnet_gbm", "nodule_meter")
PATCH = np.zeros((1, 48, 48, 48, 1), np.float32)


@pytest.fixture(scope="module")
def series(tmp_path_factory, dicom):
    """A phantom as DICOM, stored head first and back to front, away from the origin."""
    image = sitk.DICOMOrient(ct.phantom(size_mm=(128, 96, 96))[0], "LAI")
    image.SetOrigin((-40, 130, -210))
    directory = tmp_path_factory.mktemp("series")
    dicom.write_series(directory, dicom.build_slices(image))
    return directory


@contextlib.contextmanager
def start_grpc_server(predict, key=None, certificate=None):
    """Yields the address of a gRPC server whose Predict returns the probability `predict(context)`."""

    class Service(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            return predict_pb2.PredictResponse(outputs={"probability": tf.make_tensor_proto([[predict(context)]])})

    server = grpc.server(futures.ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Service(), server)
    if key:
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


def parse_server_flags(*arguments):
    values = flags.FlagValues()
    serving.define_flags(values)
    values(["tool", *arguments])
    return serving.from_flags(values)


@pytest.mark.slow
def test_scan_and_score_give_same_tables_with_server(runs, server, series, closed_address, tmp_path, run_command):
    scan = ["scan", series, f"--detector={runs['nodule_net'].directory}", "--threshold=1"]
    scan += ["--reducer=none", "--malignancy=none", "--meter=none"]
    score = [
        "score",
        series,
        f"--model={runs['baseline_cnn'].directory}",
        f"--candidates={tmp_path}/local/candidates.csv",
    ]
    for mode, extra in {"local": [], "remote": [f"--server={server.grpc}"]}.items():
        assert run_command(*scan, *extra, f"--output={tmp_path / mode}")[0] == 0
        assert run_command(*score, *extra, f"--output={tmp_path / mode / 'scored.csv'}")[0] == 0
    for name in ("candidates.csv", "scored.csv"):
        pd.testing.assert_frame_equal(
            *(pd.read_csv(tmp_path / mode / name)[:5] for mode in ("remote", "local")), atol=2e-3
        )
    status, _, stderr = run_command(*scan, f"--server={closed_address}", f"--output={tmp_path / 'down'}")
    assert (status, stderr.count("\n"), closed_address in stderr) == (1, 1, True)
    assert pd.read_csv(tmp_path / "down" / "scans.csv")["status"].tolist() == ["not run"]


@pytest.mark.slow
def test_server_cascade_matches_local_findings(runs, server, series):
    scan, directories = ct.read(series), [runs[name].directory for name in CASCADE]
    cascades = cad.load(*directories), serving.Server(server.grpc).load(*directories)
    assert cascades[1].threshold == cascades[0].threshold
    threshold = cascades[0].detect_candidates(scan, ct.lungs(scan))[2:4, 4].mean()
    patient = clinical.Patient({"age": 70})
    local, served = (dataclasses.replace(cascade, threshold=threshold)(scan, patient=patient) for cascade in cascades)
    assert len(local) == 3 and served.models == local.models
    for candidates in (False, True):
        tables = (findings.table(candidates=candidates) for findings in (served, local))
        pd.testing.assert_frame_equal(*tables, atol=2e-3)
    np.testing.assert_allclose(served[0].attention, local[0].attention, atol=1e-5)


@pytest.mark.slow
def test_client_splits_large_batch_and_receives_over_4_mb(runs, server):
    meter = runs["nodule_meter"]
    patches = PATCH + np.linspace(-900, 300, 34, dtype=np.float32).reshape(-1, 1, 1, 1, 1)
    masks = serving.Server(server.grpc).view(meter.directory).predict(patches)["mask"]
    assert masks.nbytes > 8e6
    np.testing.assert_allclose(masks[30:], meter.network(patches[30:])["mask"], atol=1e-4)


@pytest.mark.slow
def test_client_rejects_server_with_different_weights(runs, server, tmp_path):
    model_directory.write_card(dataclasses.replace(zoo.card(runs["nodule_net"].directory), sha256="f" * 64), tmp_path)
    with pytest.raises(InputError, match=r"server's nodule_net is not an export of the weights .*\(ffffffffffff\)"):
        serving.Server(server.grpc).load(tmp_path, None, None, None)


@pytest.mark.slow
def test_client_names_model_missing_on_server(server, tmp_path):
    model_directory.write_card(zoo.Card(architecture="absent", task="candidates", tasks=["candidates"]), tmp_path)
    with pytest.raises(InputError, match=f"^{server.grpc}: the server has no model named absent"):
        serving.Server(server.grpc).view(tmp_path)


@pytest.mark.slow
def test_documented_examples_match_local_positions(runs, exports, server, series, find_example, monkeypatch):
    monkeypatch.chdir(exports.parent)
    monkeypatch.setenv("no_proxy", "*")
    directory, namespace = runs["nodule_net"].directory, {}
    monkeypatch.setattr(
        serving.Server, "load", functools.partialmethod(serving.Server.load, directory, None, None, None)
    )
    for example in map(find_example, ("serving.Server", "urlopen")):
        example = example.replace("localhost:8500", server.grpc).replace("localhost:8501", server.rest)
        exec(example.replace("path/to/dicom", str(series)), namespace)
    scan, detector = ct.read(series), cad.view(directory)
    assert namespace["findings"][0].position_mm == pytest.approx(
        cad.detect(detector, scan, ct.lungs(scan))[0, :3], abs=1e-3
    )

    # The example pads with air where `detect` has body tissue, so `detect` gets the same cropped scan.
    first_pass = cad.detect(dataclasses.replace(detector, refine=None), namespace["chest"], namespace["lungs"])[:10]
    assert len(first_pass) == 10 and first_pass[-1, 4] > namespace["contract"]["threshold"]
    assert np.abs(namespace["nodules"][:, None] - first_pass).max(axis=2).min(axis=0).max() < 1e-3


def test_client_reports_unreachable_server_in_single_line(runs, closed_address, capfd):
    with pytest.raises(InputError, match=f"^{closed_address}: the server cannot be reached.*$"):
        serving.Server(closed_address).view(runs["baseline_cnn"].directory)
    assert not capfd.readouterr().err


def test_client_times_out_on_slow_server(runs):
    def wait_until_cancelled(context):
        context.add_callback((done := threading.Event()).set)
        return float(done.wait(60))

    with (
        start_grpc_server(wait_until_cancelled) as address,
        pytest.raises(InputError, match=r"within the timeout of 0\.3 s$"),
    ):
        parse_server_flags(f"--server={address}", "--server_timeout=0.3").view(runs["baseline_cnn"].directory)


def test_client_reports_server_error_details_in_single_line(runs):
    def abort_request(context):
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "OOM\n\t[[node conv]]")

    with (
        start_grpc_server(abort_request) as address,
        pytest.raises(InputError, match=r"baseline_cnn \(RESOURCE_EXHAUSTED: OOM \[\[node"),
    ):
        serving.Server(address).view(runs["baseline_cnn"].directory)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_trusts_only_given_certificate(runs, tmp_path):
    key, certificate, directory = tmp_path / "key.pem", tmp_path / "ca.pem", runs["baseline_cnn"].directory
    openssl_command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*openssl_command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with start_grpc_server(lambda _: 0.25, key.read_bytes(), certificate.read_bytes()) as address:
        assert parse_server_flags(f"--server={address}", f"--server_ca={certificate}").view(directory)(PATCH) == [0.25]
        for tls_flag in ("--server_tls", "--noserver_tls"):
            with pytest.raises(InputError, match="cannot be reached"):
                parse_server_flags(f"--server={address}", tls_flag).view(directory)
    with start_grpc_server(lambda _: 0.25) as plaintext_address, pytest.raises(InputError, match="cannot be reached"):
        serving.Server(plaintext_address, tls=True).view(directory)
    for invalid_path, cause in [(key, "not a certificate"), (tmp_path / "absent.pem", "No such file")]:
        with pytest.raises(InputError, match=f"^{invalid_path}: {cause}"):
            serving.Server(address, tls=invalid_path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--server=", "must be HOST:PORT"),
        ("--server=localhost", "must be HOST:PORT"),
        ("--server=http://localhost:8501", "must be HOST:PORT"),
        ("--server=localhost:8500 --server_timeout=0", "above 0"),
        ("--server=localhost:8500 --server_names=site_net", "ARCHITECTURE=NAME"),
        ("--server_tls", "--server_tls needs --server"),
    ],
)
def test_from_flags_rejects_invalid_flags(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        parse_server_flags(*arguments.split())


def test_from_flags_requires_serving_extra_only_with_server(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_serving", None)
    assert parse_server_flags() is None
    with pytest.raises(UsageError, match="serving extra"):
        parse_server_flags("--server=localhost:8500")


@pytest.mark.slow
def test_server_constructor_imports_no_tensorflow_grpc_or_pandas():
    code = "import sys; from keras_nodules import serving; serving.Server('[::1]:8500'); print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout.split()
    assert not {"tensorflow", "grpc", "pandas"} & set(module_names)


@pytest.mark.slow
def test_server_names_selects_the_served_model(runs, server):
    client = parse_server_flags(f"--server={server.grpc}", "--server_names=baseline_cnn=site_net")
    with pytest.raises(InputError, match="no model named site_net"):
        client.view(runs["baseline_cnn"].directory)
