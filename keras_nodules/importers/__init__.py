"""Converts other annotation formats to the manifest, annotations and masks that `prepare` reads."""

from keras_nodules.importers.cases import Case
from keras_nodules.importers.conversion import FORMATS, convert

__all__ = ["FORMATS", "Case", "convert"]
