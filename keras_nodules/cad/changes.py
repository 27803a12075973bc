"""Classifies the nodules of two scans as new, grown, stable, shrunk or gone."""

import collections
import dataclasses
import datetime
import math
from collections.abc import Iterator

import pandas as pd

from keras_nodules import clinical, ct, tables
from keras_nodules.cad import growth, matching, recommendations, resolution, uids
from keras_nodules.cad.cascade import Cascade
from keras_nodules.cad.classification import PatchModel
from keras_nodules.cad.findings import Finding, Findings
from keras_nodules.ct import registration
from keras_nodules.errors import UsageError

CHANGES = ("grown", "new", "stable", "shrunk", "gone")
CHANGES_DISCLAIMER = (
    "Volume decides: a nodule is stable unless its volume changed by more than the limit, which is how much repeated "
    "scans differ. A change is indeterminate if the axes or the amount of tissue contradict it. A doubling time "
    "assumes even growth, and is negative for a nodule that shrank. All categories and next steps are provisional."
)
_UNCERTAIN_NOTE = "Its change counts only if it is confirmed as a nodule."
_INFECTION_NOTE = " With so many new nodules, the standard allows category 0 and CT in 1-3 months for infection."
_MAX_NEW_NODULE_COUNT = 6  # Lung-RADS considers infection above this count.
_SIZE_DECIMALS = {"diameter_mm": 1, "mean_mm": 1, "volume_mm3": 0}
_ROW_FORMAT = "{:>3}  {:<8}{:>17}{:>17}{:>9}{:>15}{:>11}  {}"


@dataclasses.dataclass(frozen=True)
class Change:
    """One nodule in a prior and a current scan. The field names are the keys of `changes.json`.

    Attributes:
        change: One of `CHANGES`, or "" if the change is indeterminate. `note` then gives the reason.
        before: The nodule in the prior scan, or None. It may have scored below the threshold there.
        after: The nodule in the current scan, or None. It may have scored below the threshold there.
        place: If only one of `before` and `after` exists, its registered position in the other scan, where known.
        finding: Its number among the current scan's findings, or None.
        prior_finding: Its number among the prior scan's findings, or None.
        tracking_uid: The DICOM tracking UID, which is the same at all timepoints.
        lung_rads: The provisional category, with `history` taken into account.
        history: The nodule at each earlier timepoint that shows it, oldest first, adjusted to the current slices.
        note: An explanation of `change` or `lung_rads`, and how the scans' slices and kernels differ, or "".
        change_if_confirmed: The measured change of an uncertain nodule, unless that is `stable`. `change` is then "".
    """

    change: str
    before: Finding | None
    after: Finding | None
    place: matching.Position | None
    finding: int | None
    prior_finding: int | None
    tracking_uid: str
    lung_rads: str | None
    history: tuple[clinical.Visit, ...]
    note: str
    change_if_confirmed: str = ""

    @property
    def position_mm(self) -> matching.Position | None:
        """The LPS position in the current scan, or None if it is unknown."""
        return self.after.position_mm if self.after else self.place

    @property
    def prior_position_mm(self) -> matching.Position | None:
        """The LPS position in the prior scan, or None if it is unknown."""
        return self.before.position_mm if self.before else self.place

    @property
    def confidence(self) -> str:
        """`probable` if the nodule is probable in either scan, and otherwise `uncertain`."""
        is_probable = any(finding.is_probable for finding in (self.before, self.after) if finding)
        return "probable" if is_probable else "uncertain"

    @property
    def measured_change(self) -> str:
        """The change regardless of `confidence`, which `lung_rads` takes into account."""
        return self.change or self.change_if_confirmed

    @property
    def adjusted_prior(self) -> clinical.Nodule | None:
        """The prior measurements as the current slices would give them, or None unless both scans show the nodule."""
        return self.history[-1].nodule if self.history and self.after else None

    @property
    def is_adjusted(self) -> bool:
        """Whether `adjusted_prior` differs from the measurements of `before`."""
        return bool(self.before and self.adjusted_prior and self.adjusted_prior != self.before.to_nodule())

    @property
    def compared_sizes_mm(self) -> tuple[float | None, float | None]:
        """The prior and the current mean diameter, of which the first is adjusted if both scans show the nodule."""
        return self.history[-1].nodule.size_mm if self.history else None, self.after.mean_mm if self.after else None

    @property
    def volume_change_percent(self) -> float | None:
        """The relative change in volume since `adjusted_prior`, or None unless the nodule was compared."""
        pair = self._compared_nodules
        return pair and 100 * (pair[1].get_volume() / pair[0].get_volume() - 1)

    @property
    def volume_limit_percent(self) -> float | None:
        """The `volume_change_percent` from which the nodule is not stable, or None unless it was compared."""
        pair = self._compared_nodules
        return pair and 100 * (growth.compute_volume_limit(*pair) - 1)

    @property
    def mean_change_mm(self) -> float | None:
        """The change in `mean_mm` since `adjusted_prior`, or None unless the nodule was compared."""
        pair = self._compared_nodules
        return pair and round(pair[1].size_mm - pair[0].size_mm, 1) + 0.0

    @property
    def doubling_days(self) -> float | None:
        """The volume doubling time. It is None for a change within the repeatability, where it would be noise."""
        if not (self.change in ("grown", "shrunk") and (pair := self._compared_nodules)):
            return None
        return clinical.compute_doubling_days(pair[0].get_volume(), pair[1].get_volume(), self.history[-1].days_ago)

    @property
    def _compared_nodules(self) -> tuple[clinical.Nodule, clinical.Nodule] | None:
        if not (self.change and self.adjusted_prior and self.after):
            return None
        return self.adjusted_prior, self.after.to_nodule()


