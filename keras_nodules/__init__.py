"""Trained Keras models for lung nodules in CT. Research software, not a medical device."""

import importlib
import typing

if typing.TYPE_CHECKING:
    from keras_nodules.cad import analyze as analyze
    from keras_nodules.cad import compare as compare

__version__ = "0.3.0"

_MODULES = (
    "cad",
    "clinical",
    "cohort",
    "ct",
    "data",
    "errors",
    "layers",
    "metrics",
    "models",
    "report",
    "serving",
    "tables",
    "tasks",
    "training",
    "zoo",
)
_FUNCTIONS = ("analyze", "compare")


def __getattr__(name: str) -> typing.Any:
    # Subpackages are imported lazily, so that `import keras_nodules` does not import TensorFlow.
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"{__name__}.cad"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_MODULES, *_FUNCTIONS, "__version__"])
