"""Keras layers for 3D CT. They use only `keras.ops`, so they run on every Keras backend.

Saved models depend on each layer's class name, constructor arguments and sublayer attribute names. Checkpoints also
hash its module path: see `zoo.serialization.compute_architecture_hash` before moving a layer.
"""

from keras_nodules import backend  # noqa: F401 - must be imported before Keras.
from keras_nodules.layers.attention import AttentionGate
from keras_nodules.layers.boosted_trees import BoostedTrees
from keras_nodules.layers.central import CenterResidual, CentralPooling
from keras_nodules.layers.fusion import MajorityMean
from keras_nodules.layers.hu_window import HUWindow
from keras_nodules.layers.measurement import Densitometry, MaskDiameter
from keras_nodules.layers.metadata import DetectionMap, Features, Measures, Opinion, SegmentationMap, Traits
from keras_nodules.layers.mixed_link import GroupedConv3D, MixedLink, portable_kernel_scope
from keras_nodules.layers.peak_detection import Peaks, compute_cell_centres
from keras_nodules.layers.position_sensitive import Levels, PositionSensitivePooling
from keras_nodules.layers.projection import MedianSlices, MergeViews

__all__ = [
    "AttentionGate",
    "BoostedTrees",
    "CenterResidual",
    "CentralPooling",
    "Densitometry",
    "DetectionMap",
    "Features",
    "GroupedConv3D",
    "HUWindow",
    "Levels",
    "MajorityMean",
    "MaskDiameter",
    "Measures",
    "MedianSlices",
    "MergeViews",
    "MixedLink",
    "Opinion",
    "Peaks",
    "PositionSensitivePooling",
    "SegmentationMap",
    "Traits",
    "compute_cell_centres",
    "portable_kernel_scope",
]