@dataclasses.dataclass(frozen=True)
class Changes:
    """The result of a comparison. Iterating over it yields `nodules`.

    Attributes:
        prior_id: The id of the prior scan.
        findings: The current scan's findings, with their `tracking_uid`, `change` and follow-up category.
        days: The interval from the prior scan to the current scan.
        quality: The registration quality, from 0 to 1.
        nodules: The current scan's findings in their order, then the nodules that only the prior scan lists.
        review: The reasons why a reader should compare these scans. Usually empty.
    """

    prior_id: str
    findings: Findings
    days: float
    quality: float
    nodules: tuple[Change, ...]
    review: tuple[str, ...]

    def __iter__(self) -> Iterator[Change]:
        return iter(self.nodules)

    @property
    def lung_rads(self) -> str:
        """The current scan's provisional category, with the changes taken into account."""
        categories = (nodule.lung_rads for nodule in self if nodule.after and nodule.after.is_probable)
        return clinical.compute_scan_category(categories, incomplete=bool(self.findings.review)) or "1"

    @property
    def next_step(self) -> str:
        """The recommendation of `findings.guideline`, with the changes taken into account."""
        # A tracked nodule counts even if it scored below the threshold in the current scan.
        text = self.findings.format_recommendation(
            [
                recommendations.TrackedFinding(
                    dataclasses.replace(nodule.after, lung_rads=nodule.lung_rads),
                    nodule.finding,
                    nodule.history if nodule.change else (),
                )
                for nodule in self
                if nodule.after
            ]
        )
        new_count = sum(nodule.change == "new" and bool(nodule.after and nodule.after.is_probable) for nodule in self)
        return text + _INFECTION_NOTE * (self.findings.guideline == "lung-rads" and new_count > _MAX_NEW_NODULE_COUNT)

    @property
    def summary(self) -> str:
        """The nodule count of each change, such as `1 grown, 2 stable`."""
        counts = collections.Counter(nodule.change for nodule in self)
        phrases = [f"{counts[change]} {change or 'indeterminate'}" for change in (*CHANGES, "") if counts[change]]
        return ", ".join(phrases) or "no finding on either date"

    def table(self) -> pd.DataFrame:
        """Returns the rows of `changes.csv`, one for each nodule."""
        decimals = dict.fromkeys([*tables.POSITION, *(f"prior_{name}" for name in tables.POSITION)], 3)
        decimals |= {prefix + name: digits for name, digits in _SIZE_DECIMALS.items() for prefix in ("", "prior_")}
        growth_decimals = {"mean_change_mm": 1, "volume_change_percent": 1, "doubling_days": 1}
        decimals |= growth_decimals
        adjusted_decimals = {"adjusted_prior_mean_mm": 1, "adjusted_prior_volume_mm3": 0, "volume_limit_percent": 1}
        other_columns = ["lung_rads", "finding", "prior_finding", "tracking_uid", "note"]
        rows = [
            (
                *(self.findings.scan_id, self.prior_id, self.days, nodule.change),
                *(nodule.position_mm or [None] * 3),
                *(nodule.prior_position_mm or [None] * 3),
                *(
                    finding and getattr(finding, name)
                    for name in _SIZE_DECIMALS
                    for finding in (nodule.after, nodule.before)
                ),
                *(getattr(nodule, name) for name in (*growth_decimals, *other_columns)),
                *(nodule.confidence, nodule.change_if_confirmed),
                *((prior.size_mm, prior.get_volume()) if (prior := nodule.adjusted_prior) else (None, None)),
                nodule.volume_limit_percent,
            )
            for nodule in self
        ]
        columns = [
            "seriesuid",
            "prior_seriesuid",
            "days",
            "change",
            *decimals,
            *other_columns,
            "confidence",
            "change_if_confirmed",
        ]
        columns += adjusted_decimals
        decimals |= adjusted_decimals
        dtypes = dict.fromkeys(decimals, "float") | dict.fromkeys(["finding", "prior_finding"], "Int64")
        return pd.DataFrame(rows, columns=columns).astype(dtypes).round(decimals)

    def __str__(self) -> str:
        lines = [f"{self.findings.scan_id}, {self.days:g} days after {self.prior_id}: {self.summary}"]
        header = _ROW_FORMAT.format(
            "#", "change", "mean before", "mean now", "volume", "doubling days", "Lung-RADS", ""
        )
        lines += [header.rstrip(), *map(_format_row, self)] if self.nodules else []
        lines += [f"  REVIEW: {reason}" for reason in (*self.review, *self.findings.review)]
        return "\n".join([*lines, f"  {self.next_step}"])


