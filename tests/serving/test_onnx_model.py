import json
import sys

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from keras_nodules import serving, tasks, zoo
from keras_nodules.errors import InputError

pytestmark = pytest.mark.slow


# A detector with two signatures, and a model with two inputs, grouped convolutions, a U-Net and trees.
@pytest.mark.parametrize("name", ["nodule_net", "cmixnet_gbm"])
def test_onnx_runtime_matches_keras_on_every_signature(name, runs, run_command, tmp_path):
    status, stdout, _ = run_command(
        "export", f"--model={runs[name].directory}", f"--output={tmp_path}", "--format=onnx"
    )
    assert (status, stdout, (tmp_path / "models.config").exists()) == (0, f"{tmp_path / '1'}\n", False)
    contract = json.loads((tmp_path / "1" / "contract.json").read_text())
    volumes = np.random.default_rng(0).uniform(-1000, [[[[[-200]]]], [[[[400]]]]], (2, 48, 64, 48, 1))
    arrays = {"patch": volumes[:, :, :48], "volume": volumes, "clinical": [[3, 3], [-3, np.nan]]}
    for signature, function in tasks.get_task(zoo.card(name).task).build_signatures(runs[name].network).items():
        content = (tmp_path / "1" / contract["signatures"][signature]["file"]).read_bytes()
        assert str(tmp_path.parent).encode() not in content and sys.prefix.encode() not in content
        session = onnxruntime.InferenceSession(content)
        inputs = {tensor.name: np.float32(arrays[tensor.name]) for tensor in session.get_inputs()}
        expected = function(inputs)
        assert {tensor.name for tensor in session.get_outputs()} == set(expected)
        for key, values in zip(expected, session.run(list(expected), inputs), strict=True):
            np.testing.assert_allclose(values, expected[key], rtol=1e-3, atol=1e-4, err_msg=key)


def test_export_names_an_operation_that_onnx_lacks_and_writes_no_version(tmp_path):
    class Bessel(keras.Layer):
        def call(self, patch):
            return tf.math.bessel_i0e(patch[:, 0, 0, 0])

    with pytest.raises(InputError, match=r"cannot be converted to ONNX.*BesselI0e"):
        serving.export(keras.Sequential([keras.Input((48, 48, 48, 1)), Bessel()]), tmp_path, format="onnx")
    assert not list(tmp_path.glob("[0-9]*"))


def test_export_names_the_missing_onnx_extra(run_command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    status, _, stderr = run_command("export", "--model=nodule_net", f"--output={tmp_path}", "--format=onnx")
    assert (status, "onnx extra" in stderr) == (2, True)
