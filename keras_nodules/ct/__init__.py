"""CT scans in world space: I/O, lung segmentation and patch extraction. Imports no TensorFlow.

>>> scan = ct.read("path/to/dicom")
>>> inside = ct.lungs(scan).contains(positions_mm)
>>> patches = ct.patches(scan, positions_mm[inside])
"""

from keras_nodules.ct import filters
from keras_nodules.ct.io.discovery import find
from keras_nodules.ct.io.reader import read, read_mask
from keras_nodules.ct.lung_mask import Lungs, lungs
from keras_nodules.ct.mass_detection import masses
from keras_nodules.ct.scan import AIR, Grid, Scan, patches
from keras_nodules.ct.source import Identifiers, Layout, Skipped, Source
from keras_nodules.ct.synthetic import phantom

__all__ = [
    "AIR",
    "Grid",
    "Identifiers",
    "Layout",
    "Lungs",
    "Scan",
    "Skipped",
    "Source",
    "filters",
    "find",
    "lungs",
    "masses",
    "patches",
    "phantom",
    "read",
    "read_mask",
]