def _format_row(nodule: Change) -> str:
    return _ROW_FORMAT.format(
        nodule.finding or "",
        nodule.change or f"{nodule.change_if_confirmed}?",
        *(f"{size_mm:.1f} mm" if size_mm else "" for size_mm in nodule.compared_sizes_mm),
        "" if nodule.volume_change_percent is None else f"{nodule.volume_change_percent:+.0f}%",
        "" if nodule.doubling_days is None else f"{nodule.doubling_days:.0f}",
        nodule.lung_rads or "",
        " ".join(filter(None, ["Uncertain." * (nodule.confidence == "uncertain"), nodule.note])),
    ).rstrip()


def compare(
    prior_scan: ct.Scan,
    prior: Findings,
    scan: ct.Scan,
    findings: Findings,
    cascade: Cascade,
    *,
    days: float,
    earlier: Changes | None = None,
    lungs: ct.Lungs | None = None,
) -> Changes:
    """Compares two scans whose findings are already computed.

    Args:
        prior_scan: The prior scan.
        prior: The findings of `prior_scan`.
        scan: The current scan.
        findings: The findings of `scan`.
        cascade: The cascade that computed both findings. It must have a `meter`.
        days: The interval from `prior_scan` to `scan`.
        earlier: The comparison whose current scan is `prior_scan`. It supplies each nodule's tracking UID, size
            history and category.
        lungs: The lung mask of `scan`, to avoid segmenting it again.

    Returns:
        The change of each nodule.

    Raises:
        UsageError: `days` is not positive, `cascade` has no `meter`, a finding has no mask, or `earlier` belongs to
            another scan.
    """
    validate_days(days)
    if cascade.meter is None or any(finding.mask is None for finding in (*prior, *findings)):
        raise UsageError(
            "a comparison needs a meter (a measurement model) and a mask for each finding; "
            "process both scans with a cascade that has a meter"
        )
    if earlier and earlier.findings.scan_id != prior.scan_id:
        raise UsageError(
            f"earlier.findings.scan_id must equal prior.scan_id={prior.scan_id}; received {earlier.findings.scan_id}"
        )
    # A nodule that was once a finding stays tracked, even if it scored below the threshold in the prior scan.
    earlier_by_position = {nodule.after.position_mm: nodule for nodule in earlier or () if nodule.after}
    subthreshold = [nodule.after for nodule in earlier_by_position.values() if nodule.after and nodule.finding is None]
    to_prior = registration.register(scan, prior_scan, lungs or ct.lungs(scan))
    matches = matching.match_nodules(
        matching.Timepoint(prior_scan, [*prior, *subthreshold], prior.other_candidates),
        matching.Timepoint(scan, list(findings), findings.other_candidates),
        to_prior,
        cascade,
    )
    differences = resolution.describe_differences(prior_scan, scan)
    nodules = []
    for match in matches:
        earlier_change = earlier_by_position.get(match.prior.position_mm) if match.prior else None
        history = _extend_history(match.prior, earlier_change, days) if match.prior else ()
        change, note, history = _classify_change(match, prior_scan, scan, history, cascade.meter)
        tracking_uid = earlier_change.tracking_uid if earlier_change else _get_tracking_uid(match, prior, findings)
        nodules.append(
            Change(
                change=change,
                before=match.prior and _inherit_confidence(match.prior, earlier_change),
                after=match.current,
                place=match.mapped_position_mm,
                finding=_get_finding_number(match.current, findings),
                prior_finding=_get_finding_number(match.prior, prior),
                tracking_uid=tracking_uid,
                lung_rads=None,
                history=history,
                note=" ".join(filter(None, [note, differences])),
            )
        )
    review = _list_review_reasons(to_prior.quality, nodules, prior)
    return apply_changes(Changes(prior.scan_id, findings, days, to_prior.quality, tuple(nodules), review), findings)


