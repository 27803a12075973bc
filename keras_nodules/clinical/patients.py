"""The clinical features of a patient, and their numeric encoding."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import pandas as pd

from keras_nodules import tables
from keras_nodules.clinical.vitals import MeasuredSymptom
from keras_nodules.storage import PathLike

_HISTORY = ("smoking", "family_history", "cancer_history", "other_cancer")
# CMixNet's Table 2, then the other early symptoms of its section 4.1.
_SYMPTOMS = (
    "fever",
    "breathlessness",
    "pain",
    "anxiety",
    "irregular_heart_rate",
    "high_blood_pressure",
    "fatigue",
    "insomnia",
    "weight_loss",
    "depression",
    "constipation",
    "anorexia",
    "cough",
    "bronchitis",
    "chest_pain",
    "wheezing",
    "rust_colored_phlegm",
    "difficulty_swallowing",
    "pneumonia",
    "swollen_feet",
)
# Sensitivity and specificity, from CMixNet's Table 4.
BIOMARKERS = {
    "cyfra_21_1": (0.43, 0.89),
    "cea": (0.69, 0.68),
    "progrp": (0.84, 0.95),
    "ca_125": (0.80, 0.40),
    "ca_19_9": (0.78, 0.20),
    "nse": (0.38, 0.40),
    "scc": (0.80, 0.67),
    "lg3bp_c163a": (0.97, 0.13),
}
FEATURES = ("age", *_HISTORY, *_SYMPTOMS, *BIOMARKERS)
# These two are not network inputs, so the input shapes of stored models are unaffected.
BROCK_ONLY_FEATURES = ("sex", "emphysema")
COLUMNS = (*FEATURES, *BROCK_ONLY_FEATURES)


def _build_encoding(positive_words: str, negative_words: str) -> dict[str, float]:
    missing = {"": math.nan, "unknown": math.nan}
    return dict.fromkeys(positive_words.split(), 1.0) | dict.fromkeys(negative_words.split(), 0.0) | missing


# pandas writes 1.0 in an integer column that has missing values.
_YES_NO_ENCODING = _build_encoding("yes y true 1 1.0 1,0", "no n false 0 0.0 0,0")
_SMOKING_ENCODING = _YES_NO_ENCODING | _build_encoding("current former ever", "never")
# Numbers are not accepted, because 1.0 may be a concentration.
_BIOMARKER_ENCODING = _build_encoding("positive pos", "negative neg")
# Numbers are not accepted, because registries disagree on which sex is 1.
_SEX_ENCODING = _build_encoding("female f woman", "male m man") | {"other": math.nan, "o": math.nan}


@dataclasses.dataclass(frozen=True)
class Patient:
    """The clinical features of one scan's patient. A missing feature has no entry.

    Attributes:
        reported: Values by name in `COLUMNS`: the age in years, 1 for yes, positive or female, and 0 for the opposite.
        measured: The symptoms derived from wearable readings, by name.
    """

    reported: Mapping[str, float] = dataclasses.field(default_factory=dict)
    measured: Mapping[str, MeasuredSymptom] = dataclasses.field(default_factory=dict)

    def features(self) -> dict[str, float]:
        """Returns a value for each name in `FEATURES`, NaN if missing. A symptom is 1 if reported or measured."""
        symptoms = {
            name: max(symptom.is_present, self.reported.get(name, 0)) for name, symptom in self.measured.items()
        }
        values = {**self.reported, **symptoms}
        return {name: float(values.get(name, math.nan)) for name in FEATURES}


def parse_features(table: pd.DataFrame, path: PathLike, names: Sequence[str] = FEATURES) -> pd.DataFrame:
    """Encodes the clinical columns of a table as numbers.

    Args:
        table: A table indexed by line number, with columns of any dtype.
        path: The table's file, for error messages.
        names: The features to parse.

    Returns:
        Those of `names` that `table` has, in the order of `names`, as floats with NaN for missing values.

    Raises:
        InputError: A cell has an invalid value.
    """
    text = tables.select_text_columns(table, names, path)
    values = {name: (_parse_age if name == "age" else _parse_binary)(cells, path) for name, cells in text.items()}
    return pd.DataFrame(values, index=table.index, dtype=float)


def _parse_age(cells: pd.Series, path: PathLike) -> pd.Series:
    is_birth_date = (cells.str.count(r"\d") >= 4) & ~cells.str.fullmatch(r"\d{1,3}[.,]\d+(?:[eE].+)?")
    tables.reject_rows(is_birth_date, None, path, "age must be in years, not a date or year of birth")
    ages = cells.mask(cells.str.casefold() == "unknown", "")
    return tables.parse_bounded_columns(ages.to_frame(), {"age": (18, 120)}, path)["age"]


def _parse_binary(cells: pd.Series, path: PathLike) -> pd.Series:
    if cells.name in BIOMARKERS:
        encoding, expected = _BIOMARKER_ENCODING, "positive, negative"
    elif cells.name == "sex":
        encoding, expected = _SEX_ENCODING, "female, male, other"
    elif cells.name == "smoking":
        encoding, expected = _SMOKING_ENCODING, "yes, no, current, former, never"
    else:
        encoding, expected = _YES_NO_ENCODING, "yes, no"
    folded_cells = cells.str.casefold()
    tables.reject_rows(~folded_cells.isin(list(encoding)), cells, path, f"{cells.name} must be {expected} or blank")
    return folded_cells.map(encoding)
