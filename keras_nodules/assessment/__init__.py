"""Derives a scan's category, recommendation and priority from its findings, its comparison and its reading."""

from keras_nodules.assessment.conclusion import Conclusion, Priority, assess_scan, get_category_rank
from keras_nodules.assessment.disagreements import Disagreement, list_disagreements
from keras_nodules.assessment.readings import Annotation, Reading, hash_findings, list_accepted, match_annotations

__all__ = [
    "Annotation",
    "Conclusion",
    "Disagreement",
    "Priority",
    "Reading",
    "assess_scan",
    "get_category_rank",
    "hash_findings",
    "list_accepted",
    "list_disagreements",
    "match_annotations",
]