def apply_changes(changes: Changes, findings: Findings) -> Changes:
    """Derives the categories that follow from a comparison.

    Args:
        changes: The comparison. Its own `findings` and categories are ignored.
        findings: The current scan's findings, to which each nodule's `finding` refers.

    Returns:
        The comparison with each nodule's category. Its `findings` have their change, tracking UID and category, and
        are probable if they were so in the prior scan.
    """
    nodules = [
        dataclasses.replace(nodule, after=findings[nodule.finding - 1]) if nodule.finding else nodule
        for nodule in changes
    ]
    nodules = list(map(_assess_change, nodules))
    tracked_findings = findings.replace_findings(
        [
            dataclasses.replace(
                nodule.after,
                tracking_uid=nodule.tracking_uid or None,
                change=nodule.change or None,
                lung_rads=nodule.lung_rads,
            )
            for nodule in nodules[: len(findings)]
            if nodule.after
        ]
    )
    changes = dataclasses.replace(changes, findings=tracked_findings, nodules=tuple(nodules))
    # Without `followed`, the scan's own page, tables and SR would understate a new or grown nodule.
    assessed_findings = dataclasses.replace(tracked_findings, followed=(changes.lung_rads, changes.next_step))
    return dataclasses.replace(changes, findings=assessed_findings)


def validate_days(days: float) -> None:
    """Checks the interval between two scans.

    Args:
        days: The interval from the prior scan to the current scan.

    Raises:
        UsageError: `days` is not positive and finite.
    """
    if not 0 < days < math.inf:
        raise UsageError(f"days must be above 0, counted from the prior scan to the current one; received {days:g}")


def compute_interval_days(
    prior: ct.source.Identifiers, current: ct.source.Identifiers, days: float | None = None
) -> float:
    """Computes the interval between two scans of one patient.

    Args:
        prior: The identifiers of the prior scan.
        current: The identifiers of the current scan.
        days: An interval that overrides the study dates.

    Returns:
        `days` if it is given, and otherwise the days between the study dates.

    Raises:
        UsageError: The PatientIDs differ, or the interval is unknown or not positive.
    """
    if prior.patient_id and current.patient_id and prior.patient_id != current.patient_id:
        raise UsageError("the scans have different PatientIDs; if they are of one patient, pair them in a manifest")
    if days is not None:
        validate_days(days)
        return days
    if prior.study_date and current.study_date:
        if (elapsed := current.study_date - prior.study_date) > datetime.timedelta(0):
            return elapsed.days
        cause = "the prior scan is dated after the current one" if elapsed else "both scans have the same date"
    else:
        cause = "a scan has no date"
    raise UsageError(f"{cause}; give --days, the days from the prior scan to the current one")


def _assess_change(nodule: Change) -> Change:
    """Derives the category, and withholds an uncertain nodule's change: a vessel or scar has no repeatable size."""
    change, after = nodule.measured_change, nodule.after
    is_withheld = nodule.confidence == "uncertain" and change not in ("stable", "")
    note = nodule.note.removeprefix(_UNCERTAIN_NOTE).strip()
    return dataclasses.replace(
        nodule,
        change="" if is_withheld else change,
        change_if_confirmed=change if is_withheld else "",
        after=after and dataclasses.replace(after, confidence=nodule.confidence),
        lung_rads=_compute_category(after.to_nodule(), change, nodule.history) if after else None,
        note=f"{_UNCERTAIN_NOTE} {note}".strip() if is_withheld else note,
    )


