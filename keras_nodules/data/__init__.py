"""The TFRecord patch pipeline: `prepare` writes shards, and `dataset` streams patches from them."""

from keras_nodules import backend  # noqa: F401 - must be imported before Keras.
from keras_nodules.data.datasets import dataset
from keras_nodules.data.preparation import prepare
from keras_nodules.data.shards import Shards
from keras_nodules.zoo.recipes import Augmentation

__all__ = ["Augmentation", "Shards", "dataset", "prepare"]
