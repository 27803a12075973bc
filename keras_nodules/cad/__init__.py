"""Computer-aided detection: from a scan to its findings, and from two scans to their changes.

TensorFlow is imported only when a model is loaded.
"""

from keras_nodules.cad.cascade import Cascade
from keras_nodules.cad.changes import Change, Changes
from keras_nodules.cad.characterization import measure
from keras_nodules.cad.classification import Classifier, PatchModel, score
from keras_nodules.cad.detection import Detector, detect
from keras_nodules.cad.findings import Finding, Findings
from keras_nodules.cad.follow_up import compare
from keras_nodules.cad.lesions import detect_lesions
from keras_nodules.cad.loader import analyze, load
from keras_nodules.cad.masks import Mask
from keras_nodules.cad.roles import get_threshold, load_cards, view
from keras_nodules.cad.segmenter import Segmenter

__all__ = [
    "Cascade",
    "Change",
    "Changes",
    "Classifier",
    "Detector",
    "Finding",
    "Findings",
    "Mask",
    "PatchModel",
    "Segmenter",
    "analyze",
    "compare",
    "detect",
    "detect_lesions",
    "get_threshold",
    "load",
    "load_cards",
    "measure",
    "score",
    "view",
]