def _classify_change(
    match: matching.Match, prior_scan: ct.Scan, scan: ct.Scan, history: growth.History, meter: PatchModel
) -> tuple[str, str, growth.History]:
    """Returns the `change`, `note` and `history` of a match."""
    if match.indeterminate_reason:
        return "", f"Not compared: {match.indeterminate_reason}.", history
    if not (match.prior and match.current):
        return "new" if match.current else "gone", "", history
    change, note, history = growth.measure_change(match, prior_scan, scan, history, meter)
    return change, note or _explain_change(match.current.to_nodule(), change, history), history


def _explain_change(nodule: clinical.Nodule, change: str, history: growth.History) -> str:
    """Returns a note if the category or the volume appears to contradict `change`, and otherwise ""."""
    category = _compute_category(nodule, change, history)
    has_risen = clinical.CATEGORIES.index(category) > clinical.CATEGORIES.index(history[-1].category)
    if change == "grown" and category in ("1", "2"):
        return "Its volume has grown, but not by the criteria that raise a Lung-RADS category: consider an earlier CT."
    if change != "grown" and has_risen:
        return "Its category rose with its type or solid part, or with growth since an earlier scan."
    if change == "stable" and clinical.has_crossed_limit(history[-1].nodule, nodule):
        return "It crossed a size limit of Lung-RADS by less than measurements vary, so its category is not raised."
    volume_ratio = nodule.get_volume() / history[-1].nodule.get_volume()
    if change == "stable" and max(volume_ratio, 1 / volume_ratio) >= clinical.REPEATABILITY:
        limit = growth.compute_volume_limit(history[-1].nodule, nodule)
        return f"A nodule this small is stable up to {limit - 1:+.0%} in volume."
    return ""


def _inherit_confidence(prior: Finding, earlier_change: Change | None) -> Finding:
    """Returns `prior` with the confidence that the earlier comparison gave it, so that a nodule stays probable."""
    return dataclasses.replace(prior, confidence=earlier_change.confidence) if earlier_change else prior


def _extend_history(prior: Finding, earlier_change: Change | None, days: float) -> tuple[clinical.Visit, ...]:
    """Returns the earlier visits and that of the prior scan, with `days_ago` relative to the current scan."""
    # Measurements from before an indeterminate change are not comparable with later ones.
    earlier_visits = earlier_change.history if earlier_change and earlier_change.measured_change else ()
    return (
        *(dataclasses.replace(visit, days_ago=visit.days_ago + days) for visit in earlier_visits),
        clinical.Visit(days, prior.to_nodule(), (earlier_change or prior).lung_rads or "1"),
    )


def _compute_category(nodule: clinical.Nodule, change: str, history: growth.History) -> str:
    if history:
        return clinical.compute_follow_up_category(nodule, history, change)
    if change == "new":
        return clinical.lung_rads_new(nodule)
    return clinical.lung_rads(nodule.size_mm, nodule.types, nodule.core_mm)


def _get_tracking_uid(match: matching.Match, prior: Findings, findings: Findings) -> str:
    """Returns the UID that the nodule has in the first report that lists it."""
    is_prior_finding = _get_finding_number(match.prior, prior)
    scan_id, finding = (prior.scan_id, match.prior) if is_prior_finding else (findings.scan_id, match.current)
    assert finding is not None
    return uids.get_tracking_uid(scan_id, finding)


def _get_finding_number(target: Finding | None, findings: Findings) -> int | None:
    return next((number for number, finding in enumerate(findings, 1) if finding is target), None)


def _list_review_reasons(quality: float, nodules: list[Change], prior: Findings) -> tuple[str, ...]:
    if quality < registration.MIN_QUALITY:
        return ("the scans could not be aligned, so no nodule was compared; they may not show the same lungs",)
    probable = [nodule for nodule in nodules if nodule.confidence == "probable"]
    count = sum(not nodule.change for nodule in probable)
    reasons = [f"{count} of {len(probable)} probable nodules could not be compared"] * bool(count)
    return (*reasons, *(f"on the prior scan, {reason}" for reason in prior.review))
