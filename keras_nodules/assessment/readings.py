"""A reader's decisions about a scan. They are keyed by position, so they remain valid after inference runs again."""

import dataclasses
import math
from collections.abc import Sequence

from keras_nodules import storage
from keras_nodules.cad import Finding, Findings

_MATCH_DISTANCE_MM = 3.5


@dataclasses.dataclass(frozen=True)
class Annotation:
    """A reader's input on a finding, or a nodule that the reader added.

    Attributes:
        position_mm: The centre in LPS coordinates. A correction does not move it away from the model's finding.
        diameter_mm: The diameter, or None for an added nodule that has not been measured.
        verdict: The decision: `accepted`, `rejected` or "".
        malignancy: A rating from 1 to 5, or None.
        note: Free text.
        finding: The reader's corrected or added measurements, which replace the model's, or None.
    """

    position_mm: tuple[float, float, float]
    diameter_mm: float | None
    verdict: str = ""
    malignancy: int | None = None
    note: str = ""
    finding: Finding | None = None


@dataclasses.dataclass(frozen=True)
class Reading:
    """One reader's annotations of one scan. Equality ignores `reader`, `revision` and `saved`.

    Attributes:
        scan_id: The scan's id.
        reader: The reader's name.
        annotations: The decisions and added nodules.
        fully_read: Whether the reader examined the whole scan for missed nodules.
        finished: Whether the reader has completed the reading.
        findings_hash: The `hash_findings` of the findings that the reader saw.
        revision: This reading's row id or, before it is saved, that of its predecessor. 0 if there is none.
        saved: The time of saving in UTC, as ISO 8601.
    """

    scan_id: str
    reader: str = dataclasses.field(compare=False)
    annotations: tuple[Annotation, ...] = ()
    fully_read: bool = False
    finished: bool = False
    findings_hash: str = ""
    revision: int = dataclasses.field(default=0, compare=False)
    saved: str = dataclasses.field(default="", compare=False)

    def is_by(self, reader: str) -> bool:
        """Returns whether `reader` is this reading's reader, ignoring case."""
        return self.reader.casefold() == reader.casefold()

    def is_finished_for(self, findings: Findings) -> bool:
        """Returns whether the reading is finished, and was made on these `findings`."""
        return self.finished and self.findings_hash == hash_findings(findings)


def hash_findings(findings: Findings) -> str:
    """Returns a hash of the findings' positions, which changes when a reader has other findings to decide on."""
    return storage.hash_json([[round(value) for value in finding.position_mm] for finding in findings])[:16]


def match_annotations(findings: Sequence[Finding | Annotation], annotations: Sequence[Annotation]) -> list[int | None]:
    """Matches annotations to findings one to one, nearest pair first, within 3.5 mm or the smaller radius.

    Args:
        findings: The scan's findings, or another reader's annotations.
        annotations: One reader's annotations of the scan.

    Returns:
        For each annotation, the index of its finding, or None for a nodule that the reader added.
    """
    pairs = sorted(
        (distance_mm, annotation_index, finding_index)
        for annotation_index, annotation in enumerate(annotations)
        for finding_index, finding in enumerate(findings)
        if (distance_mm := math.dist(annotation.position_mm, finding.position_mm))
        <= max(_MATCH_DISTANCE_MM, min(annotation.diameter_mm or 0, finding.diameter_mm or 0) / 2)
    )
    indices: list[int | None] = [None] * len(annotations)
    for _, annotation_index, finding_index in pairs:
        if indices[annotation_index] is None and finding_index not in indices:
            indices[annotation_index] = finding_index
    return indices


def list_accepted(findings: Findings, reading: Reading) -> list[tuple[Annotation, Finding | None, int | None]]:
    """Resolves the annotations that a reader accepted or added.

    Args:
        findings: The scan's findings.
        reading: A reading of them.

    Returns:
        Each accepted annotation, its measurements (None if it has no size), and its finding's index (None if added).
    """
    accepted = []
    for annotation, index in zip(reading.annotations, match_annotations(findings, reading.annotations), strict=True):
        if annotation.verdict == "accepted":
            sphere = Finding(annotation.position_mm, annotation.diameter_mm, 1.0) if annotation.diameter_mm else None
            accepted.append((annotation, annotation.finding or (sphere if index is None else findings[index]), index))
    return accepted
