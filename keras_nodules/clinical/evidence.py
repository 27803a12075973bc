"""Each clinical feature's contribution to the index, in points: natural logarithms of odds ratios."""

import dataclasses
import math
from collections.abc import Mapping

from keras_nodules.clinical.patients import BIOMARKERS, BROCK_ONLY_FEATURES, Patient

# The Mayo model's patient terms; the imaging score already accounts for size and spiculation. Each entry has a
# coefficient, the assumed mean among patients with a nodule, and a description. Centring on that mean lets a missing
# feature contribute 0 without implying "no" or an age of 0.
_MAYO_TERMS = {
    "age": (0.0391, 60, "a year, counted from 60"),
    "smoking": (0.7917, 2 / 3, "between never and ever"),
    "cancer_history": (1.3388, 0.05, "for a cancer outside the chest over five years ago"),
}
# Display labels for the features whose column name is not self-explanatory.
_LABELS = {
    "imaging_score": "How suspicious the worst finding looks",
    "age": "Age in years",
    "smoking": "Has ever smoked",
    "family_history": "Lung cancer in the family",
    "cancer_history": "Cancer outside the chest, over five years ago",
    "other_cancer": "Any other cancer",
    "irregular_heart_rate": "Abnormal heart rate",
    "anorexia": "Loss of appetite",
    "cyfra_21_1": "Blood test CYFRA 21-1",
    "cea": "Blood test CEA",
    "progrp": "Blood test ProGRP",
    "ca_125": "Blood test CA-125",
    "ca_19_9": "Blood test CA 19-9",
    "nse": "Blood test NSE",
    "scc": "Blood test SCC antigen",
    "lg3bp_c163a": "Blood test LG3BP/C163A",
}


@dataclasses.dataclass(frozen=True)
class Evidence:
    """One row of an assessment.

    Attributes:
        name: The clinical feature, or `imaging_score`.
        value: Its value as text.
        points: Its contribution to the index.
        source: The reference for `points`, or the reason why they are 0.
    """

    name: str
    value: str
    points: float
    source: str

    @property
    def label(self) -> str:
        """The display label for `name`."""
        return _LABELS.get(self.name) or self.name.replace("_", " ").capitalize()

    @property
    def effect(self) -> str:
        """The direction and strength of `points`, as display text."""
        if not self.points:
            return "not counted"
        strength = "a little" if abs(self.points) < math.log(2) else "clearly"
        return f"{'raises' if self.points > 0 else 'lowers'} the index {strength}"

    def discard_points(self, reason: str) -> Evidence:
        """Returns a copy with 0 points and `reason` as its `source`."""
        return dataclasses.replace(self, points=0.0, source=reason)


def collect_evidence(patient: Patient) -> list[Evidence]:
    """Returns one item per available feature of `patient`, in the order of `COLUMNS` but with the biomarkers last."""
    values = {name: value for name, value in patient.features().items() if not math.isnan(value)}
    values |= {name: patient.reported[name] for name in BROCK_ONLY_FEATURES if name in patient.reported}
    biomarker_results = {name: bool(value) for name, value in values.items() if name in BIOMARKERS}
    evidence = [_score_feature(name, value, patient) for name, value in values.items() if name not in BIOMARKERS]
    return evidence + _score_biomarkers(biomarker_results)


def round_points(log_odds: float) -> float:
    """Returns `log_odds` at display precision, so that the displayed rows sum to the index. It never returns -0.0."""
    return round(log_odds, 2) + 0.0


def _score_feature(name: str, value: float, patient: Patient) -> Evidence:
    text = f"{value:g}" if name == "age" else _format_yes_no(value)
    if name in BROCK_ONLY_FEATURES:
        text = ("male", "female")[int(value)] if name == "sex" else text
        return Evidence(name, text, 0.0, "for the Brock model only")
    if name in _MAYO_TERMS:
        coefficient, mean, description = _MAYO_TERMS[name]
        points = round_points(coefficient * (value - mean))
        return Evidence(name, text, points, f"Swensen 1997: {coefficient} {description}")
    source = "no published coefficient"
    if symptom := patient.measured.get(name):
        source += f"; {symptom.measurement}, threshold {symptom.threshold}"
        if name in patient.reported and patient.reported[name] != symptom.is_present:
            reported, measured = _format_yes_no(patient.reported[name]), _format_yes_no(symptom.is_present)
            text += f" (reported {reported}, measured {measured})"
    return Evidence(name, text, 0.0, source)


def _score_biomarkers(results: Mapping[str, bool]) -> list[Evidence]:
    """Scores only the strongest positive result, or else the strongest negative one, since biomarkers correlate."""
    evidence = [_score_biomarker(name, is_positive) for name, is_positive in results.items()]
    strongest = max(evidence, key=lambda item: (item.points > 0, abs(item.points)), default=None)
    return [
        item.discard_points(f"only one biomarker counts, here {strongest.name}")
        if strongest and item.points and item is not strongest
        else item
        for item in evidence
    ]


def _score_biomarker(name: str, is_positive: bool) -> Evidence:
    sensitivity, specificity = BIOMARKERS[name]
    value = "positive" if is_positive else "negative"
    source = f"CMixNet Table 4: sensitivity {sensitivity:.2f}, specificity {specificity:.2f}"
    if sensitivity + specificity <= 1:
        return Evidence(name, value, 0.0, f"{source}, no better than chance")
    if name == "progrp" and not is_positive:
        return Evidence(name, value, 0.0, "a marker of small-cell cancer, so it does not speak against other kinds")
    likelihood_ratio = sensitivity / (1 - specificity) if is_positive else (1 - sensitivity) / specificity
    return Evidence(name, value, round_points(math.log(likelihood_ratio)), source)


def _format_yes_no(value: float) -> str:
    return "yes" if value else "no"
