"""The one function from a scan's observations to its conclusion."""

import dataclasses
import enum

from keras_nodules import clinical
from keras_nodules.assessment.readings import Reading, list_accepted
from keras_nodules.cad import Change, Changes, Finding, Findings
from keras_nodules.cad.changes import apply_changes

_MIN_MASS_DIAMETER_MM = 30
_UNMEASURED_REASON = "a nodule that the reader added has not been measured"


class Priority(enum.Enum):
    """The worklist's priority groups, from the most urgent. The values are the display labels."""

    URGENT = "Urgent"
    NOT_PROCESSED = "Not processed"
    REVIEW = "Review"
    FOLLOW_UP = "Follow-up"
    FINDINGS = "Has findings"
    NO_FINDINGS = "No findings"


@dataclasses.dataclass(frozen=True)
class Conclusion:
    """What follows from a scan's observations. Every export and page shows this.

    Attributes:
        findings: The findings, with the change, tracking UID and category that the comparison gives each.
        changes: The comparison with the prior scan, whose `findings` are those, or None.
        lung_rads: The scan's provisional category. None for a complete baseline scan without measured findings.
        reading: The finished reading that `reader` is derived from, or None.
        reader: The conclusion from the reader's accepted and added findings, or None.
    """

    findings: Findings
    changes: Changes | None
    lung_rads: str | None
    reading: Reading | None = None
    reader: Conclusion | None = None

    @property
    def lung_rads_if_confirmed(self) -> str | None:
        """The scan's category if its uncertain findings are real."""
        return self.findings.lung_rads_if_confirmed or self.lung_rads

    @property
    def next_step(self) -> str:
        """The guideline's recommendation."""
        return self.findings.next_step

    @property
    def review(self) -> tuple[str, ...]:
        """The reasons to review the scan or its comparison."""
        return self.findings.review + (self.changes.review if self.changes else ())

    @property
    def priority(self) -> Priority:
        """The scan's group in the worklist."""
        if self.lung_rads in ("4A", "4B") or any(mass.is_probable for mass in self.findings.masses):
            return Priority.URGENT
        if self.review or any(finding.needs_confirmation for finding in self.findings):
            return Priority.REVIEW
        if self.lung_rads == "3":
            return Priority.FOLLOW_UP
        return Priority.FINDINGS if self.findings else Priority.NO_FINDINGS

    @property
    def decisive_finding(self) -> Finding | None:
        """The largest finding of the highest category. An uncertain one is last, unless it sets `priority`."""
        is_urgent = self.priority is Priority.URGENT

        def get_sort_key(finding: Finding) -> tuple[bool, int, float]:
            sets_priority = finding.is_probable or (finding.needs_confirmation and not is_urgent)
            return sets_priority, get_category_rank(finding.lung_rads), finding.mean_mm

        return max(self.findings, key=get_sort_key, default=None)

    @property
    def reason(self) -> str:
        """One line that describes `decisive_finding`, or the absence of findings."""
        if (finding := self.decisive_finding) is None:
            return f"No nodule of 3-30 mm scored {self.findings.threshold:#.2g} or more."
        name = " ".join(filter(None, ["uncertain" * (not finding.is_probable), finding.type, finding.kind]))
        phrases = [name, finding.size, finding.site, finding.change]
        return f"{', '.join(filter(None, phrases)).capitalize()}."


def assess_scan(
    findings: Findings,
    comparison: Changes | None = None,
    reading: Reading | None = None,
    patient: clinical.Patient | None = None,
) -> Conclusion:
    """Derives a scan's category, recommendation and priority.

    Args:
        findings: The result of inference on the scan.
        comparison: The comparison of those findings with a prior scan.
        reading: A reading of the scan. It is ignored unless it is finished, and was made on these findings.
        patient: The clinical features, for `findings` that have no clinical assessment from inference.

    Returns:
        The model's conclusion, with the reader's as its attribute `reader`.

    Example:
        >>> conclusion = assess_scan(keras_nodules.analyze("path/to/scan"))
        >>> print(conclusion.priority.value, conclusion.lung_rads, conclusion.next_step)
    """
    if patient and not findings.assessment:
        findings = dataclasses.replace(findings, assessment=clinical.assess(findings.malignancy, patient))
    changes = comparison and apply_changes(comparison, findings)
    assessed_findings = changes.findings if changes else findings
    conclusion = Conclusion(assessed_findings, changes, assessed_findings.lung_rads)
    if not (reading and reading.is_finished_for(findings)):
        return conclusion
    reader = assess_scan(*_apply_reading(findings, comparison, reading))
    reader = dataclasses.replace(reader, lung_rads=reader.lung_rads or "1")
    return dataclasses.replace(conclusion, reading=reading, reader=reader)


def get_category_rank(category: str | None) -> int:
    """Returns a sort key that increases with the Lung-RADS `category`, and is lowest for None."""
    return clinical.CATEGORIES.index(category) if category else -1


def _apply_reading(findings: Findings, comparison: Changes | None, reading: Reading) -> tuple[Findings, Changes | None]:
    """Returns the accepted and added findings with the reader's measurements, and the comparison of only those."""
    resolved = list_accepted(findings, reading)
    accepted = [(_categorize_accepted(item, findings.threshold), index) for _, item, index in resolved if item]
    review = findings.review + (_UNMEASURED_REASON,) * (len(accepted) < len(resolved))
    reader_findings = dataclasses.replace(findings, candidates=(), is_numbered=False, followed=None, review=review)
    reader_findings = reader_findings.replace_findings([finding for finding, _ in accepted])
    if comparison is None:
        return reader_findings, None
    indices = {id(finding): index for finding, index in accepted}
    nodules = [
        Change("", None, finding, None, number, None, "", None, (), "Not compared: the reader added it.")
        if (index := indices[id(finding)]) is None
        else dataclasses.replace(comparison.nodules[index], finding=number)
        for number, finding in enumerate(reader_findings, 1)
    ]
    return reader_findings, dataclasses.replace(comparison, nodules=tuple(nodules))


def _categorize_accepted(finding: Finding, threshold: float) -> Finding:
    """Returns `finding` with the kind and baseline category of its measurements. Without a type, it counts as solid."""
    nodule = finding.to_nodule()
    return dataclasses.replace(
        finding,
        probability=max(finding.probability, threshold),
        confidence="probable",
        kind="mass" if nodule.size_mm > _MIN_MASS_DIAMETER_MM else finding.kind,
        type=nodule.types[0],
        lung_rads=clinical.lung_rads(nodule.size_mm, nodule.types, nodule.core_mm),
    )
