"""Trains a model on shards with a recipe, and writes a zoo directory. All models share one trainer."""

from keras_nodules import backend  # noqa: F401 - must be imported before Keras.
from keras_nodules.training.calibration import calibrate
from keras_nodules.training.config import Options
from keras_nodules.training.cross_validation import cross_validate
from keras_nodules.training.run import train
from keras_nodules.zoo.recipes import ConfidentLearning, DensityFilter, Fit, Propose, Recipe, Rescore, Trees

__all__ = [
    "ConfidentLearning",
    "DensityFilter",
    "Fit",
    "Options",
    "Propose",
    "Recipe",
    "Rescore",
    "Trees",
    "calibrate",
    "cross_validate",
    "train",
]
