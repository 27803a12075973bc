"""Settings that TensorFlow reads once, when it is imported."""

import importlib
import os
import sys
from types import ModuleType


def enable_onednn() -> None:
    """Enables oneDNN's kernels, unless the environment sets them. `keras_nodules.backend` explains why."""
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def import_tensorflow_silently() -> ModuleType:
    """Imports and returns TensorFlow. Some of its log lines ignore the log level, so stderr is redirected meanwhile."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if "tensorflow" not in sys.modules:
        stderr = os.dup(2)
        try:
            with open(os.devnull, "w") as devnull:  # noqa: PTH123
                os.dup2(devnull.fileno(), 2)
            importlib.import_module("tensorflow").config.list_physical_devices()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
    return importlib.import_module("tensorflow")


def start_tensorflow() -> None:
    """Starts TensorFlow as the Keras backend, with oneDNN and without logging. For the package's own processes."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    enable_onednn()
    import_tensorflow_silently().get_logger().setLevel("ERROR")
