"""Exports shipped models as ONNX, and compares ONNX Runtime's outputs with Keras's.

python benchmarks/onnx_parity.py [NAME ...]
"""

import json
import sys
import tempfile

from keras_nodules import backend  # noqa: F401 - must be imported before Keras.

# isort: split
import numpy as np
import onnxruntime
from backends import build_sphere_patches

from keras_nodules import serving, tasks, zoo


def compute_differences(name: str, patches: np.ndarray) -> dict[str, float]:
    """Returns the largest difference in each output of the model `name`, relative to values above 1."""
    differences = {}
    signatures = tasks.get_task(zoo.card(name).task).build_signatures(zoo.load(name))
    with tempfile.TemporaryDirectory() as base_directory:
        directory = serving.export(name, base_directory, format="onnx")
        for signature, spec in json.loads((directory / "contract.json").read_text())["signatures"].items():
            inputs = dict.fromkeys(spec["inputs"], patches)
            expected = {key: tensor.numpy() for key, tensor in signatures[signature](inputs).items()}
            outputs = onnxruntime.InferenceSession(directory / spec["file"]).run(list(expected), inputs)
            for (key, reference), values in zip(expected.items(), outputs, strict=True):
                differences[key] = float(np.max(np.abs(values - reference) / np.maximum(np.abs(reference), 1)))
    return differences


def main() -> None:
    for name in sys.argv[1:] or zoo.names():
        differences = compute_differences(name, build_sphere_patches(4))
        print(f"{name:<18}{', '.join(f'{key} {value:.0e}' for key, value in differences.items())}", flush=True)


if __name__ == "__main__":
    main()
