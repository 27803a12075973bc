"""Guidelines, risk models and patients' clinical features. Nothing in this package modifies a finding."""

from keras_nodules.clinical.assessment import POINTS_EXPLANATION, Assessment, assess
from keras_nodules.clinical.brock_model import BROCK_EXPLANATION, BROCK_FEATURES, Risk, brock
from keras_nodules.clinical.bts_rules import recommend_bts
from keras_nodules.clinical.evidence import Evidence
from keras_nodules.clinical.fleischner_rules import (
    NO_FOLLOW_UP,
    fleischner,
    get_fleischner_exclusion,
    recommend_fleischner,
)
from keras_nodules.clinical.lung_rads_rules import (
    CATEGORIES,
    NEXT_STEPS,
    compute_follow_up_category,
    compute_scan_category,
    has_crossed_limit,
    lung_rads,
    lung_rads_new,
    round_to_tenth,
    select_decisive_type,
)
from keras_nodules.clinical.nodule import REPEATABILITY, TYPES, Nodule, Recommendation, Visit, compute_doubling_days
from keras_nodules.clinical.patient_files import read
from keras_nodules.clinical.patients import FEATURES, Patient, parse_features

GUIDELINES = {"lung-rads": "Lung-RADS v2022", "fleischner": "Fleischner 2017", "bts": "BTS 2015"}

__all__ = [
    "BROCK_EXPLANATION",
    "BROCK_FEATURES",
    "CATEGORIES",
    "FEATURES",
    "GUIDELINES",
    "NEXT_STEPS",
    "NO_FOLLOW_UP",
    "POINTS_EXPLANATION",
    "REPEATABILITY",
    "TYPES",
    "Assessment",
    "Evidence",
    "Nodule",
    "Patient",
    "Recommendation",
    "Risk",
    "Visit",
    "assess",
    "brock",
    "compute_doubling_days",
    "compute_follow_up_category",
    "compute_scan_category",
    "fleischner",
    "get_fleischner_exclusion",
    "has_crossed_limit",
    "lung_rads",
    "lung_rads_new",
    "parse_features",
    "read",
    "recommend_bts",
    "recommend_fleischner",
    "round_to_tenth",
    "select_decisive_type",
]
