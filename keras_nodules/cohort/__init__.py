"""Inference and follow-up for any number of scans, into a results directory."""

from keras_nodules.cohort.candidate_scores import score
from keras_nodules.cohort.comparison import compare
from keras_nodules.cohort.follow_up import update_follow_up
from keras_nodules.cohort.identifiers import get_identifiers
from keras_nodules.cohort.inference import process_scan
from keras_nodules.cohort.options import Options
from keras_nodules.cohort.runner import Searcher, search
from keras_nodules.cohort.scan_loader import ScanLoader, index_scans

__all__ = [
    "Options",
    "ScanLoader",
    "Searcher",
    "compare",
    "get_identifiers",
    "index_scans",
    "process_scan",
    "score",
    "search",
    "update_follow_up",
]
