"""Formats a guideline's recommendation for a scan."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from keras_nodules import clinical
from keras_nodules.errors import UsageError

if TYPE_CHECKING:
    from keras_nodules.cad.findings import Finding

_MASS_RECOMMENDATION = clinical.Recommendation(
    sys.maxsize, f"A mass is outside the guideline. {clinical.NEXT_STEPS['4B']}"
)


@dataclasses.dataclass(frozen=True)
class TrackedFinding:
    """A finding with the context that a recommendation needs.

    Attributes:
        finding: The measured finding, whose `lung_rads` takes any comparison into account.
        number: Its number in the reports, or None if it has none.
        history: The prior scans that show it, oldest first.
    """

    finding: Finding
    number: int | None
    history: Sequence[clinical.Visit] = ()

    @property
    def label(self) -> str:
        """Its name in a recommendation, such as `finding 2 (9.1 x 6.9 mm, left upper zone)`."""
        name = f"finding {self.number}" if self.number else f"the {self.finding.kind}"
        return f"{name} ({', '.join(filter(None, [self.finding.size, self.finding.site]))})"


def validate_guideline(guideline: str) -> None:
    """Checks the name of a guideline.

    Args:
        guideline: The name to check.

    Raises:
        UsageError: `guideline` is not a key of `clinical.GUIDELINES`.
    """
    if guideline not in clinical.GUIDELINES:
        raise UsageError(f"guideline must be one of {', '.join(clinical.GUIDELINES)}; received {guideline!r}")


def format_recommendation(
    guideline: str,
    tracked_findings: Sequence[TrackedFinding],
    clinical_features: Mapping[str, float],
    *,
    is_incomplete: bool,
) -> str:
    """Formats a guideline's recommendation for a scan.

    Args:
        guideline: A key of `clinical.GUIDELINES`.
        tracked_findings: The scan's findings. Only the probable ones determine the next step.
        clinical_features: The patient's reported features.
        is_incomplete: Whether the scan needs review.

    Returns:
        Text that names the guideline, the next step, the finding that decides it, and the findings that need
        confirmation. It is "" if a finding has not been measured.

    Raises:
        UsageError: `guideline` is not a key of `clinical.GUIDELINES`.
    """
    validate_guideline(guideline)
    if any(tracked.finding.type is None for tracked in tracked_findings):
        return ""
    probable = [tracked for tracked in tracked_findings if tracked.finding.is_probable]
    if guideline == "lung-rads":
        sentences = _format_lung_rads(probable, is_incomplete)
    else:
        sentences = [f"{clinical.GUIDELINES[guideline]}, provisional."]
        sentences += [f"{clinical.NEXT_STEPS['0']} For what was found alone:"] * is_incomplete
        sentences += _format_incidental(guideline, probable, clinical_features)
    sentences += [
        f"Confirm or reject {tracked.label}: it is uncertain, and would be Lung-RADS {tracked.finding.lung_rads}."
        for tracked in tracked_findings
        if tracked.number and tracked.finding.needs_confirmation
    ]
    return " ".join(sentences)


def _format_lung_rads(probable: Sequence[TrackedFinding], is_incomplete: bool) -> list[str]:
    categories = (tracked.finding.lung_rads for tracked in probable)
    category = clinical.compute_scan_category(categories, incomplete=is_incomplete) or "1"
    return [
        f"{clinical.GUIDELINES['lung-rads']} category {category}, provisional. {clinical.NEXT_STEPS[category]}",
        *_format_decisive_finding([tracked for tracked in probable if tracked.finding.lung_rads == category]),
    ]


def _format_incidental(
    guideline: str, probable: Sequence[TrackedFinding], clinical_features: Mapping[str, float]
) -> list[str]:
    """Returns the sentences of `fleischner` or `bts`, which do not cover masses."""
    nodules = [tracked.finding.to_nodule() for tracked in probable]
    recommendations = []
    for tracked, nodule in zip(probable, nodules, strict=True):
        if tracked.finding.kind == "mass":
            recommendations.append(_MASS_RECOMMENDATION)
        elif guideline == "fleischner":
            recommendations.append(clinical.recommend_fleischner(nodule, nodules, tracked.history))
        else:
            upper_lobe = tracked.finding.is_in_upper_lobe
            recommendations.append(
                clinical.recommend_bts(nodule, tracked.history, clinical_features, upper_lobe=upper_lobe)
            )
    exclusion = clinical.get_fleischner_exclusion(clinical_features) if guideline == "fleischner" else ""
    if exclusion and _MASS_RECOMMENDATION not in recommendations:
        return [exclusion]
    if not recommendations:
        return [clinical.NO_FOLLOW_UP]
    most_urgent = max(recommendations)
    decisive = [tracked for tracked, other in zip(probable, recommendations, strict=True) if other == most_urgent]
    has_prior_interval = (
        guideline == "fleischner" and "months" in most_urgent.text and any(item.history for item in decisive)
    )
    return [
        most_urgent.text,
        *["Months count from when a nodule was first seen."] * has_prior_interval,
        *_format_decisive_finding(decisive),
    ]


def _format_decisive_finding(equally_urgent: Sequence[TrackedFinding]) -> list[str]:
    """Returns a sentence that names the largest of `equally_urgent`, or no sentence if that is empty."""
    largest = max(equally_urgent, key=lambda tracked: tracked.finding.mean_mm, default=None)
    return [f"Decided by {largest.label}."] if largest else []
