"""Trained models by name, and the architectures that can be trained. Names and cards do not import TensorFlow.

Example:
    >>> model = zoo.load("mp_acnn2")
    >>> zoo.card("mp_acnn2").figures
"""

from keras_nodules.zoo.cards import MAX_FALSE_POSITIVES_PER_SCAN, Card, Tiling, has_any_seen, has_seen, hash_series_uid
from keras_nodules.zoo.loader import Model, card, is_keras_file, is_keras_model, load
from keras_nodules.zoo.markdown_card import format_markdown
from keras_nodules.zoo.model_directory import (
    BOOSTER_FILENAME,
    CARD_FILENAME,
    WEIGHTS_FILENAME,
    get_model_directory,
    names,
)
from keras_nodules.zoo.recipes import PATCH_SIZE
from keras_nodules.zoo.registry import Architecture, build, get_architecture, get_architectures, register

DEFAULT_DETECTOR = "nodule_net"
DEFAULT_REDUCER = "nodule_sieve"
DEFAULT_MALIGNANCY_MODEL = "cmixnet_gbm"
DEFAULT_MEASUREMENT_MODEL = "nodule_meter"
DEFAULT_SEGMENTER = "lesion_net"

__all__ = [
    "BOOSTER_FILENAME",
    "CARD_FILENAME",
    "DEFAULT_DETECTOR",
    "DEFAULT_MALIGNANCY_MODEL",
    "DEFAULT_MEASUREMENT_MODEL",
    "DEFAULT_REDUCER",
    "DEFAULT_SEGMENTER",
    "MAX_FALSE_POSITIVES_PER_SCAN",
    "PATCH_SIZE",
    "WEIGHTS_FILENAME",
    "Architecture",
    "Card",
    "Model",
    "Tiling",
    "build",
    "card",
    "format_markdown",
    "get_architecture",
    "get_architectures",
    "get_model_directory",
    "has_any_seen",
    "has_seen",
    "hash_series_uid",
    "is_keras_file",
    "is_keras_model",
    "load",
    "names",
    "register",
]
