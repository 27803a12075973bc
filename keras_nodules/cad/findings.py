"""The result of inference on one scan."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import SimpleITK as sitk

from keras_nodules import clinical, ct, tables
from keras_nodules.cad import label_map, notebook, recommendations
from keras_nodules.cad.masks import Mask
from keras_nodules.storage import PathLike

_LABELS_OF_0_3_0 = "LIDC readers' suspicion, not pathology"  # Its results do not store their model's labels.
LUNG_RADS_DISCLAIMER = (
    "Lung-RADS is provisional: v2022 from size, type and, if a prior scan was compared, change alone."
)
PROBABLE_THRESHOLD = 0.15
"""The minimum calibrated probability of a `probable` finding. `benchmarks/confidence.py` selects it."""
_SUSPICIOUS_MALIGNANCY = 0.5
# The columns of findings.csv after those of a LUNA16 submission.
_DETAIL_COLUMNS = (
    *("malignancy", "volume_mm3", "density_hu", "type", "core_mm", "lung_rads", "finding", "kind", "image"),
    *("side", "zone", "lobe", "long_mm", "short_mm", "brock_low", "brock_high", "note", "change"),
    *tables.LIDC_CHARACTERISTICS,
    "confidence",
)
_DECIMALS = {
    **dict.fromkeys(tables.POSITION, 3),
    **dict.fromkeys(["diameter_mm", "core_mm", "long_mm", "short_mm", *tables.LIDC_CHARACTERISTICS], 1),
    **dict.fromkeys(["malignancy", "brock_low", "brock_high"], 4),
    **dict.fromkeys(["volume_mm3", "density_hu"], 0),
}
_ROW_FORMAT = "{:>3}{:>13}{:>17}{:>8}{:>8}{:>9}{:>7}  {:<17}{:>12}{:>11}  {}"
_HEADER = _ROW_FORMAT.format(
    "#", "probability", "size", "x mm", "y mm", "z mm", "image", "site", "malignancy", "Lung-RADS", "type"
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """A possible nodule or mass. docs/measures.md defines the measurements.

    All fields after the first three are keyword-only, and are unset in a candidate that is not a finding.

    Attributes:
        position_mm: The centre, as LPS (x, y, z).
        diameter_mm: The diameter of the equal-volume sphere, as in LUNA16.
        probability: The probability of a nodule if the cascade is calibrated, and otherwise a ranking score.
        malignancy: A score from 0 to 1 for the labels that `Findings.malignancy_disclaimer` names.
        volume_mm3: The volume of `mask`.
        density_hu: The mean attenuation in the interior of `mask`.
        type: The member of `clinical.TYPES` that determines `lung_rads`.
        other_types: The other possible types, by descending probability. None of them gives a higher category.
        core_mm: The size of the solid component, if the finding may be part-solid.
        lung_rads: The provisional category: at baseline, or with `change` taken into account.
        attention: The reducer's attention coefficients, if it has a gate, on (8, 8, 8) cells that divide the 32 mm
            around `position_mm`.
        kind: `nodule` or `mass`.
        long_mm: The longest chord in any axial slice.
        short_mm: The width perpendicular to that chord.
        side: `left` or `right`.
        zone: `upper`, `middle` or `lower`: a third of the lungs' height, not a lobe.
        lobe: `upper`, `middle` or `lower`, only if a lobe mask was given.
        image: The number that a viewer shows for the nearest original slice.
        mask: The segmentation mask.
        merged: Whether it is a candidate inside a mass, and therefore not a finding at any score.
        tracking_uid: The DICOM tracking UID. If it is None, reports derive one from the position.
        change: The change since a prior scan: `new`, `grown`, `stable` or `shrunk`.
        texture: The predicted LIDC rating, from 1 (non-solid) to 5 (solid).
        calcification: The predicted LIDC rating, where 6 is none.
        spiculation: The predicted LIDC rating, from 1 (none) to 5 (marked).
        lobulation: The predicted LIDC rating, from 1 (none) to 5 (marked).
        confidence: `probable` or `uncertain`. Only probable findings set a scan's category. If it is not given, it is
            `probable` for a `probability` of at least `PROBABLE_THRESHOLD`.
    """

    position_mm: tuple[float, float, float]
    diameter_mm: float
    probability: float
    _: dataclasses.KW_ONLY
    malignancy: float | None = None
    volume_mm3: float | None = None
    density_hu: float | None = None
    type: str | None = None
    other_types: tuple[str, ...] = ()
    core_mm: float | None = None
    lung_rads: str | None = None
    attention: np.ndarray | None = dataclasses.field(default=None, repr=False, compare=False)
    kind: str = "nodule"
    long_mm: float | None = None
    short_mm: float | None = None
    side: str | None = None
    zone: str | None = None
    lobe: str | None = None
    image: int | None = None
    mask: Mask | None = dataclasses.field(default=None, repr=False)
    merged: bool = False
    tracking_uid: str | None = None
    change: str | None = None
    texture: float | None = None
    calcification: float | None = None
    spiculation: float | None = None
    lobulation: float | None = None
    confidence: str = ""

    def __post_init__(self) -> None:
        if not self.confidence:
            object.__setattr__(
                self, "confidence", "probable" if self.probability >= PROBABLE_THRESHOLD else "uncertain"
            )

    @property
    def is_probable(self) -> bool:
        """Whether `confidence` is `probable`."""
        return self.confidence == "probable"

    @property
    def needs_confirmation(self) -> bool:
        """Whether the finding is uncertain, and would give category 4A or higher if it were confirmed."""
        return not self.is_probable and self.lung_rads in ("4A", "4B")

    @property
    def mean_mm(self) -> float:
        """The size that guidelines use: the mean of the axes to 0.1 mm, or `diameter_mm` if there are no axes."""
        if self.long_mm is None or self.short_mm is None:
            return clinical.round_to_tenth(self.diameter_mm)
        return clinical.round_to_tenth((self.long_mm + self.short_mm) / 2)

    @property
    def size(self) -> str:
        """The size as text, such as `9.1 x 6.9 mm`."""
        return f"{self.diameter_mm:.1f} mm" if self.long_mm is None else f"{self.long_mm:.1f} x {self.short_mm:.1f} mm"

    @property
    def site(self) -> str:
        """The location as text, such as `left upper zone` or `right middle lobe`. It is "" without `side`."""
        region = f"{self.lobe} lobe" if self.lobe else f"{self.zone} zone" if self.zone else "lung"
        return f"{self.side} {region}" if self.side else ""

    @property
    def is_in_upper_lobe(self) -> bool | None:
        """Whether `lobe` is `upper`, or None if it is unknown. The lower lobes reach the upper `zone` too."""
        return self.lobe == "upper" if self.lobe else None

    @property
    def note(self) -> str:
        """The explanation of a low category with a high malignancy score. It is "" if the two agree."""
        if self.lung_rads not in ("1", "2", "3") or (self.malignancy or 0) < _SUSPICIOUS_MALIGNANCY:
            return ""
        criteria, change = ("size, type and change", f", {self.change}") if self.change else ("size and type", "")
        return (
            f"Category {self.lung_rads} follows from {criteria} alone ({self.type}, {self.mean_mm:.1f} mm{change}). "
            f"Malignancy {self.malignancy:.2f} also weighs its appearance, so look at it despite the category."
        )

    def is_finding(self, threshold: float) -> bool:
        """Tests whether this candidate is reported as a finding.

        Args:
            threshold: The minimum probability of a finding.

        Returns:
            True if `probability` reaches `threshold` and the candidate is not inside a mass.
        """
        return self.probability >= threshold and not self.merged

    def plot(self, scan: PathLike | sitk.Image | ct.Scan, *, size_mm: float | None = None) -> Any:
        """Draws the axial, coronal and sagittal planes through the finding, with the contour of its mask.

        Args:
            scan: The scan that it was found in, in any form that `ct.read` takes.
            size_mm: The side of each view. The default is 64 mm, or twice the diameter of a large finding.

        Returns:
            A Matplotlib figure, which a notebook displays.

        Example:
            >>> findings[0].plot(scan).savefig("finding.png")
        """
        return notebook.plot_finding(self, ct.read(scan), size_mm)

    def to_nodule(self) -> clinical.Nodule:
        """Returns the measurements that the guidelines take. A finding without a `type` counts as solid."""
        types = (self.type or "solid", *self.other_types)
        return clinical.Nodule(self.mean_mm, types, self.core_mm or 0.0, self.long_mm, self.volume_mm3)


@dataclasses.dataclass(frozen=True, repr=False)
class Findings(Sequence[Finding]):
    """A scan's findings: its masses, and the candidates outside them that reach `threshold`.

    The sequence is ordered by descending probability, and reports number it from 1.

    Attributes:
        scan_id: The id of the scan.
        candidates: The 100 highest-scoring nodule candidates, regardless of `threshold`.
        threshold: The minimum probability of a finding.
        review: The reasons why a reader should review this scan even if it has no findings. Usually empty.
        models: Each model's `name` and `sha256`, by role. The malignancy model also has its `labels`.
        seen: Whether one of the models trained on this scan, which makes the result optimistically biased. None if
            that is unknown.
        is_calibrated: Whether a finding's `probability` is calibrated. Otherwise it is only a ranking score.
        assessment: The clinical assessment, if the patient's features were given.
        masses: The findings of kind `mass`. They are not in `candidates`.
        guideline: The key of `clinical.GUIDELINES` that `next_step` follows.
        followed: The scan's category and next step from a comparison with a prior scan, or None.
        is_numbered: Whether `next_step` names findings by number. A reader's selection has other numbers than the
            reports, so it names them by size and site alone.
    """

    scan_id: str
    candidates: tuple[Finding, ...] = dataclasses.field(repr=False)
    threshold: float
    review: tuple[str, ...] = ()
    models: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict, repr=False)
    seen: bool | None = False
    is_calibrated: bool = dataclasses.field(default=True, kw_only=True)
    assessment: clinical.Assessment | None = None
    masses: tuple[Finding, ...] = dataclasses.field(default=(), repr=False)
    guideline: str = "lung-rads"
    followed: tuple[str, str] | None = None
    is_numbered: bool = True

    def __len__(self) -> int:
        return len(self._sorted_findings)

    def __getitem__(self, index: Any) -> Any:
        return self._sorted_findings[index]

    @functools.cached_property
    def _sorted_findings(self) -> tuple[Finding, ...]:
        nodules = [candidate for candidate in self.candidates if candidate.is_finding(self.threshold)]
        return _sort_by_probability([*self.masses, *nodules])

    @property
    def _clinical_features(self) -> dict[str, float]:
        return dict(self.assessment.reported) if self.assessment else {}

    @property
    def other_candidates(self) -> tuple[Finding, ...]:
        """The candidates that are not findings."""
        return tuple(candidate for candidate in self.candidates if not candidate.is_finding(self.threshold))

    @property
    def malignancy(self) -> float | None:
        """The patient-level score: the maximum over the findings, or None if none has a score."""
        return max((finding.malignancy for finding in self if finding.malignancy is not None), default=None)

    @property
    def lung_rads(self) -> str | None:
        """The probable findings' highest category. A scan that needs review is 0 unless one is 4A or higher."""
        if self.followed:
            return self.followed[0]
        categories = (finding.lung_rads if finding.is_probable else "1" for finding in self if finding.lung_rads)
        return clinical.compute_scan_category(categories, incomplete=bool(self.review))

    @property
    def lung_rads_if_confirmed(self) -> str | None:
        """The scan's category if its uncertain findings are real."""
        categories = [self.lung_rads, *(finding.lung_rads for finding in self)]
        return clinical.compute_scan_category(categories, incomplete=bool(self.review))

    @property
    def next_step(self) -> str:
        """The recommendation of `guideline`, which takes a comparison with a prior scan into account."""
        if self.followed:
            return self.followed[1]
        return self.format_recommendation(
            [recommendations.TrackedFinding(finding, number) for number, finding in enumerate(self, 1)]
        )

    @property
    def malignancy_disclaimer(self) -> str:
        """A sentence that says what the malignancy model's labels mean, from its card."""
        return f"Malignancy is {self.models.get('malignancy', {}).get('labels', _LABELS_OF_0_3_0)}."

    def to_label_map(self, scan: PathLike | sitk.Image | ct.Scan) -> sitk.Image:
        """Converts the findings' masks to an image in which each voxel holds its finding's number, or 0.

        Args:
            scan: The scan that they were found in, in any form that `ct.read` takes.

        Returns:
            The image, on the scan's original grid. A tilted or unevenly spaced scan gets the 1 mm grid.

        Example:
            >>> labels = sitk.GetArrayFromImage(findings.to_label_map(scan))
        """
        return label_map.build_label_map(self, ct.read(scan))

    def replace_findings(self, findings: Sequence[Finding]) -> Findings:
        """Replaces the findings and keeps `other_candidates`.

        Args:
            findings: The new nodules and masses.

        Returns:
            A modified copy.
        """
        nodules = [finding for finding in findings if finding.kind != "mass"]
        masses = tuple(finding for finding in findings if finding.kind == "mass")
        candidates = _sort_by_probability([*nodules, *self.other_candidates])
        return dataclasses.replace(self, candidates=candidates, masses=masses)

    def format_recommendation(self, tracked_findings: Sequence[recommendations.TrackedFinding]) -> str:
        """Returns the recommendation of `guideline` for `tracked_findings`, with this scan's patient and `review`."""
        if not self.is_numbered:
            tracked_findings = [dataclasses.replace(tracked, number=None) for tracked in tracked_findings]
        return recommendations.format_recommendation(
            self.guideline, tracked_findings, self._clinical_features, is_incomplete=bool(self.review)
        )

    def compute_brock_risks(self) -> list[clinical.Risk | None]:
        """Returns each finding's Brock risk. All are None unless one of `clinical.BROCK_FEATURES` was reported."""
        clinical_features = self._clinical_features
        if not clinical_features.keys() & set(clinical.BROCK_FEATURES):
            return [None] * len(self)
        probable_count = sum(finding.is_probable and finding.type != "calcified" for finding in self)
        return [
            clinical.brock(
                finding.to_nodule(),
                clinical_features,
                count=probable_count + (not finding.is_probable),  # An uncertain finding counts for itself alone.
                upper_lobe=finding.is_in_upper_lobe,
            )
            for finding in self
        ]

    def compute_derived_columns(self) -> list[dict[str, Any]]:
        """Returns the `finding`, `note`, `brock_low` and `brock_high` columns of each finding."""
        return [
            {"finding": number, "note": finding.note or None}
            | {"brock_low": risk and risk.low, "brock_high": risk and risk.high}
            for number, (finding, risk) in enumerate(zip(self, self.compute_brock_risks(), strict=True), 1)
        ]

    def table(self, *, candidates: bool = False) -> pd.DataFrame:
        """Converts the findings to a table that begins with LUNA16's submission columns.

        Args:
            candidates: Whether to list all candidates instead, with only their diameter added.

        Returns:
            The rows of `findings.csv`, or those of `candidates.csv`.
        """
        return build_findings_table([self], candidates=candidates)

    def _repr_html_(self) -> str:
        return notebook.format_html(self)

    def __repr__(self) -> str:
        if len(self):
            header = _HEADER if self.is_calibrated else _HEADER.replace("probability", "      score")
            lines = [f"{self.scan_id}: {len(self)} finding{'s' * (len(self) > 1)}", header]
            lines += [_format_row(number, finding) for number, finding in enumerate(self, 1)]
            lines += [f"  Finding {number}: {finding.note}" for number, finding in enumerate(self, 1) if finding.note]
            if risks := [f"{number}: {risk}" for number, risk in enumerate(self.compute_brock_risks(), 1) if risk]:
                lines.append(f"  Brock risk of finding {', '.join(risks)}")
            lines.append(f"  Positions are LPS. {self.malignancy_disclaimer}\n  {LUNG_RADS_DISCLAIMER}")
            lines += ["  The scores only rank the findings: these models are not calibrated."] * (
                not self.is_calibrated
            )
        else:
            lines = [f"{self.scan_id}: no nodule of 3-30 mm scored {self.threshold:#.2g} or more"]
        lines += [f"  REVIEW: {reason}" for reason in self.review]
        if next_step := self.next_step:
            lines.append(f"  {next_step}")
        if self.seen:
            lines.append("  The models trained on this scan, so it says nothing of how good they are.")
        if self.assessment:
            lines.append(str(self.assessment))
        return "\n".join(lines)


