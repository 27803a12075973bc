"""CMixNet's collective decision: combines the imaging score and the patient's clinical features into one index."""

import dataclasses
import math
from collections.abc import Collection, Mapping

import pandas as pd

from keras_nodules.clinical.evidence import Evidence, collect_evidence, round_points
from keras_nodules.clinical.patients import BIOMARKERS, Patient
from keras_nodules.errors import UsageError

# The paper gives no range for "not clearly evident".
_INDETERMINATE_SCORE_RANGE = (0.3, 0.7)
# Scores are clipped, because 0 and 1 have infinite log-odds.
_MAX_SCORE = 0.999
POINTS_EXPLANATION = (
    "The index is a sum of points. Points above 0 are evidence for cancer and points below 0 against it; 0.7 points "
    "double or halve the odds. A clinical feature that is missing, or has no published weight, adds none."
)


@dataclasses.dataclass(frozen=True)
class Assessment:
    """One scan's clinical assessment. It accompanies the findings and does not modify them.

    Attributes:
        imaging_score: The malignancy score from 0 to 1. None if the scan has no finding.
        facts: The evidence: the imaging score, if there is one, then each available clinical feature.
        index: The sum of the evidence's points, or None without an imaging score. It is not a probability.
        advice: The recommendation that follows from the imaging score, or "".
        caveat: The disclaimer that must be displayed with the index.
        reported: `Patient.reported`, which is the input of the Brock model and the guidelines.
    """

    imaging_score: float | None
    facts: tuple[Evidence, ...]
    index: float | None
    advice: str
    caveat: str = "for research, never validated on patients, and not a probability of cancer"
    reported: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)

    def to_frame(self) -> pd.DataFrame:
        """Returns `name`, `value`, `points` and `source` for each evidence item, then for any index and advice."""
        rows = [dataclasses.asdict(item) for item in self.facts]
        if self.index is not None:
            rows.append({"name": "index", "value": "", "points": self.index, "source": self.caveat})
        if self.advice:
            rows.append({"name": "advice", "value": self.advice, "points": math.nan, "source": ""})
        return pd.DataFrame(rows, columns=[field.name for field in dataclasses.fields(Evidence)])

    def __str__(self) -> str:
        labels = [f"{item.name}: {item.value}" for item in self.facts]
        width = max(map(len, labels), default=0)
        lines = [
            f"  {label:<{width}}  {f'{item.points:+.2f}' if item.points else '0':>5}  {item.source}"
            for label, item in zip(labels, self.facts, strict=True)
        ]
        title = "none" if self.index is None else f"{self.index:+.2f} points ({self.caveat})"
        return "\n".join([f"Clinical index: {title}", *lines, self.advice]).rstrip()


def assess(imaging_score: float | None, patient: Patient, *, model_features: Collection[str] = ()) -> Assessment:
    """Combines a scan's malignancy score with its patient's clinical features.

    Args:
        imaging_score: The patient-level malignancy score from 0 to 1, or None if the scan has no finding.
        patient: The clinical features.
        model_features: The features that are inputs of the malignancy model. They add no further points.

    Returns:
        The assessment.

    Raises:
        UsageError: `imaging_score` is outside 0 to 1.

    Example:
        >>> assess(0.62, Patient({"age": 67, "smoking": 1})).index
        1.02
    """
    evidence, reported = collect_evidence(patient), {name: float(value) for name, value in patient.reported.items()}
    if imaging_score is None:
        # The coefficients are conditional on a nodule, so they do not apply.
        reason = "counts only beside an imaging score"
        unscored = tuple(item.discard_points(reason) if item.points else item for item in evidence)
        advice = "No imaging score, so no index. That does not rule out cancer."
        return Assessment(None, unscored, None, advice, reported=reported)
    score = float(imaging_score)
    if not 0 <= score <= 1:
        raise UsageError(f"imaging_score must be from 0 to 1, or None; received {imaging_score}")
    clipped_score = min(max(score, 1 - _MAX_SCORE), _MAX_SCORE)
    log_odds = round_points(math.log(clipped_score / (1 - clipped_score)))
    imaging = Evidence("imaging_score", f"{score:.2f}", log_odds, "log-odds of the malignancy score")
    # Biomarkers are correlated, so all are excluded if the model uses any of them.
    excluded_features = {*model_features, *(BIOMARKERS if BIOMARKERS.keys() & set(model_features) else ())}
    advice = _select_advice(score, evidence)
    reason = "already in the imaging score, whose model takes patient facts"
    evidence = [item.discard_points(reason) if item.name in excluded_features else item for item in evidence]
    index = round_points(imaging.points + sum(item.points for item in evidence))
    return Assessment(score, (imaging, *evidence), index, advice, reported=reported)


def _select_advice(score: float, evidence: list[Evidence]) -> str:
    if not _INDETERMINATE_SCORE_RANGE[0] <= score <= _INDETERMINATE_SCORE_RANGE[1]:
        return ""
    if any(item.points for item in evidence if item.name in BIOMARKERS):
        return "Imaging is unclear. The CMixNet paper advises biomarker tests then; the given results are included."
    return "Imaging is unclear. The CMixNet paper advises ordering biomarker tests (section 4.3)."
