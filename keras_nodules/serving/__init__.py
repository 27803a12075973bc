"""SavedModel and ONNX export, and the TF Serving client. TensorFlow and gRPC are imported lazily.

Example:
    >>> serving.export("nodule_net", "models/nodule_net")
    >>> cascade = serving.Server("localhost:8500").load(reducer=None, malignancy=None, meter=None)
"""

from keras_nodules.serving.cli_flags import define_flags, from_flags
from keras_nodules.serving.client import Server
from keras_nodules.serving.exporter import FORMATS, export

__all__ = ["FORMATS", "Server", "define_flags", "export", "from_flags"]