def build_findings_table(results: Iterable[Findings], *, candidates: bool = False) -> pd.DataFrame:
    """Builds one table for many scans, which is several times faster than concatenating `Findings.table`.

    Args:
        results: The findings of each scan.
        candidates: Whether to list all candidates instead, with only their diameter added.

    Returns:
        The rows of `findings.csv`, or those of `candidates.csv`.
    """
    columns = ["probability", "diameter_mm", *([] if candidates else _DETAIL_COLUMNS)]
    rows = []
    for findings in results:
        if candidates:
            records = [vars(candidate) for candidate in findings.candidates]
        else:
            derived_columns = findings.compute_derived_columns()
            records = [vars(finding) | derived for finding, derived in zip(findings, derived_columns, strict=True)]
        rows += [(findings.scan_id, *record["position_mm"], *(record[name] for name in columns)) for record in records]
    table = pd.DataFrame(rows, columns=["seriesuid", *tables.POSITION, *columns])
    dtypes = dict.fromkeys([*_DECIMALS, "probability"], "float") | dict.fromkeys(["finding", "image"], "Int64")
    return table.astype({name: dtypes[name] for name in table if name in dtypes}).round(_DECIMALS)


def _sort_by_probability(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: -finding.probability))


def _format_row(number: int, finding: Finding) -> str:
    return _ROW_FORMAT.format(
        number,
        f"{finding.probability:.3f}",
        finding.size,
        *(f"{coordinate:.1f}" for coordinate in finding.position_mm),
        "" if finding.image is None else finding.image,
        finding.site,
        "" if finding.malignancy is None else f"{finding.malignancy:.2f}",
        finding.lung_rads or "",
        " ".join(
            filter(None, [finding.type, "mass" * (finding.kind == "mass"), "(uncertain)" * (not finding.is_probable)])
        ),
    ).rstrip()
