"""The content of a scan's one-page report, which the printout, the plain text and the PDF share."""

import dataclasses
import datetime
from collections.abc import Iterator
from typing import ClassVar

from keras_nodules import assessment
from keras_nodules.assessment import Conclusion, Reading
from keras_nodules.cad import Change, Finding
from keras_nodules.cad.findings import LUNG_RADS_DISCLAIMER
from keras_nodules.report import messages, worklist
from keras_nodules.store import ScanRecord


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportContent:
    """A report as text. It has no patient name or birth date.

    Attributes:
        title: The patient id and the date, or the scan's label if identifiers were not requested.
        identifiers: The other identifiers, each as `name: value`.
        reader: The reader's name, or "" for the model's preliminary report.
        finished: The time at which the reading was finished, or "".
        lung_rads: The category of the reader, or else of the model. It can be "".
        next_step: The recommendation that belongs to `lung_rads`.
        model_lung_rads: The model's category, or "".
        model_next_step: The model's recommendation.
        review: The reasons why the examination is incomplete.
        comparison: A sentence on the changes since the prior scan.
        columns: The headings of `rows`.
        rows: The cells of each nodule, numbered from 1.
        notices: The disclaimers.
    """

    columns: ClassVar = ("Finding", "Location", "Type", "Size", "Change", "Lung-RADS", "Source")

    title: str
    identifiers: tuple[str, ...]
    reader: str
    finished: str
    lung_rads: str
    next_step: str
    model_lung_rads: str
    model_next_step: str
    review: tuple[str, ...]
    comparison: str
    rows: tuple[tuple[str, ...], ...]
    notices: tuple[str, ...]

    def list_fields(self) -> list[tuple[str, str]]:
        """Returns the label and the value of each line that precedes the nodules."""
        fields = [
            ("Examination", "; ".join([self.title, *self.identifiers])),
            ("Reader", f"{self.reader}, finished {self.finished}" if self.reader else "none: this is preliminary"),
            ("Comparison", self.comparison),
            *(("Incomplete", f"{reason}.") for reason in self.review),
            ("Lung-RADS", self.lung_rads),
            ("Recommendation", self.next_step),
        ]
        return [(label, value) for label, value in fields if value]

    def format_text(self) -> str:
        """Returns the report as plain text, to paste into a reporting system."""
        nodule_lines = [
            f"Finding {number}: {', '.join(filter(None, [*cells, category and f'Lung-RADS {category}']))} ({source})."
            for number, *cells, category, source in self.rows
        ]
        paragraphs = [[f"{label}: {value}" for label, value in self.list_fields()], nodule_lines or ["No nodules."]]
        return "\n\n".join(map("\n".join, [*paragraphs, self.notices]))


def build_report_content(record: ScanRecord, reading: Reading | None = None) -> ReportContent:
    """Builds the report of a scan.

    Args:
        record: A scan that has a result.
        reading: A finished reading of it. Defaults to the latest. Without any, the report is the model's.

    Returns:
        The content.

    Example:
        >>> print(build_report_content(store.get_scan(scan_id)).format_text())
    """
    assert record.findings is not None
    model = assessment.assess_scan(record.findings, record.comparison, reading or record.reading)
    conclusion, reading = model.reader or model, model.reading
    return ReportContent(
        title=worklist.format_title(record),
        identifiers=(*worklist.list_identifiers(record), f"series: {record.id}"),
        reader=reading.reader if reading else "",
        finished=f"{datetime.datetime.fromisoformat(reading.saved):%Y-%m-%d %H:%M} UTC" if reading else "",
        lung_rads=conclusion.lung_rads or "",
        next_step=conclusion.next_step,
        model_lung_rads=model.lung_rads or "",
        model_next_step=model.next_step,
        review=conclusion.review,
        comparison=_describe_comparison(record, conclusion),
        rows=tuple(_build_rows(model)),
        notices=(LUNG_RADS_DISCLAIMER, messages.RESEARCH_NOTICE),
    )


def _describe_comparison(record: ScanRecord, conclusion: Conclusion) -> str:
    if changes := conclusion.changes:
        return f"with the scan of {changes.days:g} days before."
    return f"not possible: {record.follow_up_problem}." if record.follow_up_problem else "none."


def _build_rows(model: Conclusion) -> Iterator[tuple[str, ...]]:
    """Yields the nodules of the reader's conclusion, or else of the model's."""
    conclusion, sources, unmeasured_rows = model.reader or model, {}, []
    for annotation, finding, index in assessment.list_accepted(model.findings, model.reading) if model.reading else ():
        if finding is None:
            unmeasured_rows.append((_format_position(annotation.position_mm), "", "not measured", "", "", "added"))
        elif index is None:
            sources[finding.position_mm] = "added"
        else:
            sources[finding.position_mm] = f"model's finding {index + 1}" + ", corrected" * bool(annotation.finding)
    changes = {change.finding: change for change in conclusion.changes or ()}
    rows = [
        _build_cells(finding, changes.get(number), sources.get(finding.position_mm, "model"))
        for number, finding in enumerate(conclusion.findings, 1)
    ]
    for number, cells in enumerate([*rows, *unmeasured_rows], 1):
        yield str(number), *cells


def _build_cells(finding: Finding, change: Change | None, source: str) -> tuple[str, ...]:
    image = _format_position(finding.position_mm) if finding.image is None else f"image {finding.image}"
    core = f", solid component {finding.core_mm:.1f} mm" if finding.type == "part-solid" and finding.core_mm else ""
    return (
        ", ".join(filter(None, [finding.site, image])),
        f"{finding.type or ''} {finding.kind}".strip(),
        finding.size + core,
        _describe_change(change, is_corrected=source.endswith("corrected")) if change else "",
        finding.lung_rads or "",
        source if finding.is_probable else f"{source}, uncertain",
    )


def _describe_change(change: Change, *, is_corrected: bool) -> str:
    """A change between two sizes was classified from the model's measurements, so a correction withdraws it."""
    label = "" if is_corrected and change.before else change.change or "indeterminate"
    prior_size = change.before.size if change.before else ""
    if change.is_adjusted:
        prior_size = f"mean {change.compared_sizes_mm[0]:.1f} mm at these slices"
    return ", ".join(filter(None, [label, prior_size and f"prior {prior_size}"]))


def _format_position(position_mm: tuple[float, float, float]) -> str:
    return "LPS {:.0f}, {:.0f}, {:.0f} mm".format(*position_mm)
