"""The inference cascade: detection, false-positive reduction and characterization."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from keras_nodules import clinical, ct, metrics, zoo
from keras_nodules.cad.characterization import characterize_findings
from keras_nodules.cad.classification import Classifier, PatchModel, average_logits, fuse_scores, score
from keras_nodules.cad.detection import Detector, detect
from keras_nodules.cad.findings import Finding, Findings
from keras_nodules.cad.lesions import Lesions, detect_lesions, merge_lesions
from keras_nodules.cad.roles import ROLES, view
from keras_nodules.cad.segmenter import Segmenter

RESCORE_THRESHOLD = 0.05  # Minimum detector score for false-positive reduction.
TTA_THRESHOLD = 0.1  # Minimum fused score for test-time augmentation.
EDGE_SCORE_THRESHOLD = 0.9  # Minimum score of a candidate where the image truncates the lung.
HIGH_SCORE_THRESHOLD = 0.7  # Minimum raw score counted for the widespread-disease flag; independent of `threshold`.
_EDGE_MARGIN_MM = 3.0
_WIDESPREAD_COUNT, _WIDESPREAD_LARGE_COUNT, _LARGE_NODULE_MM = 20, 10, 8
_TTA_FLIP_AXES = ((1, 2), (1, 3), (2, 3))


@dataclasses.dataclass(frozen=True)
class Cascade:
    """A detector and optional later stages. Each stage may also be given as a `keras.Model`.

    Attributes:
        detector: The model that proposes candidates.
        reducer: The false-positive reduction model.
        threshold: The minimum probability of a finding, after `calibration`.
        meter: The measurement model, which segments a nodule and classifies its type.
        malignancy: The malignancy model.
        cards: The model cards, by role.
        calibration: Maps a candidate's raw score to its probability.
        segmenter: The model for large lesions and opacities. None stands for `lesion_net`, run in this process.

    Example:
        >>> cascade = cad.Cascade(cad.view("nodule_net"), cad.view("nodule_sieve"), threshold=0.8)
        >>> findings = cascade(ct.read("path/to/dicom"))
    """

    detector: Detector
    reducer: Classifier | None = None
    threshold: float = 0.5
    meter: PatchModel | None = None
    malignancy: PatchModel | None = None
    cards: Mapping[str, zoo.Card] = dataclasses.field(default_factory=dict, repr=False)
    calibration: metrics.Calibration = dataclasses.field(default_factory=metrics.Calibration)
    segmenter: Segmenter | None = None

    def __post_init__(self) -> None:
        for role, task in ROLES.items():
            if zoo.is_keras_model(network := getattr(self, role)):
                object.__setattr__(self, "cards", {**self.cards, role: zoo.card(network, task=task)})
                object.__setattr__(self, role, view(network))

    def __call__(
        self, scan: ct.Scan, *, lung_mask: bool = True, patient: clinical.Patient | None = None, series_uid: str = ""
    ) -> Findings:
        """Runs all stages on a scan.

        Args:
            scan: The scan, at 1 mm.
            lung_mask: Whether to restrict detection to the lungs.
            patient: Clinical features for the result's `assessment`.
            series_uid: The UID of the scan's source, if it differs from `scan.id`.

        Returns:
            The scan's findings.

        Raises:
            InputError: `lung_mask` is true and the scan shows no lungs.
        """
        lungs = ct.lungs(scan) if lung_mask else None
        candidate_rows = self.detect_candidates(scan, lungs)
        return self.build_findings(scan, lungs, candidate_rows, patient=patient, series_uid=series_uid)

    def detect_candidates(self, scan: ct.Scan, lungs: ct.Lungs | None) -> np.ndarray:
        """Runs detection and false-positive reduction.

        Args:
            scan: The scan, at 1 mm.
            lungs: The lung mask, or None for the whole scan.

        Returns:
            Up to 100 rows of x, y, z, diameter and uncalibrated score, by descending score.
        """
        rows = detect(self.detector, scan, lungs)
        if self.reducer is not None:
            should_rescore = rows[:, 4] >= RESCORE_THRESHOLD
            rows[should_rescore, 4] = _rescore_candidates(self.reducer, scan, rows[should_rescore])
        if lungs is not None:  # A vessel that ends at the image boundary resembles a low-scoring nodule.
            is_at_edge = lungs.is_at_truncation(scan, rows[:, :3], rows[:, 3] / 2 + _EDGE_MARGIN_MM)
            rows = rows[(rows[:, 4] >= EDGE_SCORE_THRESHOLD) | ~is_at_edge]
        return rows[np.argsort(-rows[:, 4], kind="stable")]

    def build_findings(
        self,
        scan: ct.Scan,
        lungs: ct.Lungs | None,
        candidate_rows: np.ndarray,
        *,
        patient: clinical.Patient | None = None,
        series_uid: str = "",
    ) -> Findings:
        """Detects large lesions, applies `threshold` to the candidates, and characterizes the findings.

        Args:
            scan: The scan, at 1 mm.
            lungs: The lung mask. With None, large lesions are not detected.
            candidate_rows: The result of `detect_candidates` for `scan`.
            patient: Clinical features for the result's `assessment`.
            series_uid: The UID of the scan's source, if it differs from `scan.id`.

        Returns:
            The scan's findings.
        """
        # An uncalibrated score only ranks candidates, so it cannot be compared with `PROBABLE_THRESHOLD`.
        is_calibrated = self.calibration != metrics.Calibration()
        confidence = "" if is_calibrated else "probable"
        candidates = [
            Finding((x, y, z), diameter_mm, self.calibration(raw_score), confidence=confidence)
            for x, y, z, diameter_mm, raw_score in candidate_rows.tolist()
        ]
        lesions = Lesions() if lungs is None else detect_lesions(scan, lungs, self.segmenter)
        candidates, masses = merge_lesions(candidates, lesions.findings)
        nodules = [candidate for candidate in candidates if candidate.is_finding(self.threshold)]
        high_probability = self.calibration(HIGH_SCORE_THRESHOLD)
        high_scoring_nodules = [nodule for nodule in nodules if nodule.probability >= high_probability]

        stages = {"reducer": self.reducer, "meter": self.meter, "malignancy": self.malignancy}
        models = {role: model for role, model in stages.items() if isinstance(model, PatchModel)}
        listed_findings = [*masses, *nodules]
        clinical_features = patient.features() if patient else {}
        characterized = dict(
            zip(
                listed_findings,
                characterize_findings(listed_findings, scan, models, clinical_features, lungs),
                strict=True,
            )
        )
        review = (
            () if lungs is None else lungs.review + lesions.review + _check_widespread_disease(high_scoring_nodules)
        )
        findings = Findings(
            scan.id,
            tuple(characterized.get(candidate, candidate) for candidate in candidates),
            self.threshold,
            review=review,
            models={role: _describe_model(role, card) for role, card in self.cards.items()},
            seen=zoo.has_any_seen(self.cards.values(), [series_uid or scan.id]),
            is_calibrated=is_calibrated,
            masses=tuple(characterized[mass] for mass in masses),
        )
        if patient is None:
            return findings
        model_features = self.malignancy.clinical_feature_names if self.malignancy else ()
        assessment = clinical.assess(findings.malignancy, patient, model_features=model_features)
        return dataclasses.replace(findings, assessment=assessment)


def _describe_model(role: str, card: zoo.Card) -> dict[str, str]:
    labels = {"labels": card.labels or "a prediction of its model's training labels"} if role == "malignancy" else {}
    return {"name": card.architecture, "sha256": card.weights_hash} | labels


def _rescore_candidates(reducer: Classifier, scan: ct.Scan, rows: np.ndarray) -> np.ndarray:
    """Returns the fused scores. Test-time augmentation reduces the variance of a small network's predictions."""

    def predict_flipped(patches: np.ndarray) -> np.ndarray:
        return average_logits([reducer(np.flip(patches, axes).copy()) for axes in _TTA_FLIP_AXES])

    reducer_scores = score(reducer, scan, rows[:, :3])
    needs_tta = fuse_scores(rows[:, 4], reducer_scores) >= TTA_THRESHOLD
    flipped_scores = score(predict_flipped, scan, rows[needs_tta, :3])
    reducer_scores[needs_tta] = average_logits([reducer_scores[needs_tta], flipped_scores], (1, len(_TTA_FLIP_AXES)))
    return fuse_scores(rows[:, 4], reducer_scores)


def _check_widespread_disease(nodules: list[Finding]) -> tuple[str, ...]:
    """Returns a review reason or none. It uses the detector's diameters, so it needs no measurement model."""
    large_count = sum(nodule.diameter_mm >= _LARGE_NODULE_MM for nodule in nodules)
    if len(nodules) < _WIDESPREAD_COUNT and large_count < _WIDESPREAD_LARGE_COUNT:
        return ()
    return ("the number of nodules suggests widespread disease, such as infection, fibrosis or metastases",)
